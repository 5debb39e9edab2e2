//! Tagged messages, active messages and byte streams.

use ucs::slab::Key;
use ucs::{Error, error};
use uct::Sent;

use super::{
    ActiveFlags, Completion, Data, Entered, Handler, MAX_HEADER, Message, PeerId, RequestId,
    Started,
};
use crate::engine::Engine;
use crate::engine::inbox::{self, Body};
use crate::engine::outbox::Heading;

use crate::tag::matcher::{Envelope, Selector};
use crate::wire::Class;

/// Which tagged messages a receive or a probe accepts.
#[derive(Clone, Copy, Debug)]
pub struct Match {
    /// The wanted tag.
    pub tag: u64,
    /// The bits of the tag that count.
    pub mask: u64,
    /// The one sender that counts. A receive then fails if that peer does.
    pub peer: Option<PeerId>,
}

/// A tagged message that waits to be received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probed {
    /// Its tag.
    pub tag: u64,
    /// Its length in bytes.
    pub len: usize,
    /// Its sender's [name](Entered::name).
    pub source: u64,
}

impl Probed {
    fn new(envelope: Envelope, message: &inbox::Message) -> Self {
        Self { tag: envelope.tag, len: message.len(), source: envelope.source.get() }
    }
}

impl Engine {
    /// What is left to do after an inline send: nothing, or to wait until it has left.
    #[inline(always)]
    pub(crate) fn after_inline(
        &mut self,
        peer: PeerId,
        sent: Sent,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        match sent {
            Sent::Left => Ok(()).into(),
            _ => self.start_held(peer, completion),
        }
    }

    #[inline(never)]
    fn start_held(
        &mut self,
        peer: PeerId,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        self.start_on(peer, Data::empty(), completion, |engine, id| engine.wait_to_leave(peer, id))
    }

    #[inline(never)]
    unsafe fn start_send(
        &mut self,
        peer: PeerId,
        heading: Heading,
        data: Data,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        // SAFETY: the callers pass on the module's contract.
        self.start_on(peer, data, completion, |engine, id| unsafe {
            engine.send(peer, id, heading)
        })
    }

    #[inline(always)]
    unsafe fn send_message(
        &mut self,
        peer: PeerId,
        (class, word, prefix, eager): (Class, u64, &[u8], bool),
        mut data: Data,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        data.resolve(self.device.as_ref());
        // SAFETY: the callers pass on the module's contract.
        unsafe {
            let sent = match data.plain() {
                Some(span) if eager => self.send_inline(peer, class, word, prefix, span),
                _ => Sent::Full,
            };
            match sent {
                Sent::Full => self.start_send(
                    peer,
                    Heading { class, word, prefix: prefix.to_vec(), eager },
                    data,
                    completion,
                ),
                sent => self.after_inline(peer, sent, completion),
            }
        }
    }

    #[inline(never)]
    fn start_receive(
        &mut self,
        probed: Probed,
        message: inbox::Message,
        data: Data,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        self.start(data, completion, |engine, id| {
            let request = &mut engine.requests[id];
            (request.tag, request.source) = (probed.tag, probed.source);
            engine.accept(id, message);
        })
    }

    #[inline(never)]
    fn post_for(
        &mut self,
        peer: PeerId,
        selector: Selector,
        data: Data,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        self.start_on(peer, data, completion, |engine, id| engine.post_from(peer, selector, id))
    }
}

impl Entered<'_> {
    /// Sends a tagged message. With `synchronous` it completes only once a receive has matched it.
    ///
    /// # Safety
    /// See the [module](super#safety).
    #[inline(always)]
    pub unsafe fn send(
        &self,
        peer: PeerId,
        tag: u64,
        data: Data,
        synchronous: bool,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        // SAFETY: passed on to the caller.
        unsafe {
            self.engine().send_message(peer, (Class::Tag, tag, &[], !synchronous), data, completion)
        }
    }

    /// Receives the oldest tagged message that matches. A buffer that is no good fails the receive, and
    /// the send, when they match.
    ///
    /// # Safety
    /// See the [module](super#safety).
    #[inline(always)]
    pub unsafe fn receive(
        &self,
        wanted: Match,
        mut data: Data,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        let engine = &mut *self.engine();
        data.resolve(engine.device.as_ref());
        let selector = engine.selector(wanted.tag, wanted.mask, wanted.peer);
        match (engine.unexpected.take_match(selector), wanted.peer) {
            // SAFETY: passed on to the caller.
            (Some((envelope, mut message)), _) => match unsafe {
                engine.receive_at_once(envelope, &mut message, &data)
            } {
                Some(outcome) => Started::Done(outcome),
                None => {
                    engine.start_receive(Probed::new(envelope, &message), message, data, completion)
                }
            },
            (None, Some(peer)) => engine.post_for(peer, selector, data, completion),
            (None, None) => Started::Pending(engine.post(selector, data, completion())),
        }
    }

    /// The length of a request's buffer, unless the request is over.
    pub fn buffer_len(&self, id: RequestId) -> Option<usize> {
        let mut engine = self.inspect();
        engine.open_request(id).map(|id| engine.requests[id].data.len())
    }

    /// The oldest tagged message that matches and has not been received. This makes no progress.
    pub fn probe(&self, wanted: Match) -> Option<Probed> {
        let mut engine = self.inspect();
        let selector = engine.selector(wanted.tag, wanted.mask, wanted.peer);
        engine.unexpected.peek(selector).map(|(envelope, message)| Probed::new(envelope, message))
    }

    /// As [`Entered::probe`], and takes the message, which counts as a match.
    pub fn claim(&self, wanted: Match) -> Option<(Probed, Message)> {
        let mut engine = self.inspect();
        let selector = engine.selector(wanted.tag, wanted.mask, wanted.peer);
        let (envelope, message) = engine.unexpected.take_match(selector)?;
        Some((Probed::new(envelope, &message), engine.hand_out(message)))
    }

    /// Receives a claimed message, or an active message's data. The outcome repeats the tag and the
    /// source of `probed`. Another worker's message fails.
    ///
    /// # Safety
    /// See the [module](super#safety).
    pub unsafe fn receive_message(
        &self,
        probed: Option<Probed>,
        message: Message,
        mut data: Data,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        let engine = &mut *self.engine();
        let message = match engine.take_back(message) {
            Ok(message) => message,
            Err(error) => return Err(error).into(),
        };
        data.resolve(engine.device.as_ref());
        engine.start_receive(
            probed.unwrap_or(Probed { tag: 0, len: 0, source: 0 }),
            message,
            data,
            completion,
        )
    }

    /// Copies an active message's data that is [here](super::Payload::Here) into any buffer.
    ///
    /// # Safety
    /// See the [module](super#safety).
    pub unsafe fn receive_bytes(
        &self,
        bytes: Vec<u8>,
        data: Data,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        let (peer, body) = (PeerId(Key::from_bits(0)), Body::Here(bytes));
        let message = self.inspect().hand_out(inbox::Message { peer, epoch: 0, cost: 0, body });
        // SAFETY: passed on to the caller.
        unsafe { self.receive_message(None, message, data, completion) }
    }

    /// Drops a claimed message, or an active message's data. Its send completes with success.
    ///
    /// # Panics
    /// If the message is another worker's.
    pub fn discard(&self, message: Message) {
        self.dismiss(message, None);
    }

    /// As [`Entered::discard`], but a send that still waits for its receiver fails with `Rejected`.
    pub fn reject(&self, message: Message) {
        self.reject_with(message, None);
    }

    /// As [`Entered::reject`], and the sender's error has `code` as its [number](Error::number).
    pub fn reject_with(&self, message: Message, code: Option<i64>) {
        let refusal = error!(Rejected, "its receiver rejected the message");
        self.dismiss(message, Some(&refusal.with_number(code)));
    }

    fn dismiss(&self, message: Message, failure: Option<&Error>) {
        let mut engine = self.engine();
        let message = engine.take_back(message).unwrap_or_else(|error| panic!("{error}"));
        engine.dismiss(message, failure);
    }

    /// Sets or removes the handler for the active messages with `id`, and returns the old one. One that
    /// takes them `whole` always gets their data. A message with no handler is dropped with a warning.
    pub fn set_handler(&self, id: u16, handler: Option<Handler>, whole: bool) -> Option<Handler> {
        let handlers = &mut self.inspect().handlers.by_id;
        let old = handlers.remove(&id);
        handlers.extend(handler.map(|handler| (id, (handler.into(), whole))));
        old.map(|(old, _)| std::rc::Rc::unwrap_or_clone(old))
    }

    /// Sends an active message. The header, of at most [`MAX_HEADER`] bytes, is copied.
    ///
    /// # Safety
    /// See the [module](super#safety).
    #[inline]
    pub unsafe fn send_active(
        &self,
        peer: PeerId,
        id: u16,
        flags: ActiveFlags,
        header: &[u8],
        data: Data,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        if header.len() > MAX_HEADER {
            return Err(error!(
                InvalidInput,
                "a header of {} bytes is longer than {MAX_HEADER}",
                header.len()
            ))
            .into();
        }
        let heading = (
            Class::Active,
            crate::active::word(id, flags),
            header,
            !flags.contains(ActiveFlags::RENDEZVOUS),
        );
        // SAFETY: passed on to the caller.
        unsafe { self.engine().send_message(peer, heading, data, completion) }
    }

    /// Appends to the byte stream to `peer`. A long send completes once the peer reads it.
    ///
    /// # Safety
    /// See the [module](super#safety).
    pub unsafe fn write_stream(
        &self,
        peer: PeerId,
        data: Data,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        // SAFETY: passed on to the caller.
        unsafe { self.engine().send_message(peer, (Class::Stream, 0, &[], true), data, completion) }
    }

    /// Ends the byte stream to `peer`. Once it has read what came before, its reads succeed with no bytes.
    pub fn end_stream(
        &self,
        peer: PeerId,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        let mut engine = self.engine();
        engine.note_stream_end(peer);
        // SAFETY: there is no buffer.
        unsafe {
            engine.send_message(peer, (Class::Stream, 1, &[], true), Data::empty(), completion)
        }
    }

    /// Reads at least `least` bytes from the stream, and at least one, in multiples of `unit`. What
    /// arrived before the peer was lost can still be read. A read that is cancelled, or meets the end,
    /// after taking some bytes succeeds with those.
    ///
    /// # Safety
    /// See the [module](super#safety).
    pub unsafe fn read_stream(
        &self,
        peer: PeerId,
        mut data: Data,
        least: usize,
        unit: usize,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        let engine = &mut *self.engine();
        if let (None, Err(error)) = (engine.peers.get(peer.0).map(drop), engine.live(peer)) {
            return Err(error).into();
        }
        data.resolve(engine.device.as_ref());
        engine
            .start(data, completion, |engine, id| engine.read_stream(peer, id, least, unit.max(1)))
    }

    /// The next bytes of the stream, if some have arrived and no read waits for them. After `None`, more
    /// can only come once [`Entered::arrivals`] has changed or the peer has failed.
    pub fn take_from_stream(&self, peer: PeerId) -> ucs::Result<Option<Vec<u8>>> {
        let mut engine = self.engine();
        match engine.peers.get(peer.0) {
            Some(_) => engine.take_from_stream(peer),
            None => engine.live(peer).map(|_| None),
        }
    }

    /// Whether the stream from `peer` has bytes that no read waits for, or has ended.
    pub fn is_readable(&self, peer: PeerId) -> bool {
        self.inspect()
            .peers
            .get(peer.0)
            .and_then(|peer| peer.stream.as_ref())
            .is_some_and(|stream| stream.is_unclaimed())
    }
}
