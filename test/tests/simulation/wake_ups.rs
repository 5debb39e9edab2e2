//! Owners that come and go, on real shared rings, with a simulated clock and simulated service threads.
//!
//! Whoever accesses a worker whose owner is away gets its answer within [`PROMPT`], whatever that worker did
//! before. A service thread that nothing needs hardly wakes, and in the end sleeps for good.

use std::mem::ManuallyDrop;
use std::time::Duration;

use ucp::MemoryKind::Host;
use ucp::raw::{Atomic, AtomicOp, Match, Remote, Rights, Width};
use ucp::simulation::Time;
use ucp::{Context, Worker};
use ucr_test::{Buffer, Endpoint, Layout, Operation, Random, Region, assert_same};

const WORKERS: usize = 3;
const ACTS: usize = 12;
const PROMPT: Duration = Duration::from_millis(10);
/// An offer rings after 4 ms, or 8 ms later still if its peer has just been heard from.
const PROMPT_FOR_OFFERS: Duration = Duration::from_millis(20);
const STEP: Duration = Duration::from_micros(50);
const REGION: usize = 20_000;
const INCREMENT: Atomic = Atomic { op: AtomicOp::Add, width: Width::U64, operand: 1, compare: 0 };

struct Scene {
    regions: [Region; WORKERS],
    endpoints: [[Endpoint; WORKERS]; WORKERS],
    workers: [Worker; WORKERS],
    random: Random,
    wake_ups: usize,
    /// How long the present act may wait.
    limit: Duration,
    time: Time,
}

impl Scene {
    fn new(seed: u64) -> Self {
        let (time, mut random) = (Time::stop(), Random::new(seed));
        // Without the single copy, a long message needs its sender.
        let transports = if random.once_in(2) { "sm,self" } else { "^cma,tcp,ib,cuda" };
        let workers = [(); WORKERS].map(|()| ucr_test::worker(&[("UCX_TLS", transports)]));
        let region =
            |it: &Worker| Region::register(it.context(), Host, &[0; REGION], Rights::all());
        let endpoints =
            workers.each_ref().map(|me| workers.each_ref().map(|it| Endpoint::new(me, it)));
        Self {
            regions: workers.each_ref().map(region),
            endpoints,
            workers,
            random,
            wake_ups: 0,
            limit: PROMPT,
            time,
        }
    }

    fn context(&self, worker: usize) -> &Context {
        self.workers[worker].context()
    }

    fn holding(&self, worker: usize, bytes: &[u8]) -> Buffer {
        Buffer::new(self.context(worker), Host, Layout::Contiguous, bytes)
    }

    fn receive(&self, worker: usize, len: usize) -> Operation {
        let room = Buffer::room(self.context(worker), Host, Layout::Contiguous, len);
        self.endpoints[worker][worker].receive(Match { tag: 0, mask: 0, peer: None }, room)
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.up_to(choices.len() - 1)]
    }

    /// Lets `time` pass, in which the owners that are `present` poll and the service threads do as they would.
    fn step(&mut self, present: &[usize], time: Duration) {
        for _ in 0..if present.is_empty() { 1 } else { 4 } {
            for &owner in present {
                (0..150).for_each(|_| _ = self.endpoints[owner][owner].progress());
            }
            for worker in &self.workers {
                self.wake_ups += usize::from(self.time.serve(worker.context()));
            }
        }
        self.time.pass(time);
    }

    fn idle(&mut self, present: &[usize], time: Duration) {
        let step = (time / 40).max(STEP);
        (0..time.div_duration_f32(step) as u32).for_each(|_| self.step(present, step));
    }

    #[track_caller]
    fn promptly(&mut self, present: &[usize], what: &str, is_done: impl Fn(&Self) -> bool) {
        let limit = self.limit;
        for _ in 0..limit.div_duration_f32(STEP) as u32 {
            if is_done(self) {
                return;
            }
            self.step(present, STEP);
        }
        panic!("{what} took over {limit:?}, with only {present:?} in the library");
    }

    #[track_caller]
    fn finish(&mut self, present: &[usize], what: &str, operations: &[Operation]) {
        self.promptly(present, what, |_| operations.iter().all(Operation::is_over));
        assert!(operations.iter().all(|it| it.failure().is_none()), "{what} failed");
    }

    fn access(&mut self, (me, peer): (usize, usize)) {
        self.limit = PROMPT;
        let (endpoint, key) = (self.endpoints[me][peer].clone(), self.regions[peer].key());
        let offset = self.regions[peer].first_word();
        let (address, before) =
            (self.regions[peer].address(offset), self.regions[peer].word(offset));
        let add = [endpoint.atomic(&key, address, INCREMENT, None)];
        // An initiator that leaves at once has nobody but its own service thread to ring for it.
        let present = &[me][..self.random.up_to(1)];
        self.promptly(present, "an atomic", |it| it.regions[peer].word(offset) == before + 1);
        self.finish(&[me], "the atomic's request", &add);

        let len = self.pick(&[8, 300, REGION - 16]);
        let (bytes, at) = (self.random.bytes(len), self.regions[peer].address(16));
        let put = endpoint.put(&key, Remote::At(at), self.holding(me, &bytes));
        self.finish(&[me], "a put and its flush", &[put, endpoint.flush()]);
        assert_same(&self.regions[peer].part(16, len), &bytes, "a put");
    }

    /// One of the two ends leaves as soon as it has posted.
    fn messages(&mut self, (me, peer): (usize, usize)) {
        self.limit = PROMPT_FOR_OFFERS;
        let (count, len) = self.pick(&[(1, 8), (1, 300_000), (2000, 8), (40, 9000)]);
        let bytes = self.random.bytes(len);
        let receives = Vec::from_iter((0..count).map(|_| self.receive(peer, len)));
        let send = |_| self.endpoints[me][peer].send(0, self.holding(me, &bytes));
        let sends = Vec::from_iter((0..count).map(send));
        match self.random.once_in(2) {
            true => self.finish(&[me], "sending to an absent receiver", &sends),
            false => self.finish(&[peer], "receiving from an absent sender", &receives),
        }
        self.finish(&[me, peer], "the sends", &sends);
        self.finish(&[me, peer], "the receives", &receives);
        receives.iter().for_each(|it| assert_same(&it.received(), &bytes, "a message"));
    }

    /// Both ends post a long message, and leave.
    fn overlap(&mut self, (me, peer): (usize, usize)) {
        let bytes = self.random.bytes(300_000);
        let receive = [self.receive(peer, bytes.len())];
        let send = self.endpoints[me][peer].send(0, self.holding(me, &bytes));
        (0..300).for_each(|_| self.step(&[], STEP));
        self.endpoints[me][peer].progress();
        assert!(send.is_over(), "a long message has not moved while both ends were away");
        self.finish(&[peer], "its receive", &receive);
    }

    /// The receiver's process is stopped, service thread and all, while the ring to it is full.
    fn stall(&mut self, (me, peer): (usize, usize)) {
        self.messages((me, peer));
        let receives = Vec::from_iter((0..600).map(|_| self.receive(peer, 0)));
        let send = |_| self.endpoints[me][peer].send(0, self.holding(me, &[]));
        let sends = Vec::from_iter((0..600).map(send));
        let awake = (0..1000).filter(|_| {
            self.time.pass(Duration::from_millis(1));
            self.time.serve(self.context(me))
        });
        let awake = awake.count();
        assert!(awake < 200, "a stalled sender's thread was awake in {awake} of 1000 ms");
        self.finish(&[me, peer], "the sends", &sends);
        self.finish(&[me, peer], "the receives", &receives);
    }

    /// Two owners compute for 3 ms between short messages.
    fn compute(&mut self, (me, peer): (usize, usize)) {
        const ROUNDS: usize = 100;
        for round in 0..2 * ROUNDS {
            // The first half lets the threads get over what came before.
            if round == ROUNDS {
                self.wake_ups = 0;
            }
            let operations = [
                self.receive(peer, 8),
                self.endpoints[me][peer].send(0, self.holding(me, &[1; 8])),
            ];
            self.finish(&[me, peer], "a short message", &operations);
            (0..6).for_each(|_| self.step(&[], Duration::from_micros(500)));
        }
        assert!(self.wake_ups <= ROUNDS / 2, "{} wake-ups in {ROUNDS} rounds", self.wake_ups);
    }
}

pub fn simulate(seed: u64) {
    // After a failure the workers would wait for each other as they close, on a clock that stands still.
    let mut host = ManuallyDrop::new(Scene::new(seed));
    for _ in 0..ACTS {
        let me = host.random.up_to(WORKERS - 1);
        let pair = (me, (me + 1 + host.random.up_to(WORKERS - 2)) % WORKERS);
        match host.random.up_to(20) {
            0 => host.compute(pair),
            1 => host.stall(pair),
            2 | 3 => host.overlap(pair),
            4..=11 => host.access(pair),
            _ => host.messages(pair),
        }
        let present = Vec::from_iter((0..WORKERS).filter(|_| host.random.once_in(3)));
        let longest = host.pick(&[0, 3_000, 70_000, 400_000]);
        let pause = Duration::from_micros(host.random.up_to(longest) as u64);
        host.idle(&present, pause);
    }
    (0..5).for_each(|_| host.idle(&[], Duration::from_secs(1)));
    host.wake_ups = 0;
    host.idle(&[], Duration::from_secs(10));
    assert_eq!(host.wake_ups, 0, "service threads still wake when all is quiet");
    drop(ManuallyDrop::into_inner(host));
}
