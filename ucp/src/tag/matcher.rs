//! Tag matching: receives that wait for a message, and messages that wait for a receive.
//!
//! Both queues yield their oldest match, at a cost that does not grow with their length. An entry
//! starts in a plain queue whose front is tried first, so traffic that arrives in order is never
//! hashed. Only an entry that a search has to pass is filed under a key, and no search of the same
//! *class* (the same mask, with or without a source) passes it again.

use std::num::NonZeroU64;

use crate::request::Selector;

/// What a message is matched by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// Its tag.
    pub tag: u64,
    /// Its sender.
    pub source: NonZeroU64,
}

impl Envelope {
    #[inline(always)]
    pub(super) fn fits(self, wanted: Selector) -> bool {
        (wanted.tag ^ self.tag) & wanted.mask == 0
            && wanted.source.is_none_or(|it| it == self.source)
    }
}

/// The part of an envelope that a selector looks at.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct MaskClass {
    mask: u64,
    has_source: bool,
}

impl MaskClass {
    pub(super) const EXACT: Self = Self { mask: u64::MAX, has_source: true };

    #[inline(always)]
    pub(super) fn of(wanted: Selector) -> Self {
        Self { mask: wanted.mask, has_source: wanted.source.is_some() }
    }

    pub(super) fn ignores_any(self, bits: u64) -> bool {
        !self.mask & bits != 0
    }

    /// The key of the selectors of this class that accept `envelope`.
    #[inline(always)]
    pub(super) fn key(self, envelope: Envelope) -> MatchKey {
        let source = self.has_source.then_some(envelope.source);
        MatchKey::of(Selector { tag: envelope.tag, mask: self.mask, source })
    }
}

/// The bits of a tag that a mask selects, and a sender or none.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct MatchKey {
    tag: u64,
    mask: u64,
    source: Option<NonZeroU64>,
}

impl MatchKey {
    #[inline(always)]
    pub(super) fn of(Selector { tag, mask, source }: Selector) -> Self {
        Self { tag: tag & mask, mask, source }
    }

    /// A product carries differences only upwards, and MPI's tags differ in their top bits. Folding
    /// a full product brings them down.
    #[inline(always)]
    pub(super) fn hash(self) -> u32 {
        let fold = |word: u64| {
            let product = u128::from(word) * 0x9e37_79b9_7f4a_7c15;
            product as u64 ^ (product >> 64) as u64
        };
        fold(fold(self.tag) ^ self.mask ^ self.source.map_or(0, NonZeroU64::get)) as u32
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::{Posted, Unexpected};
    use super::*;
    use crate::data::Run;
    use crate::request::{Pool, Record};

    /// Few tags and sources, so that matches are common, and more classes than there are indexes.
    fn steps() -> impl Strategy<Value = Vec<(u8, Selector, Envelope, usize)>> {
        let spread = |bits: u64| (bits & 3) << 62 | bits >> 2;
        let mask = prop_oneof![Just(!0), (0..16u64).prop_map(spread)];
        let step = (0..8u8, 0..16u64, mask, 0..3u64, 1..3u64, 0..400usize);
        let step = step.prop_map(move |(action, tag, mask, wanted, source, pick)| {
            let (tag, source) = (spread(tag), NonZeroU64::new(source).unwrap());
            let selector = Selector { tag, mask, source: NonZeroU64::new(wanted) };
            (action, selector, Envelope { tag, source }, pick)
        });
        vec(step, 0..1500)
    }

    fn take_first<T>(model: &mut Vec<T>, test: impl FnMut(&T) -> bool) -> Option<T> {
        model.iter().position(test).map(|place| model.remove(place))
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 48,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn posted_receives_behave_as_a_plain_list(steps in steps(), pushes in 2..5u8) {
            let (pool, mut queue, mut model) = (Pool::new(), Posted::default(), Vec::new());
            for (action, selector, envelope, pick) in steps {
                if action < pushes {
                    let receive = pool.take();
                    receive.post(selector, None, Run::EMPTY);
                    model.push(receive);
                    queue.push(receive);
                } else if action < 7 {
                    let expected = take_first(&mut model, |it| envelope.fits(it.selector()));
                    prop_assert_eq!(queue.take_match(envelope), expected);
                } else if pick % 16 == 0 {
                    let is_picked = |it: Record| it.selector().tag != selector.tag;
                    let is_taken = |it: &mut Record| it.selector().source == Some(envelope.source) && is_picked(*it);
                    let expected = Vec::from_iter(model.extract_if(.., is_taken));
                    prop_assert_eq!(queue.take_from(envelope.source, is_picked), expected);
                } else if let Some(place) = model.len().checked_sub(1 + pick % 20) {
                    queue.remove(model.remove(place));
                }
                prop_assert_eq!(queue.is_empty(), model.is_empty());
            }
            prop_assert_eq!(queue.take_all(), model);
        }

        #[test]
        fn unexpected_messages_behave_as_a_plain_list(steps in steps(), pushes in 2..5u8) {
            let (mut queue, mut model) = (Unexpected::default(), Vec::new());
            for (id, (action, selector, envelope, pick)) in steps.into_iter().enumerate() {
                let accepted = |entry: &(Envelope, usize)| entry.0.fits(selector);
                if action < pushes {
                    model.push((envelope, id));
                    queue.push(envelope, id);
                } else if action < 6 {
                    prop_assert_eq!(queue.take_match(selector), take_first(&mut model, accepted));
                } else if action == 6 {
                    let seen = queue.peek(selector).map(|(envelope, id)| (envelope, *id));
                    prop_assert_eq!(seen, model.iter().copied().find(accepted));
                } else {
                    let wanted = id.saturating_sub(pick % 40);
                    let expected = take_first(&mut model, |entry| entry.1 == wanted);
                    let removed = queue.remove_named([0, wanted as u64], |&id| Some([0, id as u64]));
                    prop_assert_eq!(removed, expected.map(|entry| entry.1));
                }
                prop_assert_eq!(queue.peek(Selector { tag: 0, mask: 0, source: None }).is_none(), model.is_empty());
            }
        }
    }

    /// It would take minutes if each sender's search passed the others' receives.
    #[test]
    fn each_of_many_senders_has_its_receive_taken_out() {
        let (pool, mut queue) = (Pool::new(), Posted::default());
        let post = |sender| {
            let receive = pool.take();
            receive.post(Selector { tag: 0, mask: 0, source: Some(sender) }, None, Run::EMPTY);
            queue.push(receive);
            (sender, receive)
        };
        let all = Vec::from_iter((1..200_000).flat_map(NonZeroU64::new).map(post));
        let start = std::time::Instant::now();
        for (sender, receive) in all.into_iter().rev() {
            assert_eq!(queue.take_from(sender, |_| true), [receive]);
            assert!(start.elapsed().as_secs() < 60, "it hangs");
        }
    }

    #[test]
    fn tags_spread_over_the_table_whichever_bits_they_differ_in() {
        for shift in 0..=52 {
            let key =
                |tag: u64| MatchKey::of(Selector { tag: tag << shift, mask: !0, source: None });
            let hashes = (0..4096).map(|tag| key(tag).hash());
            let places: rustc_hash::FxHashSet<_> = hashes.map(|hash| hash % 8192).collect();
            assert!(places.len() > 2048, "{} places at shift {shift}", places.len());
        }
    }
}
