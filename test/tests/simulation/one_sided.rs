//! Put, get, atomics, fence, flush and signals, against an image of what each region should hold.
//!
//! Each route has a region of its own for data, and each worker has words that all routes share. The
//! operations never race: puts that overlap are fenced, and gets keep clear of unconfirmed puts.

use std::ops::Range;

use ucp::MemoryKind::Host;
use ucp::raw::{Atomic, AtomicOp, Remote, RemoteKey, Rights, Width};
use ucr_test::{Region, assert_same};

use crate::Traffic;
use crate::world::{Id, LONGEST, Route, WORKERS, World, pattern};

const LEN: usize = 2 * LONGEST;

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

fn wide(op: AtomicOp, operand: u64) -> Atomic {
    Atomic { op, width: Width::U64, operand, compare: 0 }
}

fn region(world: &mut World, worker: usize, len: usize) -> Region {
    let context = world.endpoint(Route(worker, worker)).worker.context().clone();
    match world.random.once_in(2) {
        true => Region::register(&context, Host, &vec![0; len], Rights::all()),
        false => Region::allocate(&context, Host, len, None, Rights::all()).unwrap(),
    }
}

struct Window {
    route: Route,
    region: Region,
    key: RemoteKey,
    /// What the region holds once every put is done.
    image: Vec<u8>,
    puts: Vec<Range<usize>>,
    /// How many of the puts come before the last fence, and how many are known to be done.
    fenced: usize,
    confirmed: usize,
    /// Each with the number of puts before it.
    flushes: Vec<(Id, usize)>,
    gets: Vec<(Id, Range<usize>, Vec<u8>)>,
}

impl Window {
    /// A remote layout for about `len` bytes, and the bytes of the region that it stands for.
    fn place(&self, world: &mut World, len: usize) -> (Remote, Vec<Range<usize>>) {
        let count = world.choose(&[1, 1, 2, 7, 500]);
        let (block, stride) = (len / count, len / count + world.random.up_to(5));
        let start = world.random.up_to(LEN - stride * count);
        let blocks: Vec<_> =
            (0..count).map(|it| start + it * stride).map(|at| at..at + block).collect();
        let address = self.region.address(start);
        let remote = match count {
            1 => Remote::At(address),
            2 | 7 if world.random.once_in(2) => Remote::List(
                blocks
                    .iter()
                    .map(|block| (self.region.address(block.start), block.len()))
                    .collect(),
            ),
            _ => Remote::Strided { address, block, stride },
        };
        (remote, blocks)
    }

    fn put(&mut self, world: &mut World, signal: Option<(&RemoteKey, u64)>) {
        let (endpoint, len) = (world.endpoint(self.route), world.size());
        let (remote, blocks) = self.place(world, len);
        let extent = blocks[0].start..blocks[blocks.len() - 1].end;
        if self.gets.iter().any(|(id, get, _)| world[*id].ended.is_none() && overlap(get, &extent))
        {
            return;
        }
        if self.puts[self.fenced..].iter().any(|put| overlap(put, &extent)) {
            endpoint.enter().fence(world.choose(&[Some(endpoint.peer), None]));
            self.fenced = self.puts.len();
        }
        let (count, block) = (self.puts.len() + 1, blocks[0].len());
        let bytes = pattern(count, block * blocks.len());
        let buffer = world.holding(&bytes);
        let operation = match signal {
            None => endpoint.put(&self.key, remote, buffer),
            Some((key, word)) => endpoint.put_with_signal(
                (&self.key, remote, buffer),
                (key, word, wide(AtomicOp::Swap, count as u64)),
            ),
        };
        // A put that the call itself refuses is no business of a later flush.
        if !operation.is_over() || operation.failure().is_none() {
            for (index, range) in blocks.into_iter().enumerate() {
                self.image[range].copy_from_slice(&bytes[index * block..][..block]);
            }
            self.puts.push(extent.clone());
        }
        world.record(self.route, format!("put {extent:?}, signal {}", signal.is_some()), operation);
    }

    fn get(&mut self, world: &mut World) {
        let len = world.size();
        let (remote, blocks) = self.place(world, len);
        let extent = blocks[0].start..blocks[blocks.len() - 1].end;
        if !self.puts[self.confirmed..].iter().any(|put| overlap(put, &extent)) {
            let wanted =
                blocks.into_iter().map(|block| &self.image[block]).collect::<Vec<_>>().concat();
            let operation =
                world.endpoint(self.route).get(&self.key, remote, world.room(wanted.len()));
            let id = world.record(self.route, format!("get {extent:?}"), operation);
            self.gets.push((id, extent, wanted));
        }
    }

    fn flush(&mut self, world: &mut World) {
        let id = world.record(self.route, "flush".into(), world.endpoint(self.route).flush());
        self.flushes.push((id, self.puts.len()));
    }

    /// The first `count` puts must be in memory, wherever no later one may have replaced them.
    fn confirm(&mut self, count: usize, by: &str) {
        if count > self.confirmed {
            let mut later = self.puts[count..].to_vec();
            later.sort_by_key(|put| put.start);
            let check = |memory: &[u8]| {
                let mut from = 0;
                for put in later.into_iter().chain(std::iter::once(LEN..LEN)) {
                    let part = from..put.start.max(from);
                    let what = format_args!("{part:?} of {:?} after {by}", self.route);
                    assert_same(&memory[part.clone()], &self.image[part.clone()], what);
                    from = from.max(put.end);
                }
            };
            // SAFETY: peers write only while this thread progresses them.
            unsafe { self.region.inspect(check) };
            self.confirmed = count;
        }
    }
}

pub struct OneSided {
    windows: Vec<Window>,
    /// Each worker's counter, and then a signal word for each initiator.
    words: Vec<(Region, RemoteKey)>,
    /// Each with its target, and whether it fetches.
    additions: Vec<(Id, usize, bool)>,
    has_flushed: bool,
}

impl OneSided {
    pub fn new(world: &mut World) -> Self {
        let window = |route: Route| {
            let region = region(world, route.1, LEN);
            let (key, image, puts) = (region.key(), vec![0; LEN], Vec::new());
            let (flushes, gets) = Default::default();
            Window { route, region, key, image, puts, fenced: 0, confirmed: 0, flushes, gets }
        };
        let windows = Route::all().map(window).collect();
        let words = (0..WORKERS).map(|worker| region(world, worker, 8 * (WORKERS + 2)));
        let words = words.map(|region| (region.key(), region)).map(|(key, region)| (region, key));
        Self { windows, words: words.collect(), additions: Vec::new(), has_flushed: false }
    }
}

fn signal_offset(words: &Region, route: Route) -> usize {
    words.first_word() + 8 * (route.0 + 1)
}

impl Traffic for OneSided {
    fn act(&mut self, world: &mut World) {
        let route = world.route();
        let (window, (words, key)) =
            (&mut self.windows[route.0 * WORKERS + route.1], &self.words[route.1]);
        match world.random.up_to(11) {
            0..=2 => window.put(world, None),
            3 => window.put(world, Some((key, words.address(signal_offset(words, route))))),
            4..=6 => window.get(world),
            7 => window.gets.last().into_iter().for_each(|(id, ..)| world.cancel(*id)),
            8 | 9 => window.flush(world),
            _ => {
                let (fetches, counter) =
                    (world.random.once_in(2), words.address(words.first_word()));
                let old = fetches.then(|| world.room(8));
                let operation =
                    world.endpoint(route).atomic(key, counter, wide(AtomicOp::Add, 1), old);
                self.additions.push((
                    world.record(route, "add".into(), operation),
                    route.1,
                    fetches,
                ));
            }
        }
    }

    fn observe(&mut self, world: &World) {
        for window in &mut self.windows {
            let words = &self.words[window.route.1].0;
            window.confirm(words.word(signal_offset(words, window.route)) as usize, "a signal");
            let ended = window.flushes.extract_if(.., |(id, _)| world[*id].ended.is_some());
            for (id, count) in
                ended.filter(|(id, _)| world[*id].has_succeeded()).collect::<Vec<_>>()
            {
                window.confirm(count, &format!("{id:?}"));
            }
        }
    }

    fn wind_down(&mut self, world: &mut World) -> bool {
        if !std::mem::replace(&mut self.has_flushed, true) {
            self.windows.iter_mut().for_each(|window| window.flush(world));
        }
        true
    }

    fn check(&self, world: &World) {
        for (id, _, wanted) in self.windows.iter().flat_map(|window| &window.gets) {
            if world[*id].has_succeeded() {
                assert_same(&world[*id].operation.bytes(), wanted, format_args!("{id:?}"));
            }
        }
        for (worker, (words, _)) in self.words.iter().enumerate() {
            let additions = self.additions.iter().filter(|(_, target, _)| *target == worker);
            let (started, total) =
                (additions.clone().count() as u64, words.word(words.first_word()));
            let is_cut = (0..WORKERS).any(|from| world.is_cut(Route(from, worker)));
            assert!(
                total == started || is_cut && total < started,
                "{total} of {started} additions"
            );
            let fetches =
                additions.filter(|&&(id, _, fetches)| fetches && world[id].has_succeeded());
            let mut seen: Vec<_> = fetches.map(|&(id, ..)| world[id].operation.fetched()).collect();
            seen.sort_unstable();
            seen.push(total);
            assert!(seen.is_sorted_by(|a, b| a < b), "old values and the total: {seen:?}");
        }
    }
}
