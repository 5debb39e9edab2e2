//! An operation before it starts, and the two ways to start one: lending it a buffer, or giving it one.

use std::borrow::Cow;
use std::marker::PhantomData;
use std::time::{Duration, Instant};

use maybe_dangling::MaybeDangling;
use ucs::Result;

use super::buffer::{Describe, describe};
use super::request::{Over, Request, Slot};
use super::{Endpoint, Envelope, Message, Source};
use crate::Worker;
use crate::raw::{
    ActiveFlags, Atomic, Data, EndpointId, Entered, Match, Outcome, Remote, RemoteKey, RequestId,
    Started,
};

/// Something to do with a buffer `B`, which reports a `T`. Nothing happens until it is waited for,
/// started or awaited.
#[must_use = "an operation does nothing until it is waited for, started or awaited"]
pub struct Operation<'a, B = (), T = ()> {
    worker: Cow<'a, Worker>,
    action: RawCall<'a>,
    buffer: B,
    how: Describe<B>,
    timeout: Option<Duration>,
    report: PhantomData<fn() -> T>,
}

/// What an operation reports, and how a [`Request`] pairs that with the buffer that it hands back.
pub trait Report: Sized {
    /// The result of a request that owned a `B`.
    type With<B>;

    #[doc(hidden)]
    fn new(outcome: &Outcome, word: u64) -> Self;
    #[doc(hidden)]
    fn with<B>(self, buffer: B) -> Self::With<B>;
}

macro_rules! reports {
    ($($type:ty, |$outcome:pat_param, $word:pat_param| $new:expr,
       $with:ty, |$report:pat_param, $buffer:pat_param| $pair:expr;)+) => {$(
        impl Report for $type {
            type With<B> = $with;

            #[inline(always)]
            fn new($outcome: &Outcome, $word: u64) -> Self {
                $new
            }

            #[inline(always)]
            fn with<B>(self, $buffer: B) -> $with {
                let $report = self;
                $pair
            }
        }
    )+};
}

reports! {
    (), |_, _| {}, B, |(), buffer| buffer;
    usize, |outcome, _| outcome.len, (B, usize), |len, buffer| (buffer, len);
    Envelope, |&Outcome { tag, len, source, .. }, _| Envelope { tag, len, source },
        (B, Envelope), |envelope, buffer| (buffer, envelope);
    u32, |_, word| word as u32, u32, |word, _| word;
    u64, |_, word| word, u64, |word, _| word;
}

/// A call of the request machine, with all of its arguments but the buffer.
pub enum RawCall<'a> {
    Send { peer: EndpointId, tag: u64, synchronous: bool },
    Receive(Match),
    ReceiveMessage(Message),
    SendActive(EndpointId, u16, &'a [u8]),
    Write(EndpointId),
    Read { peer: EndpointId, least: usize },
    EndStream(EndpointId),
    Put(EndpointId, &'a RemoteKey, Remote),
    Get(EndpointId, &'a RemoteKey, Remote),
    PutWithSignal(EndpointId, &'a RemoteKey, Remote, (&'a RemoteKey, u64, Atomic)),
    Atomic { peer: EndpointId, key: &'a RemoteKey, address: u64, atomic: Atomic, fetch: bool },
    Map(EndpointId, &'a RemoteKey),
    Flush(Option<EndpointId>),
    Watch(EndpointId),
    Connected(EndpointId),
    Close(Endpoint),
}

impl RawCall<'_> {
    /// Whether it only waits for a peer, so that there is no point in going on once nobody listens.
    fn is_passive(&self) -> bool {
        matches!(self, Self::Receive(_) | Self::Read { .. } | Self::Watch(_) | Self::Connected(_))
    }

    /// Returns how it ended, or if it is pending, the id of its [`Slot`].
    ///
    /// # Safety
    /// `data` stays valid until the operation is over.
    #[inline(always)]
    pub unsafe fn start(self, entered: &Entered, data: Data) -> Result<Over, RequestId> {
        let (done, mut word) = (|| Slot::new(entered).completion(), 0);
        // SAFETY: passed on to the caller. Each id came from a handle on this worker.
        let started = unsafe {
            match self {
                Self::Send { peer, tag, synchronous } => {
                    entered.send(peer, tag, data, synchronous, done)
                }
                Self::Receive(wanted) => entered.receive(wanted, data, done),
                Self::ReceiveMessage(message) => {
                    let (probed, message) = message.into_raw();
                    entered.receive_message(Some(probed), message, data, done)
                }
                Self::SendActive(peer, id, header) => {
                    entered.send_active(peer, id, ActiveFlags::empty(), header, data, done)
                }
                Self::Write(peer) => entered.write_stream(peer, data, done),
                Self::Read { peer, least } => entered.read_stream(peer, data, least, 1, done),
                Self::EndStream(peer) => entered.end_stream(peer, done),
                Self::Put(peer, key, remote) => entered.put(peer, key, remote, data, done),
                Self::Get(peer, key, remote) => entered.get(peer, key, remote, data, done),
                Self::PutWithSignal(peer, key, remote, signal) => {
                    entered.put_with_signal(peer, (key, remote, data), signal, done)
                }
                Self::Atomic { peer, key, address, atomic, fetch } => {
                    let (slot, len) =
                        (Slot::new(entered), if fetch { atomic.width as usize } else { 0 });
                    let old = Data::host(slot.word().take(len));
                    let started =
                        entered.atomic(peer, key, address, atomic, old, || slot.completion());
                    if let Started::Done(_) = started {
                        word = slot.end().1;
                    }
                    started
                }
                Self::Map(peer, key) => entered.map(peer, key, done),
                Self::Flush(peer) => entered.flush(peer, done),
                Self::Watch(peer) => entered.watch(peer, done),
                Self::Connected(peer) => entered.await_connection(peer, done),
                Self::Close(endpoint) => entered.close(endpoint.into_raw(), done),
            }
        };
        match started {
            Started::Done(outcome) => Ok(Over(outcome, word)),
            Started::Pending(id) => Err(id),
        }
    }
}

/// The time after `timeout`, unless that is too far off to be told from never.
pub fn deadline(timeout: Option<Duration>) -> Option<Instant> {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
    timeout.filter(|&timeout| timeout < CENTURY).map(|timeout| Instant::now() + timeout)
}

impl<'a, T: Report> Operation<'a, (), T> {
    /// An operation that has no buffer.
    #[inline(always)]
    pub(super) fn bare(worker: &'a Worker, action: RawCall<'a>) -> Self {
        Self::new(Cow::Borrowed(worker), action, (), Source::data)
    }
}

impl<'a, B, T: Report> Operation<'a, B, T> {
    /// `how` is [`Sink::room`](super::Sink::room) if the action writes the buffer.
    #[inline(always)]
    pub(super) fn new(
        worker: Cow<'a, Worker>,
        action: RawCall<'a>,
        buffer: B,
        how: Describe<B>,
    ) -> Self {
        Self { worker, action, buffer, how, timeout: None, report: PhantomData }
    }

    /// Fails the operation with [`TimedOut`](crate::ErrorKind::TimedOut) this long after it starts, whatever its peer does.
    ///
    /// One that has not begun has then moved no data. One that has gets 100 ms more, and is then given up: a message
    /// arrives whole or fails its receive, a put or a get may be done in part, and a byte stream is broken. If an
    /// adapter or a GPU has the buffer then, the connection ends.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Has it time out at `deadline`, if there is one.
    pub(super) fn until(self, deadline: Option<Instant>) -> Self {
        Self { timeout: deadline.map(|it| it.saturating_duration_since(Instant::now())), ..self }
    }

    #[inline(always)]
    fn describe(worker: &Worker, buffer: &mut B, how: Describe<B>, is_alone: bool) -> Result<Data> {
        describe(worker.context(), buffer, how)
            .map(|data| if is_alone { data.alone() } else { data })
    }

    /// Whether it is a put or a get that needs a transfer of its own, for its deadline.
    #[inline(always)]
    fn is_alone(&self) -> bool {
        self.timeout.is_some()
            && matches!(
                self.action,
                RawCall::Put(..) | RawCall::PutWithSignal(..) | RawCall::Get(..)
            )
    }

    /// Does it, and blocks the thread until it is over. The buffer may be borrowed.
    #[inline(always)]
    pub fn wait(mut self) -> Result<T> {
        let is_alone = self.is_alone();
        let data = Self::describe(&self.worker, &mut self.buffer, self.how, is_alone)?;
        // SAFETY: `Lent` keeps this frame, with the buffer, until the operation is over.
        let started = unsafe { self.action.start(&self.worker.enter(), data) };
        started.unwrap_or_else(|id| Lent { worker: &self.worker, id }.wait(self.timeout)).report()
    }

    /// Starts it without blocking. The request owns the buffer until the operation is over.
    #[inline(always)]
    pub fn start(self) -> Request<B, T>
    where
        B: Send + 'static,
    {
        let (passive, deadline) = (self.action.is_passive(), deadline(self.timeout));
        let (is_alone, mut buffer) = (self.is_alone(), MaybeDangling::new(self.buffer));
        match Self::describe(&self.worker, &mut *buffer, self.how, is_alone) {
            // SAFETY: the buffer keeps the data valid wherever it is moved, and if it is forgotten.
            Ok(data) => unsafe {
                Request::start(&self.worker, self.action, data, buffer, passive, deadline)
            },
            Err(error) => Request::over(buffer, Err(error)),
        }
    }
}

/// A pending operation that uses its caller's stack.
struct Lent<'a> {
    worker: &'a Worker,
    id: RequestId,
}

impl Lent<'_> {
    #[inline(never)]
    fn wait(self, timeout: Option<Duration>) -> Over {
        if let Some(deadline) = deadline(timeout) {
            self.worker.enter().set_deadline(self.id, deadline);
        }
        let outcome = self.worker.block(|entered, waker| Slot::of(self.id).poll(entered, waker));
        std::mem::forget(self);
        outcome
    }
}

/// Runs only when something that the wait ran has panicked. The borrow must still outlast the operation.
impl Drop for Lent<'_> {
    fn drop(&mut self) {
        self.worker.enter().cancel(self.id);
        self.worker.block(|entered, waker| Slot::of(self.id).poll(entered, waker));
    }
}
