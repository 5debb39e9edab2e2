//! One connection's turn in a round: its frames come in, its transfers go on, and what waits goes out.
//!
//! Control frames go first, then the outbox in order, and pulled data takes what room is left, so a long transfer
//! never holds up a short message.

use std::sync::atomic::{Ordering::SeqCst, fence};
use std::task::Poll;
use std::time::Instant;

use ucs::Result;
use ucs::slab::Key;
use uct::Report;

use super::open::{Decoded, Open};
use super::relief::relieve_if_mutual;
use super::{BACKLOG, Connection, Job, Parts};
use crate::endpoint::{EndpointId, Feed, Stream};
use crate::link::Asked;
use crate::memory::Remote;
use crate::proto::rendezvous::{self, Choice};
use crate::proto::trial::Way;
use crate::proto::{Message, Step, direct, eager};
use crate::reactor::{Clock, Reactor, Timer};
use crate::request::{Ending, Finished, Flags, Receiving, Sending, State, Then, Transfer};
use crate::rma::Target;
use crate::tag::{Arrival, Envelope};
use crate::wire::{Class, Piece};

/// Frames taken from one peer before the next has its turn.
pub const BATCH: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    Idle,
    Worked,
    /// It has stopped at a message that is to be lent.
    Lent,
}

/// Where a run of usual messages has stopped.
enum Stop<'a> {
    /// No frame has come.
    Drained,
    /// The batch is full, or its last message took the last receive.
    Enough,
    /// At a piece that is out of the ordinary: this one, or else the next.
    Before(Option<Piece<'a>>),
    /// A message turned out to need more.
    After(Result<Arrival>),
}

/// Takes whole tagged messages into posted receives, and counts them off the frames that are `left`.
#[inline(always)]
fn take_usual<'a>(open: &mut Open, parts: &mut Parts, left: &mut usize) -> Stop<'a> {
    loop {
        let piece = match open.link.glance() {
            Poll::Ready(None) => return Stop::Drained,
            Poll::Ready(Some(piece)) if open.is_usual(&piece) => piece,
            Poll::Ready(seen) => return Stop::Before(seen),
            Poll::Pending => return Stop::Before(None),
        };
        match open.on_tagged(piece, parts) {
            Ok(Arrival::Taken) if *left > 1 => *left -= 1,
            Ok(Arrival::Taken | Arrival::Last) => return Stop::Enough,
            other => return Stop::After(other),
        }
    }
}

impl Connection {
    /// Takes in a batch of frames, and sends what waits. Reading stops at a message that takes the last receive:
    /// the application is waiting for it, and will post for the next ones before they have to be copied aside.
    #[inline(always)]
    pub fn serve(&mut self, parts: &mut Parts, may_lend: bool) -> Turn {
        let Some(open) = self.phase.open() else { return Turn::Idle };
        if open.link.has_work() {
            return self.go_on(None, (BATCH, true), parts, may_lend);
        }
        let mut left = BATCH;
        match take_usual(open, parts, &mut left) {
            Stop::Drained if left == BATCH => Turn::Idle,
            Stop::Drained | Stop::Enough => Turn::Worked,
            stop => {
                std::hint::cold_path();
                self.go_on(Some(stop), (left, false), parts, may_lend)
            }
        }
    }

    /// The rest of a turn that has come to a `stop`, or else the whole of one.
    #[inline(never)]
    fn go_on(
        &mut self,
        mut stop: Option<Stop>,
        (mut left, mut must_pump): (usize, bool),
        parts: &mut Parts,
        may_lend: bool,
    ) -> Turn {
        while left > 0 {
            let Some(open) = self.phase.open() else { return Turn::Worked };
            let decoded = match stop.take() {
                None if open.link.is_lent() => break,
                None => {
                    stop = Some(take_usual(open, parts, &mut left));
                    continue;
                }
                Some(Stop::Drained) => break,
                Some(Stop::Enough) => Ok(Decoded::Tagged(Arrival::Last)),
                Some(Stop::After(arrival)) => arrival.map(Decoded::Tagged),
                Some(Stop::Before(seen)) => {
                    match seen.map_or_else(|| open.link.receive(), |it| Ok(Some(it))) {
                        Ok(Some(piece)) => open.decode(piece, (parts, &mut self.refusal), may_lend),
                        Ok(None) => break,
                        Err(error) => Err(error),
                    }
                }
            };
            left -= 1;
            match decoded {
                Ok(Decoded::Tagged(Arrival::Taken | Arrival::Kept)) => {}
                Ok(Decoded::Tagged(Arrival::Last)) => left = 0,
                Ok(Decoded::Lent) => {
                    self.pin();
                    return Turn::Lent;
                }
                Ok(Decoded::Stream(frame, cost)) => {
                    let endpoint = EndpointId::addressed(self.key, frame.word);
                    let take = |stream: &mut Stream, feed: &mut Feed, is_held| {
                        stream.on_piece(feed, (frame, cost), is_held)
                    };
                    if self.on_stream(endpoint, parts, take) == Some(true) {
                        left = 0;
                    }
                    self.settle(parts);
                }
                other => {
                    self.follow_up(other, parts);
                    // The frame's handler may have sent something.
                    must_pump = true;
                }
            }
        }
        if (must_pump && self.pump(parts)) || left < BATCH { Turn::Worked } else { Turn::Idle }
    }

    /// Gives it a turn outside a round.
    #[inline(never)]
    pub fn serve_now(&mut self, parts: &mut Parts) -> Turn {
        parts.reactor.polled().activate(self.key);
        parts.tags.hold();
        let turn = self.serve(parts, false);
        parts.release_tags();
        turn
    }

    /// Gives up its turns until its channel has news, if nothing else is going on.
    #[inline(never)]
    pub fn await_news(&mut self, reactor: &mut Reactor) {
        if let Some(Open { link, pipelined, .. }) = self.phase.open()
            && let Some(watch) = link.watch().filter(|_| !pipelined.is_busy(link))
        {
            reactor.polled().watch(self.key, watch);
        }
    }

    /// Gives it turns for a caller that only submits. Its peer may be doing the same, so it reads more than it sent.
    #[inline(never)]
    pub(super) fn catch_up(&mut self, parts: &mut Parts) {
        for _ in 0..2 * BACKLOG / BATCH {
            if self.serve_now(parts) == Turn::Idle {
                break;
            }
        }
        self.link().into_iter().for_each(|link| relieve_if_mutual(link, parts));
    }

    #[cold]
    #[inline(never)]
    fn follow_up(&mut self, decoded: Result<Decoded>, parts: &mut Parts) {
        match decoded {
            Ok(Decoded::Message(whole)) => self.on_message(*whole, parts),
            Ok(Decoded::Parting(frame)) => self.on_parting(frame, parts),
            Ok(_) => {}
            Err(error) => self.link_ended(&error, parts),
        }
        self.settle(parts);
    }

    /// Hands a whole message that nobody was waiting for to its class.
    fn on_message(
        &mut self,
        (class, word, prefix, message): (Class, u64, Vec<u8>, Message),
        parts: &mut Parts,
    ) {
        let endpoint = EndpointId::addressed(self.key, word);
        match class {
            Class::Tag => {
                let envelope = Envelope { tag: word, source: self.name };
                parts.tags.on_message(
                    &mut self.origin(&parts.budget),
                    &mut parts.requests,
                    envelope,
                    message,
                );
            }
            Class::Late => parts.tags.on_late(&mut self.origin(&parts.budget), word, message),
            Class::Active => {
                self.pin();
                parts.actives.on_message(&mut parts.requests, word, prefix, message);
            }
            _ if self.endpoints.may_read(endpoint.number()) => {
                self.on_stream(endpoint, parts, |it, feed, is_held| {
                    it.on_message(feed, message, word & 1 != 0, is_held)
                });
            }
            _ => self.origin(&parts.budget).dismiss(message, None),
        }
    }

    /// Has the stream of `endpoint` `take` what has come, and tells it whether that is held. Nobody may be left to read it.
    fn on_stream<T>(
        &mut self,
        endpoint: EndpointId,
        parts: &mut Parts,
        take: impl FnOnce(&mut Stream, &mut Feed, bool) -> T,
    ) -> Option<T> {
        let is_held = self.endpoints.is_held(endpoint.number());
        self.endpoints.may_read(endpoint.number()).then(|| {
            parts.stream_arrivals += 1;
            self.with_stream(endpoint, parts, |stream, feed| take(stream, feed, is_held))
        })
    }

    /// Ends the loan of its last frame.
    #[inline(always)]
    pub fn end_loan(&mut self, parts: &mut Parts) {
        self.link().into_iter().for_each(|link| link.set_lent(false));
        self.unpin(parts);
    }

    /// Sends what can be sent, ends the burst, and returns whether anything moved.
    #[inline(never)]
    pub fn pump(&mut self, parts: &mut Parts) -> bool {
        let Some(link) = self.link().filter(|link| link.has_work()) else { return false };
        let mut worked = link.run_movers(&mut parts.reactor);
        if worked {
            self.settle(parts);
        }
        let begin = |Open { link, late, .. }: &mut Open| {
            Ok(link.begin_pump()? | late.run(link, &mut parts.requests))
        };
        match self.open().map_or(Ok(false), begin) {
            Ok(sent) => worked |= sent | self.run_outbox(parts),
            Err(error) => self.fail(&error, parts),
        }
        if let Some(Open { link, pipelined, .. }) =
            self.open().filter(|open| open.pipelined.has_pushes())
        {
            worked |= pipelined.run(link, &mut parts.requests);
            self.settle(parts);
        }
        self.part_if_idle(parts);
        let Some(Open { link, pipelined, .. }) = self.open() else { return true };
        worked |= link.end_pump((worked, pipelined.has_pushes()), &mut parts.requests);
        pipelined.shed(link, &mut parts.requests);
        self.settle(parts);
        worked
    }

    #[inline(always)]
    pub(super) fn run_outbox(&mut self, parts: &mut Parts) -> bool {
        let mut worked = false;
        while self.has_queued() && self.run_job(parts) == Step::Done {
            worked = true;
        }
        worked
    }

    #[inline(never)]
    fn run_job(&mut self, parts: &mut Parts) -> Step {
        // A mover's notices must not be overtaken by the offers that rely on them.
        let open =
            self.phase.open().filter(|open| !open.is_parting() && !open.link.has_control_frames());
        let is_last = self.outbox.len() == 1;
        let (Some(Open { link, late, initiator, .. }), Some(job)) = (open, self.outbox.front_mut())
        else {
            return Step::Wait;
        };
        if let Job::Batch { growth, .. } = job
            && is_last
            && growth.goes_on(|| parts.reactor.now())
        {
            link.touch();
            parts.reactor.give_way();
            return Step::Wait;
        }
        let requests = &mut parts.requests;
        if let Job::Access(id, access) | Job::Batch { id, access, .. } = job
            && let Some(places) = requests.get_mut(*id).and_then(Transfer::take_new_places)
        {
            access.remote = Remote::of(places);
        }
        link.wait().note(match job {
            Job::Access(_, access) if access.signal.is_some() => Asked::Signal,
            Job::Access(..) | Job::Batch { .. } => Asked::Access,
            Job::Flush(_) => Asked::Answer,
            Job::Send(..) | Job::Fence | Job::Connected(_) => Asked::Nothing,
        });
        let step = match *job {
            _ if job.is_cancelled(requests) => Step::Done,
            Job::Send(id, ref heading) => {
                let left = eager::send(link, requests, (id, heading), self.pile.is_some());
                if left == Some(eager::Left::WithoutCredit) {
                    late.push(id, requests);
                }
                left.map_or(Step::Wait, |_| Step::Done)
            }
            Job::Access(id, ref access) | Job::Batch { id, ref access, .. } => initiator.run(
                link,
                requests,
                (id, access),
                (parts.resources.regions(), self.refusal.as_ref()),
            ),
            Job::Flush(id) => {
                // Puts on mapped memory may have been stored since the call, and no later load may pass them.
                fence(SeqCst);
                initiator.order().flush(link, requests, id, &mut self.refusal)
            }
            Job::Fence => initiator.order().fence(),
            Job::Connected(id) => {
                requests.end(id, Ok(()));
                Step::Done
            }
        };
        self.outbox.pop_front_if(|_| step == Step::Done);
        self.settle(parts);
        step
    }

    /// Takes on its movers' reports and the transfers that are ready, and has it polled if it then has work.
    pub fn settle(&mut self, parts: &mut Parts) {
        loop {
            if let Some((mover, report)) = self.link().and_then(|link| link.take_report()) {
                self.on_report(mover, report, parts);
            } else if let Some(id) = parts.requests.take_ready(Some(self.key)) {
                let is_mine = parts.requests.get(id).is_some_and(|it| it.connection().is_some());
                resume(Some(&mut *self).filter(|_| is_mine), id, parts);
            } else {
                break;
            }
        }
        let has_queued = self.has_queued();
        if let Some(open) = self.phase.open() {
            let must_ring = open
                .link
                .wait()
                .must_ring(parts.requests.count(self.key) > 0, || open.initiator.order().is_done());
            let has_backlog = has_queued || must_ring || open.pipelined.has_pushes();
            open.link.settle(has_queued || open.is_parting(), has_backlog, &mut parts.reactor);
        }
        if parts.requests.has_unfinished_steps() || parts.wiring.has_news() {
            parts.reactor.attend_soon();
        }
    }

    fn on_report(&mut self, mover: u8, report: Report, parts: &mut Parts) {
        let Some(Open { link, pipelined, initiator, target, .. }) = self.phase.open() else {
            return;
        };
        let requests = &mut parts.requests;
        match report {
            Report::Fetched(id, result) => {
                initiator.on_done(Key::from_bits(id));
                requests
                    .end(Key::from_bits(id), result.map_err(|it| it.context(&link.peer().label)));
            }
            Report::Declined(id, reason) => {
                let id = Key::from_bits(id);
                link.fall_back(mover, reason);
                match initiator.on_declined(requests, id) {
                    Some(access) => {
                        // Those that were declined lead the outbox, in the order in which they began.
                        let earlier = 1..access.turn;
                        let place = self.outbox.partition_point(
                            |job| matches!(job, Job::Access(_, it) if earlier.contains(&it.turn)),
                        );
                        self.outbox.insert(place, Job::Access(id, access.into()));
                    }
                    None => pipelined.pull(link, requests, id, false),
                }
            }
            Report::Signal(signal) => {
                target.on_signal((link, requests, parts.resources.regions()), &signal)
            }
            Report::Notice(..) => unreachable!("the link sends its movers' notices"),
        }
    }

    /// Does what its transfer `id` leaves to be done as it finishes.
    fn on_finished(
        &mut self,
        id: Key,
        Finished { then, mover, for_flush, .. }: Finished,
        parts: &mut Parts,
    ) {
        self.refusal = self.refusal.take().or(for_flush);
        let (requests, regions) = (&mut parts.requests, parts.resources.regions());
        let (failure, remote) = (requests[id].failure().cloned(), requests[id].remote());
        if let Some(Open { link, initiator, target, .. }) = self.phase.open() {
            if let Some(mover) = mover {
                link.with_mover(mover, |mover, _| mover.release(id.to_bits()));
            }
            match (&then, &failure) {
                (Then::Signal(signal), None) => target.on_signal((link, requests, regions), signal),
                (Then::Answer, None) => {
                    Target::answer(link, remote, &requests[id].take_bytes().unwrap_or_default())
                }
                (Then::Map, _) => initiator.on_answered(link),
                _ => {}
            }
            let transfer = &requests[id];
            // The other end of a transfer must hear of a failure, even if it expects no word.
            if remote != 0 && (transfer.has(Flags::CONFIRM) || failure.is_some()) {
                link.send_end(remote, failure.as_ref());
            }
            if transfer.has(Flags::ONE_SIDED) {
                initiator.order().note_over(transfer.has(Flags::SIGNALS) && failure.is_none());
            }
            // The head of the outbox may have been waiting for it.
            if !self.outbox.is_empty() {
                link.touch();
            }
        }
        match then {
            Then::Keep(label) => {
                let message = eager::assembled(self.key, &mut requests[id], &label);
                // Only a tagged receive can be failed by a message that was cut off.
                match label.class == Class::Tag || self.is_open() {
                    true => {
                        self.on_message((label.class, label.word, label.prefix, message), parts)
                    }
                    false => self.origin(&parts.budget).dismiss(message, None),
                }
            }
            Then::Stream { endpoint, keep }
                if self.endpoints.find_stream(endpoint).is_some_and(|it| it.awaits(id)) =>
            {
                parts.stream_arrivals += u64::from(keep);
                let endpoint = EndpointId::numbered(self.key, endpoint);
                self.with_stream(endpoint, parts, |stream, feed| stream.on_fetched(feed, id, keep));
            }
            // Its stream was discarded, and the rest of its send can now be too.
            Then::Stream { .. }
                if requests[id].has(Flags::PART) && requests[id].error().is_none() =>
            {
                self.link().into_iter().for_each(|link| link.send_end(remote, None));
            }
            Then::Active => {
                let data = requests[id].take_bytes();
                self.pins -= usize::from(parts.actives.on_fetched(requests, self.key, data));
            }
            _ => {}
        }
        self.note_less_use(parts);
    }

    /// Reads the tail of a message whose sender has stopped pushing, and returns whether it tried.
    pub fn take_over(&mut self, now: Instant, parts: &mut Parts) -> bool {
        self.open()
            .is_some_and(|open| open.pipelined.take_over(&mut open.link, &mut parts.requests, now))
    }

    /// Rings for its peer's service thread, if it still waits for that peer.
    pub fn on_wait_timer(&mut self, now: Instant, parts: &mut Parts) {
        let is_waiting = self.is_busy() || parts.requests.count(self.key) > 0;
        if let Some(open) = self.open().filter(|open| !open.is_gone) {
            let state = (is_waiting || open.is_parting(), parts.requests.is_owner());
            open.link.on_wait_timer(state, now, &mut parts.reactor);
        }
    }

    /// Whether a send has stopped because only the owner may pack its data.
    pub fn needs_owner(&mut self) -> bool {
        self.open().is_some_and(|open| open.pipelined.needs_owner(&open.link))
    }

    /// Prepares for a sleep. On `false` there is more to do first.
    pub fn arm(&mut self) -> bool {
        self.open().is_none_or(|Open { link, pipelined, .. }| {
            !pipelined.is_busy(link) && link.arm(pipelined.has_pushes())
        })
    }

    /// Stops being polled if it has had no traffic since the last such call, and returns whether it has.
    pub fn rest(&mut self) -> bool {
        self.open().is_none_or(|Open { link, pipelined, .. }| {
            !link.take_traffic() && !pipelined.is_busy(link) && link.rest()
        })
    }
}

/// Takes the transfer `id` as far as it can go. It is on `connection`, or on none.
pub fn resume(mut connection: Option<&mut Connection>, id: Key, parts: &mut Parts) {
    let Parts { requests, trial, reactor, .. } = parts;
    // Without its link, one that has not ended is about to fail with its connection.
    match (requests.state(id), connection.as_mut().and_then(|connection| connection.open())) {
        (Some(State::Sending(Sending::Wanted)), Some(open)) => {
            rendezvous::offer_again(&mut open.link, requests, id)
        }
        (Some(State::Receiving(Receiving::Matched)), Some(Open { link, pipelined, .. })) => {
            match rendezvous::choose(link, requests, id) {
                None => {}
                Some(Choice::Pull { may_take_over }) => {
                    pipelined.pull(link, requests, id, may_take_over)
                }
                Some(Choice::Fetch) => direct::fetch(link, &mut requests[id], id),
                Some(Choice::Trial) => {
                    requests[id].mark(Flags::ON_TRIAL);
                    match trial.begin(requests[id].len(), Clock.on_host()) {
                        Way::OneCopy => direct::fetch(link, &mut requests[id], id),
                        Way::TwoCopies => pipelined.pull(link, requests, id, true),
                    }
                }
            }
        }
        (Some(State::Ending(Ending::Ended)), Some(Open { link, .. }))
            if requests[id].has(Flags::LENT) && link.holds_frames() =>
        {
            link.await_leaving(requests, id);
        }
        (Some(State::Ending(Ending::Ended | Ending::Draining)), _) => {
            let Some(finished) = requests.finish(id) else { return };
            if requests[id].has(Flags::ON_TRIAL) {
                trial.end(requests[id].len(), Clock.on_host());
            }
            finished
                .deadline
                .into_iter()
                .for_each(|time| reactor.cancel_timer(time, Timer::Request(id)));
            if let Some(connection) = connection {
                connection.on_finished(id, finished, parts);
            }
            parts.requests.hand_over(id);
        }
        _ => {}
    }
}

/// Ends the transfer `id` with `Cancelled` if nothing has come of it, or asks its receiver to.
pub fn cancel(
    connection: Option<&mut Connection>,
    id: Key,
    Parts { requests, tags, .. }: &mut Parts,
) {
    let link = connection.and_then(Connection::link);
    match (requests.get(id).map(|it| (it.state(), it.record())), link) {
        (Some((State::Posted, Some(receive))), _) => {
            tags.unpost(requests, receive);
            requests.cancel(id);
        }
        // Queues skip a transfer that is no longer in the state that put it there.
        (Some((State::Queued | State::Watching | State::Reading { .. }, _)), _) => {
            requests.cancel(id)
        }
        (Some((State::Sending(Sending::Offered(class)), _)), Some(link))
            if class == Class::Tag || requests[id].has(Flags::ABORTED) =>
        {
            rendezvous::withdraw(link, requests, id);
        }
        (Some((State::Group { .. }, _)), _) => {
            requests.queued_parts(id).into_iter().flatten().for_each(|part| requests.cancel(part));
        }
        _ => {}
    }
}
