//! How endpoints and connections end: by agreement, for good, or by failure.
//!
//! Closing an endpoint never stops a worker receiving. A side with no use left for a connection says
//! `Bye`, and the link goes only if the other side has none either; a later send dials again.
//! `Gone` is final, and ends a listener's connection or all of a worker's.

use std::mem::{forget, replace};

use ucs::{Error, ErrorKind, error, log};

use super::open::{Open, Parting};
use super::{Connection, Failure, Job, Parts, Phase, cancel, overdue};
use crate::endpoint::{EndpointId, Stream};
use crate::link::{AnyChannel, Link, Remains};
use crate::reactor::Timer;
use crate::request::{Ending, Flags, Requests, State, Transfer};
use crate::rma::Action;
use crate::stamp::Stamp;
use crate::wire::{Frame, Kind, header};

impl Connection {
    /// Gives up one handle on an endpoint. With its last, the requests that only wait end. The others go on,
    /// unless this is by `force`; if no other endpoint is left, that breaks the connection.
    pub fn release(&mut self, number: u32, force: bool, parts: &mut Parts) {
        if !self.endpoints.release(number) {
            return;
        }
        let (is_last, limit) =
            (self.endpoints.handles() == 0, parts.resources.settings().close_timeout);
        if self.is_awaited {
            for receive in parts.tags.take_posted_for(self.name, Some(number)) {
                let id = parts.requests.unpost(receive);
                parts.requests.cancel(id);
            }
            self.is_awaited = !is_last;
        }
        // A server takes and drops a handle for each answer, and must not pass the earlier ones each time.
        let is_open = |it: &Transfer| it.endpoint() == Some(number) && !it.is_over();
        let may_end_some = force || self.endpoints.may_wait(number);
        for id in if may_end_some { parts.requests.of(self.key, is_open) } else { Vec::new() } {
            let is_aborted = force && !is_last && !parts.requests[id].has(Flags::PASSIVE);
            if is_aborted {
                // What has begun needs its peer to end it, and nothing but a broken connection can stand in.
                parts.requests[id].mark(Flags::ABORTED);
                parts.reactor.set_timer(parts.reactor.now() + limit, Timer::Close(id));
            }
            if is_aborted || parts.requests[id].has(Flags::PASSIVE) {
                cancel(Some(self), id, parts);
            }
        }
        self.settle(parts);
        let breaks = force && is_last && self.is_used(parts) && self.failure().is_none();
        // What has left was reported as sent, and here there is nobody else to read it later.
        while breaks && self.link().is_some_and(Link::has_own_frames) {
            self.serve_now(parts);
        }
        if let Some(stream) = self.endpoints.remove(number) {
            stream.discard(&mut self.origin(&parts.budget));
        }
        if let Some(open) = self.open().filter(|_| is_last) {
            open.want_to_part();
            // By force, it does not wait to hear of its writes.
            let order = open.initiator.order();
            order.confirm(if force && !breaks { order.written() } else { 0 });
        }
        if breaks {
            self.fail(&error!(Cancelled, "its endpoint was closed by force"), parts);
        }
    }

    /// Finishes a failure that had to wait, and returns whether it did.
    pub(super) fn finish_closing(&mut self, parts: &mut Parts) -> bool {
        let (key, label) = (self.key, self.label());
        let Phase::Failed(failure) = &mut self.phase else { return false };
        let is_lent = parts.loan.is_some_and(|loan| loan.connection() == key);
        failure.movers.retain_mut(|mover| mover.close().is_pending());
        if let Some((channel, true)) = failure.channel.take_if(|_| !is_lent) {
            drain(channel, label, parts);
        }
        if !failure.movers.is_empty() || failure.channel.is_some() {
            parts.reactor.review(key);
            return false;
        }
        let was_closing = replace(&mut failure.is_closing, false);
        if was_closing {
            self.fail_requests(parts);
        }
        was_closing
    }

    /// Whether nothing keeps it any more. If only its link does, that is told.
    pub(super) fn is_spent(&mut self, parts: &Parts) -> bool {
        if self.endpoints.handles() > 0 || self.is_used(parts) {
            return false;
        }
        self.link().into_iter().for_each(Link::touch);
        let has_ended = match &self.phase {
            Phase::Idle => true,
            Phase::Failed(failure) => !failure.is_closing,
            // A dial runs to its end, as the other side may have accepted it and be sending.
            Phase::Dialling | Phase::Open(_) => false,
        };
        has_ended && !self.has_unread()
    }

    /// Whether it holds bytes for an endpoint that the application has yet to make.
    pub(super) fn has_unread(&self) -> bool {
        !self.endpoints.with_streams(Stream::is_unclaimed).is_empty()
    }

    /// Drops those, as a new connection has taken its name.
    pub(super) fn discard_unread(&mut self, parts: &Parts) {
        for number in self.endpoints.with_streams(|_| true) {
            if let Some(stream) =
                (!self.endpoints.is_held(number)).then(|| self.endpoints.remove(number)).flatten()
            {
                stream.discard(&mut self.origin(&parts.budget));
            }
        }
    }

    fn is_idle(&self, parts: &Parts) -> bool {
        self.endpoints.handles() == 0 && !self.is_used(parts) && !self.has_queued()
    }

    /// Says `Bye` or `Gone` on a link that is no longer wanted.
    #[inline]
    pub(super) fn part_if_idle(&mut self, parts: &mut Parts) {
        if self.open().is_none_or(|open| open.parting != Parting::Wanted) || !self.is_idle(parts) {
            return;
        }
        let Some(open) = self.phase.open() else { return };
        open.link.flush();
        if !open.is_drained() {
        } else if open.link.has_own_frames() {
            open.link.touch();
        } else if !open.initiator.order().is_confirmed() {
            // A flush of the worker could not wait for these writes once the link had gone.
            open.initiator.order().confirm_writes(&mut open.link, &mut parts.requests);
        } else if open.link.is_myself() || (self.is_paired && open.say_gone()) {
            self.parted(parts);
        } else if !self.is_paired && open.link.send_copy(header(Kind::Bye, 0, 0, 0), &[]) {
            open.parting = Parting::Asked { again: false };
        }
    }

    pub(super) fn on_parting(&mut self, frame: Frame, parts: &mut Parts) {
        let is_idle = self.is_idle(parts);
        let Some(open) = self.phase.open() else { return };
        let is_settled = is_idle && open.is_drained() && open.initiator.order().is_confirmed();
        open.link.touch();
        match (frame.kind, open.parting) {
            (Kind::Stay, Parting::Asked { again }) => {
                open.parting = if again { Parting::Wanted } else { Parting::No }
            }
            (Kind::Stay, _) => {}
            (Kind::Bye, _) if open.is_parting() || is_settled => self.parted(parts),
            (Kind::Bye, _) => {
                open.want_to_part();
                open.link.control(header(Kind::Stay, 0, 0, 0), &[]);
            }
            _ => {
                open.initiator.order().confirm(frame.word);
                if frame.word > open.initiator.order().written() {
                    self.note_signal_given(parts);
                }
                self.has_heard_gone = true;
                let what = if self.is_paired { "endpoint" } else { "worker" };
                self.fail(&error!(Closed, "it closed its {what}"), parts);
            }
        }
    }

    /// The peer is leaving after one more write than was sent as a frame. That is the signal that a put carried,
    /// so the put and its signal succeed, acknowledged or not.
    fn note_signal_given(&self, Parts { requests, .. }: &mut Parts) {
        let signal = self.outbox.iter().find_map(|job| match job {
            Job::Access(id, access) if matches!(access.action, Action::Signal(_)) => Some(*id),
            _ => None,
        });
        for id in requests.of(self.key, |it| it.has(Flags::SIGNALS)).into_iter().chain(signal) {
            requests.get_mut(id).into_iter().for_each(|it| it.mark(Flags::DELIVERED));
        }
    }

    /// Takes its link down, and returns what is left of that and whether all writes on it were confirmed.
    fn take_link(&mut self, parts: &mut Parts) -> Option<(Remains, bool)> {
        self.settle(parts);
        let Phase::Open(open) = replace(&mut self.phase, Phase::Idle) else { return None };
        let Open { link, mut initiator, .. } = *open;
        let remains = link.take_down(&mut parts.reactor);
        // A job's ranks are only so many, but a server's clients are not.
        let is_reported = parts.resources.settings().report_directory.is_some();
        let peer = Some(self.identity()).filter(|it| it.rank().is_some() || is_reported);
        parts.ledger.absorb(peer.unwrap_or_default(), &remains.tally);
        parts.link_ended_at = Stamp::now();
        Some((remains, initiator.order().is_confirmed()))
    }

    /// A hang-up agrees to our `Bye`, unless the peer had started a transfer before it read that.
    pub(super) fn link_ended(&mut self, error: &Error, parts: &mut Parts) {
        let is_agreed = error.kind() == ErrorKind::PeerLost
            && self.open().is_some_and(|open| open.is_parting())
            && parts.requests.of(self.key, Transfer::needs_link).is_empty();
        if is_agreed { self.parted(parts) } else { self.fail(error, parts) }
    }

    /// Takes down a link on which nothing is under way.
    fn parted(&mut self, parts: &mut Parts) {
        let Some((remains, _)) = self.take_link(parts) else { return };
        log!(Debug, "disconnected from {}", self.label());
        if !remains.holds_frames {
            drain(remains.channel, self.label(), parts);
        }
        if self.has_queued()
            || self.is_awaited
            || !parts.requests.of(self.key, |it| !it.is_over()).is_empty()
        {
            self.connect(parts);
        }
        parts.reactor.review(self.key);
    }

    /// Ends the connection, and fails every request that depends on it once no device can write it.
    #[cold]
    pub fn fail(&mut self, cause: &Error, parts: &mut Parts) {
        if self.failure().is_some() {
            return;
        }
        parts.wiring.abandon(self.key, &mut parts.reactor);
        let (link, error) = (self.take_link(parts), cause.context(self.label()));
        let is_expected = matches!(cause.kind(), ErrorKind::Closed | ErrorKind::Cancelled)
            || !parts.requests.of(self.key, |it| it.state() == State::Watching).is_empty();
        // Unwinding from here could leave a request with a buffer that was only lent.
        ucs::contain_panic(|| (parts.on_failure)(&error, is_expected));
        let mut failure = Failure {
            error,
            lost_data: false,
            movers: Vec::new(),
            channel: None,
            is_closing: true,
        };
        if let Some((Remains { channel, holds_frames, movers, .. }, is_confirmed)) = link {
            // What has left was reported as sent, so a close by force still delivers it.
            let is_drained = cause.kind() == ErrorKind::Cancelled && !holds_frames;
            (failure.lost_data, failure.movers, failure.channel) =
                (!is_confirmed, movers, Some((channel, is_drained)));
        }
        self.phase = Phase::Failed(failure.into());
        self.outbox.clear();
        self.finish_closing(parts);
        parts.reactor.review(self.key);
    }

    fn fail_requests(&mut self, parts: &mut Parts) {
        let Some(error) = self.failure().cloned() else { return };
        for number in self.endpoints.with_streams(|_| true) {
            let endpoint = EndpointId::numbered(self.key, number);
            self.with_stream(endpoint, parts, |stream, feed| stream.feed(feed));
        }
        self.settle(parts);
        let mut open = parts.requests.of(self.key, |_| true);
        // Whether a flush fails depends on the others, and so does whether a stream has a gap.
        open.sort_by_key(|&id| {
            let transfer = &parts.requests[id];
            (transfer.has(Flags::FLUSH), matches!(transfer.state(), State::Reading { .. }))
        });
        for id in open {
            let (Some(transfer), Phase::Failed(failure)) =
                (parts.requests.get_mut(id), &mut self.phase)
            else {
                continue;
            };
            let (state, is_flush, is_passive) =
                (transfer.state(), transfer.has(Flags::FLUSH), transfer.has(Flags::PASSIVE));
            // A group ends with its parts, which may have to wait for a device.
            if matches!(
                state,
                State::Ending(Ending::Draining | Ending::Finished) | State::Group { .. }
            ) {
                continue;
            }
            let result = if transfer.has(Flags::DELIVERED) {
                Ok(())
            } else {
                // What a flush waits for: data that had not left, and one-sided operations.
                let is_unsent =
                    matches!(state, State::Queued | State::Ending(Ending::Leaving)) && !is_flush;
                failure.lost_data |= is_unsent || transfer.has(Flags::ONE_SIDED);
                transfer.cut_short();
                if is_flush && !failure.lost_data {
                    self.refusal.take_if(|_| !is_passive).map_or(Ok(()), Err)
                } else if matches!(state, State::Reading { .. }) && transfer.done() > 0 {
                    Ok(())
                } else if error.kind() == ErrorKind::Closed && !is_passive {
                    Err(error!(PeerLost, "{error} before the transfer was over"))
                } else {
                    Err(error.clone())
                }
            };
            parts.requests.end(id, result);
            self.settle(parts);
        }
        if replace(&mut self.is_awaited, false) {
            for receive in parts.tags.take_posted_for(self.name, None) {
                let id = parts.requests.unpost(receive);
                parts.requests.end(id, Err(error.clone()));
            }
            self.settle(parts);
        }
    }

    /// Whether it has something that a worker which shuts down waits for.
    pub fn has_unsent(&mut self, requests: &Requests) -> bool {
        self.has_queued_transfers(requests)
            || self.open().is_some_and(|open| !open.is_drained() || open.initiator.needs_mover())
    }

    /// Ends it for good, unless `Gone` has yet to find room and there is still time.
    pub fn leave(&mut self, is_late: bool, parts: &mut Parts) -> bool {
        // `Gone` says that all has arrived, so the peer would take a stream that is cut short for a whole one.
        let loses_data = is_late && self.has_queued_transfers(&parts.requests);
        if !loses_data && self.open().is_some_and(|open| !open.say_gone()) && !is_late {
            return false;
        }
        if is_late && self.has_unsent(&parts.requests) {
            log!(Error, "{}: {}", self.label(), overdue(parts.resources.settings().close_timeout));
        }
        self.fail(&error!(Cancelled, "the worker was closed"), parts);
        true
    }

    /// Becomes a forked child's copy, which has failed with `error`. What it had is the parent's, and is not dropped.
    pub(super) fn inherit(&mut self, error: &Error) {
        let failure = Failure {
            error: error.clone(),
            lost_data: true,
            movers: Vec::new(),
            channel: None,
            is_closing: false,
        };
        let (phase, endpoints) = (Phase::Failed(failure.into()), self.endpoints.inherit());
        let copy = Self {
            phase,
            endpoints,
            pins: self.pins,
            ..Self::new(self.key, self.name, self.is_paired)
        };
        forget(replace(self, copy));
    }
}

fn drain(channel: AnyChannel, label: String, parts: &mut Parts) {
    parts.draining.add(
        channel,
        label,
        parts.resources.settings().close_timeout,
        &mut parts.reactor,
    );
}
