//! Requests and their replies, each pair under one deadline.
//!
//! Both are active messages with the same id. A request says how long its caller will wait, so the server drops one
//! that is overdue and gives up a reply that is not taken. A reply that nobody waits for is discarded as it arrives.
//! So neither side keeps anything of a call once its time is over.

use std::borrow::Cow;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use ucs::{ErrorKind, Result, error, lock, log};
use zerocopy::{FromBytes, IntoBytes};

use super::active::Sender;
use super::next::{Mailbox, Next, SetAside};
use super::operation::{Operation, RawCall, deadline};
use super::wait::Watch;
use super::{ActiveMessage, Endpoint, Handler, Message, Request, Source};
use crate::Worker;
use crate::raw::Entered;

/// A call's number, and how many microseconds its caller waits, or [`REPLY`].
type Header = [u64; 2];
const REPLY: u64 = u64::MAX;

/// One worker's calls with one id: those that it makes, and those that it is asked to answer. Clones share them.
#[derive(Clone)]
pub struct Calls {
    worker: Worker,
    id: u16,
    shared: Arc<Shared>,
    _handler: Arc<Handler>,
}

/// The [id](Endpoint::id) of the peer that was called, and the call's number.
type CallId = (u64, u64);

struct Shared {
    requests: SetAside<Call>,
    awaited: Mutex<FxHashMap<CallId, Arc<Mailbox<Message>>>>,
}

/// A request that has arrived.
#[derive(Debug)]
pub struct Call {
    /// Its data. Receiving that times out when the caller does.
    pub data: Message,
    /// Who waits for the reply.
    pub caller: Caller,
}

/// The peer that waits for the reply to a [`Call`]. If this is dropped unused, it waits until its time is over.
#[derive(Debug)]
pub struct Caller {
    worker: Worker,
    sender: Sender,
    id: u16,
    header: Header,
    deadline: Option<Instant>,
}

impl Caller {
    /// Sends the reply. That times out when the caller does, so one that has frozen keeps no buffer here.
    pub fn reply<B: Source>(&self, data: B) -> Operation<'_, B> {
        let action = RawCall::SendActive(self.sender.peer, self.id, self.header.as_bytes());
        Operation::new(Cow::Borrowed(&self.worker), action, data, B::data).until(self.deadline)
    }

    /// When it stops waiting, counted from when this worker came upon the request, unless that is never.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }
}

impl Shared {
    fn sort(&self, id: u16, message: ActiveMessage) {
        let (header, data, sender) = message.into_parts();
        match Header::read_from_bytes(&header) {
            Ok([number, REPLY]) => {
                let reply = lock(&self.awaited).remove(&(data.envelope().source, number));
                reply.into_iter().zip([data]).for_each(|(reply, data)| reply.give(data));
            }
            Ok([number, micros]) => {
                let (worker, deadline) =
                    (data.worker().clone(), deadline(Some(Duration::from_micros(micros))));
                let caller = Caller { worker, sender, id, header: [number, REPLY], deadline };
                self.requests.items().push_back(Call { data: data.until(deadline), caller });
            }
            Err(_) => {
                log!(Warn, "an active message was dropped: id {id} is for calls, and it is none")
            }
        }
    }
}

/// A call's place among those that are awaited.
struct Awaiting<'a>(&'a Shared, CallId);

impl Drop for Awaiting<'_> {
    fn drop(&mut self) {
        let reply = lock(&self.0.awaited).remove(&self.1);
        drop(reply);
    }
}

impl Worker {
    /// Makes and takes calls with `id`, which is an active messages' id and has no other use here. A server must have
    /// done this before it is called.
    pub fn calls(&self, id: u16) -> Result<Calls> {
        let shared = Arc::new(Shared { requests: SetAside::new(), awaited: Mutex::default() });
        let sorter = shared.clone();
        let handler = self.queue_active(id, Arc::new(SetAside::new()), move |arrived| {
            arrived.pop().into_iter().for_each(|message| sorter.sort(id, message));
        })?;
        Ok(Calls { worker: self.clone(), id, shared, _handler: handler.into() })
    }
}

impl Calls {
    /// Sends `data` to `server`, and gives its reply. After `timeout` it fails with
    /// [`TimedOut`](ErrorKind::TimedOut), as receiving the reply's data does, and at once if the server is lost.
    /// Dropping it gives the call up.
    pub fn call<B: Source + Send + 'static>(
        &self,
        server: &Endpoint,
        data: B,
        timeout: Duration,
    ) -> Next<'_, Message> {
        /// They differ within a process, so that a late reply cannot pass for another's.
        static NUMBERS: AtomicU64 = AtomicU64::new(0);
        if server.worker().address().id() != self.worker.address().id() {
            let foreign = || error!(InvalidInput, "the endpoint belongs to another worker");
            return Next::after(&self.worker, move |_: &Entered, _: Option<&Waker>| {
                Some(Err(foreign()))
            });
        }
        let (number, deadline) = (NUMBERS.fetch_add(1, Relaxed), deadline(Some(timeout)));
        let (awaiting, reply) =
            (Awaiting(&self.shared, (server.id(), number)), Arc::new(Mailbox::new()));
        lock(&self.shared.awaited).insert(awaiting.1, reply.clone());
        let header: Header = [number, timeout.as_micros().min((REPLY - 1).into()) as u64];
        let mut sending =
            Some(server.send_active(self.id, header.as_bytes(), data).timeout(timeout).start());
        let (mut watching, server) =
            (Some(server.watch().timeout(timeout).start()), server.clone());
        Next::after(&self.worker, move |entered: &Entered, waker: Option<&Waker>| {
            // Both last for as long as the call does.
            let _ = (&awaiting, &server);
            if let Some(message) = reply.take(waker) {
                return Some(Ok(message.until(deadline)));
            }
            let unsent = Request::take_result(&mut sending, entered, waker).and_then(Result::err);
            let error =
                unsent.or_else(|| Request::take_result(&mut watching, entered, waker)?.err())?;
            Some(Err(match error.kind() {
                ErrorKind::TimedOut => error!(TimedOut, "no reply came within {timeout:?}"),
                _ => error,
            }))
        })
    }

    /// The oldest request whose caller still waits.
    pub fn next(&self) -> Next<'_, Call> {
        let mut watch = Watch::new(&self.worker);
        Next::after(&self.worker, move |entered: &Entered, waker: Option<&Waker>| {
            let is_awaited =
                |call: &Call| call.caller.deadline.is_none_or(|it| Instant::now() < it);
            let call = std::iter::from_fn(|| self.shared.requests.pop()).find(is_awaited);
            watch.set(entered, None, waker.filter(|_| call.is_none()));
            call.map(Ok)
        })
    }
}

impl std::fmt::Debug for Calls {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Calls({})", self.id)
    }
}
