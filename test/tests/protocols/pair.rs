//! Two workers that one thread drives in turn, and the sizes at which their protocols change.

use std::collections::BTreeSet;
use std::ops::Deref;
use std::time::Duration;

use ucp::raw::{Match, Probed, Rights};
use ucp::{Context, ErrorKind, MemoryKind, Protocol, Worker};
use ucr_test::memory::{Options, Wire};
pub use ucr_test::{ANY, exactly};
use ucr_test::{Buffer, Endpoint, Layout, Operation, POISON, Region, assert_same};

use crate::setup::{Setup, Transport};

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(20);

/// A size that no transport sends ahead of its receive unless it is forced to.
pub const LONG: usize = (1 << 20) + 3;
/// One size for each way that a message usually takes.
pub const FEW_SIZES: [usize; 5] = [0, 8, 3000, 20_000, LONG];

/// The data of the message called `seed`.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    ucr_test::pattern(seed ^ (len as u64) << 32, len)
}

/// Repeats `attempt` until it yields something.
#[track_caller]
pub fn eventually<T>(what: &str, attempt: impl FnMut() -> Option<T>) -> T {
    ucr_test::within(PATIENCE, what, attempt)
}

/// An endpoint, and the kind of memory that is used with it.
#[derive(Clone)]
pub struct Side {
    pub endpoint: Endpoint,
    pub kind: MemoryKind,
}

impl Deref for Side {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

impl Side {
    pub fn context(&self) -> &Context {
        self.worker.context()
    }

    pub fn holding(&self, layout: Layout, bytes: &[u8]) -> Buffer {
        Buffer::new(self.context(), self.kind, layout, bytes)
    }

    pub fn message(&self, seed: u64, len: usize) -> Buffer {
        self.holding(Layout::Contiguous, &pattern(seed, len))
    }

    pub fn room_as(&self, layout: Layout, len: usize) -> Buffer {
        self.holding(layout, &vec![POISON; len])
    }

    pub fn room(&self, len: usize) -> Buffer {
        self.room_as(Layout::Contiguous, len)
    }

    /// Registered memory and allocated memory, each of which holds `bytes`.
    pub fn regions_with(&self, bytes: &[u8], rights: Rights) -> [Region; 2] {
        let allocated =
            Region::allocate(self.context(), self.kind, bytes.len(), None, rights).unwrap();
        allocated.write(0, bytes);
        [Region::register(self.context(), self.kind, bytes, rights), allocated]
    }

    pub fn regions(&self, bytes: &[u8]) -> [Region; 2] {
        self.regions_with(bytes, Rights::all())
    }

    /// Progresses this side alone until the operation has succeeded.
    #[track_caller]
    pub fn complete(&self, operation: &Operation) {
        eventually("an operation ends", || {
            operation.is_over().then_some(()).or_else(|| {
                self.progress();
                None
            })
        });
        operation.outcome().result.as_ref().unwrap();
    }
}

/// The near side sends and initiates. Over the `self` transport both sides are one worker.
pub struct Pair {
    pub near: Side,
    pub far: Side,
    pub setup: Setup,
    wire: Option<Wire>,
}

impl Pair {
    pub fn new(setup: &Setup) -> Self {
        Self::with(setup, &[])
    }

    pub fn with(setup: &Setup, settings: &[(&str, &str)]) -> Self {
        Self::towards(setup, &setup.worker(settings), settings)
    }

    /// Another near worker for the same far one.
    pub fn beside(&self) -> Self {
        Self::towards(&self.setup, &self.far.worker, &[])
    }

    pub fn towards(setup: &Setup, far: &Worker, settings: &[(&str, &str)]) -> Self {
        if setup.transport == Transport::Myself {
            return Self::of(setup, [(); 2].map(|()| Endpoint::without_loopback(far)));
        }
        let near = setup.worker(settings);
        if setup.transport != Transport::Wire {
            return Self::of(setup, [Endpoint::new(&near, far), Endpoint::new(far, &near)]);
        }
        Self::wired(setup, [&near, far], Options::default())
    }

    pub fn wired(setup: &Setup, workers: [&Worker; 2], options: Options) -> Self {
        let (wire, endpoints) = ucr_test::join(workers, 1, options);
        let mut pair = Self::of(setup, endpoints);
        pair.wire = Some(wire);
        pair
    }

    pub fn of(setup: &Setup, [near, far]: [Endpoint; 2]) -> Self {
        let near = Side { endpoint: near, kind: setup.kinds[0] };
        Self { near, far: Side { endpoint: far, kind: setup.kinds[1] }, setup: *setup, wire: None }
    }

    #[track_caller]
    pub fn until<T>(&self, what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
        eventually(what, || {
            attempt().or_else(|| {
                self.near.progress();
                self.far.progress();
                None
            })
        })
    }

    /// Waits for the operation, and returns the kind of its error.
    #[track_caller]
    pub fn end(&self, operation: &Operation) -> Option<ErrorKind> {
        self.until("an operation ends", || operation.is_over().then_some(()));
        operation.failure()
    }

    #[track_caller]
    pub fn succeed(&self, operation: &Operation) {
        self.end(operation);
        operation.outcome().result.as_ref().unwrap();
    }

    /// Waits for a receive, which must get the message called `seed`.
    #[track_caller]
    pub fn expect(&self, receive: &Operation, seed: u64, len: usize) {
        self.succeed(receive);
        assert_same(&receive.received(), &pattern(seed, len), format_args!("message {seed}"));
    }

    /// Waits until the far side has a message that matches.
    #[track_caller]
    pub fn arrival(&self, wanted: Match) -> Probed {
        self.until("a message arrives", || self.far.enter().probe(wanted))
    }

    /// Sends a message each way, behind all that were sent before. The far side has no wildcard posted.
    #[track_caller]
    pub fn round_trip(&self) {
        const TAG: u64 = 0x7269_7000;
        for (from, to) in [(&self.near, &self.far), (&self.far, &self.near)] {
            let receive = to.receive(exactly(TAG), to.room(0));
            self.succeed(&from.send(TAG, from.room(0)));
            self.succeed(&receive);
        }
    }

    /// The protocol that the connection's table has for `size`.
    pub fn protocol(&self, size: usize) -> Protocol {
        let path = self.near.enter().path(self.near.peer, size, self.near.kind, self.far.kind);
        let path = path.unwrap();
        assert!(path.connected);
        path.protocol
    }

    /// Connects, and returns the sizes around each switch in its table and each limit of its channel.
    pub fn sizes(&self) -> BTreeSet<usize> {
        self.round_trip();
        let channel = self.setup.transport.names().2;
        let transports = self.near.context().transports().iter().map(|it| *it.attributes());
        let mut all = transports.chain(self.wire.iter().map(Wire::attributes));
        let channel = all.find(|attributes| attributes.name == channel).unwrap();
        let mut edges = vec![1, uct::WHOLE_FRAME, channel.fragment, channel.max_frame];
        for step in (0..23).map(|power| 1 << power) {
            let (mut low, mut high) = (step, 2 * step);
            while self.protocol(low) != self.protocol(high) && high - low > 1 {
                let middle = low.midpoint(high);
                *(if self.protocol(middle) == self.protocol(low) { &mut low } else { &mut high }) =
                    middle;
            }
            edges.extend((self.protocol(low) != self.protocol(high)).then_some(high));
        }
        let around = edges.into_iter().filter(|&edge| edge <= 8 << 20);
        around.flat_map(|edge| [edge - 1, edge, edge + 1]).chain([8, 24, 3000, LONG]).collect()
    }

    /// How many messages the near side has sent with `protocol`.
    pub fn sent(&self, protocol: Protocol) -> u64 {
        let counters = self.near.enter().counters().into_iter();
        counters.filter(|it| it.protocol == protocol).map(|it| it.messages).sum()
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        // With nobody to progress the other worker, an orderly close would wait for its deadline.
        self.wire.iter().for_each(Wire::cut);
    }
}
