//! Two exchanges on a virtual clock, joined by a seeded network that loses, repeats and reorders.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::*;

const ROOM: usize = 100;
const LONGEST: usize = 1000;

#[derive(Clone, Copy, Debug, Default)]
struct Faults {
    /// How many datagrams of a hundred are lost, and how many come twice.
    loss: u64,
    repeats: u64,
    /// The most microseconds by which one is late.
    jitter: u64,
    /// The most that a switch holds for one end, if it drops the rest.
    queue: Option<usize>,
}

struct World {
    ends: [Exchange; 2],
    /// By when they arrive, and the order of their sending.
    travelling: BTreeMap<(Instant, u64), (usize, SegmentHeader, Vec<u8>)>,
    now: Instant,
    faults: Faults,
    dice: DefaultHasher,
    sent: [Vec<Vec<u8>>; 2],
    received: [Vec<Vec<u8>>; 2],
    datagrams: u64,
    repeats: u64,
}

impl World {
    fn new(seed: u64, faults: Faults) -> Self {
        let mut dice = DefaultHasher::new();
        seed.hash(&mut dice);
        // Half of the runs pass the point at which the numbers wrap.
        let first = (seed % 2) * (u64::from(u32::MAX) - 100);
        let ends = [(); 2].map(|()| Exchange { first, missing: first, ..Exchange::new(LONGEST) });
        let (travelling, sent, received, datagrams, repeats) = Default::default();
        let now = Instant::now();
        Self { ends, travelling, now, faults, dice, sent, received, datagrams, repeats }
    }

    fn below(&mut self, limit: u64) -> u64 {
        limit.hash(&mut self.dice);
        self.dice.finish() % limit
    }

    fn send(&mut self, from: usize, len: usize) {
        let start = self.below(251) as usize;
        let packet = Vec::from_iter((start..start + len).map(|it| (it % 251) as u8));
        self.sent[from].push(packet.clone());
        self.ends[from].send(packet, ROOM, self.now);
        self.transmit(from);
    }

    fn transmit(&mut self, from: usize) {
        while let Some(Datagram { label, bytes, is_repeat }) = self.ends[from].next_datagram() {
            let (bytes, Faults { loss, repeats, jitter, queue }) = (bytes.to_vec(), self.faults);
            self.repeats += u64::from(is_repeat);
            for _ in 0..1 + u64::from(self.below(100) < repeats) {
                self.datagrams += 1;
                let queued = || self.travelling.values().filter(|it| it.0 != from).count();
                if queue.is_none_or(|most| queued() < most) && self.below(100) >= loss {
                    let time = self.now + Duration::from_micros(5 + self.below(jitter + 1));
                    self.travelling
                        .insert((time, self.datagrams), (1 - from, label, bytes.clone()));
                }
            }
        }
    }

    /// Goes on to the next arrival or deadline, and returns whether there was one.
    fn step(&mut self) -> bool {
        let arrival = self.travelling.first_key_value().map(|((time, _), _)| *time);
        let deadlines = self.ends.iter().filter_map(Exchange::deadline);
        let Some(now) = deadlines.chain(arrival).min() else { return false };
        self.now = now;
        if arrival == Some(now) {
            let (_, (to, label, bytes)) = self.travelling.pop_first().unwrap();
            self.ends[to].on_datagram(label, &bytes, now).unwrap();
            self.received[to].extend(self.ends[to].take_packets());
            assert!(self.ends[to].early.len() < SPAN && !self.ends[to].has_packets());
        }
        for end in 0..2 {
            self.ends[end].on_time(now);
            self.transmit(end);
        }
        true
    }

    /// Runs until all is quiet, checks what has come, and returns how long that took.
    #[track_caller]
    fn finish(&mut self, what: impl std::fmt::Debug) -> Duration {
        let start = self.now;
        assert!((0..1_000_000).any(|_| !self.step()), "{what:?} does not come to rest");
        assert!(self.received[1] == self.sent[0] && self.received[0] == self.sent[1], "{what:?}");
        self.now - start
    }
}

#[test]
fn packets_come_once_and_in_order_despite_any_faults() {
    for seed in 0..300 {
        let faults = Faults {
            loss: [0, 1, 10, 40][seed / 2 % 4],
            repeats: [0, 20][seed / 8 % 2],
            jitter: [0, 50, 30_000][seed / 16 % 3],
            queue: [None, Some(5)][seed / 48 % 2],
        };
        let mut world = World::new(seed as u64, faults);
        for _ in 0..100 {
            let (from, len) = (world.below(2), 1 + world.below(LONGEST as u64));
            world.send(from as usize, len as usize);
            (0..world.below(12)).for_each(|_| _ = world.step());
        }
        world.finish((seed, faults));
    }
}

#[test]
fn on_a_faultless_network_a_segment_costs_one_datagram_and_its_answer() {
    let mut world = World::new(0, Faults::default());
    (0..500).for_each(|_| world.send(0, ROOM));
    world.finish("a stream");
    assert_eq!((world.datagrams, world.repeats), (1000, 0));
}

#[test]
fn a_loss_in_a_stream_is_repaired_alone_and_with_no_wait() {
    let mut world = World::new(0, Faults { loss: 100, ..Faults::default() });
    world.send(0, ROOM);
    world.faults.loss = 0;
    (0..200).for_each(|_| world.send(0, ROOM));
    assert!(world.finish("a stream") < FIRST_WAIT);
    assert_eq!(world.repeats, 1);
}

#[test]
fn the_window_settles_at_what_a_switch_holds() {
    let mut world = World::new(0, Faults { queue: Some(12), ..Faults::default() });
    (0..500).for_each(|_| world.send(0, LONGEST));
    world.finish("a stream");
    assert!((1..250).contains(&world.repeats), "{} of 5,000 were repeated", world.repeats);
}

#[test]
fn a_silent_peer_is_asked_ever_more_seldom_and_loses_nothing() {
    let mut world = World::new(0, Faults { loss: 100, ..Faults::default() });
    (0..10).for_each(|_| world.send(0, LONGEST));
    while world.ends[0].silence() < Duration::from_secs(10) {
        world.step();
    }
    assert_eq!((world.repeats, world.ends[0].is_answered()), (16, false));
    world.faults.loss = 0;
    world.finish("a stream");
    assert_eq!((world.ends[0].silence(), world.ends[0].is_answered()), (Duration::ZERO, true));
}

#[test]
fn every_packet_has_arrived_or_is_handed_back() {
    for seed in 0..100 {
        let mut world = World::new(seed, Faults { loss: 10, jitter: 50, ..Faults::default() });
        (0..20).for_each(|_| world.send(0, 250));
        (0..seed).for_each(|_| _ = world.step());
        let [sender, _] = world.ends;
        let back = Vec::from_iter(sender.unconfirmed());
        assert!(world.sent[0].ends_with(&back) && world.received[1].len() + back.len() >= 20);
    }
}

#[test]
fn garbled_labels_confirm_nothing_that_was_not_sent_and_fill_no_memory() {
    let mut world = World::new(0, Faults::default());
    for _ in 0..20_000 {
        let [number, missing] = [world.ends[0].missing, world.ends[0].first]
            .map(|near| (near as u32).wrapping_add(world.below(160) as u32).wrapping_sub(40));
        let label = SegmentHeader {
            number,
            missing,
            arrived: world.below(u64::MAX),
            kind: world.below(4) as u8,
        };
        let end = &mut world.ends[0];
        end.send(vec![1], ROOM, world.now);
        end.next_datagram();
        _ = end.on_datagram(label, &[0; ROOM], world.now);
        assert!(end.first <= end.sent && end.arriving.len() <= LONGEST);
        assert!(end.early.len() <= SPAN && end.ready.len() <= MOST_READY + SPAN);
    }
}
