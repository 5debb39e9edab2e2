//! Cutting a transfer into pieces for the lanes, posting them, and what becomes of each.
//!
//! A read or a put can be repeated, so a lost lane's pieces go to the others. An atomic cannot, and
//! fails. The writes of a rendezvous are given up, and their receiver then reads instead. Those with
//! a signal are recalled.

use std::ops::Range;
use std::sync::Arc;

use ucs::{Error, Span, error, lines, slab};
use uct::{Action, Buffer, Report, TransferId};

use super::RdmaMover;
use super::key::{GrantKey, RailPair, Route, is_atomic};
use super::lanes::State;
use super::notice::{Immediate, LaneName, Notice};
use crate::buffers::SendBuffer;
use crate::cache::Registered;
use crate::verbs::{LONGEST_CHAIN, Operation, Remote, Work};

/// Parts start at multiples of this, so that no two queue pairs share a line.
const ALIGNMENT: usize = lines::LINE;
/// A shorter transfer keeps to one rail.
pub const STRIPED: usize = 64 << 10;
/// The longest piece. It is within the limit of any peer's port, and the most that is done twice.
const LONGEST: usize = 4 << 20;

#[derive(Clone, Copy)]
pub enum Purpose {
    /// A fetch, which is a get, or a one-sided operation.
    Own(TransferId, Action),
    /// The writes that the peer has ordered under this ticket.
    Ordered(u32),
    /// A put whose signal was announced under this ticket.
    Signalled(TransferId, u32),
}

pub struct Transfer {
    pub purpose: Purpose,
    pub local: Buffer,
    /// Without one, each piece is copied through a send buffer.
    pub registered: Option<Arc<Registered>>,
    pub remote: GrantKey,
    pub route: Route,
    /// How many of its pieces are on a lane, or wait for one.
    pub open: usize,
    /// Why it is not done, and whether that is final; else another way is tried.
    pub failure: Option<(Error, bool)>,
}

pub struct Piece {
    transfer: slab::Key,
    range: Range<usize>,
    immediate: Option<u32>,
    loan: Option<SendBuffer>,
    pub is_refused: bool,
}

impl Transfer {
    fn action(&self) -> Action {
        match self.purpose {
            Purpose::Own(_, action) => action,
            Purpose::Ordered(_) | Purpose::Signalled(..) => Action::Put,
        }
    }

    /// What tells the peer of its end, if it is assigned to so many `lanes`.
    fn immediate(&self, lanes: usize) -> Option<Immediate> {
        let (is_signal, ticket) = match self.purpose {
            Purpose::Own(..) => return None,
            // Its completion would reach the host's memory before the data has reached the GPU's.
            _ if self.remote.gpu != 0 => return None,
            Purpose::Ordered(ticket) => (false, ticket),
            Purpose::Signalled(_, ticket) => (true, ticket),
        };
        Some(Immediate { is_signal, ticket, lanes: lanes as u8 })
    }

    /// Whether it changes the peer's memory, and this end reports that as done.
    fn must_land(&self) -> bool {
        self.action() != Action::Get && !matches!(self.purpose, Purpose::Ordered(_))
    }

    fn is_atomic(&self) -> bool {
        is_atomic(self.action())
    }

    pub fn is_confined(&self) -> bool {
        self.remote.confines(self.action())
    }

    fn part(&self, piece: &Piece) -> Span {
        self.local.span.take(piece.range.end).skip(piece.range.start)
    }
}

fn is_on(lane: LaneName, rail_pair: &RailPair) -> bool {
    (lane.rail, lane.far_rail) == (rail_pair.rail, rail_pair.far_rail)
}

/// Cuts `range` in proportion to `weights`, at aligned offsets. Some parts may be empty.
fn divide(range: Range<usize>, weights: &[f64]) -> impl Iterator<Item = Range<usize>> {
    let (total, mut sum, mut start) = (weights.iter().sum::<f64>(), 0.0, range.start);
    weights.iter().map(move |weight| {
        sum += weight;
        let share = (range.len() as f64 * (sum / total)).ceil() as usize;
        let end = (range.start + share).next_multiple_of(ALIGNMENT).min(range.end);
        std::mem::replace(&mut start, end)..end
    })
}

impl RdmaMover {
    /// The part of `range` for each lane that takes some.
    fn shares(&mut self, range: Range<usize>, transfer: slab::Key) -> Vec<(usize, Range<usize>)> {
        let transfer = &self.transfers[transfer];
        let (mut rails, mut rates) = (Vec::new(), Vec::new());
        for rail_pair in &transfer.route.0 {
            let (rail, lanes) = (self.fabric.rail(rail_pair.rail), self.lanes.iter().enumerate());
            let proven = lanes
                .filter(|(_, lane)| is_on(lane.name, rail_pair) && lane.state == State::Proven);
            let lanes: Vec<_> = proven.map(|(index, _)| index).collect();
            if !lanes.is_empty() && (rails.is_empty() || range.len() >= STRIPED) {
                rails.push(lanes);
                rates.push(rail.port.rate.max(1.0));
            }
        }
        self.turn += 1;
        let mut shares = Vec::new();
        for (lanes, part) in rails.into_iter().zip(divide(range, &rates)) {
            if self.fabric.settings.ib_split {
                shares.extend(lanes.iter().copied().zip(divide(part, &vec![1.0; lanes.len()])));
            } else {
                shares.push((lanes[self.turn % lanes.len()], part));
            }
        }
        shares.retain(|(_, part)| !part.is_empty());
        shares
    }

    /// Puts `range` of a transfer, which counts as one open piece, on the lanes.
    pub(super) fn assign(
        &mut self,
        key: slab::Key,
        range: Range<usize>,
        reports: &mut Vec<Report>,
    ) {
        let shares = self.shares(range, key);
        let transfer = &mut self.transfers[key];
        if shares.is_empty() {
            let limit = || error!(OutOfResources, "UCR_IB_MAX_CONNECTED is reached");
            let cause = self.cause.clone().or_else(|| (!self.queues.may_connect()).then(limit));
            let cause = cause.map(|cause| format!(" ({cause})")).unwrap_or_default();
            let failure = error!(Unreachable, "no RDMA path is left{cause}");
            transfer.failure = Some((failure, transfer.is_confined()));
        }
        let piece =
            |range| Piece { transfer: key, range, immediate: None, loan: None, is_refused: false };
        let counters = &self.fabric.counters;
        for (lane, part) in &shares {
            let lane = &mut self.lanes[*lane];
            let before = lane.pieces.len();
            let longest =
                self.fabric.rails[usize::from(lane.name.rail)].port.max_message.min(LONGEST);
            let starts = part.clone().step_by(longest);
            lane.pieces.extend(starts.map(|start| piece(start..part.end.min(start + longest))));
            if let Some(immediate) = transfer.immediate(shares.len()) {
                // A fabric that routes adaptively reorders only writes with no immediate.
                if transfer.local.span.len > self.fabric.settings.ib_adaptive_threshold.0 {
                    lane.pieces.push_back(piece(0..0));
                    counters.separate_immediates.add(1);
                } else {
                    counters.joined_immediates.add(1);
                }
                let last = lane.pieces.back_mut().expect("the part is not empty");
                last.immediate = Some(immediate.to_bits());
            }
            transfer.open += lane.pieces.len() - before;
        }
        self.end_piece(key, reports);
    }

    /// Posts as many of a lane's pieces as it has room for.
    pub(super) fn post(&mut self, index: usize, reports: &mut Vec<Report>) {
        let lane = &mut self.lanes[index];
        let (rail, counters) = (usize::from(lane.name.rail), &self.fabric.counters);
        let (pool, device) = (&self.fabric.rails[rail].pool, &self.fabric.rails[rail].port.device);
        let Some(pair) = &mut lane.pair else { return };
        let cause = loop {
            let room = pair.room().saturating_sub(lane.landing.needs_room().into());
            let next = lane.pieces.range(lane.posted..).take(room.min(LONGEST_CHAIN));
            let next = next.map(|piece| &self.transfers[piece.transfer]);
            let count =
                lane.landing.admitted(next.map(|it| it.must_land().then_some(it.remote.gpu)));
            if count == 0 {
                let Some(byte) = lane.landing.begin_read(lane.posted) else { return };
                counters.read_backs.add(1);
                let read = self.fabric.rails[rail].read_back.of(byte);
                // SAFETY: the byte lives as long as the rail, which outlives the pair.
                let Err(cause) = (unsafe { pair.post([read].into_iter()) }) else { continue };
                break cause;
            }
            let pieces = lane.pieces.range_mut(lane.posted..lane.posted + count).enumerate();
            let chain = pieces.map(|(place, piece)| {
                let transfer = &self.transfers[piece.transfer];
                let (mut local, action) = (transfer.part(piece), transfer.action());
                let region = transfer.registered.as_ref().map(|it| it.region(lane.name.rail));
                // Without a region the adapter has failed, and the lane's next poll says so.
                let mut key = region.map(|region| region.map_or(0, |it| it.local_key));
                if key.is_none() && (action != Action::Put || local.len > pair.inline) {
                    let loan = piece.loan.insert(pool.take(device)?);
                    if action == Action::Put {
                        // SAFETY: the source is the transfer's, and the buffer is on loan.
                        unsafe { local.copy_to(loan.span) };
                    }
                    (local, key) = (loan.span.take(local.len), Some(loan.key));
                }
                let address = transfer.remote.address.wrapping_add(piece.range.start as u64);
                let rail_pair =
                    transfer.route.0.iter().find(|rail_pair| is_on(lane.name, rail_pair));
                let at = Remote {
                    address,
                    key: rail_pair.expect("the piece was assigned by its route").key,
                };
                let (operation, counter) = match (action, piece.immediate) {
                    (Action::Get, _) => (Operation::Read(at), &counters.reads),
                    (Action::Put, None) => (Operation::Write(at), &counters.writes),
                    (Action::Put, Some(it)) => {
                        (Operation::WriteWithImmediate(at, it), &counters.writes)
                    }
                    (Action::Add(operand), _) => (Operation::Add(at, operand), &counters.atomics),
                    (Action::CompareSwap { expected, new }, _) => {
                        (Operation::CompareSwap(at, expected, new), &counters.atomics)
                    }
                };
                counter.add(1);
                if transfer.must_land() {
                    let gpu = transfer.remote.gpu;
                    lane.landing.note_write(gpu, if gpu == 0 { lane.peer } else { at });
                }
                let signalled = place + 1 == count || local.len >= STRIPED;
                Ok(Work { operation, local, key, signalled })
            });
            let posted = chain.collect::<Result<Vec<_>, _>>().and_then(|chain| {
                lane.posted += count;
                // SAFETY: a transfer stays open until its pieces are retired, or their pair is gone.
                unsafe { pair.post(chain.into_iter()) }
            });
            if let Err(cause) = posted {
                break cause;
            }
        };
        self.lose(index, cause, true, reports);
    }

    /// Takes the success of a lane's oldest `count` requests.
    pub(super) fn retire(&mut self, index: usize, count: usize, reports: &mut Vec<Report>) {
        for _ in 0..count {
            let lane = &mut self.lanes[index];
            if let Some(landed) = lane.landing.on_done() {
                landed.into_iter().for_each(|piece| self.end_piece(piece.transfer, reports));
                continue;
            }
            let Some(mut piece) = lane.pieces.pop_front_if(|_| lane.posted > 0) else { return };
            lane.posted -= 1;
            lane.has_carried(piece.range.len());
            let (rail, transfer) =
                (&self.fabric.rails[usize::from(lane.name.rail)], &self.transfers[piece.transfer]);
            rail.bytes[usize::from(lane.name.number)].add(piece.range.len());
            if let Some(loan) = piece.loan.take() {
                if transfer.action() != Action::Put {
                    // SAFETY: the buffer is still on loan, and the transfer is open.
                    unsafe { lines::copy(loan.span, transfer.part(&piece)) };
                }
                rail.pool.give(loan);
            }
            match transfer.must_land() {
                true => lane.landing.keep(piece),
                false => self.end_piece(piece.transfer, reports),
            }
        }
    }

    /// A write that was not read back is made again. An atomic that was answered has been done.
    pub(super) fn rescue_acknowledged(
        &mut self,
        piece: Piece,
        rail: usize,
        cause: &Error,
        reports: &mut Vec<Report>,
    ) {
        match self.transfers[piece.transfer].is_atomic() {
            true => self.end_piece(piece.transfer, reports),
            false => self.rescue(piece, rail, true, cause, reports),
        }
    }

    /// Decides the fate of a piece whose lane on `rail` is gone.
    pub(super) fn rescue(
        &mut self,
        piece: Piece,
        rail: usize,
        was_posted: bool,
        cause: &Error,
        reports: &mut Vec<Report>,
    ) {
        self.give_back(&piece, rail);
        let transfer = &mut self.transfers[piece.transfer];
        if piece.is_refused || !matches!(transfer.purpose, Purpose::Own(..)) {
            transfer.failure = Some((cause.clone(), false));
        } else if was_posted && transfer.is_atomic() {
            let unknown = error!(PeerLost, "an atomic may or may not have been done: {cause}");
            transfer.failure = Some((unknown, true));
        } else if transfer.failure.is_none() {
            return self.waiting.push((piece.transfer, piece.range));
        }
        self.end_piece(piece.transfer, reports);
    }

    pub(super) fn give_back(&self, piece: &Piece, rail: usize) {
        piece.loan.into_iter().for_each(|loan| self.fabric.rails[rail].pool.give(loan));
    }

    fn end_piece(&mut self, key: slab::Key, reports: &mut Vec<Report>) {
        self.transfers[key].open -= 1;
        if self.transfers[key].open > 0 {
            return;
        }
        let transfer = self.transfers.remove(key).expect("it was open");
        let report = match (transfer.purpose, transfer.failure) {
            (Purpose::Own(id, Action::Put), None) => Report::Fetched(id, Ok(())),
            (Purpose::Own(id, _), None) => {
                Report::Fetched(id, self.fabric.cache.registrar.flush(transfer.local))
            }
            (Purpose::Own(id, _), Some((cause, true))) => Report::Fetched(id, Err(cause)),
            (Purpose::Own(id, _), Some((cause, false))) => Report::Declined(id, cause),
            (Purpose::Ordered(_), None) => return,
            (Purpose::Ordered(ticket), Some(_)) => Notice::Unwritten(ticket).report(),
            (Purpose::Signalled(id, _), failure) => {
                return self.signals.end(id, failure.map(|(cause, _)| cause), reports);
            }
        };
        match transfer.purpose {
            Purpose::Own(id, _) => reports.extend(self.lists.end(id, report)),
            _ => reports.push(report),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_cover_the_range_in_proportion_and_meet_at_aligned_offsets() {
        for len in [1, 127, 128, 129, 1023, 1025, 65_537, (64 << 20) + 1] {
            for weights in [&[1.0][..], &[1.0; 8], &[400.0, 100.0], &[2.5, 56.0, 0.1]] {
                let parts: Vec<_> = divide(256..256 + len, weights).collect();
                assert_eq!((parts[0].start, parts[parts.len() - 1].end), (256, 256 + len));
                assert!(parts.windows(2).all(|pair| pair[0].end == pair[1].start));
                for (part, weight) in parts.iter().zip(weights).filter(|(it, _)| !it.is_empty()) {
                    let fair = len as f64 * weight / weights.iter().sum::<f64>();
                    assert!(
                        part.start % ALIGNMENT == 0 && (part.len() as f64 - fair).abs() <= 129.0
                    );
                }
            }
        }
    }
}
