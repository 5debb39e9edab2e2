//! The receiver's half of the mover between two processes: choosing who copies, and how.
//!
//! | Sender's buffer | Receiver's buffer | Way |
//! |---|---|---|
//! | mappable | any | the receiver pulls |
//! | not mappable | mappable | the sender pushes |
//! | not mappable | not mappable | the sender pushes into a bounce buffer, which the receiver drains |
//!
//! A GPU takes some 150 µs to switch between processes. So when both buffers are on one GPU and messages
//! go both ways, the worker with the lower id makes all the copies: the other invites it to push, and
//! pulls only if the invitation has not been claimed after a grace period.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};
use ucs::{Error, Result, Span, error};
use uct::{Fetch, Report, TransferId};

use super::board::{Board, Process, Tokens};
use super::bounce::Bounce;
use super::connection::{Connection, Held, Purpose};
use super::export::Local;
use super::report;
use super::wire::{Notice, Region, malformed};
use crate::kernel::Order;
use crate::plan::Move;

/// About what it costs to copy here instead: a switch of the GPU to this process, and one back.
const GRACE: Duration = Duration::from_micros(300);
/// After this many fetches with no offer, traffic is taken to be one-way, which needs no invitations.
/// They have then cost about as much as a wrong guess does.
const ONE_WAY: u32 = 256;

/// A push that is wanted: of a whole fetch, or of what is left of one.
struct Wish {
    id: TransferId,
    offer: TransferId,
    offset: usize,
    to: Local,
    /// `to` as the sender can map it, if it can.
    target: Option<Region>,
    /// The sender's buffer, if it could be pulled instead.
    source: Option<Region>,
}

/// A push that the sender has been invited to make.
struct Invitation {
    id: TransferId,
    to: Local,
    source: Option<Region>,
    /// The part of the bounce buffer that is pushed into, in place of `to`.
    through: Option<Span>,
}

/// A fetch through the bounce buffer.
struct Steps {
    /// Its parts on their way, plus one while it has a wish.
    open: usize,
    failure: Option<Error>,
}

#[derive(Default)]
pub struct Receiver {
    board: Option<Board>,
    /// The sender's process, if it pushes.
    process: Option<Process>,
    /// For how many more fetches traffic counts as two-way.
    two_way: u32,
    tokens: Tokens,
    wishes: VecDeque<Wish>,
    invitations: FxHashMap<u64, Invitation>,
    /// When each invitation that could be taken back will be.
    deadlines: VecDeque<(Instant, u64)>,
    pub bounce: Bounce,
    steps: FxHashMap<TransferId, Steps>,
    unconfirmed: FxHashSet<TransferId>,
}

impl Receiver {
    /// This and the next get no descriptor in a process that has run out of them.
    pub fn take_board(&mut self, file: Option<OwnedFd>) -> Result<()> {
        if self.board.is_some() {
            return Err(malformed());
        }
        self.board = file.map(Board::open).transpose()?;
        Ok(())
    }

    pub fn take_process(&mut self, descriptor: Option<OwnedFd>) -> Result<()> {
        if self.process.is_some() {
            return Err(malformed());
        }
        self.process = descriptor.filter(|_| self.board.is_some()).map(Process);
        Ok(())
    }

    /// This side has made an offer, so the peer is about to copy.
    pub fn note_offer(&mut self) {
        self.two_way = ONE_WAY;
    }

    /// Ends an invitation that the sender cannot claim, or has finished with.
    fn retire(&mut self, token: u64) -> Option<Invitation> {
        let invitation = self.invitations.remove(&token)?;
        self.tokens.give_back(token);
        Some(invitation)
    }

    /// Takes back every invitation, and returns whether the sender can write nothing any more.
    pub fn close(&mut self) -> bool {
        let (Some(board), Some(process)) = (&self.board, &self.process) else { return true };
        self.invitations.retain(|&token, _| !board.take_back(token) && board.is_claimed(token));
        self.invitations.is_empty() || process.has_exited()
    }
}

impl Connection {
    pub fn route(&mut self, fetch: Fetch<'_>) -> Result<()> {
        let Fetch { id, offer, mut key, offset, to } = fetch;
        let source = Region::read(&mut key)?.part(offset as u64, to.span.len as u64)?;
        let (to, place) = Local::new(to.span)?;
        let pushes = self.receiver.process.is_some();
        let take_turns = self.receiver.two_way > 0 && source.uuid == to.context.uuid;
        let follows = pushes && take_turns && self.peer.id < self.peer.local_id;
        self.receiver.two_way = self.receiver.two_way.saturating_sub(1);
        let source = Some(source).filter(Region::is_mappable);
        let target = (follows || source.is_none()).then(|| self.exports.describe(&to, place));
        match (source, target.filter(Region::is_mappable)) {
            (Some(source), None) => self.start(Purpose::Pull(id), to, source),
            (None, _) if !self.peer.descriptors => return Err(malformed()),
            (None, _) if !pushes => {
                let reason =
                    error!(OutOfResources, "no descriptor was free for the sender's board");
                self.outbox.report(Report::Declined(id, reason));
            }
            (source, target) => {
                if target.is_none() {
                    self.receiver.steps.insert(id, Steps { open: 1, failure: None });
                }
                self.receiver.wishes.push_back(Wish { id, offer, offset, to, target, source });
            }
        }
        Ok(())
    }

    /// Turns wishes into invitations, as far as tokens and the bounce buffer last.
    pub fn invite(&mut self, now: Instant) {
        while !self.receiver.tokens.is_empty()
            && let Some(mut wish) = self.receiver.wishes.pop_front()
        {
            if let Some(target) = wish.target.take() {
                let Wish { id, offer, offset, to, source, .. } = wish;
                self.post(
                    Invitation { id, to, source, through: None },
                    (offer, offset),
                    target,
                    now,
                );
                continue;
            }
            match self.invite_step(&mut wish, now) {
                Ok(false) => return self.receiver.wishes.push_front(wish),
                Ok(true) if wish.to.span.len > 0 => self.receiver.wishes.push_front(wish),
                outcome => self.step_ended(wish.id, outcome.map(drop)),
            }
        }
    }

    /// Invites a push of the front of `wish` into the bounce buffer, if that has room.
    fn invite_step(&mut self, wish: &mut Wish, now: Instant) -> Result<bool> {
        let steps = self.receiver.steps.get_mut(&wish.id).ok_or_else(malformed)?;
        steps.failure.clone().map_or(Ok(()), Err)?;
        let Some(part) = self.receiver.bounce.take(&wish.to.context, wish.to.span.len)? else {
            return Ok(false);
        };
        let (local, place) =
            Local::new(part).inspect_err(|_| self.receiver.bounce.give_back(part))?;
        steps.open += 1;
        let target = self.exports.describe(&local, place);
        let to = wish.to.take(part.len);
        let invitation = Invitation { id: wish.id, to, source: None, through: Some(part) };
        self.post(invitation, (wish.offer, wish.offset), target, now);
        wish.offset += part.len;
        wish.to.span = wish.to.span.skip(part.len);
        Ok(true)
    }

    fn post(
        &mut self,
        invitation: Invitation,
        from: (TransferId, usize),
        to: Region,
        now: Instant,
    ) {
        let Receiver { board, tokens, deadlines, invitations, .. } = &mut self.receiver;
        let token = tokens.take();
        board.iter().for_each(|board| board.invite(token));
        deadlines.extend(invitation.source.as_ref().map(|_| (now + GRACE, token)));
        invitations.insert(token, invitation);
        self.outbox.post(&Notice::Push { token, offer: from.0, offset: from.1 as u64, to });
    }

    /// Pulls what the sender has left unclaimed for too long. Returns whether more may fall due.
    pub fn take_back_overdue(&mut self, now: Instant) -> bool {
        while let Some(&(deadline, token)) = self.receiver.deadlines.front() {
            let invited = self.receiver.invitations.contains_key(&token);
            if invited && now < deadline {
                return true;
            }
            self.receiver.deadlines.pop_front();
            if invited
                && self.receiver.board.as_ref().is_some_and(|board| board.take_back(token))
                && let Some(Invitation { id, to, source: Some(source), .. }) =
                    self.receiver.retire(token)
            {
                self.start(Purpose::Pull(id), to, source);
            }
        }
        // A token may have come free.
        !self.receiver.wishes.is_empty() && self.receiver.invitations.is_empty()
    }

    pub fn pushed(&mut self, token: u64, failure: Option<String>) {
        // A refusal may cross with taking the invitation back.
        let Some(Invitation { id, to, source, through }) = self.receiver.retire(token) else {
            return;
        };
        let failure = failure.map(|text| error!(Unsupported, "at the sender: {text}"));
        match (failure, source, through) {
            (None, _, Some(part)) => {
                let (from, len) = (part.address as u64, part.len as u64);
                let order = Order { from, to: to.span.address as u64, len };
                let copy = Move { order, way: to.way_to(to.context.uuid) };
                let tag = (Purpose::Drain(id, part), Held::new());
                // SAFETY: the part is not given back, nor the fetch reported, until the copy has ended.
                unsafe { self.batches.add(&to.context, &[copy], tag) };
            }
            (Some(error), _, Some(part)) => self.drained(id, part, Err(error)),
            (Some(_), Some(source), None) => self.start(Purpose::Pull(id), to, source),
            (failure, _, None) => self.outbox.report(report(id, failure.map_or(Ok(()), Err))),
        }
    }

    pub fn drained(&mut self, id: TransferId, part: Span, outcome: Result<()>) {
        self.receiver.bounce.give_back(part);
        self.step_ended(id, outcome);
    }

    fn step_ended(&mut self, id: TransferId, outcome: Result<()>) {
        let Some(steps) = self.receiver.steps.get_mut(&id) else { return };
        steps.open -= 1;
        steps.failure = steps.failure.take().or(outcome.err());
        if steps.open == 0 {
            self.outbox.report(report(id, steps.failure.take().map_or(Ok(()), Err)));
            self.receiver.steps.remove(&id);
        }
    }

    /// What was read is the message only if the sender had not closed by the end of the copy.
    pub fn pulled(&mut self, id: TransferId, outcome: Result<()>) {
        match &self.receiver.board {
            Some(board) if board.is_withdrawn() => {
                let error = error!(PeerLost, "the sender withdrew its buffer");
                self.outbox.report(Report::Fetched(id, Err(error)));
            }
            None if outcome.is_ok() => {
                self.receiver.unconfirmed.insert(id);
                self.outbox.post(&Notice::Confirm(id));
            }
            _ => self.outbox.report(report(id, outcome)),
        }
    }

    pub fn confirmed(&mut self, id: TransferId) -> Result<()> {
        let id = self.receiver.unconfirmed.take(&id).ok_or_else(malformed)?;
        self.outbox.report(Report::Fetched(id, Ok(())));
        Ok(())
    }
}
