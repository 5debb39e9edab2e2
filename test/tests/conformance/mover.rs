//! Moving whole messages, between every pair of the kinds of memory that a transport works on.

use ucr_test::Random;
use ucs::MemoryKind;
use uct::MAX_KEY;

use crate::eventually;
use crate::movers::{Memory, Movers, Offer};
use crate::subject::Subject;

crate::cases! {
    messages_of_any_size_and_alignment_move_exactly: Mover;
    a_part_of_an_offer_can_be_fetched: Mover;
    many_fetches_each_end_once_in_both_directions: Mover;
    a_buffer_offered_again_yields_its_new_contents: Mover;
    an_offer_can_be_released_unfetched: Mover;
    an_immediate_fetch_ends_inside_the_call: Mover, Immediate;
    a_fetch_beyond_the_offer_is_refused: Mover;
    a_key_of_the_wrong_length_yields_no_wrong_bytes: Mover;
    a_notice_that_means_nothing_is_an_error: Mover;
    a_withdrawn_buffer_is_not_mistaken_for_the_message: Mover, TwoEnds;
    nothing_writes_a_buffer_after_its_receiver_has_closed: Mover;
}

/// What a receiver's memory holds before a fetch.
const BLANK: u8 = 0xbb;

fn kinds(subject: &Subject) -> impl Iterator<Item = (MemoryKind, MemoryKind)> {
    let kinds = subject.attributes.memory;
    kinds.iter().flat_map(move |&from| kinds.iter().map(move |&to| (from, to)))
}

/// A message in the sender's memory, blank memory of the same size, and the movers between them.
struct Scene {
    /// Declared first, so that they are closed before the memory is freed.
    movers: Movers,
    bytes: Vec<u8>,
    from: Memory,
    to: Memory,
}

fn scenes(subject: &Subject, len: usize) -> impl Iterator<Item = Scene> {
    kinds(subject).map(move |(from, to)| {
        let bytes = Random::new(len as u64).bytes(len);
        let from = Memory::new(subject, from, &bytes);
        let to = Memory::new(subject, to, &vec![BLANK; len]);
        Scene { movers: Movers::new(subject), bytes, from, to }
    })
}

impl Scene {
    fn offer(&mut self) -> Offer {
        self.movers.offer(self.from.buffer)
    }

    /// Checks that the receiver's memory holds `bytes` at `start` and is blank elsewhere, and blanks it.
    #[track_caller]
    fn expect(&self, start: usize, bytes: &[u8]) {
        let mut expected = vec![BLANK; self.bytes.len()];
        let found = self.to.read();
        self.to.write(&expected);
        expected[start..][..bytes.len()].copy_from_slice(bytes);
        let kinds = (self.from.buffer.kind, self.to.buffer.kind);
        assert!(found == expected, "{} bytes at {start} are wrong for {kinds:?}", bytes.len());
    }

    /// Moves the whole message, and checks it.
    fn pass(&mut self) {
        let offer = self.offer();
        let fetch = self.movers.fetch(&offer, 0, self.to.buffer);
        self.movers.finish(fetch);
        self.movers.release(&offer);
        self.expect(0, &self.bytes);
    }

    /// Whether a fetch of `len` bytes at `offset` succeeds.
    fn attempt(&mut self, offer: &Offer, offset: usize, len: usize) -> bool {
        let fetch = self.movers.fetch(offer, offset, self.to.part(0, len));
        matches!(eventually("a fetch ends", || self.movers.outcome(fetch)), Ok(Ok(())))
    }
}

fn messages_of_any_size_and_alignment_move_exactly(subject: &Subject) {
    for len in [1, 7, 4096, 65_537, (9 << 20) + 3] {
        for mut scene in scenes(subject, len + 512) {
            for (source, target) in [(0, 0), (1, 256), (256, 3), (511, 509)] {
                let offer = scene.movers.offer(scene.from.part(source, len));
                let fetch = scene.movers.fetch(&offer, 0, scene.to.part(target, len));
                scene.movers.finish(fetch);
                scene.movers.release(&offer);
                scene.expect(target, &scene.bytes[source..][..len]);
            }
            assert!(scene.from.read() == scene.bytes, "the sender's memory was changed");
        }
    }
}

fn a_part_of_an_offer_can_be_fetched(subject: &Subject) {
    for mut scene in scenes(subject, 300_000) {
        for (offset, len) in [(0, 1), (0, 299_999), (299_999, 1), (4097, 100_000), (1, 299_999)] {
            let offer = scene.offer();
            assert!(scene.attempt(&offer, offset, len));
            scene.movers.release(&offer);
            scene.expect(0, &scene.bytes[offset..][..len]);
        }
    }
}

fn many_fetches_each_end_once_in_both_directions(subject: &Subject) {
    const LEN: usize = 1001;
    for mut scene in scenes(subject, 300 * LEN) {
        for _ in 0..2 {
            let Scene { movers, from, to, .. } = &mut scene;
            let starts = (0..300).map(|index| index * LEN);
            let offers: Vec<_> = starts.map(|at| (at, movers.offer(from.part(at, LEN)))).collect();
            let fetch = |(at, offer): &(_, Offer)| movers.fetch(offer, 0, to.part(*at, LEN));
            let fetches: Vec<_> = offers.iter().rev().map(fetch).collect();
            fetches.into_iter().for_each(|fetch| movers.finish(fetch));
            offers.iter().for_each(|(_, offer)| movers.release(offer));
            eventually("the movers come to rest", || (!movers.step()).then_some(()));
            movers.reverse();
            scene.expect(0, &scene.bytes);
        }
    }
}

fn a_buffer_offered_again_yields_its_new_contents(subject: &Subject) {
    for mut scene in [8, 200_000].into_iter().flat_map(|len| scenes(subject, len)) {
        for round in 0..5 {
            scene.bytes = Random::new(round).bytes(scene.bytes.len());
            if round % 2 == 0 {
                scene.from.write(&scene.bytes);
            } else {
                scene.from = Memory::new(subject, scene.from.buffer.kind, &scene.bytes);
            }
            scene.pass();
        }
    }
}

fn an_offer_can_be_released_unfetched(subject: &Subject) {
    for mut scene in scenes(subject, 5000) {
        for _ in 0..1000 {
            let offer = scene.offer();
            scene.movers.release(&offer);
            scene.movers.step();
        }
        scene.pass();
    }
}

fn an_immediate_fetch_ends_inside_the_call(subject: &Subject) {
    for mut scene in scenes(subject, 3 << 20) {
        let offer = scene.offer();
        let fetch = scene.movers.fetch(&offer, 0, scene.to.buffer);
        assert!(scene.movers.has_just_fetched(fetch));
        scene.expect(0, &scene.bytes);
    }
}

fn a_fetch_beyond_the_offer_is_refused(subject: &Subject) {
    for (offset, len) in [(0, 1001), (1, 1000), (1000, 1), (usize::MAX, 2)] {
        for mut scene in scenes(subject, 4096) {
            let offer = scene.movers.offer(scene.from.part(0, 1000));
            assert!(!scene.attempt(&offer, offset, len), "{len} bytes at {offset} were fetched");
        }
    }
}

/// A mover may not need all of its key, so the fetch may succeed; but then with the right bytes.
fn a_key_of_the_wrong_length_yields_no_wrong_bytes(subject: &Subject) {
    let garblings: [fn(&mut Vec<u8>); 3] =
        [Vec::clear, |key| key.truncate(key.len() / 2), |key| key.resize(MAX_KEY, 0)];
    for garble in garblings {
        for mut scene in scenes(subject, 1000) {
            let mut offer = scene.offer();
            garble(&mut offer.key);
            let len = if scene.attempt(&offer, 0, 1000) { 1000 } else { 0 };
            scene.expect(0, &scene.bytes[..len]);
        }
    }
}

fn a_notice_that_means_nothing_is_an_error(subject: &Subject) {
    for notice in [&[][..], &[0xff; 3], &[0xff; MAX_KEY]] {
        assert!(Movers::new(subject).inject(notice).is_err(), "{} bytes passed", notice.len());
    }
}

/// The fetch may fail, or wait for a sender that is gone until its own end is closed too.
fn a_withdrawn_buffer_is_not_mistaken_for_the_message(subject: &Subject) {
    for fetch_first in [false, true] {
        for mut scene in scenes(subject, 1 << 20) {
            let (offer, to) = (scene.offer(), scene.to.buffer);
            let early = fetch_first.then(|| scene.movers.fetch(&offer, 0, to));
            scene.movers.close_sender();
            scene.from.write(&vec![0x11; to.span.len]);
            let fetch = early.unwrap_or_else(|| scene.movers.fetch(&offer, 0, to));
            if let Some(Ok(Ok(()))) = (0..10_000).find_map(|_| scene.movers.outcome(fetch)) {
                scene.expect(0, &scene.bytes);
            }
        }
    }
}

fn nothing_writes_a_buffer_after_its_receiver_has_closed(subject: &Subject) {
    for steps in 0..4 {
        for mut scene in scenes(subject, 4 << 20) {
            let offer = scene.offer();
            scene.movers.fetch(&offer, 0, scene.to.buffer);
            for _ in 0..steps {
                scene.movers.step();
            }
            scene.movers.close_receiver();
            scene.to.write(&vec![BLANK; scene.bytes.len()]);
            for _ in 0..1000 {
                scene.movers.step();
            }
            scene.movers.close_sender();
            scene.expect(0, &[]);
        }
    }
}
