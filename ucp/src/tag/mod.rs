//! Tagged messages, matched in MPI's order: a receive takes the oldest message that fits it, and a
//! message goes to the oldest receive that it fits.

mod buckets;
mod lists;
mod matcher;
mod posted;
mod unexpected;

use std::num::NonZeroU64;

use ucs::Result;
use ucs::slab::Key;

pub use self::matcher::Envelope;
use self::posted::Posted;
use self::unexpected::Unexpected;
use crate::data::Bytes;
use crate::link::{Link, cost};
use crate::proto::eager::{self, Eager};
use crate::proto::{Message, Origin};
use crate::request::{Record, Requests, Selector};
use crate::snapshot::TagLayout;
use crate::stamp::Stamp;
use crate::wire::Class;

/// What became of an eager message.
pub enum Arrival {
    /// It has filled a receive while others wait.
    Taken,
    /// It has filled the last receive.
    Last,
    /// No receive wanted it.
    Kept,
    /// A transfer has it.
    InTransfer,
}

/// How many kept messages [`Tags::kept_since`] remembers.
const RECENT: usize = 32;

/// The last probe that found nothing.
#[derive(Default)]
struct MissedProbe {
    /// What it looked for, until that is found, and since when.
    open: Option<(Selector, Stamp)>,
    latest: Stamp,
}

impl MissedProbe {
    #[inline(always)]
    fn note(&mut self, wanted: Selector, was_found: bool) {
        let is_repeated = self.open.is_some_and(|it| it.0 == wanted);
        if !was_found {
            self.latest = Stamp::now();
        }
        match (was_found, is_repeated) {
            (true, true) => self.open = None,
            (false, false) => self.open = Some((wanted, self.latest)),
            _ => {}
        }
    }
}

/// A worker's two queues.
#[derive(Default)]
pub struct Tags {
    posted: Posted,
    /// Each with the time at which it came.
    unexpected: Unexpected<(Message, Stamp)>,
    /// How many messages have been kept.
    kept: u64,
    /// The tags and senders of the last few, each at its count.
    recent: [(u64, u64); RECENT],
    missed: MissedProbe,
    layout: Option<TagLayout>,
    /// While a receive waits whose mask leaves out any of these bits, only the owner matches.
    owners_wildcards: u64,
    /// What has come meanwhile, for the owner's next round. No receive or probe sees it before, and all that
    /// follows joins it.
    postponed: Unexpected<(Message, Stamp)>,
    /// How many [`Tags::hold`]s are open.
    holds: u32,
}

impl Tags {
    /// Takes the first or only piece of an eager message.
    #[inline(always)]
    pub fn on_eager(
        &mut self,
        (link, eager): (&mut Link, &mut Eager),
        requests: &mut Requests,
        tag: u64,
        (first, more): (Bytes, usize),
    ) -> Result<Arrival> {
        link.admit(cost(Class::Tag, first.len() + more))?;
        let envelope = Envelope { tag, source: link.peer().name };
        let receive = self.posted.take_match(envelope);
        if let (Some(receive), 0) = (receive, more)
            && let Some(room) = receive.room_for(first.len())
        {
            room.fill(first);
            return Ok(self.complete(requests, receive, envelope, first.len()));
        }
        std::hint::cold_path();
        self.divert((link, eager), requests, (tag, receive), first, more)
    }

    /// Ends a receive whose buffer has the whole message.
    #[inline(always)]
    fn complete(
        &self,
        requests: &mut Requests,
        receive: Record,
        of: Envelope,
        len: usize,
    ) -> Arrival {
        receive.set_filled(of.tag, of.source.get(), len);
        requests.due().push(receive);
        if self.posted.is_empty() { Arrival::Last } else { Arrival::Taken }
    }

    /// Keeps a message that found no receive, or takes one that comes in pieces or needs a transfer.
    #[cold]
    #[inline(never)]
    fn divert(
        &mut self,
        (link, eager): (&mut Link, &mut Eager),
        requests: &mut Requests,
        (tag, receive): (u64, Option<Record>),
        first: Bytes,
        more: usize,
    ) -> Result<Arrival> {
        let (envelope, len) = (Envelope { tag, source: link.peer().name }, first.len() + more);
        let Some(receive) = receive else {
            let kept = eager.keep(link, requests, (Class::Tag, tag, [][..].into()), (first, more));
            let Some(message) = kept else { return Ok(Arrival::InTransfer) };
            self.keep(envelope, message);
            return Ok(Arrival::Kept);
        };
        // A transfer would take longer than the next piece does to come through memory.
        let (done, rest, result) = match receive.room_for(len).filter(|_| link.is_quickest()) {
            Some(room) => match eager::gather(link, room, first) {
                (done, Ok(())) if done == len => {
                    return Ok(self.complete(requests, receive, envelope, len));
                }
                (done, result) => (done, [][..].into(), result),
            },
            None => (0, first, Ok(())),
        };
        let id = matched(requests, receive, envelope);
        requests.expect(id, link.connection(), len);
        requests[id].advance(done);
        eager.take(link, requests, Some(id), (rest, len - done - rest.len()));
        result.map(|()| Arrival::InTransfer)
    }

    /// Takes an offer, or a message that has been assembled.
    pub fn on_message(
        &mut self,
        origin: &mut Origin,
        requests: &mut Requests,
        envelope: Envelope,
        message: Message,
    ) {
        match self.posted.take_match(envelope) {
            Some(receive) => {
                let id = matched(requests, receive, envelope);
                origin.accept(requests, id, message);
            }
            None => self.keep(envelope, message),
        }
    }

    #[inline(always)]
    fn keep(&mut self, envelope: Envelope, message: Message) {
        if self.posted.is_frozen() {
            std::hint::cold_path();
            return self.postponed.push(envelope, (message, Stamp::now()));
        }
        self.unexpected.push(envelope, (message, Stamp::now()));
        self.recent[self.kept as usize % RECENT] = (envelope.tag, envelope.source.get());
        self.kept += 1;
    }

    pub fn leave_wildcards_to_owner(&mut self, bits: u64) {
        self.owners_wildcards = bits;
    }

    /// Frames are about to be read outside the owner's progress call.
    pub fn hold(&mut self) {
        self.holds += 1;
        let bits = self.owners_wildcards;
        if bits != 0 && (!self.postponed.is_empty() || self.posted.any_ignores(bits)) {
            self.posted.set_frozen(true);
        }
    }

    /// That is over. Returns whether messages wait for the owner.
    pub fn release(&mut self) -> bool {
        self.holds -= 1;
        if self.holds == 0 && self.postponed.is_empty() {
            self.posted.set_frozen(false);
        }
        !self.postponed.is_empty()
    }

    /// The oldest of those, which can be matched at once, unless a hold is open.
    pub fn take_postponed(&mut self) -> Option<(Envelope, Message)> {
        (self.holds == 0).then(|| self.posted.set_frozen(false))?;
        let any = Selector { tag: 0, mask: 0, source: None };
        self.postponed.take_match(any).map(|(envelope, (message, _))| (envelope, message))
    }

    pub fn kept(&self) -> u64 {
        self.kept
    }

    /// The tags and senders of those since there were `before`, and perhaps others, unless they are many.
    pub fn kept_since(&self, before: u64) -> Option<impl Iterator<Item = (u64, u64)> + use<>> {
        let recent = self.recent;
        (self.kept.wrapping_sub(before) <= RECENT as u64)
            .then(|| (before..self.kept).map(move |count| recent[count as usize % RECENT]))
    }

    /// Whether any message waits for a receive.
    #[inline(always)]
    pub fn has_messages(&self) -> bool {
        !self.unexpected.is_empty()
    }

    /// The oldest waiting message that is `wanted`.
    #[inline(always)]
    pub fn peek(&mut self, wanted: Selector) -> Option<(Envelope, &Message)> {
        let found = self.unexpected.peek(wanted);
        self.missed.note(wanted, found.is_some());
        found.map(|(envelope, (message, _))| (envelope, message))
    }

    /// As [`Tags::peek`], and takes the message.
    #[inline(always)]
    pub fn claim(&mut self, wanted: Selector) -> Option<(Envelope, Message)> {
        let found = self.take(wanted);
        self.missed.note(wanted, found.is_some());
        found
    }

    /// Whether a receive or a probe has yet to find its message.
    pub fn is_looking(&self) -> bool {
        !self.posted.is_empty() || self.missed.open.is_some()
    }

    /// More messages are about to come, so whoever still probes will do so again.
    pub fn forget_probe(&mut self) {
        self.missed.open = None;
    }

    #[inline(always)]
    pub fn take(&mut self, wanted: Selector) -> Option<(Envelope, Message)> {
        self.unexpected.take_match(wanted).map(|(envelope, (message, _))| (envelope, message))
    }

    /// Takes out the offer of the peer's transfer `send`, if it is waiting.
    pub fn withdraw(&mut self, connection: Key, send: u64) -> Option<Message> {
        let mut queues = [&mut self.unexpected, &mut self.postponed].into_iter();
        queues.find_map(|it| it.remove_named([connection.to_bits(), send], name_of)).map(|it| it.0)
    }

    /// Takes the data of the peer's transfer `send` in place of its offer, if that still waits.
    pub fn on_late(&mut self, origin: &mut Origin, send: u64, mut data: Message) {
        let name = [data.connection().to_bits(), send];
        let mut queues = [&mut self.unexpected, &mut self.postponed].into_iter();
        if data.bytes().is_some()
            && let Some((offer, _)) = queues.find_map(|it| it.replace_named(name, name_of))
        {
            std::mem::swap(offer, &mut data);
            self.kept += 1;
        }
        origin.dismiss(data, None);
    }

    /// Has a receive wait that no waiting message fits.
    #[inline(always)]
    pub fn post(&mut self, receive: Record) {
        self.posted.push(receive);
    }

    /// Takes a posted receive out, and returns its transfer.
    pub fn unpost(&mut self, requests: &mut Requests, receive: Record) -> Key {
        self.posted.remove(receive);
        requests.unpost(receive)
    }

    pub fn layout(&self) -> Option<TagLayout> {
        self.layout
    }

    pub fn set_layout(&mut self, layout: TagLayout) {
        self.layout = Some(layout);
    }

    /// The posted receives.
    pub fn receives(&self) -> impl Iterator<Item = Record> {
        self.posted.iter()
    }

    /// What a probe has yet to find, and since when. Whoever still wants it repeats the probe, unless it `may_sleep`.
    pub fn open_probe(&self, may_sleep: bool) -> Option<(Selector, Stamp)> {
        self.missed.open.filter(|_| may_sleep || self.missed.latest.age() < 1.0)
    }

    /// The waiting messages, oldest first, each with its length and the time at which it came.
    pub fn messages(&self) -> impl Iterator<Item = (Envelope, usize, Stamp)> {
        let all = self.unexpected.iter().chain(self.postponed.iter());
        all.map(|(envelope, (message, since))| (*envelope, message.len(), *since))
    }

    /// Takes out all receives.
    pub fn take_posted(&mut self) -> Vec<Record> {
        self.posted.take_all()
    }

    /// Takes out those that name `sender`, through one `endpoint` or any.
    pub fn take_posted_for(&mut self, sender: NonZeroU64, endpoint: Option<u32>) -> Vec<Record> {
        self.posted.take_from(sender, |receive| endpoint.is_none_or(|it| it == receive.endpoint()))
    }
}

fn name_of((message, _): &(Message, Stamp)) -> Option<[u64; 2]> {
    Some([message.connection().to_bits(), message.offer()?])
}

fn matched(requests: &mut Requests, receive: Record, Envelope { tag, source }: Envelope) -> Key {
    let id = requests.unpost(receive);
    requests[id].set_envelope(tag, source.get());
    id
}
