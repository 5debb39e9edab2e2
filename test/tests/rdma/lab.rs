//! Two workers on devices of their own, and the guest's cables and counters.
//!
//! The near worker has `rxe0` and `rxe2`, and the far one `rxe1` and `rxe3`. So every packet crosses
//! two cables, and no cable belongs to both rails.

use std::process::Command;
use std::time::{Duration, Instant};

use ucp::raw::Rights;
use ucp::{MemoryKind, Worker};
pub use ucr_test::{ANY, pattern};
use ucr_test::{Buffer, Endpoint, Layout, Operation, POISON, Region, assert_same};

/// Only a hang takes this long, even on an emulated processor.
const PATIENCE: Duration = Duration::from_secs(120);

pub const ONE_RAIL: (&str, &str) = ("UCX_MAX_RNDV_RAILS", "1");
pub const WRITES: (&str, &str) = ("UCR_IB_RENDEZVOUS_WRITES", "y");
/// Soft-RoCE is so slow that copying would beat any registration that is not kept.
pub const NO_COPYING: (&str, &str) = ("UCR_PROTOCOLS", "^pipelined");

pub type Changes<'a> = &'a [(&'a str, &'a str)];

/// How often a case repeats something, in each form.
pub fn count(quick: usize, full: usize) -> usize {
    ucr_test::by_form(quick, full)
}

/// Runs a program, which must succeed, and returns its output.
#[track_caller]
pub fn run(command: &str) -> String {
    let mut words = command.split(' ');
    let output = Command::new(words.next().unwrap()).args(words).output().unwrap();
    assert!(output.status.success(), "{command}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// One of the kernel's counters for the device `rxe{number}`.
pub fn device_counter(number: usize, name: &str) -> u64 {
    let folder = format!("/sys/class/infiniband/rxe{number}/ports/1/hw_counters");
    std::fs::write(format!("{folder}/lifespan"), "0").unwrap();
    std::fs::read_to_string(format!("{folder}/{name}")).unwrap().trim().parse().unwrap()
}

/// One of the transport's counters.
pub fn counter(side: &Endpoint, name: &str) -> u64 {
    total(&side.worker, name)
}

/// As [`counter`], for a worker's context.
pub fn total(worker: &Worker, name: &str) -> u64 {
    let transports = worker.context().transports().iter();
    let mut counters = transports.flat_map(|transport| transport.counters());
    counters.find(|(known, _)| known == name).map_or(0, |(_, count)| count)
}

/// The near worker for side 0, and the far one for side 1. Its peers have connected queue pairs throughout.
pub fn worker(side: usize, changes: Changes<'_>) -> Worker {
    usual_worker(side, &[&[("UCR_IB_BUSY", "0"), ("UCR_IB_IDLE", "inf")], changes].concat())
}

/// One whose quiet peers get datagrams, as they do by default.
pub fn usual_worker(side: usize, changes: Changes<'_>) -> Worker {
    let ports = format!("lo,rxe{side}:1,rxe{}:1", side + 2);
    // A pulled cable is then noticed after two seconds, not eight.
    let usual = [("UCX_TLS", "rc"), ("UCX_NET_DEVICES", &ports), ("UCX_RC_TIMEOUT", "250ms")];
    ucr_test::worker(&[&usual, changes].concat())
}

pub fn holding(side: &Endpoint, bytes: &[u8]) -> Buffer {
    Buffer::new(side.worker.context(), MemoryKind::Host, Layout::Contiguous, bytes)
}

pub fn room(side: &Endpoint, len: usize) -> Buffer {
    holding(side, &vec![POISON; len])
}

#[track_caller]
pub fn until(workers: &[&Worker], what: &str, mut holds: impl FnMut() -> bool) {
    let (deadline, mut idle) = (Instant::now() + PATIENCE, 0);
    while !holds() {
        assert!(Instant::now() < deadline, "waited in vain until {what}");
        idle = if workers.iter().filter(|it| it.progress()).count() > 0 { 0 } else { idle + 1 };
        // Soft-RoCE does its work on the same processors.
        match idle {
            0 => {}
            1..20 => std::thread::yield_now(),
            _ => std::thread::sleep(Duration::from_micros(200)),
        }
    }
}

pub struct Lab {
    pub near: Endpoint,
    pub far: Endpoint,
}

impl Lab {
    pub fn new(changes: Changes<'_>) -> Self {
        Self::between(&worker(0, changes), &worker(1, changes))
    }

    /// Connects the workers, and returns once their messages have left the socket for a rail.
    pub fn between(near: &Worker, far: &Worker) -> Self {
        let lab = Self { near: Endpoint::new(near, far), far: Endpoint::new(far, near) };
        let on_socket = || [&lab.near, &lab.far].map(|side| counter(side, "socket_sends"));
        lab.until("both ends send on a rail", || {
            let before = on_socket();
            for (from, to) in [(&lab.near, &lab.far), (&lab.far, &lab.near)] {
                let receive = to.receive(ANY, room(to, 0));
                lab.succeed(&from.send(0, room(from, 0)));
                lab.succeed(&receive);
            }
            on_socket() == before
        });
        lab
    }

    #[track_caller]
    pub fn until(&self, what: &str, holds: impl FnMut() -> bool) {
        until(&[&self.near.worker, &self.far.worker], what, holds);
    }

    #[track_caller]
    pub fn succeed(&self, operation: &Operation) {
        self.until("an operation ends", || operation.is_over());
        operation.outcome().result.as_ref().unwrap();
    }

    /// Starts a message from near to far, and returns its send and its receive.
    pub fn start(&self, bytes: &[u8]) -> [Operation; 2] {
        let receive = self.far.receive(ANY, room(&self.far, bytes.len()));
        [self.near.send(0, holding(&self.near, bytes)), receive]
    }

    #[track_caller]
    pub fn finish(&self, [send, receive]: &[Operation; 2], bytes: &[u8]) {
        self.succeed(receive);
        self.succeed(send);
        assert_same(&receive.received(), bytes, "a message");
    }

    /// Passes a message of `len` bytes, and checks it.
    #[track_caller]
    pub fn pass(&self, len: usize) {
        let bytes = pattern(len as u64, len);
        self.finish(&self.start(&bytes), &bytes);
    }

    /// Zeroed memory of the far worker's.
    pub fn region(&self, len: usize) -> Region {
        Region::register(self.far.worker.context(), MemoryKind::Host, &vec![0; len], Rights::all())
    }
}

/// How much each of a side's counters rises during `work`.
pub fn rise<const N: usize>(side: &Endpoint, names: [&str; N], work: impl FnOnce()) -> [u64; N] {
    let before = names.map(|name| counter(side, name));
    work();
    std::array::from_fn(|index| counter(side, names[index]) - before[index])
}
