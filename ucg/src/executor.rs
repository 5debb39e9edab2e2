//! Carrying out commands on `ucp`, for the host's calls and for the proxy alike.
//!
//! A signal is an add behind a fence, which `ucp` withholds if a write before it failed. That is all
//! the ordering there is, so it holds over every transport, however that splits or stripes the data.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ucp::raw::{Atomic, AtomicOp, Completion, Data, EndpointId, Outcome, Remote, Started, Width};
use ucp::{Address, RemoteKey, Worker};
use ucs::{Error, Result, Span, error};

use crate::Group;
use crate::layout::*;
use crate::polling::spin;

/// A command that has been started.
pub struct Ticket {
    is_over: AtomicBool,
    /// The command's payload, or what an atomic fetched.
    words: [AtomicU64; INLINE / 8],
    peer: u64,
    failure: Arc<OnceLock<Error>>,
}

impl Ticket {
    /// Whether it is over. If it failed, the executor has too.
    pub fn is_over(&self) -> bool {
        self.is_over.load(Acquire)
    }

    fn end(&self, outcome: Outcome) {
        if let Err(error) = outcome.result {
            let _ = self
                .failure
                .set(error.context(format_args!("an operation on {}", name(self.peer))));
        }
        self.is_over.store(true, Release);
    }

    unsafe fn notify(ticket: *mut (), outcome: Outcome) {
        // SAFETY: it is the reference that `Executor::launch` gave away, and this runs once.
        unsafe { Arc::from_raw(ticket.cast::<Self>()) }.end(outcome);
    }
}

/// A command's peer, for a message.
pub fn name(peer: u64) -> String {
    if peer == ALL_PEERS { "all ranks".into() } else { format!("rank {}", peer as i64) }
}

/// A communicator's worker, and what it knows of the peers.
pub struct Executor {
    pub worker: Worker,
    pub group: Group,
    pub timeout: Duration,
    peers: Vec<EndpointId>,
    /// Where each peer has the counters that take our signals.
    counters: Vec<RemoteKey>,
    /// The first failure, which is for good. Each ticket holds it, so it also counts them.
    failure: Arc<OnceLock<Error>>,
}

/// The offset of the counter for signals from `sender` on `lane`.
pub fn counter_offset(lane: u64, sender: usize, ranks: usize) -> usize {
    (1 + lane as usize * ranks + sender) * COUNTER
}

impl Executor {
    pub fn new(
        group: &Group,
        worker: Worker,
        peers: Vec<(Address, RemoteKey)>,
        timeout: Duration,
    ) -> Result<Self> {
        let (addresses, counters): (Vec<_>, _) = peers.into_iter().unzip();
        let peers =
            addresses.iter().map(|it| worker.enter().endpoint(it)).collect::<Result<_>>()?;
        Ok(Self { worker, group: group.clone(), timeout, peers, counters, failure: Arc::default() })
    }

    pub fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Records `error` unless there is an earlier one, and returns whichever stands.
    pub fn fail(&self, error: Error) -> Error {
        self.failure.get_or_init(|| error).clone()
    }

    /// Waits until `is_over`, a failure, or the timeout, which `what` then explains.
    pub fn wait(
        &self,
        mut is_over: impl FnMut() -> bool,
        what: impl FnOnce() -> String,
    ) -> Result<()> {
        match spin(&self.worker, self.timeout, || is_over() || self.failure.get().is_some()) {
            true => self.check(),
            false => {
                Err(self.fail(error!(TimedOut, "waited {:?} in vain for {}", self.timeout, what())))
            }
        }
    }

    fn finish(&self, ticket: &Ticket) -> Result<()> {
        self.wait(|| ticket.is_over(), || format!("an operation on {} to end", name(ticket.peer)))
    }

    /// Carries out a command of the host's. As in a kernel, a get and a flush are waited for.
    pub fn run(&self, command: Command) -> Result<()> {
        self.wait(
            || Arc::strong_count(&self.failure) <= RING,
            || "earlier operations to end".into(),
        )?;
        let ticket = self.start(command)?;
        if matches!(command.kind, GET | FLUSH) { self.finish(&ticket) } else { self.check() }
    }

    /// Checks a command, whoever made it, and starts it.
    pub fn start(&self, command: Command) -> Result<Arc<Ticket>> {
        let Command { kind, peer, remote, size, lane, payload, .. } = command;
        self.check()?;
        if (kind, peer) == (FLUSH, ALL_PEERS) {
            return Ok(self.launch(peer, |_, done| self.worker.enter().flush(None, done)));
        }
        self.group.check_peer(peer as usize)?;
        let id = self.peers[peer as usize];
        if kind == FLUSH {
            return Ok(self.launch(peer, |_, done| self.worker.enter().flush(Some(id), done)));
        }
        let (theirs, there) = self.group.0.directory.find(remote, size)?;
        let key = &theirs.keys[peer as usize];
        let address = key.address() + there as u64;
        if matches!(kind, ADD_INTEGER | ADD_FLOAT) {
            return self.add(command, key, address);
        }
        let source = (kind != PUT_INLINE).then(|| self.local_data(command)).transpose()?;
        // SAFETY: the data keeps its memory registered, and nobody has a reference to a window's bytes.
        // A payload is in the ticket, which the completion holds.
        Ok(self.launch(peer, |ticket, done| unsafe {
            let data = source.unwrap_or_else(|| {
                ticket.words.iter().zip(payload).for_each(|(word, bits)| word.store(bits, Relaxed));
                Data::host(Span::new(ticket.words.as_ptr(), INLINE.min(size as usize)))
            });
            let (entered, place) = (self.worker.enter(), Remote::At(address));
            match (kind, lane) {
                (GET, _) => entered.get(id, key, place, data, done),
                (_, NO_LANE) => entered.put(id, key, place, data, done),
                _ => entered.put_with_signal(
                    id,
                    (key, place, data),
                    self.signal(peer as usize, lane),
                    done,
                ),
            }
        }))
    }

    /// This rank's side of a put or a get.
    fn local_data(&self, Command { peer, remote, local, size, .. }: Command) -> Result<Data> {
        let (window, start) = self.group.0.directory.find(local, size)?;
        let distance = (peer as usize == self.group.rank()).then(|| remote.abs_diff(local));
        match distance {
            _ if size == 0 || distance == Some(0) => Ok(Data::empty()),
            Some(distance) if distance < size => {
                Err(error!(InvalidInput, "the source and the destination overlap"))
            }
            _ => window.memory.registration().data(start, size as usize),
        }
    }

    fn signal(&self, peer: usize, lane: u64) -> (&RemoteKey, u64, Atomic) {
        let (key, offset) =
            (&self.counters[peer], counter_offset(lane, self.group.rank(), self.peers.len()));
        let one = Atomic { op: AtomicOp::Add, width: Width::U64, operand: 1, compare: 0 };
        (key, key.address() + offset as u64, one)
    }

    fn add(
        &self,
        Command { kind, peer, local: bits, size, .. }: Command,
        key: &RemoteKey,
        address: u64,
    ) -> Result<Arc<Ticket>> {
        let width = if size == 4 { Width::U32 } else { Width::U64 };
        let atomic = |op, operand, compare, fetched| {
            // SAFETY: the completion holds the ticket, whose word is read only once that is over.
            self.launch(peer, |ticket, done| unsafe {
                let old = Data::host(Span::new(ticket.words[0].as_ptr(), fetched));
                let atomic = Atomic { op, width, operand, compare };
                self.worker.enter().atomic(
                    self.peers[peer as usize],
                    key,
                    address,
                    atomic,
                    old,
                    done,
                )
            })
        };
        if kind == ADD_INTEGER {
            return Ok(atomic(AtomicOp::Add, bits, 0, 0));
        }
        // No transport adds floating-point numbers. Each swap that loses tells the value to try next.
        let mut guess = 0;
        loop {
            let sum = match width {
                Width::U32 => {
                    (f32::from_bits(guess as u32) + f32::from_bits(bits as u32)).to_bits().into()
                }
                Width::U64 => (f64::from_bits(guess) + f64::from_bits(bits)).to_bits(),
            };
            let ticket = atomic(AtomicOp::CompareSwap, sum, guess, width as usize);
            self.finish(&ticket)?;
            if std::mem::replace(&mut guess, u64::from_le(ticket.words[0].load(Relaxed))) == guess {
                return Ok(ticket);
            }
        }
    }

    /// Has `operation` start something with a new ticket's completion.
    fn launch(
        &self,
        peer: u64,
        operation: impl FnOnce(&Ticket, &dyn Fn() -> Option<Completion>) -> Started,
    ) -> Arc<Ticket> {
        let failure = self.failure.clone();
        let ticket =
            Arc::new(Ticket { is_over: false.into(), words: Default::default(), peer, failure });
        let completion = || {
            let ticket = Arc::into_raw(ticket.clone()).cast_mut().cast();
            // SAFETY: `notify` takes that reference back, on any thread.
            Some(unsafe { Completion::new(Ticket::notify, ticket) })
        };
        if let Started::Done(outcome) = operation(&ticket, &completion) {
            ticket.end(outcome);
        }
        ticket
    }
}

/// What has been started still arrives.
impl Drop for Executor {
    fn drop(&mut self) {
        if let Ok(flush) =
            self.start(Command { kind: FLUSH, peer: ALL_PEERS, ..Command::default() })
        {
            spin(&self.worker, self.group.context().settings().close_timeout, || flush.is_over());
        }
    }
}
