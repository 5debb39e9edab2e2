//! Receives that wait for a message.
//!
//! The *fresh* ones, which no search has passed, are linked through their own records. They are younger than
//! every filed one.

use std::collections::BTreeMap;
use std::num::NonZeroU64;

use super::buckets::Buckets;
use super::matcher::{Envelope, MaskClass, MatchKey};
use crate::request::{Queue, Record};

#[derive(Default)]
pub struct Posted {
    fresh: Queue,
    /// The classes of the filed receives, and how many each has. Being frozen counts as one, which shuts the quick way.
    classes: Vec<(MaskClass, usize)>,
    /// The filed receives by slot, each with how many had been filed before it.
    slots: Vec<Option<(Record, u64)>>,
    free: Vec<u32>,
    filed: Buckets,
    count: u64,
    /// The filed ones that name their sender, by that and their age. It is kept only from a search by sender until
    /// none is filed, so matching seldom pays for it.
    by_sender: Option<BTreeMap<(NonZeroU64, u64), Record>>,
    /// Whether none of them may match now.
    is_frozen: bool,
}

fn sender_entry((receive, age): (Record, u64)) -> Option<((NonZeroU64, u64), Record)> {
    Some(((receive.selector().source?, age), receive))
}

impl Posted {
    /// Adds a receive, as the youngest.
    #[inline(always)]
    pub fn push(&mut self, receive: Record) {
        self.fresh.push(receive);
    }

    /// Takes out the oldest receive that accepts `envelope`.
    #[inline(always)]
    pub fn take_match(&mut self, envelope: Envelope) -> Option<Record> {
        if self.classes.is_empty() && envelope.fits(self.fresh.first()?.selector()) {
            return self.fresh.pop();
        }
        std::hint::cold_path();
        self.search(envelope)
    }

    /// Whether no receive waits.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.fresh.first().is_none() && self.classes.is_empty()
    }

    /// All of them, the filed ones in no order.
    pub fn iter(&self) -> impl Iterator<Item = Record> {
        self.slots.iter().flatten().map(|&(receive, _)| receive).chain(self.fresh.iter())
    }

    /// Takes out a receive that is here.
    pub fn remove(&mut self, receive: Record) {
        while receive.slot().is_none()
            && let Some(first) = self.fresh.pop().filter(|&first| first != receive)
        {
            self.file(first);
        }
        receive.slot().into_iter().for_each(|slot| _ = self.unfile(slot));
    }

    /// Takes them all out, oldest first.
    pub fn take_all(&mut self) -> Vec<Record> {
        let Self { fresh, slots, .. } = std::mem::take(self);
        let mut filed = Vec::from_iter(slots.into_iter().flatten());
        filed.sort_unstable_by_key(|&(_, age)| age);
        filed.iter().for_each(|(receive, _)| receive.set_slot(None));
        filed.into_iter().map(|(receive, _)| receive).chain(fresh.iter()).collect()
    }

    /// Takes out those that name `sender` and pass `test`, oldest first.
    pub fn take_from(&mut self, sender: NonZeroU64, test: impl Fn(Record) -> bool) -> Vec<Record> {
        self.file_all();
        let filed = || self.slots.iter().flatten().copied().filter_map(sender_entry).collect();
        let named =
            self.by_sender.get_or_insert_with(filed).range((sender, 0)..=(sender, u64::MAX));
        let taken = Vec::from_iter(named.map(|(_, &receive)| receive).filter(|&it| test(it)));
        taken.iter().for_each(|&receive| self.remove(receive));
        taken
    }

    /// Whether the mask of any leaves out one of these `bits`.
    pub fn any_ignores(&mut self, bits: u64) -> bool {
        self.file_all();
        self.classes.iter().any(|(class, _)| class.ignores_any(bits))
    }

    /// Has no message find a receive, or lets them again.
    pub fn set_frozen(&mut self, is_frozen: bool) {
        match (std::mem::replace(&mut self.is_frozen, is_frozen), is_frozen) {
            (false, true) => self.count_in(MaskClass::EXACT),
            (true, false) => self.count_out(MaskClass::EXACT),
            _ => {}
        }
    }

    #[inline(always)]
    pub fn is_frozen(&self) -> bool {
        self.is_frozen
    }

    fn file_all(&mut self) {
        while let Some(first) = self.fresh.pop() {
            self.file(first);
        }
    }

    #[inline(never)]
    fn search(&mut self, envelope: Envelope) -> Option<Record> {
        (!self.is_frozen).then_some(())?;
        let matches = self.classes.iter().filter_map(|(class, _)| {
            let key = class.key(envelope);
            self.filed.first(key.hash(), |slot| key.is_of(self.slots[slot as usize]))
        });
        if let Some(slot) = matches.min_by_key(|&slot| self.slots[slot as usize].map(|it| it.1)) {
            return self.unfile(slot);
        }
        loop {
            match self.fresh.pop()? {
                first if envelope.fits(first.selector()) => return Some(first),
                first => self.file(first),
            }
        }
    }

    fn file(&mut self, receive: Record) {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() as u32 - 1
        });
        let (key, class) = (MatchKey::of(receive.selector()), MaskClass::of(receive.selector()));
        self.filed.push(slot, key.hash(), |slot| key.is_of(self.slots[slot as usize]));
        self.slots[slot as usize] = Some((receive, self.count));
        self.by_sender.iter_mut().for_each(|it| it.extend(sender_entry((receive, self.count))));
        self.count += 1;
        receive.set_slot(Some(slot));
        self.count_in(class);
    }

    fn count_in(&mut self, class: MaskClass) {
        match self.classes.iter_mut().find(|(known, _)| *known == class) {
            Some((_, count)) => *count += 1,
            None => self.classes.push((class, 1)),
        }
    }

    fn unfile(&mut self, slot: u32) -> Option<Record> {
        let filed @ (receive, _) = self.slots[slot as usize].take()?;
        if let Some((by_sender, (key, _))) = self.by_sender.as_mut().zip(sender_entry(filed)) {
            by_sender.remove(&key);
        }
        receive.set_slot(None);
        self.free.push(slot);
        self.filed.remove(slot);
        self.count_out(MaskClass::of(receive.selector()));
        Some(receive)
    }

    fn count_out(&mut self, class: MaskClass) {
        let Some(place) = self.classes.iter().position(|it| it.0 == class) else { return };
        self.classes[place].1 -= 1;
        if self.classes[place].1 == 0 {
            self.classes.swap_remove(place);
            self.by_sender.take_if(|_| self.classes.is_empty());
        }
    }
}

impl MatchKey {
    #[inline(always)]
    fn is_of(self, slot: Option<(Record, u64)>) -> bool {
        slot.is_some_and(|(receive, _)| Self::of(receive.selector()) == self)
    }
}
