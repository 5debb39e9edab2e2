//! The workers, their wires, and the record of every operation.
//!
//! An operation may fail only as its history allows: by a cancel that was asked for, or with a peer
//! whose wire was cut.

use std::ops::Index;

use ucp::{Context, ErrorKind, MemoryKind};
use ucr_test::memory::{Options, Wire};
use ucr_test::{Buffer, Endpoint, Layout, Operation, Random};

pub const WORKERS: usize = 3;
/// The longest data, which is a few frames of the widest wire.
pub const LONGEST: usize = 150_000;
/// So many steps in which nothing ends are a hang.
const PATIENCE: usize = 50_000;

/// From one worker to another, or to itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route(pub usize, pub usize);

impl Route {
    pub fn all() -> impl Iterator<Item = Self> {
        (0..WORKERS * WORKERS).map(|index| Self(index / WORKERS, index % WORKERS))
    }

    pub fn back(self) -> Self {
        Self(self.1, self.0)
    }
}

/// Names a record.
#[derive(Clone, Copy, Debug)]
pub struct Id(usize);

pub struct Record {
    pub operation: Operation,
    /// From its worker to its peer; to itself if it has none.
    route: Route,
    what: String,
    pub started: usize,
    pub ended: Option<usize>,
    pub cancel_asked: bool,
}

impl Record {
    pub fn has_succeeded(&self) -> bool {
        self.ended.is_some() && self.operation.failure().is_none()
    }

    pub fn was_cancelled(&self) -> bool {
        self.ended.is_some() && self.operation.failure() == Some(ErrorKind::Cancelled)
    }
}

/// Cuts every wire when it is dropped.
pub struct Cutter(Vec<Wire>);

impl Drop for Cutter {
    fn drop(&mut self) {
        self.0.iter().for_each(Wire::cut);
    }
}

pub struct World {
    pub random: Random,
    pub log: Vec<String>,
    endpoints: Vec<(Route, Endpoint)>,
    wires: Vec<(Route, Wire)>,
    cut: Vec<Route>,
    records: Vec<Record>,
    open: Vec<Id>,
    step: usize,
    last_end: usize,
    verbose: bool,
}

impl Index<Id> for World {
    type Output = Record;

    fn index(&self, Id(index): Id) -> &Record {
        &self.records[index]
    }
}

impl World {
    pub fn new(seed: u64, verbose: bool) -> Self {
        let mut world = Self {
            random: Random::new(seed),
            log: Vec::new(),
            endpoints: Vec::new(),
            wires: Vec::new(),
            cut: Vec::new(),
            records: Vec::new(),
            open: Vec::new(),
            step: 0,
            last_end: 0,
            verbose,
        };
        let workers = [(); WORKERS].map(|()| {
            let settings = [
                ("UCX_TLS", "self"),
                ("UCR_SERVICE_THREAD", "n"),
                ("UCX_LOG_LEVEL", "fatal"),
                ("UCR_UNEXPECTED_MEMORY", world.choose(&["0", "20k", "300k"])),
                ("UCX_RNDV_THRESH", world.choose(&["auto", "auto", "0", "2000", "inf"])),
            ];
            world.note(format!("{settings:?}"));
            ucr_test::worker(&settings)
        });
        for route @ Route(from, to) in Route::all().filter(|route| route.0 <= route.1) {
            if from == to {
                world.endpoints.push((route, Endpoint::new(&workers[from], &workers[to])));
                continue;
            }
            let options = Options {
                capacity: world.choose(&[1, 5000, 48 << 10, 1 << 20]),
                delay: world.choose(&[0, 3, 10]),
                hold: !world.random.once_in(3),
                pieces: !world.random.once_in(3),
                max_frame: world.choose(&[uct::WHOLE_FRAME, 40_000, 128 << 10]),
            };
            world.note(format!("{route:?} {options:?}"));
            let (wire, ends) =
                ucr_test::join([&workers[from], &workers[to]], world.random.word(), options);
            world.endpoints.extend([route, route.back()].into_iter().zip(ends));
            world.wires.push((route, wire));
        }
        world
    }

    fn note(&mut self, line: String) {
        if self.verbose {
            eprintln!("{:6} {line}", self.step);
        }
        self.log.push(line);
    }

    pub fn choose<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.up_to(choices.len() - 1)]
    }

    /// Most traffic is between two workers, so that it meets and competes.
    pub fn route(&mut self) -> Route {
        let [from, to] = [(); 2].map(|()| self.random.up_to(WORKERS - 1));
        self.choose(&[Route(0, 1), Route(1, 0), Route(from, to), Route(from, to)])
    }

    pub fn size(&mut self) -> usize {
        let most = self.choose(&[0, 16, 16, 300, 9000, 9000, 20_000, LONGEST]);
        self.random.up_to(most)
    }

    pub fn endpoint(&self, route: Route) -> Endpoint {
        self.endpoints.iter().find(|(its, _)| *its == route).unwrap().1.clone()
    }

    /// Any layout for a buffer of `len` bytes, and a context to make it in.
    fn layout(&mut self, len: usize) -> (Layout, &Context) {
        let layout = Layout::ALL[self.random.up_to(7).saturating_sub(4)];
        self.note(format!("  {len} bytes, {layout:?}"));
        (layout, self.endpoints[0].1.worker.context())
    }

    pub fn holding(&mut self, bytes: &[u8]) -> Buffer {
        let (layout, context) = self.layout(bytes.len());
        Buffer::new(context, MemoryKind::Host, layout, bytes)
    }

    pub fn room(&mut self, len: usize) -> Buffer {
        let (layout, context) = self.layout(len);
        Buffer::room(context, MemoryKind::Host, layout, len)
    }

    pub fn record(&mut self, route: Route, what: String, operation: Operation) -> Id {
        let (id, started) = (Id(self.records.len()), self.step);
        self.note(format!("{id:?} on {route:?}: {what}"));
        self.records.push(Record {
            operation,
            route,
            what,
            started,
            ended: None,
            cancel_asked: false,
        });
        self.open.push(id);
        id
    }

    pub fn cancel(&mut self, id: Id) {
        if !std::mem::replace(&mut self.records[id.0].cancel_asked, true) {
            self.note(format!("cancel {id:?}"));
        }
        self.endpoint(self[id].route).cancel(&self[id].operation);
    }

    pub fn progress(&mut self) {
        let worker = self.random.up_to(WORKERS - 1);
        self.endpoint(Route(worker, worker)).progress();
    }

    /// Cuts one wire, or all those of a worker, which is how the others see its death.
    pub fn cut(&mut self) {
        let (chosen, dies) = (self.random.up_to(self.wires.len() - 1), self.random.once_in(2));
        for (index, (route, wire)) in self.wires.clone().into_iter().enumerate() {
            let is_cut = if dies { [route.0, route.1].contains(&chosen) } else { index == chosen };
            if is_cut {
                self.note(format!("cut {route:?}"));
                wire.cut();
                self.cut.extend([route, route.back()]);
            }
        }
    }

    pub fn cutter(&self) -> Cutter {
        Cutter(self.wires.iter().map(|(_, wire)| wire.clone()).collect())
    }

    pub fn is_cut(&self, route: Route) -> bool {
        self.cut.contains(&route)
    }

    /// Whether every operation is over.
    pub fn is_quiet(&self) -> bool {
        self.open.is_empty()
    }

    /// Ends a step, and checks the operations that have ended in it.
    pub fn observe(&mut self) {
        self.step += 1;
        let ended = self.open.extract_if(.., |id| self.records[id.0].operation.is_over());
        for id in ended.collect::<Vec<_>>() {
            (self.records[id.0].ended, self.last_end) = (Some(self.step), self.step);
            let Record { operation, route, what, cancel_asked, .. } = &self[id];
            let (failure, len) = (operation.failure(), operation.outcome().len);
            let is_excused = match failure {
                None => true,
                Some(ErrorKind::Truncated) => what.starts_with("receive"),
                Some(ErrorKind::Cancelled) => *cancel_asked,
                Some(ErrorKind::PeerLost) if route.0 == route.1 && what.starts_with("receive") => {
                    self.cut.iter().any(|cut| cut.0 == route.0)
                }
                Some(kind) => kind == ErrorKind::PeerLost && self.is_cut(*route),
            };
            assert!(is_excused, "{id:?} on {route:?}, {what}: {:?}", operation.outcome());
            self.note(format!("{id:?} ends: {failure:?}, {len} bytes"));
        }
        if self.step - self.last_end > PATIENCE {
            let open = self.open.iter().map(|&id| (id, self[id].route, &self[id].what));
            panic!("nothing moves any more; still open: {:?}", open.collect::<Vec<_>>());
        }
    }
}

/// The data of the transfer called `serial`.
pub fn pattern(serial: usize, len: usize) -> Vec<u8> {
    Random::new(serial as u64).bytes(len)
}
