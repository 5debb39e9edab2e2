//! Tagged messages and active messages, and the one way in which any message is sent.

use std::num::NonZeroU64;

use ucs::{Error, Result, error};
use uct::Sent;

use super::requests::take_turn;
use super::{
    ActiveFlags, Completion, Data, EndpointId, Entered, Handler, MAX_HEADER, Message, Outcome,
    Started,
};
use crate::active::Delivery;
use crate::connection::{Connection, Job};
use crate::data::{Buffer, Run};
use crate::proto::{self, Heading};
use crate::reactor::Reactor;
use crate::request::{Selector, truncated};
use crate::tag::Envelope;
use crate::wire::Class;
use crate::worker::Engine;

/// Which tagged messages a receive or a probe accepts.
#[derive(Clone, Copy, Debug)]
pub struct Match {
    /// The wanted tag.
    pub tag: u64,
    /// The bits of the tag that count.
    pub mask: u64,
    /// An endpoint to the one worker whose messages count. A receive then fails if that peer does.
    pub peer: Option<EndpointId>,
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
    fn new(envelope: Envelope, message: &proto::Message) -> Self {
        Self { tag: envelope.tag, len: message.len(), source: envelope.source.get() }
    }
}

/// Sends a message with no request, if nothing is in its way. `Full` means that nothing happened.
#[inline(always)]
pub(super) fn send_at_once(
    (connection, reactor): (Option<&mut Connection>, &mut Reactor),
    (class, word, prefix): (Class, u64, &[u8]),
    run: Run,
) -> Sent {
    match connection.and_then(Connection::link) {
        Some(link) if link.is_open_for(class, prefix, run.len()) => {
            let sent = link.send_eager(class, word, prefix, run);
            link.leave_flush(reactor);
            sent
        }
        _ => Sent::Full,
    }
}

/// Gives a request to a message whose frame the channel holds.
#[inline(never)]
pub(super) fn await_leaving(
    engine: &mut Engine,
    peer: EndpointId,
    buffer: Buffer,
    completion: impl FnOnce() -> Option<Completion>,
) -> Started {
    engine.start_on(peer, buffer, completion, |connection, parts, id| {
        connection.await_leaving(id, parts)
    })
}

/// Sends a message that could not go at once as it was.
#[inline(never)]
fn send_slowly(
    engine: &mut Engine,
    peer: EndpointId,
    (class, word, prefix, eager): (Class, u64, &[u8], bool),
    mut buffer: Buffer,
    completion: impl FnOnce() -> Option<Completion>,
) -> Started {
    let key = peer.connection();
    if eager {
        buffer.flatten();
    }
    // Its link may only have been quiet, or its buffer may only have needed a look.
    if let Some(run) = eager.then(|| buffer.run()).flatten()
        && let Some(connection) = engine.connections.get(key)
        && let Some(link) = connection.link().filter(|link| link.is_eager(prefix, run.len()))
    {
        link.wake();
        connection.settle(&mut engine.parts);
        match send_at_once(
            (Some(connection), &mut engine.parts.reactor),
            (class, word, prefix),
            run,
        ) {
            Sent::Left => return Ok(()).into(),
            Sent::Held(_) => return await_leaving(engine, peer, buffer, completion),
            Sent::Full => {}
        }
    }
    let heading = Heading { class, word, prefix: prefix.to_vec(), eager };
    let mut completion = Some(completion);
    let started = engine.start_on(
        peer,
        buffer,
        || completion.take()?(),
        |connection, parts, id| connection.submit(Job::Send(id, heading), parts),
    );
    // A synchronous send to the worker itself must not be over before its receive is told.
    let requests = &mut engine.parts.requests;
    let must_wait = !eager && !requests.due().is_empty();
    if must_wait { take_turn(requests, started, completion) } else { started }
}

/// Receives a message that was kept. It needs no transfer if it is here and `buffer` needs no care.
#[inline(always)]
fn receive_kept(
    engine: &mut Engine,
    (Probed { tag, source, .. }, mut message): (Probed, proto::Message),
    buffer: Buffer,
    completion: impl FnOnce() -> Option<Completion>,
) -> Started {
    let key = message.connection();
    if let Some((bytes, run)) = message.bytes().zip(buffer.plain()) {
        let len = run.fill(bytes.into());
        let result = if len == bytes.len() { Ok(()) } else { Err(truncated(bytes.len(), len)) };
        engine.with_origin(key, |origin, _| origin.release(&mut message));
        return Started::Done(Outcome { result, tag, len, source });
    }
    engine.start(buffer, completion, |engine, id| {
        engine.parts.requests[id].set_envelope(tag, source);
        engine.with_origin(key, |origin, requests| origin.accept(requests, id, message));
    })
}

/// Receives the oldest waiting message that is `wanted`, or else posts the receive.
#[inline(never)]
fn receive_or_post(
    engine: &mut Engine,
    wanted: Match,
    buffer: Buffer,
    completion: impl FnOnce() -> Option<Completion>,
) -> Started {
    let selector = wanted.selector(engine);
    match engine.parts.tags.take(selector) {
        Some((envelope, message)) => {
            receive_kept(engine, (Probed::new(envelope, &message), message), buffer, completion)
        }
        None => post(engine, wanted, buffer, completion),
    }
}

/// Has a receive wait that no waiting message fits.
#[inline(always)]
fn post(
    engine: &mut Engine,
    wanted: Match,
    buffer: Buffer,
    completion: impl FnOnce() -> Option<Completion>,
) -> Started {
    #[cold]
    fn connect(engine: &mut Engine, peer: EndpointId) -> Result<()> {
        engine.on(peer.connection(), |connection, parts| connection.connect(parts));
        engine.live(peer).map(|connection| _ = connection.await_message())
    }
    if let Some(peer) = wanted.peer
        && !engine.connections.get(peer.connection()).is_some_and(Connection::await_message)
        && let Err(error) = connect(engine, peer)
    {
        return Err(error).into();
    }
    let wanted = (wanted.selector(engine), wanted.peer.map(EndpointId::number));
    let is_plain = buffer.plain().is_some();
    let receive = engine.parts.requests.open_receive(wanted, buffer, completion());
    engine.parts.tags.post(receive);
    if !is_plain {
        engine.settle();
    }
    Started::Pending(receive.id())
}

impl Match {
    #[inline(always)]
    pub(crate) fn selector(self, engine: &mut Engine) -> Selector {
        let mut name =
            |peer: EndpointId| engine.connections.get(peer.connection()).map(|it| it.name());
        Selector {
            tag: self.tag,
            mask: self.mask,
            source: self.peer.map(|peer| name(peer).unwrap_or(NonZeroU64::MAX)),
        }
    }
}

impl Entered<'_> {
    /// The buffer of an operation, unless that must be put off.
    ///
    /// # Safety
    /// See the [module](super#safety).
    #[inline(always)]
    pub(super) unsafe fn buffer(&self, engine: &Engine, data: Data) -> Option<Buffer> {
        let devices = engine.parts.resources.devices();
        match self.is_hasty() {
            // SAFETY: passed on to the caller.
            true => unsafe { Buffer::if_plain(data, devices) }.filter(|_| !self.is_put_off()),
            // SAFETY: as above.
            false => Some(unsafe { Buffer::new(data, devices) }),
        }
    }

    /// # Safety
    /// See the [module](super#safety).
    #[inline(always)]
    pub(super) unsafe fn send_message(
        &self,
        peer: EndpointId,
        (class, word, prefix, eager): (Class, u64, &[u8], bool),
        data: Data,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        let engine = &mut *self.engine();
        // SAFETY: passed on to the caller.
        let Some(buffer) = (unsafe { self.buffer(engine, data) }) else { return self.put_off() };
        let mut connection = engine.connections.get(peer.connection());
        if self.is_hasty()
            && !connection.as_mut().and_then(|it| it.link()).is_some_and(|it| it.is_quickest())
        {
            return self.put_off();
        }
        let sent = match buffer.plain() {
            Some(run) if eager => {
                send_at_once((connection, &mut engine.parts.reactor), (class, word, prefix), run)
            }
            _ => Sent::Full,
        };
        match sent {
            Sent::Left => Ok(()).into(),
            Sent::Held(_) if self.is_hasty() => {
                unreachable!("the quickest channel copies every frame")
            }
            Sent::Held(_) => await_leaving(engine, peer, buffer, completion),
            Sent::Full if self.is_hasty() => self.put_off(),
            Sent::Full => {
                send_slowly(engine, peer, (class, word, prefix, eager), buffer, completion)
            }
        }
    }

    /// Sends a tagged message. With `synchronous` it completes only once a receive has matched it.
    ///
    /// # Safety
    /// See the [module](super#safety).
    #[inline(always)]
    pub unsafe fn send(
        &self,
        peer: EndpointId,
        tag: u64,
        data: Data,
        synchronous: bool,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        // SAFETY: passed on to the caller.
        unsafe { self.send_message(peer, (Class::Tag, tag, &[], !synchronous), data, completion) }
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
        data: Data,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        let engine = &mut *self.engine();
        // SAFETY: passed on to the caller.
        let Some(buffer) = (unsafe { self.buffer(engine, data) }) else { return self.put_off() };
        match engine.parts.tags.has_messages() {
            true if self.is_hasty() => self.put_off(),
            true => receive_or_post(engine, wanted, buffer, completion),
            false => post(engine, wanted, buffer, completion),
        }
    }

    /// While a receive waits whose mask leaves out any of these `bits`, messages are matched only in progress calls,
    /// and not by the service thread or a send. So cancelling such a receive succeeds unless a progress call has matched it.
    /// A receive that names its peer then fails if that leaves before the next such call, even if its message has come.
    pub fn leave_wildcards_to_owner(&self, bits: u64) {
        self.inspect().parts.tags.leave_wildcards_to_owner(bits);
    }

    /// The oldest tagged message that matches and has not been received. This makes no progress.
    #[inline(always)]
    pub fn probe(&self, wanted: Match) -> Option<Probed> {
        let engine = &mut *self.inspect();
        let selector = wanted.selector(engine);
        engine.parts.tags.peek(selector).map(|(envelope, message)| Probed::new(envelope, message))
    }

    /// As [`Entered::probe`], and takes the message, which counts as a match.
    #[inline(always)]
    pub fn claim(&self, wanted: Match) -> Option<(Probed, Message)> {
        let engine = &mut *self.inspect();
        let selector = wanted.selector(engine);
        let (envelope, message) = engine.parts.tags.claim(selector)?;
        Some((Probed::new(envelope, &message), Message::new(self.worker_id(), message)))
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
        data: Data,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        let (engine, probed) =
            (&mut *self.engine(), probed.unwrap_or(Probed { tag: 0, len: 0, source: 0 }));
        // SAFETY: passed on to the caller.
        let buffer = unsafe { Buffer::new(data, engine.parts.resources.devices()) };
        match message.give_back(self.worker_id()) {
            Ok(message) => receive_kept(engine, (probed, message), buffer, completion),
            Err(error) => Err(error).into(),
        }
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
        let message = Message::new(self.worker_id(), proto::Message::of(bytes));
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
        let message = message.give_back(self.worker_id()).unwrap_or_else(|error| panic!("{error}"));
        self.engine()
            .with_origin(message.connection(), |origin, _| origin.dismiss(message, failure));
    }

    /// Sets or removes the handler for the active messages with `id`, and returns the old one. One that
    /// takes them `whole` always gets their data. A message with no handler is dropped with a warning.
    pub fn set_handler(&self, id: u16, handler: Option<Handler>, whole: bool) -> Option<Handler> {
        let delivery = if whole { Delivery::Whole } else { Delivery::AsSent };
        self.inspect().parts.actives.set_handler(id, handler.map(|handler| (handler, delivery)))
    }

    /// Sends an active message. The header, of at most [`MAX_HEADER`] bytes, is copied.
    ///
    /// # Safety
    /// See the [module](super#safety).
    #[inline(always)]
    pub unsafe fn send_active(
        &self,
        peer: EndpointId,
        id: u16,
        flags: ActiveFlags,
        header: &[u8],
        data: Data,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        #[cold]
        fn too_long(len: usize) -> Error {
            error!(InvalidInput, "a header of {len} bytes is longer than {MAX_HEADER}")
        }
        if header.len() > MAX_HEADER {
            return Err(too_long(header.len())).into();
        }
        let (word, eager) =
            (crate::active::word(id, flags, peer), !flags.contains(ActiveFlags::RENDEZVOUS));
        // SAFETY: passed on to the caller.
        unsafe { self.send_message(peer, (Class::Active, word, header, eager), data, completion) }
    }
}
