//! Asking a peer for the descriptors of its blocks, a few at a time, and the jobs that wait for them.

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};

/// The most descriptors asked for at once. Far more would not fit in the socket that carries them.
const MOST_ASKED: usize = 64;

pub struct Descriptors<J> {
    /// Each block that is wanted, with the jobs that need it next.
    wanted: FxHashMap<u64, Vec<J>>,
    /// Each of those blocks is in one of these two.
    unasked: VecDeque<u64>,
    asked: FxHashSet<u64>,
}

impl<J> Descriptors<J> {
    pub fn new() -> Self {
        let (wanted, unasked, asked) = Default::default();
        Self { wanted, unasked, asked }
    }

    /// Notes that a block is wanted, and gives the jobs that wait for it.
    pub fn want(&mut self, block: u64) -> &mut Vec<J> {
        self.wanted.entry(block).or_insert_with(|| {
            self.unasked.push_back(block);
            Vec::new()
        })
    }

    /// A block to ask for now.
    pub fn next_to_ask(&mut self) -> Option<u64> {
        let has_room = self.asked.len() < MOST_ASKED;
        let block = has_room.then(|| self.unasked.pop_front())??;
        self.asked.insert(block);
        Some(block)
    }

    /// The jobs that waited for a block about which the peer has answered.
    pub fn answered(&mut self, block: u64) -> Vec<J> {
        self.asked.take(&block).and_then(|it| self.wanted.remove(&it)).unwrap_or_default()
    }

    pub fn retain_jobs(&mut self, keep: impl Fn(&J) -> bool) {
        self.wanted.values_mut().for_each(|jobs| jobs.retain(&keep));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_wakes_only_its_own_jobs_and_makes_room_for_one_question() {
        let mut descriptors = Descriptors::new();
        (0..200).for_each(|job| descriptors.want(job % 100).push(job));
        assert!(std::iter::from_fn(|| descriptors.next_to_ask()).eq(0..64));
        assert!(descriptors.answered(99).is_empty(), "it was not asked for");
        assert_eq!(descriptors.answered(7), [7, 107]);
        assert!(std::iter::from_fn(|| descriptors.next_to_ask()).eq([64]));
    }
}
