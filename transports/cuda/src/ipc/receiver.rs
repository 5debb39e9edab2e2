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
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};
use ucs::{Error, Result, Span, error};
use uct::{Fetch, Report, TransferId};

use super::board::Tokens;
use super::bounce::Bounce;
use super::export::Local;
use super::link::{Link, Purpose};
use super::process::Process;
use super::wire::{Notice, Region, malformed, read};

/// About what it costs to copy here instead: a switch of the GPU to this process, and one back.
const GRACE: Duration = Duration::from_micros(300);
/// After this many fetches with no offer, traffic is taken to be one-way, which needs no invitations.
/// They have then cost about as much as a wrong guess does.
const ONE_WAY: u32 = 256;

/// A push that is wanted: of a whole fetch, or of what is left of one.
struct QueuedPush {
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
struct Bounced {
    /// Its parts on their way, plus one while it has a queued push.
    open: usize,
    failure: Option<Error>,
}

#[derive(Default)]
pub struct Receiver {
    /// The sender's process, if it pushes.
    process: Option<Process>,
    /// For how many more fetches traffic counts as two-way.
    two_way: u32,
    tokens: Tokens,
    queued: VecDeque<QueuedPush>,
    invitations: FxHashMap<u64, Invitation>,
    /// When each invitation that could be taken back will be.
    deadlines: VecDeque<(Instant, u64)>,
    bounce: Bounce,
    bounced: FxHashMap<TransferId, Bounced>,
    unconfirmed: FxHashSet<TransferId>,
}

impl Receiver {
    /// The sender can be asked to push, as its exit can be seen. It has a board.
    pub fn watch(&mut self, process: Option<Process>) {
        self.process = self.process.take().or(process);
    }

    /// This side has made an offer, so the peer is about to copy.
    pub fn note_offer(&mut self) {
        self.two_way = ONE_WAY;
    }

    /// The buffers that the sender is invited to push into.
    pub fn invited(&self) -> impl Iterator<Item = Span> {
        self.invitations.values().map(|it| it.to.span)
    }

    /// Ends an invitation that the sender cannot claim, or has finished with.
    fn retire(&mut self, token: u64) -> Option<Invitation> {
        let invitation = self.invitations.remove(&token)?;
        self.tokens.give_back(token);
        Some(invitation)
    }

    /// Takes back every invitation, and returns whether the sender can write nothing any more.
    pub fn close(&mut self, link: &Link) -> bool {
        let (Some(board), Some(process)) = (link.peer_board(), &self.process) else { return true };
        self.invitations.retain(|&token, _| !board.take_back(token) && board.is_claimed(token));
        self.invitations.is_empty() || process.has_exited()
    }

    pub fn route(&mut self, link: &mut Link, fetch: Fetch<'_>) -> Result<()> {
        let Fetch { id, offer, mut key, offset, to } = fetch;
        let source = read::<Region>(&mut key)?.part(offset as u64, to.span.len as u64)?;
        let (to, place) = Local::new(to.span)?;
        let pushes = self.process.is_some();
        let take_turns = self.two_way > 0 && source.uuid == to.copier.context.uuid;
        let follows = pushes && take_turns && link.peer.id < link.peer.local_id;
        self.two_way = self.two_way.saturating_sub(1);
        let source = Some(source).filter(Region::is_mappable);
        let target = (follows || source.is_none()).then(|| link.describe(&to, place));
        match (source, target.filter(Region::is_mappable)) {
            (Some(source), None) => link.start(Purpose::Pull(id), to, source),
            (None, _) if !pushes => {
                let reason =
                    "this GPU memory has no IPC handle, and its owner cannot be asked to copy it";
                link.outbox.end(id, Err(error!(Unsupported, "{reason}")));
            }
            (source, target) => {
                if target.is_none() {
                    self.bounced.insert(id, Bounced { open: 1, failure: None });
                }
                self.queued.push_back(QueuedPush { id, offer, offset, to, target, source });
            }
        }
        Ok(())
    }

    /// Moves fetches along, and returns when it must do so again.
    pub fn progress(&mut self, link: &mut Link, now: Instant) -> Option<Instant> {
        self.invite(link, now);
        if self.take_back_overdue(link, now) { Some(now) } else { self.bounce.expire(now) }
    }

    /// Turns queued pushes into invitations, as far as tokens and the bounce buffer last.
    fn invite(&mut self, link: &mut Link, now: Instant) {
        while !self.tokens.is_empty()
            && let Some(mut push) = self.queued.pop_front()
        {
            if let Some(target) = push.target.take() {
                let QueuedPush { id, offer, offset, to, source, .. } = push;
                let invitation = Invitation { id, to, source, through: None };
                self.post(link, invitation, (offer, offset), target, now);
                continue;
            }
            match self.invite_step(link, &mut push, now) {
                Ok(false) => return self.queued.push_front(push),
                Ok(true) if push.to.span.len > 0 => self.queued.push_front(push),
                outcome => self.step_ended(link, push.id, outcome.map(drop)),
            }
        }
    }

    /// Invites a push of the front of `push` into the bounce buffer, if that has room.
    fn invite_step(
        &mut self,
        link: &mut Link,
        push: &mut QueuedPush,
        now: Instant,
    ) -> Result<bool> {
        let bounced = self.bounced.get_mut(&push.id).ok_or_else(malformed)?;
        bounced.failure.clone().map_or(Ok(()), Err)?;
        let Some(part) =
            self.bounce.take(&push.to.copier, push.to.span.len, link.peer.descriptors)?
        else {
            return Ok(false);
        };
        let target = link.describe_mappable(part).inspect_err(|_| self.bounce.give_back(part))?;
        bounced.open += 1;
        let to = push.to.take(part.len);
        let invitation = Invitation { id: push.id, to, source: None, through: Some(part) };
        self.post(link, invitation, (push.offer, push.offset), target, now);
        push.offset += part.len;
        push.to.span = push.to.span.skip(part.len);
        Ok(true)
    }

    fn post(
        &mut self,
        link: &mut Link,
        invitation: Invitation,
        from: (TransferId, usize),
        to: Region,
        now: Instant,
    ) {
        let token = self.tokens.take();
        link.peer_board().inspect(|board| board.invite(token));
        self.deadlines.extend(invitation.source.as_ref().map(|_| (now + GRACE, token)));
        self.invitations.insert(token, invitation);
        link.outbox.post(&Notice::Push { token, offer: from.0, offset: from.1 as u64, to });
    }

    /// Pulls what the sender has left unclaimed for too long. Returns whether more may fall due.
    fn take_back_overdue(&mut self, link: &mut Link, now: Instant) -> bool {
        while let Some(&(deadline, token)) = self.deadlines.front() {
            let invited = self.invitations.contains_key(&token);
            if invited && now < deadline {
                return true;
            }
            self.deadlines.pop_front();
            if invited
                && link.peer_board().is_some_and(|board| board.take_back(token))
                && let Some(Invitation { id, to, source: Some(source), .. }) = self.retire(token)
            {
                link.start(Purpose::Pull(id), to, source);
            }
        }
        // A token may have come free.
        !self.queued.is_empty() && self.invitations.is_empty()
    }

    pub fn pushed(&mut self, link: &mut Link, token: u64, failure: Option<String>) {
        // A refusal may cross with taking the invitation back.
        let Some(Invitation { id, to, source, through }) = self.retire(token) else {
            return;
        };
        let failure = failure.map(|text| error!(Unsupported, "at the sender: {text}"));
        match (failure, source, through) {
            // SAFETY: the part is not given back, nor the fetch reported, until the copy has ended.
            (None, _, Some(part)) => unsafe { link.drain(id, part, &to) },
            (Some(error), _, Some(part)) => self.drained(link, id, part, Err(error)),
            (Some(_), Some(source), None) => link.start(Purpose::Pull(id), to, source),
            (failure, _, None) => link.outbox.end(id, failure.map_or(Ok(()), Err)),
        }
    }

    pub fn drained(&mut self, link: &mut Link, id: TransferId, part: Span, outcome: Result<()>) {
        self.bounce.give_back(part);
        self.step_ended(link, id, outcome);
    }

    fn step_ended(&mut self, link: &mut Link, id: TransferId, outcome: Result<()>) {
        let Some(bounced) = self.bounced.get_mut(&id) else { return };
        bounced.open -= 1;
        bounced.failure = bounced.failure.take().or(outcome.err());
        if bounced.open == 0 {
            link.outbox.end(id, bounced.failure.take().map_or(Ok(()), Err));
            self.bounced.remove(&id);
        }
    }

    /// What was read is the message only if the sender had not closed by the end of the copy.
    pub fn pulled(&mut self, link: &mut Link, id: TransferId, outcome: Result<()>) {
        match link.peer_board() {
            Some(board) if board.is_withdrawn() => {
                let error = error!(PeerLost, "the sender withdrew its buffer");
                link.outbox.report(Report::Fetched(id, Err(error)));
            }
            None if outcome.is_ok() => {
                self.unconfirmed.insert(id);
                link.outbox.post(&Notice::Confirm(id));
            }
            _ => link.outbox.end(id, outcome),
        }
    }

    pub fn confirmed(&mut self, link: &mut Link, id: TransferId) -> Result<()> {
        let id = self.unconfirmed.take(&id).ok_or_else(malformed)?;
        link.outbox.report(Report::Fetched(id, Ok(())));
        Ok(())
    }
}
