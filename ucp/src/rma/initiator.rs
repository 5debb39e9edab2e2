//! Starting puts, gets and atomics: by load and store where the memory is mapped, else on an adapter
//! or as messages.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::Poll;

use rustc_hash::FxHashMap;
use ucs::slab::Key;
use ucs::{Error, MemoryKind, Result};
use uct::Capabilities;
use zerocopy::IntoBytes;

use super::order::Order;
use super::{Access, Action, by_processor};
use crate::data::Buffer;
use crate::link::Link;
use crate::memory::{Exposed, Regions, RemoteKey};
use crate::proto::Step;
use crate::request::{Requests, Then};
use crate::wire::{Frame, Kind, header, malformed};

/// The starting side of one link.
#[derive(Default)]
pub struct Initiator {
    pub(super) order: Order,
    /// The operations that a mover is doing, in case it declines them.
    pub(super) in_hardware: FxHashMap<Key, Access>,
    /// How many there have been.
    pub(super) turns: u64,
    /// Stands for the link in the keys that have asked it for an exposure.
    pub(super) identity: Arc<()>,
    /// The transfer that asks for a mapping or an exposure, and the key that it asks about.
    question: Option<(Key, RemoteKey)>,
}

impl Initiator {
    #[inline(always)]
    pub fn order(&mut self) -> &mut Order {
        &mut self.order
    }

    /// Starts the operation of the transfer `id`, which is at the head of the outbox. `refusal` is the failure of an
    /// earlier one that no flush has reported yet.
    pub fn run(
        &mut self,
        link: &mut Link,
        requests: &mut Requests,
        (id, access): (Key, &Access),
        (regions, refusal): (&Regions, Option<&Error>),
    ) -> Step {
        let Access { key, remote, action, .. } = access;
        if self.find_mapping(link, requests, key, regions) == Step::Wait
            || self.order.holds_back(*action)
        {
            return Step::Wait;
        }
        let (is_signal, buffer) = (matches!(action, Action::Signal(_)), requests[id].buffer());
        let ready = buffer.ready();
        let is_at_hand =
            buffer.kind() == MemoryKind::Host && !buffer.is_packed() && ready.is_ready();
        let result = if is_signal && self.order.take_carried_signal() {
            Ok(())
        } else if let Some(refusal) = refusal.filter(|_| is_signal) {
            Err(refusal.context("a signal was withheld, as a write before it failed"))
        } else if let Poll::Ready(Err(error)) = ready {
            // A packer or a device has failed since the operation was queued.
            Err(error)
        } else if matches!(action, Action::Map) {
            if self.expose_for_mapping(link, requests, key) == Step::Wait {
                return Step::Wait;
            }
            Ok(())
        } else if key.mapping().is_none() || !is_at_hand {
            let may_carry = refusal.is_none();
            let step = self.run_in_hardware(link, requests, (id, access), may_carry);
            return step.unwrap_or_else(|| self.emulate(link, requests, (id, access), may_carry));
        } else if self.order.awaits_messages(link, requests, *action) {
            return Step::Wait;
        } else {
            by_processor(key, remote, *action, requests[id].buffer())
        };
        requests.end(id, result);
        Step::Done
    }

    /// Settles whether the key's memory is mapped, which may take a question to its owner.
    fn find_mapping(
        &mut self,
        link: &mut Link,
        requests: &mut Requests,
        key: &RemoteKey,
        regions: &Regions,
    ) -> Step {
        if key.is_settled() {
            return Step::Done;
        }
        if link.is_myself() || !link.has(Capabilities::DESCRIPTORS) {
            let own = regions.find_exactly(*key.grant()).ok().filter(|_| link.is_myself());
            key.settle(own.and_then(|region| region.descriptor().ok()));
            return Step::Done;
        }
        self.ask_about(link, requests, key, 0);
        Step::Wait
    }

    /// Sends a `Map` with this `detail`, unless one is out.
    pub(super) fn ask_about(
        &mut self,
        link: &mut Link,
        requests: &mut Requests,
        key: &RemoteKey,
        detail: u8,
    ) {
        if self.question.is_none() {
            let id = requests.open_on(link.connection(), Buffer::empty());
            requests[id].ask(0);
            requests[id].then(Then::Map);
            self.question = Some((id, key.clone()));
            link.control(header(Kind::Map, detail, 0, id.to_bits()), key.grant().as_bytes());
        }
    }

    pub fn on_mapped(
        &mut self,
        link: &mut Link,
        requests: &mut Requests,
        frame: Frame,
    ) -> Result<()> {
        let file = (frame.detail == 0).then(|| link.take_descriptor()).transpose()?;
        let (id, _) = requests.named_by(link.connection(), frame.word).ok_or_else(malformed)?;
        let (_, key) = self.question.as_ref().filter(|it| it.0 == id).ok_or_else(malformed)?;
        match file {
            Some(file) => key.settle(file),
            None => {
                let exposed = Exposed { has_atomics: frame.detail > 1, key: frame.body.to_vec() };
                key.settle_exposure(&self.identity, Some(exposed));
            }
        }
        requests.end(id, Ok(()));
        Ok(())
    }

    /// The question is over. What it has not settled will not be had.
    pub fn on_answered(&mut self, link: &mut Link) {
        if let Some((_, key)) = self.question.take() {
            key.settle(None::<OwnedFd>);
            key.settle_exposure(&self.identity, None);
            link.touch();
        }
    }
}
