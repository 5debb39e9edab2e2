//! The mover between two processes: the sender's half, and the copies of both halves.
//!
//! A copy runs between a buffer of this process and a region of the peer's, once that is mapped. The
//! [receiver](super::receiver) decides which process makes it.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Instant;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;
use ucs::{Error, ErrorKind, Result, Span, error};
use uct::{Buffer, Fetch, Mover, Peer, Report, Sleep, TransferId};

use super::batch::Batches;
use super::board::{Board, Process};
use super::export::{Exports, Local};
use super::import::{Import, Imports};
use super::receiver::Receiver;
use super::wire::{Notice, Outbox, Region, Share, malformed};
use crate::context::Uuid;
use crate::kernel::Order;
use crate::plan::{Move, Way};
use crate::pointer::Place;

/// The most descriptors asked for at once. Far more would not fit in the socket that carries them.
const MOST_WANTED: usize = 64;

/// Why a copy is made.
#[derive(Clone, Copy)]
pub enum Purpose {
    /// A fetch, from the peer's buffer.
    Pull(TransferId),
    /// The peer's fetch, into its memory, under this token.
    Push(u64),
    /// Part of a fetch, from this part of the bounce buffer.
    Drain(TransferId, Span),
}

/// The mappings that a copy uses, one for each block.
pub type Held = SmallVec<[Arc<Import>; 1]>;

/// A copy whose blocks are being mapped.
struct Job {
    purpose: Purpose,
    local: Local,
    remote: Region,
    held: Held,
}

/// A block's id, and the peer's answer when asked for its descriptor.
type Arrival<'a> = Option<(u64, Option<&'a OwnedFd>)>;

pub struct Connection {
    pub peer: Peer,
    /// It comes before the memory that its copies use, so that it is dropped first.
    pub batches: Batches<(Purpose, Held)>,
    pub receiver: Receiver,
    pub exports: Exports,
    pub outbox: Outbox,
    imports: Imports,
    offers: FxHashMap<TransferId, Local>,
    /// Made for the first offer, if the connection carries descriptors.
    board: Option<Board>,
    /// Whether the peer has been told that it may ask for pushes.
    pushes: bool,
    /// Copies that wait for descriptors, and the blocks that have been asked for.
    parked: Vec<Job>,
    wanted: FxHashSet<u64>,
    /// The peer's devices that a device of ours has turned out not to reach.
    unreachable: FxHashMap<(Uuid, i32), Error>,
}

impl Connection {
    pub fn new(peer: Peer, imports: Imports) -> Self {
        Self {
            peer,
            batches: Batches::new(),
            receiver: Receiver::default(),
            exports: Exports::new(peer.descriptors),
            outbox: Outbox::default(),
            imports,
            offers: FxHashMap::default(),
            board: None,
            pushes: false,
            parked: Vec::new(),
            wanted: FxHashSet::default(),
            unreachable: FxHashMap::default(),
        }
    }

    fn introduce(&mut self, reports: &mut Vec<Report>) -> Result<()> {
        let (board, file) = Board::create()?;
        self.board = Some(board);
        self.outbox.post_with(&Notice::Board, Some(file));
        match Process::this() {
            Ok(Process(descriptor)) => {
                self.pushes = true;
                self.outbox.post_with(&Notice::Process, Some(descriptor));
            }
            Err(error) => ucs::log!(Info, "only receivers will copy GPU messages: {error}"),
        }
        self.outbox.flush(reports);
        Ok(())
    }

    /// Starts a copy between `local` and `remote`, which have the same length.
    pub fn start(&mut self, purpose: Purpose, local: Local, remote: Region) {
        self.advance(Job { purpose, local, remote, held: Held::new() }, None);
    }

    fn advance(&mut self, mut job: Job, arrival: Arrival<'_>) {
        let invited = |token| self.board.as_ref().is_some_and(|board| board.is_open(token));
        if matches!(job.purpose, Purpose::Push(token) if !invited(token)) {
            return;
        }
        match self.map(&mut job, arrival) {
            Ok(true) => self.gather(job),
            Ok(false) => self.parked.push(job),
            Err(error) => {
                if error.kind() == ErrorKind::Unreachable {
                    let pair = (job.remote.uuid, job.local.context.ordinal);
                    self.unreachable.insert(pair, error.clone());
                }
                self.ended(job.purpose, Err(error));
            }
        }
    }

    /// Whether all of the job's blocks are mapped. If not, an answer is on its way, and it tries again then.
    fn map(&mut self, job: &mut Job, arrival: Arrival<'_>) -> Result<bool> {
        let near = &job.local.context;
        if let Some(error) = self.unreachable.get(&(job.remote.uuid, near.ordinal)) {
            return Err(error.clone());
        }
        let mut complete = true;
        for block in &job.remote.blocks[job.held.len()..] {
            let answer = arrival.filter(|(id, _)| *id == block.id).map(|(_, answer)| answer);
            let import = match self.imports.find(block, near) {
                Some(import) => import,
                None if block.share == Share::Descriptor && answer.is_none() => {
                    if self.wanted.len() < MOST_WANTED && self.wanted.insert(block.id) {
                        self.outbox.post(&Notice::Want(block.id));
                    }
                    complete = false;
                    continue;
                }
                None => self.imports.open(block, answer.flatten(), near)?,
            };
            if !import.suits(near) {
                return Err(error!(
                    Unsupported,
                    "it is mapped in another CUDA context, and one of the two has stream-ordered transfers"
                ));
            }
            if complete {
                job.held.push(import);
            }
        }
        Ok(complete)
    }

    fn gather(&mut self, Job { purpose, local, remote, held }: Job) {
        let moves = remote.blocks.iter().zip(&held).map(|(block, import)| {
            let start = block.base.max(remote.start);
            let here = local.span.address as u64 + (start - remote.start);
            let there = import.address() + (start - block.base);
            let (from, to) =
                if let Purpose::Push(_) = purpose { (here, there) } else { (there, here) };
            let len = block.end.min(remote.end) - start;
            let way =
                if import.is_in(&local.context) { local.way_to(remote.uuid) } else { Way::Driver };
            Move { order: Order { from, to, len }, way }
        });
        let moves: SmallVec<[_; 1]> = moves.collect();
        // The claim comes last: nothing after it needs the peer, which may be waiting to close.
        let claim = |token| self.board.as_ref().is_some_and(|board| board.claim(token));
        if !matches!(purpose, Purpose::Push(token) if !claim(token)) {
            // SAFETY: `held` keeps the peer's side mapped. Ours is an open fetch's or, since the
            // receiver waits for a claimed push, an open offer's.
            unsafe { self.batches.add(&local.context, &moves, (purpose, held)) };
        }
    }

    /// A copy can write no more, or will not be made.
    fn ended(&mut self, purpose: Purpose, outcome: Result<()>) {
        match purpose {
            Purpose::Pull(id) => self.pulled(id, outcome),
            Purpose::Drain(id, part) => self.drained(id, part, outcome),
            Purpose::Push(token) => {
                self.finish_claim(purpose);
                let failure = outcome.err().map(|error| error.to_string());
                self.outbox.post(&Notice::Pushed { token, failure });
            }
        }
    }

    fn finish_claim(&self, purpose: Purpose) {
        if let (Purpose::Push(token), Some(board)) = (purpose, &self.board)
            && board.is_claimed(token)
        {
            board.finish(token);
        }
    }

    fn push(&mut self, token: u64, offer: TransferId, offset: u64, to: Region) -> Result<()> {
        let mut from = self.offers.get(&offer).ok_or_else(malformed)?.clone();
        from.span = from.span.skip(offset as usize).take(to.len() as usize);
        if !self.pushes || !to.is_mappable() || from.span.len as u64 != to.len() {
            return Err(malformed());
        }
        // Each word of the board has one invitation at a time, which bounds the pushes that wait here.
        let board = self.board.as_ref().ok_or_else(malformed)?;
        let is_stale = |it| it == token || !board.is_open(it);
        self.parked.retain(|job| !matches!(job.purpose, Purpose::Push(it) if is_stale(it)));
        // An application that frees a buffer in flight gets an error, where a kernel would fault.
        match Place::of(from.span) {
            Ok(_) => self.start(Purpose::Push(token), from, to),
            Err(error) => self.ended(Purpose::Push(token), Err(error)),
        }
        Ok(())
    }

    fn take(&mut self, notice: Notice, descriptor: Option<OwnedFd>) -> Result<()> {
        match notice {
            Notice::Board => self.receiver.take_board(descriptor)?,
            Notice::Process => self.receiver.take_process(descriptor)?,
            Notice::Push { token, offer, offset, to } => self.push(token, offer, offset, to)?,
            Notice::Pushed { token, failure } => self.pushed(token, failure),
            Notice::Want(_) if !self.peer.descriptors => return Err(malformed()),
            Notice::Want(block) => {
                let descriptor = self.exports.descriptor(block).inspect_err(|error| {
                    ucs::log!(Info, "GPU memory cannot be shared: {error}");
                });
                self.outbox.post_with(&Notice::Block(block), descriptor.ok());
            }
            Notice::Block(block) => {
                self.wanted.remove(&block);
                for job in std::mem::take(&mut self.parked) {
                    self.advance(job, Some((block, descriptor.as_ref())));
                }
            }
            Notice::Confirm(id) => self.outbox.post(&Notice::Confirmed(id)),
            Notice::Confirmed(id) => self.confirmed(id)?,
        }
        Ok(())
    }
}

impl Mover for Connection {
    unsafe fn offer(
        &mut self,
        id: TransferId,
        from: Buffer,
        key: &mut Vec<u8>,
        reports: &mut Vec<Report>,
    ) -> Result<()> {
        let (local, place) = Local::new(from.span)?;
        if self.peer.descriptors && self.board.is_none() {
            self.introduce(reports)?;
        }
        let region = self.exports.describe(&local, place);
        if !region.is_mappable() && !self.pushes {
            return Err(error!(
                Unsupported,
                "this GPU memory has no IPC handle, and staging it on the GPU needs the \
                 shared-memory transport"
            ));
        }
        region.write(key);
        self.receiver.note_offer();
        self.offers.insert(id, local);
        Ok(())
    }

    fn release(&mut self, id: TransferId) {
        self.offers.remove(&id);
    }

    unsafe fn fetch(&mut self, fetch: Fetch<'_>, reports: &mut Vec<Report>) {
        if let Err(error) = self.route(fetch) {
            reports.push(Report::Fetched(fetch.id, Err(error)));
        }
    }

    fn notice(
        &mut self,
        mut bytes: &[u8],
        mut descriptor: Option<OwnedFd>,
        _reports: &mut Vec<Report>,
    ) -> Result<()> {
        loop {
            self.take(Notice::read(&mut bytes)?, descriptor.take())?;
            if bytes.is_empty() {
                return Ok(());
            }
        }
    }

    fn progress(&mut self, _waker: &Waker, reports: &mut Vec<Report>) -> Sleep {
        while let Some((copies, outcome)) = self.batches.next_ended() {
            copies.into_iter().for_each(|(purpose, _)| self.ended(purpose, outcome.clone()));
            self.imports.shrink();
        }
        let now = Instant::now();
        self.invite(now);
        let expecting = self.take_back_overdue(now);
        if !self.batches.should_linger(now, std::iter::empty()) {
            _ = self.batches.issue();
        }
        self.outbox.flush(reports);
        let expiry = self.imports.expire(now).into_iter().chain(self.receiver.bounce.expire(now));
        match self.batches.sleep(now) {
            _ if expecting => Sleep::No,
            Sleep::Yes => expiry.min().map_or(Sleep::Yes, Sleep::Until),
            sooner => sooner,
        }
    }

    fn close(&mut self) -> Poll<()> {
        self.board.iter().for_each(Board::withdraw);
        self.parked.clear();
        let mut over: Vec<_> = self.batches.abandon().collect();
        over.extend(std::iter::from_fn(|| self.batches.next_ended()).flat_map(|(tags, _)| tags));
        over.into_iter().for_each(|(purpose, _)| self.finish_claim(purpose));
        // Mappings that a copy still holds go when it ends.
        self.imports.clear();
        let pushes_over = self.receiver.close();
        if pushes_over && self.batches.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // The peer waits for our claimed copies, so those are seen through. Its own are not waited for.
        while self.close().is_pending() && !self.batches.is_empty() {
            std::thread::yield_now();
        }
    }
}
