//! A host's segment, and which of this rank's lanes in it are taken.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use ucs::{Result, Span, error, lock};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::board::Board;
use super::lane::Lane;

/// How many teams of one rank can have a board. The others use messages.
const LANES: usize = 32;

/// A lane that a rank brings to a team.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Lease {
    lane: u64,
    /// The end of all that it has held.
    position: u64,
}

impl Lease {
    pub const NONE: Self = Self { lane: u64::MAX, position: 0 };

    fn is_some(&self) -> bool {
        self.lane < LANES as u64
    }
}

enum Use {
    Free,
    Taken,
    /// Its team has gone here, and others may still be reading.
    Retired(Board),
}

pub struct Segment {
    memory: Span,
    _owner: Box<dyn Send + Sync>,
    /// This rank's number among all of the host's.
    local_rank: usize,
    lanes: Mutex<[Use; LANES]>,
}

impl Segment {
    /// Its bytes on a host with this many ranks. They cost nothing until they are touched.
    pub fn len_for(ranks: usize) -> usize {
        ranks * LANES * Lane::LEN
    }

    /// # Safety
    /// `owner` keeps `memory` mapped. It starts at a page, was zeroed, and only the host's ranks
    /// use it.
    pub unsafe fn new(
        memory: Span,
        owner: Box<dyn Send + Sync>,
        local_rank: usize,
        ranks: usize,
    ) -> Result<Self> {
        if memory.len < Self::len_for(ranks) {
            return Err(error!(
                Protocol,
                "the host's shared memory is too short for {ranks} ranks"
            ));
        }
        Ok(Self {
            memory,
            _owner: owner,
            local_rank,
            lanes: Mutex::new([const { Use::Free }; LANES]),
        })
    }

    fn lane(&self, local_rank: usize, lane: usize) -> Lane {
        let memory = self.memory.skip((local_rank * LANES + lane) * Lane::LEN).take(Lane::LEN);
        assert_eq!(memory.len, Lane::LEN);
        // SAFETY: whoever has a board keeps the segment.
        unsafe { Lane::new(memory) }
    }

    /// Takes a lane, if one is free.
    pub fn lease(&self) -> Lease {
        let mut lanes = lock(&self.lanes);
        let is_free = |lane: &mut Use| match lane {
            Use::Free => true,
            Use::Taken => false,
            Use::Retired(board) => board.is_drained(),
        };
        let Some(lane) = lanes.iter_mut().position(is_free) else { return Lease::NONE };
        lanes[lane] = Use::Taken;
        Lease {
            lane: lane as u64,
            position: self.lane(self.local_rank, lane).progress().done.0.load(Relaxed),
        }
    }

    /// The board of the members at these `local_ranks`, unless one of them has no lane. Then this rank's
    /// is free again.
    pub fn board(&self, local_ranks: &[usize], leases: &[Lease], me: usize) -> Option<Board> {
        if !leases.iter().all(Lease::is_some) {
            self.set(leases[me], Use::Free);
            return None;
        }
        let lanes = local_ranks
            .iter()
            .zip(leases)
            .map(|(&local_rank, it)| self.lane(local_rank, it.lane as usize));
        Some(Board::new(lanes.collect(), me, leases.iter().map(|it| it.position).max()?))
    }

    /// Gives a lane back. One whose team has failed is never given back, as the ranks are out of
    /// step in it.
    pub fn retire(&self, lease: Lease, board: Board) {
        board.leave();
        self.set(lease, Use::Retired(board));
    }

    fn set(&self, lease: Lease, to: Use) {
        if lease.is_some() {
            lock(&self.lanes)[lease.lane as usize] = to;
        }
    }
}
