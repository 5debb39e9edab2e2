//! Puts, gets and atomics that travel as messages.
//!
//! The target does not wait for its device, so it says when that has done an operation. A short put from host
//! memory to a device's takes its signal along, so that costs no round trip.

use std::task::Poll;

use ucs::MemoryKind;
use ucs::slab::Key;
use uct::{Sent, Signal};
use zerocopy::IntoBytes;

use super::hardware::UNDER_WAY;
use super::order::Newest;
use super::{Access, Action, Initiator};
use crate::data::{Buffer, Run};
use crate::link::Link;
use crate::memory::{Atomic, Remote, RemoteKey, Rights};
use crate::proto::eager::{self, Left};
use crate::proto::{Heading, Step};
use crate::request::{Flags, Receiving, Requests, Transfer};
use crate::select::INLINE;
use crate::wire::{Class, Kind, header};

/// The length of an atomic's prefix.
pub(super) const ATOMIC_PREFIX: usize = size_of::<[u64; 3]>();

/// An atomic's payload, which is also how a signal is carried, and its length.
pub(super) fn encode_atomic(key: &RemoteKey, address: u64, atomic: &Atomic) -> (Signal, usize) {
    let (mut bytes, fields) = ([0; _], atomic.encode());
    let (front, back) = bytes.split_at_mut(ATOMIC_PREFIX);
    front.copy_from_slice(Remote::encode_at(key.grant().pass, address).as_bytes());
    back[..size_of_val(&fields)].copy_from_slice(fields.as_bytes());
    (bytes, ATOMIC_PREFIX + size_of_val(&fields))
}

impl Initiator {
    /// The prefix with which a put of `len` bytes may go as an eager message at once, if it may.
    pub fn eager_prefix(
        &self,
        link: &Link,
        key: &RemoteKey,
        address: u64,
        len: usize,
    ) -> Option<[u64; 3]> {
        let is_by_message = key.is_settled()
            && key.mapping().is_none()
            && key.kind() == MemoryKind::Host
            && self.is_emulated(link, key);
        (is_by_message
            && self.order.open() == 0
            && key.grant().check(address, len, Rights::WRITE).is_ok())
        .then(|| Remote::encode_at(key.grant().pass, address))
    }

    pub(super) fn emulate(
        &mut self,
        link: &mut Link,
        requests: &mut Requests,
        (id, access): (Key, &Access),
        may_carry: bool,
    ) -> Step {
        let (Access { key, remote, action, .. }, len) = (access, requests[id].len());
        let is_one_run =
            |it: &mut Transfer| matches!(remote, Remote::At(_)) && it.buffer().whole().is_some();
        let is_whole = is_one_run(&mut requests[id]);
        if self.order.holds_back_message(access, is_whole.then_some(len)) {
            return Step::Wait;
        }
        // Scattered data would overtake its like by going as one frame.
        let may_be_eager = is_whole || self.order.open() == 0;
        if matches!(action, Action::Put) && may_be_eager && !requests[id].buffer().is_packed() {
            requests[id].buffer().flatten();
        }
        let (on_device, prefix) =
            (key.kind() != MemoryKind::Host, || remote.encode(key.grant().pass));
        let short = requests[id].buffer().run().filter(|run| on_device && run.len() <= INLINE);
        match (action.atomic(), action, remote, short) {
            (Some(atomic), _, &Remote::At(address), _) => {
                return self.send_atomic(link, requests, (id, access), address, atomic);
            }
            (_, Action::Get, ..) => {
                // An offer costs a round trip, which pays only if a mover may take the data.
                let is_movable = is_whole && link.paths().mover_for(key.kind()).is_some();
                let (offer, prefix) =
                    (is_movable && (!link.is_eager(&[], len) || on_device), prefix());
                let frame = header(Kind::Get, offer.into(), prefix.len(), id.to_bits());
                if !link.send_copy(frame, &[&prefix, (len as u64).as_bytes()].concat()) {
                    return Step::Wait;
                }
                requests[id]
                    .receive(if offer { Receiving::Awaiting } else { Receiving::ByChannel }, len);
                self.order.note_open(&mut requests[id], Newest::Get);
            }
            (_, _, Remote::At(_), Some(run)) => {
                return self.send_short_put(link, requests, (id, access), run, may_carry);
            }
            _ => {
                let eager = may_be_eager && !on_device;
                let heading = Heading { class: Class::Put, word: 0, prefix: prefix(), eager };
                // Data that has just been flattened may be fetched.
                let len = is_one_run(&mut requests[id]).then_some(len);
                match eager::send(link, requests, (id, &heading), false) {
                    None => return Step::Wait,
                    Some(Left::WithData) => self.order.note_write(),
                    Some(Left::AsOffer | Left::WithoutCredit) => {
                        self.order.note_open(&mut requests[id], Newest::Put { len })
                    }
                }
            }
        }
        Step::Done
    }

    fn send_atomic(
        &mut self,
        link: &mut Link,
        requests: &mut Requests,
        (id, access): (Key, &Access),
        address: u64,
        atomic: Atomic,
    ) -> Step {
        let (on_device, fetches) = (access.key.kind() != MemoryKind::Host, requests[id].len() > 0);
        // Later operations wait for a device's answer. If the caller does not, another transfer takes that.
        let stand_in = (on_device && !fetches)
            .then(|| requests.open_on(link.connection(), Buffer::heap(atomic.len())));
        let reply = stand_in.or(fetches.then_some(id));
        let is_signal = matches!(access.action, Action::Signal(_));
        let frame =
            header(Kind::Atomic, is_signal.into(), ATOMIC_PREFIX, reply.map_or(0, Key::to_bits));
        let (bytes, len) = encode_atomic(&access.key, address, &atomic);
        if link.send(frame, &bytes[..len], Run::EMPTY) == Sent::Full {
            stand_in.into_iter().for_each(|id| requests.end(id, Ok(())));
            return Step::Wait;
        }
        if let Some(reply) = reply {
            requests[reply].receive(Receiving::ByChannel, atomic.len());
            requests[reply].mark(Flags::FOR_FLUSH);
            let newest = if on_device { Newest::DeviceAtomic } else { Newest::EmulatedAtomic };
            self.order.note_open(&mut requests[reply], newest);
        } else {
            self.order.note_write();
        }
        if !fetches {
            requests[id].mark(Flags::LENT);
            requests.end(id, Ok(()));
        }
        Step::Done
    }

    fn send_short_put(
        &mut self,
        link: &mut Link,
        requests: &mut Requests,
        (id, put): (Key, &Access),
        run: Run,
        may_carry: bool,
    ) -> Step {
        let has_room = self.order.open() < UNDER_WAY;
        let (Poll::Ready(signal), true) =
            (self.signal_to_carry(link, requests, put, may_carry), has_room)
        else {
            return Step::Wait;
        };
        let prefix = put.remote.encode(put.key.grant().pass);
        let frame = header(Kind::Put, signal.is_some().into(), prefix.len(), id.to_bits());
        let mut bytes = [&prefix, signal.as_slice().as_flattened()].concat();
        run.bytes().append_to(&mut bytes);
        if !link.send_copy(frame, &bytes) {
            return Step::Wait;
        }
        link.tally().eager(run.len());
        requests[id].ask(0);
        requests[id].mark(if signal.is_some() { Flags::SIGNALS } else { Flags::empty() });
        self.order.note_open(&mut requests[id], Newest::Put { len: Some(run.len()) });
        Step::Done
    }
}
