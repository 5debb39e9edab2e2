//! Active messages: a header and data, for the handler or the inbox that the receiver has set up for
//! their id.
//!
//! A message holds its sender's credit until its data is received or dropped, which bounds what can
//! pile up here.

use std::sync::{Arc, Mutex};

use ucs::{Result, error, log};

use super::next::{Next, SetAside, Supply};
use super::operation::{Operation, RawCall};
use super::{Endpoint, Message, Source};
use crate::Worker;
use crate::active::Delivery;
use crate::raw::{self, EndpointId, Entered, Payload, Probed};

/// An active message that has arrived. It may be kept for as long as is needed.
#[derive(Debug)]
pub struct ActiveMessage {
    /// Its header.
    pub header: Vec<u8>,
    /// Its data. A long message's stays with the sender until it is received.
    pub data: Message,
    sender: Sender,
}

/// Whom an active message came from.
#[derive(Debug)]
pub(super) struct Sender {
    pub peer: EndpointId,
    _pinned: Option<Pinned>,
}

impl ActiveMessage {
    pub(super) fn into_parts(self) -> (Vec<u8>, Message, Sender) {
        (self.header, self.data, self.sender)
    }

    /// The counterpart of the sender's endpoint, to reply on, whether or not either side has kept its own. It
    /// fails once a listener's connection has been closed.
    pub fn sender(&self) -> Result<Endpoint> {
        let (worker, peer) = (self.data.worker(), self.sender.peer);
        worker.enter().retain(peer).map(|()| Endpoint::new(worker, peer))
    }
}

/// One use of a peer, which keeps its connection from being closed as idle.
#[derive(Debug)]
struct Pinned {
    worker: Worker,
    peer: EndpointId,
}

impl Pinned {
    /// A listener's connection has none, as it ends with its endpoints.
    fn of(worker: &Worker, entered: &Entered, peer: EndpointId) -> Option<Self> {
        entered.inspect().connections.get(peer.connection()).filter(|it| !it.is_paired())?.pin();
        Some(Self { worker: worker.clone(), peer })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.worker.enter().engine().on(self.peer.connection(), |it, parts| it.unpin(parts));
    }
}

/// Keeps a handler in place until it is dropped.
#[derive(Debug)]
#[must_use = "the handler is removed when this is dropped"]
pub struct Handler {
    worker: Worker,
    id: u16,
}

impl Drop for Handler {
    fn drop(&mut self) {
        let entered = self.worker.enter();
        let handler = entered.set_handler(self.id, None, false);
        drop(entered);
        drop(handler);
    }
}

/// The active messages with one id, in the order of their arrival. Dropping it discards those in it.
pub struct Inbox {
    handler: Handler,
    queue: Arc<SetAside<ActiveMessage>>,
}

impl Inbox {
    /// The oldest message.
    pub fn next(&self) -> Next<'_, ActiveMessage> {
        Next::new(&self.handler.worker, Supply::SetAside(&self.queue))
    }
}

impl Worker {
    /// Collects the active messages with `id`. An id has one inbox or handler at a time, and a message
    /// that finds neither is dropped with a warning.
    pub fn inbox(&self, id: u16) -> Result<Inbox> {
        let queue = Arc::new(SetAside::new());
        Ok(Inbox { handler: self.queue_active(id, queue.clone(), |_| {})?, queue })
    }

    /// Runs `handler` for each active message with `id`, on whichever thread is waiting on the worker
    /// or [progressing](Worker::progress) it. Meanwhile other threads cannot use the worker.
    ///
    /// The handler may start operations and wait for them; it is not called again until it returns.
    /// If it panics, that message is lost, and the thread that happened to run it goes on.
    pub fn on_active(
        &self,
        id: u16,
        handler: impl FnMut(ActiveMessage) + Send + 'static,
    ) -> Result<Handler> {
        let handler = Mutex::new(handler);
        self.queue_active(id, Arc::new(SetAside::new()), move |queue| {
            // If it is taken, this thread is waiting inside it, and will come back for the message.
            let Ok(mut handler) = handler.try_lock() else { return };
            while let Some(message) = queue.pop() {
                if ucs::contain_panic(|| handler(message)).is_none() {
                    log!(Error, "the handler for active messages with id {id} panicked");
                }
            }
        })
    }

    pub(super) fn queue_active(
        &self,
        id: u16,
        queue: Arc<SetAside<ActiveMessage>>,
        then: impl Fn(&SetAside<ActiveMessage>) + Send + Sync + 'static,
    ) -> Result<Handler> {
        let worker = self.downgrade();
        let handler = move |raw::ActiveMessage { peer, header, payload, .. }| {
            let (Some(worker), Payload::Offered(raw)) = (worker.upgrade(), payload) else { return };
            let entered = worker.enter();
            let probed = Probed { tag: id.into(), len: raw.len(), source: entered.name(peer) };
            let data = Message::new(&worker, probed, raw);
            let _pinned = Pinned::of(&worker, &entered, peer);
            queue.items().push_back(ActiveMessage {
                header,
                data,
                sender: Sender { peer, _pinned },
            });
            then(&queue);
            worker.waiters(&entered).announce_handler();
        };
        let entered = self.enter();
        if entered.inspect().parts.actives.has_handler(id) {
            return Err(error!(InUse, "active messages with id {id} already have a receiver"));
        }
        entered.inspect().parts.actives.set_handler(id, Some((Arc::new(handler), Delivery::Held)));
        Ok(Handler { worker: self.clone(), id })
    }
}

impl Endpoint {
    /// Sends an active message. The header is copied, and has at most [`MAX_HEADER`](raw::MAX_HEADER)
    /// bytes.
    #[inline(always)]
    pub fn send_active<'a, B: Source>(
        &'a self,
        id: u16,
        header: &'a [u8],
        data: B,
    ) -> Operation<'a, B> {
        self.reading(RawCall::SendActive(self.peer, id, header), data)
    }
}
