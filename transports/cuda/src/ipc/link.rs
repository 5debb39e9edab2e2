//! What the two halves of a mover between processes share: the boards, the mappings and the copies.
//!
//! A copy runs between a buffer of this process and a region of the peer's, once that is mapped. A mapping
//! lasts until the peer has freed the memory, or the link is closed.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use ucs::{Error, ErrorKind, Result, Span, error};
use uct::{Peer, Report, Sleep, TransferId};

use super::batches::Batches;
use super::board::Board;
use super::descriptors::Descriptors;
use super::export::{Exports, Local};
use super::import::Import;
use super::process::Process;
use super::wire::{Block, Notice, Outbox, Region, Share};
use crate::copy::copier::Copier;
use crate::copy::streams::{Move, Way};
use crate::copy_kernel::Order;
use crate::driver::context::Uuid;
use crate::driver::pointer::Place;

/// Why a copy is made.
#[derive(Clone, Copy)]
pub enum Purpose {
    /// A fetch, from the peer's buffer.
    Pull(TransferId),
    /// The peer's fetch, into its memory, under this token.
    Push(u64),
    /// Part of a fetch, from this part of the bounce buffer.
    Drain(TransferId, Span),
    /// A put or a get, on the memory with this serial number on the peer's board.
    Access { id: TransferId, serial: u64, is_put: bool },
}

/// The mappings that a copy uses, one for each block.
type Held = SmallVec<[Arc<Import>; 1]>;

/// The runs of a copy: the address of each in the peer's region, and its memory here.
pub type Pieces = SmallVec<[(u64, Span); 1]>;

/// A copy whose blocks are being mapped.
struct Job {
    purpose: Purpose,
    local: Local,
    remote: Region,
    pieces: Pieces,
    held: Held,
}

/// A block's id, and the peer's answer when asked for its descriptor.
type Arrival<'a> = Option<(u64, Option<&'a OwnedFd>)>;

pub struct Link {
    pub peer: Peer,
    pub outbox: Outbox,
    /// It comes before the memory that its copies use, so that it is dropped first.
    batches: Batches<(Purpose, Held)>,
    ended: VecDeque<(Purpose, Result<()>)>,
    exports: Exports,
    /// By block, and then by device.
    imports: FxHashMap<u64, FxHashMap<i32, Arc<Import>>>,
    /// With its descriptor, if the peer has to find that by itself.
    own_board: Option<(Arc<Board>, Option<OwnedFd>)>,
    peer_board: Option<Board>,
    descriptors: Descriptors<Job>,
    /// The peer's devices that a device of ours has turned out not to reach.
    unreachable: FxHashMap<(Uuid, i32), Error>,
}

impl Link {
    pub fn new(peer: Peer) -> Self {
        let (outbox, ended, exports, imports, unreachable) = Default::default();
        let (batches, own_board, peer_board) = (Batches::new(), None, None);
        Self {
            peer,
            outbox,
            batches,
            ended,
            exports,
            imports,
            own_board,
            peer_board,
            descriptors: Descriptors::new(),
            unreachable,
        }
    }

    /// This end's board, which the first call makes and reports.
    pub fn introduce(&mut self, reports: &mut Vec<Report>) -> Result<Arc<Board>> {
        if let Some((board, _)) = &self.own_board {
            return Ok(board.clone());
        }
        let ((board, file), process) = (Board::create()?, std::process::id());
        let notice = Notice::Board { name: board.name(), process, descriptor: file.as_raw_fd() };
        let mut file = Some(file);
        self.outbox.post_with(&notice, file.take_if(|_| self.peer.descriptors));
        if let Some(Ok(Process(own))) = self.peer.descriptors.then(|| Process::open(process)) {
            self.outbox.post_with(&Notice::Process, Some(own));
        }
        self.outbox.flush(reports);
        Ok(self.own_board.insert((board.into(), file)).0.clone())
    }

    pub fn peer_board(&self) -> Option<&Board> {
        self.peer_board.as_ref()
    }

    /// Keeps the first that the peer gives.
    pub fn take_board(&mut self, board: Option<Board>) {
        self.peer_board = self.peer_board.take().or(board);
    }

    pub fn describe(&mut self, local: &Local, place: Place) -> Region {
        self.exports.describe(local, place, self.peer.descriptors)
    }

    pub fn describe_mappable(&mut self, span: Span) -> Result<Region> {
        let (local, place) = Local::new(span)?;
        let region = Some(self.describe(&local, place)).filter(Region::is_mappable);
        region.iter().for_each(|region| self.exports.note_lasting(region));
        region.ok_or_else(|| error!(Unsupported, "another process cannot map this GPU memory"))
    }

    /// Answers a peer that wants a block's descriptor, while these buffers are `open`.
    pub fn send_descriptor(&mut self, block: u64, open: impl Iterator<Item = Span>) {
        let log = |error: &_| ucs::log!(Info, "GPU memory cannot be shared: {error}");
        let descriptor = self.exports.descriptor(block, open).inspect_err(log);
        self.outbox.post_with(&Notice::Block(block), descriptor.ok());
    }

    pub fn take_descriptor(&mut self, block: u64, descriptor: Option<&OwnedFd>) {
        for job in self.descriptors.answered(block) {
            self.advance(job, Some((block, descriptor)));
        }
    }

    /// Lets go of a block that the peer has freed.
    pub fn forget(&mut self, block: u64) {
        self.imports.remove(&block);
    }

    /// Starts a copy between `local` and `remote`, which have the same length.
    pub fn start(&mut self, purpose: Purpose, local: Local, remote: Region) {
        let pieces = [(remote.start, local.span)].into();
        self.start_pieces(purpose, local, remote, pieces);
    }

    /// The same for `pieces` inside `remote`, whose memory here is like `local`.
    pub fn start_pieces(&mut self, purpose: Purpose, local: Local, remote: Region, pieces: Pieces) {
        if let (Purpose::Push(token), Some((board, _))) = (purpose, &self.own_board) {
            // Each word of the board has one invitation at a time, which bounds the pushes that wait here.
            let is_stale = |it| it == token || !board.is_open(it);
            self.descriptors
                .retain_jobs(|job| !matches!(job.purpose, Purpose::Push(it) if is_stale(it)));
        }
        self.advance(Job { purpose, local, remote, pieces, held: Held::new() }, None);
    }

    /// Starts the copy of `part` of the bounce buffer into `to`.
    ///
    /// # Safety
    /// Both stay valid until it has ended.
    pub unsafe fn drain(&mut self, id: TransferId, part: Span, to: &Local) {
        let order =
            Order { from: part.address as u64, to: to.span.address as u64, len: part.len as u64 };
        let copy = Move { order, way: to.way_to(to.copier.context.uuid) };
        // SAFETY: passed on to the caller.
        unsafe { self.batches.add(&to.copier, &[copy], (Purpose::Drain(id, part), Held::new())) };
    }

    fn advance(&mut self, mut job: Job, arrival: Arrival<'_>) {
        let invited = |token| self.own_board.as_ref().is_some_and(|(it, _)| it.is_open(token));
        if matches!(job.purpose, Purpose::Push(token) if !invited(token)) {
            return;
        }
        match self.map(&mut job, arrival) {
            Ok(true) => self.gather(job),
            Ok(false) => self.descriptors.want(job.remote.blocks[job.held.len()].id).push(job),
            Err(error) => {
                if error.kind() == ErrorKind::Unreachable {
                    let pair = (job.remote.uuid, job.local.copier.context.ordinal);
                    self.unreachable.insert(pair, error.clone());
                }
                self.ended.push_back((job.purpose, Err(error)));
            }
        }
    }

    /// The mapping of `block` for the device of `near`, if there is one.
    fn find(&self, block: &Block, near: &Arc<Copier>) -> Option<Arc<Import>> {
        let import = self.imports.get(&block.id)?.get(&near.context.ordinal)?;
        let is_alive = import.elsewhere(near).is_none_or(|other| other.context.is_alive());
        (is_alive && import.span().len as u64 == block.end - block.base).then(|| import.clone())
    }

    /// Whether all of the job's blocks are mapped. If not, it holds those before the first that is missing.
    fn map(&mut self, job: &mut Job, arrival: Arrival<'_>) -> Result<bool> {
        let (near, ordinal) = (&job.local.copier, job.local.copier.context.ordinal);
        if let Some(error) = self.unreachable.get(&(job.remote.uuid, ordinal)) {
            return Err(error.clone());
        }
        let mut complete = true;
        for block in &job.remote.blocks[job.held.len()..] {
            let answer = arrival.filter(|(id, _)| *id == block.id).map(|(_, answer)| answer);
            let import = match self.find(block, near) {
                Some(import) => import,
                None if block.share == Share::Descriptor && answer.is_none() => {
                    self.descriptors.want(block.id);
                    complete = false;
                    continue;
                }
                None => {
                    let import = Import::open(block, answer.flatten(), near);
                    let import =
                        import.map_err(|why| why.context("cannot map the peer's GPU memory"))?;
                    let mappings = self.imports.entry(block.id).or_default();
                    mappings.entry(ordinal).insert_entry(import.into()).get().clone()
                }
            };
            // From another context only the driver can copy it, and a gate may hold that up.
            if import.elsewhere(near).is_some_and(|it| it.gates.are_used() || near.gates.are_used())
            {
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

    fn gather(&mut self, Job { purpose, local, remote, pieces, held }: Job) {
        let outward = matches!(purpose, Purpose::Push(_) | Purpose::Access { is_put: true, .. });
        let (mut moves, way) =
            (SmallVec::<[_; 1]>::with_capacity(pieces.len()), local.way_to(remote.uuid));
        for (address, span) in pieces {
            let end = address + span.len as u64;
            let first = remote.blocks.partition_point(|block| block.end <= address);
            let blocks = remote.blocks[first..].iter().take_while(|block| block.base < end);
            moves.extend(blocks.zip(&held[first..]).map(|(block, import)| {
                let start = block.base.max(address);
                let here = span.address as u64 + (start - address);
                let there = import.span().address as u64 + (start - block.base);
                let (from, to) = if outward { (here, there) } else { (there, here) };
                let way = import.elsewhere(&local.copier).map_or(way, |_| Way::Driver);
                Move { order: Order { from, to, len: block.end.min(end) - start }, way }
            }));
        }
        // The claim comes last: nothing after it needs the peer, which may be waiting for it to end.
        match (purpose, &self.own_board, &self.peer_board) {
            (Purpose::Push(token), Some((board, _)), _) if !board.claim(token) => {}
            (Purpose::Access { serial, .. }, _, Some(board)) if !board.enter(serial) => {
                let revoked = error!(AccessDenied, "the GPU memory is no longer exposed");
                self.ended.push_back((purpose, Err(revoked)));
            }
            // SAFETY: `held` keeps the peer's side mapped. Ours is an open request's or, since the
            // receiver waits for a claimed push, an open offer's.
            _ => unsafe { self.batches.add(&local.copier, &moves, (purpose, held)) },
        }
    }

    /// Tells the peer that a copy which was gathered can write no more.
    fn end_claim(&self, purpose: Purpose) {
        match (purpose, &self.own_board, &self.peer_board) {
            (Purpose::Push(token), Some((board, _)), _) => board.finish(token),
            (Purpose::Access { serial, .. }, _, Some(board)) => board.leave(serial),
            _ => {}
        }
    }

    /// A copy that can write no more, or will not be made.
    pub fn next_ended(&mut self) -> Option<(Purpose, Result<()>)> {
        if self.ended.is_empty() {
            let (copies, outcome) = self.batches.next_ended()?;
            for (purpose, _) in copies {
                self.end_claim(purpose);
                self.ended.push_back((purpose, outcome.clone()));
            }
        }
        self.ended.pop_front()
    }

    /// Asks for descriptors, issues the copies and looks for freed memory. The other half wants progress again by `next`.
    pub fn progress(&mut self, now: Instant, next: Option<Instant>) -> Sleep {
        while let Some(block) = self.descriptors.next_to_ask() {
            self.outbox.post(&Notice::Want(block));
        }
        if !self.batches.should_linger(now, std::iter::empty()) {
            _ = self.batches.issue();
        }
        let next = next.into_iter().chain(self.exports.sweep(now, &mut self.outbox)).min();
        match self.batches.sleep(now) {
            _ if next == Some(now) || !self.ended.is_empty() => Sleep::No,
            Sleep::Yes => next.map_or(Sleep::Yes, Sleep::Until),
            sooner => sooner,
        }
    }

    /// Withdraws this end's buffers, and returns whether its copies are over. Mappings that one still
    /// holds go when it ends.
    pub fn close(&mut self) -> bool {
        self.own_board.iter().for_each(|(board, _)| board.withdraw());
        self.descriptors = Descriptors::new();
        self.imports.clear();
        Vec::from_iter(self.batches.abandon()).into_iter().for_each(|(it, _)| self.end_claim(it));
        while self.next_ended().is_some() {}
        self.batches.is_empty()
    }
}

/// The peer waits for this end's claimed copies, so those are seen through.
impl Drop for Link {
    fn drop(&mut self) {
        while !self.close() {
            std::thread::yield_now();
        }
    }
}
