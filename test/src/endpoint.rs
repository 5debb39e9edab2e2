//! A worker with a handle on one peer, and the operations of [`ucp::raw`] as safe calls.

use std::time::Instant;

use ucp::raw::{
    ActiveFlags, Atomic, EndpointId, Entered, Match, Message, Probed, Remote, RemoteKey,
};
use ucp::{Context, Settings, Span, Worker};

use crate::buffer::IS_APPLICATION;
use crate::memory::{Options, Wire};
use crate::operation::Access::{self, Reads, Writes};
use crate::{Buffer, Operation};

/// The setting for a worker that moves only when it is called.
pub const UNSERVED: (&str, &str) = ("UCR_SERVICE_THREAD", "n");

/// Matches every message.
pub const ANY: Match = Match { tag: 0, mask: 0, peer: None };

/// Matches `tag` from any peer.
pub fn exactly(tag: u64) -> Match {
    Match { tag, mask: !0, peer: None }
}

/// A worker in a context of its own, which only this host can reach and the environment does not change.
pub fn worker(variables: &[(&str, &str)]) -> Worker {
    let mut settings = Settings::default();
    for (name, value) in
        [("UCX_NET_DEVICES", "lo"), ("UCX_LOG_LEVEL", "error")].iter().chain(variables)
    {
        settings.set(name, value).unwrap();
    }
    Context::with_settings(settings).unwrap().worker().unwrap()
}

/// Joins two workers by a new wire, and returns each one's endpoint.
pub fn join(workers: [&Worker; 2], seed: u64, options: Options) -> (Wire, [Endpoint; 2]) {
    let (wire, [near, far]) = Wire::new(seed, options);
    let attach = |worker: &Worker, peer: &Worker, channel| {
        // SAFETY: a wire's ends keep the contract.
        let peer =
            unsafe { worker.enter().attach(peer.address().id(), channel, wire.attributes()) };
        Endpoint { worker: worker.clone(), peer: peer.unwrap() }
    };
    let endpoints = [attach(workers[0], workers[1], near), attach(workers[1], workers[0], far)];
    (wire, endpoints)
}

/// One worker's handle on another, or on itself.
#[derive(Clone)]
pub struct Endpoint {
    /// The worker.
    pub worker: Worker,
    /// Its handle.
    pub peer: EndpointId,
}

/// Starts an operation through an unsafe method of [`Entered`], with the names given for its data and
/// its completion.
macro_rules! start {
    ($endpoint:ident, $access:expr, |$data:ident| $method:ident($($argument:expr),*)) => {
        Operation::start($access, |$data, completion| {
            // SAFETY: an operation keeps its buffer, which nothing else can reach, until it is over.
            unsafe { $endpoint.enter().$method($($argument,)* completion) }
        })
    };
}

impl Endpoint {
    /// The endpoint from `worker` to `peer`.
    pub fn new(worker: &Worker, peer: &Worker) -> Self {
        Self { worker: worker.clone(), peer: worker.enter().endpoint(peer.address()).unwrap() }
    }

    /// An endpoint from `worker` to itself, which pairs up with the next or the last such one.
    pub fn without_loopback(worker: &Worker) -> Self {
        let peer = worker.enter().endpoint_without_loopback(worker.address()).unwrap();
        Self { worker: worker.clone(), peer }
    }

    /// The worker, for the calls that are safe as they are.
    pub fn enter(&self) -> Entered<'_> {
        IS_APPLICATION.set(true);
        self.worker.enter()
    }

    /// Progresses the worker once.
    pub fn progress(&self) -> bool {
        IS_APPLICATION.set(true);
        self.worker.progress()
    }

    /// Sends a tagged message.
    pub fn send(&self, tag: u64, buffer: Buffer) -> Operation {
        start!(self, Reads(buffer), |data| send(self.peer, tag, data, false))
    }

    /// Sends a tagged message that completes only once it is matched.
    pub fn send_synchronous(&self, tag: u64, buffer: Buffer) -> Operation {
        start!(self, Reads(buffer), |data| send(self.peer, tag, data, true))
    }

    /// Receives a tagged message.
    pub fn receive(&self, wanted: Match, buffer: Buffer) -> Operation {
        start!(self, Writes(buffer), |data| receive(wanted, data))
    }

    /// Receives a claimed message, or an active message's data.
    pub fn receive_message(
        &self,
        probed: Option<Probed>,
        message: Message,
        buffer: Buffer,
    ) -> Operation {
        start!(self, Writes(buffer), |data| receive_message(probed, message, data))
    }

    /// Sends `from` and receives it at `receiver` into `to`, with no copy or guard, for messages too
    /// long to have them. Returns the length received. It aborts if a panic interrupts it.
    pub fn transfer(&self, from: &[u8], receiver: &Self, to: &mut [u8]) -> usize {
        struct Borrowed;
        impl Drop for Borrowed {
            fn drop(&mut self) {
                assert!(!std::thread::panicking(), "the library may still use borrowed memory");
            }
        }
        let _borrowed = Borrowed;
        let [from, to] = [Span::from(from), to.into()].map(ucp::raw::Data::host);
        let any = Match { tag: 0, mask: 0, peer: None };
        let operations = [
            start!(receiver, Access::None, |_none| receive(any, to)),
            start!(self, Access::None, |_none| send(self.peer, 0, from, false)),
        ];
        while !operations.iter().all(Operation::is_over) {
            self.progress();
            receiver.progress();
        }
        operations[0].outcome().len
    }

    /// Sends an active message.
    pub fn send_active(
        &self,
        id: u16,
        flags: ActiveFlags,
        header: &[u8],
        buffer: Buffer,
    ) -> Operation {
        start!(self, Reads(buffer), |data| send_active(self.peer, id, flags, header, data))
    }

    /// Appends to the stream.
    pub fn write_stream(&self, buffer: Buffer) -> Operation {
        start!(self, Reads(buffer), |data| write_stream(self.peer, data))
    }

    /// Reads at least `least` bytes from the stream, in multiples of `unit`.
    pub fn read_stream(&self, buffer: Buffer, least: usize, unit: usize) -> Operation {
        start!(self, Writes(buffer), |data| read_stream(self.peer, data, least, unit))
    }

    /// Writes the peer's memory.
    pub fn put(&self, key: &RemoteKey, remote: Remote, buffer: Buffer) -> Operation {
        start!(self, Reads(buffer), |data| put(self.peer, key, remote, data))
    }

    /// Reads the peer's memory.
    pub fn get(&self, key: &RemoteKey, remote: Remote, buffer: Buffer) -> Operation {
        start!(self, Writes(buffer), |data| get(self.peer, key, remote, data))
    }

    /// Changes a word of the peer's, and fetches its old value if there is a buffer for it.
    pub fn atomic(
        &self,
        key: &RemoteKey,
        address: u64,
        atomic: Atomic,
        old: Option<Buffer>,
    ) -> Operation {
        let access = old.map_or(Access::None, Writes);
        start!(self, access, |data| atomic(self.peer, key, address, atomic, data))
    }

    /// A put, and then an atomic on a signal word.
    pub fn put_with_signal(
        &self,
        (key, remote, buffer): (&RemoteKey, Remote, Buffer),
        signal: (&RemoteKey, u64, Atomic),
    ) -> Operation {
        start!(self, Reads(buffer), |data| put_with_signal(self.peer, (key, remote, data), signal))
    }

    /// Finds out whether the key's memory can be mapped.
    pub fn map(&self, key: &RemoteKey) -> Operation {
        Operation::start(Access::None, |_, completion| self.enter().map(self.peer, key, completion))
    }

    /// Flushes the peer.
    pub fn flush(&self) -> Operation {
        Operation::start(Access::None, |_, done| self.enter().flush(Some(self.peer), done))
    }

    /// Flushes all the worker's peers.
    pub fn flush_worker(&self) -> Operation {
        Operation::start(Access::None, |_, completion| self.enter().flush(None, completion))
    }

    /// Flushes the peer and gives up the handle.
    pub fn close(&self) -> Operation {
        Operation::start(Access::None, |_, completion| self.enter().close(self.peer, completion))
    }

    /// Cancels one of the worker's operations, even if it is over.
    pub fn cancel(&self, operation: &Operation) {
        operation.id.into_iter().for_each(|id| self.enter().cancel(id));
    }

    /// Gives one of the worker's operations a deadline.
    pub fn set_deadline(&self, operation: &Operation, deadline: Instant) {
        operation.id.into_iter().for_each(|id| self.enter().set_deadline(id, deadline));
    }
}
