//! A schedule: the steps that one rank takes in one collective.
//!
//! It names blocks and not addresses, so it serves every call of its [shape](super::shape). Making
//! one does no I/O.

/// A rank's number in the job.
pub type Peer = u32;

/// Room for one piece of data on the [board](super::shared). Every rank has its own at the same
/// place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot {
    /// How many units the schedule's earlier slots take.
    pub at: u32,
    /// How many they take with this one.
    pub end: u32,
    pub len: u32,
}

impl Slot {
    /// The bytes in a unit of the board.
    pub const UNIT: usize = 2048;
    /// The most bytes in a slot whose cache lines are asked for ahead of time.
    pub const SHORT: usize = Self::UNIT * 3 / 4;
    /// The most bytes in a slot.
    pub const MOST: usize = 32 * Self::UNIT;

    /// All of the slot of the host's `member`.
    pub fn of(self, member: usize) -> Region {
        Region::whole(Area::Slot(member as u32, self), self.len as usize)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Area {
    Input(u32),
    Output(u32),
    Scratch,
    Slot(u32, Slot),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub area: Area,
    pub offset: usize,
    pub len: usize,
}

impl Region {
    pub const EMPTY: Self = Self::whole(Area::Scratch, 0);

    pub const fn whole(area: Area, len: usize) -> Self {
        Self { area, offset: 0, len }
    }

    /// Up to `len` of its bytes from `offset` on.
    pub fn part(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self { offset: self.offset + offset, len: len.min(self.len - offset), ..self }
    }

    /// Its first bytes, as parts with these lengths.
    pub fn divide(self, lens: impl IntoIterator<Item = usize>) -> Vec<Self> {
        let (mut parts, mut offset) = (Vec::new(), 0);
        for len in lens {
            parts.push(self.part(offset, len));
            offset += len;
        }
        parts
    }

    /// `count` parts of nearly one length, in whole `unit`s.
    pub fn cut(self, count: usize, unit: usize) -> Vec<Self> {
        let start = |index: usize| self.len / unit * index / count * unit;
        self.divide((0..count).map(|index| start(index + 1) - start(index)))
    }
}

pub fn longest(regions: &[Region]) -> usize {
    regions.iter().map(|it| it.len).max().unwrap_or(0)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Step {
    /// Starts to send. Until the next [`Step::Wait`] only other transfers follow.
    Send(Peer, Region),
    /// Starts to receive, likewise.
    Receive(Peer, Region),
    /// Waits for the transfers that have been started.
    Wait,
    Copy {
        from: Region,
        to: Region,
    },
    /// Combines two operands of one length, in this order.
    Reduce {
        first: Region,
        second: Region,
        to: Region,
    },
    /// Divides sums by the number of ranks.
    Divide(Region, u32),
    /// Waits until no rank reads this rank's slot any more, so that it can be written.
    Claim(Slot),
    /// Lets the others read it.
    Publish(Slot),
    /// Claims the slot, copies the data to it and publishes it.
    Give(Slot, Region),
    /// Waits until one of the host's members has published its slot.
    Await(u32, Slot),
    /// Waits until all other members have.
    AwaitAll(Slot),
    /// A hint that the writers do not wait for the reader, so that more slots like this one may
    /// follow at once.
    LookAhead {
        slot: Slot,
        is_writer: bool,
    },
    /// Awaits all. Then it combines, in the members' order, the bytes at `offset` in the others'
    /// slots and this rank's `own`.
    Fold {
        slot: Slot,
        offset: u32,
        own: Region,
        to: Region,
    },
    /// Awaits all. Then it copies the others' slots to their places among those of all the members.
    Collect(Slot, Region),
    /// This rank is done with all the slots that end by this unit.
    Release(u32),
}

#[derive(Default)]
pub struct Schedule {
    steps: Vec<Step>,
    scratch: usize,
    units: u32,
}

impl Schedule {
    #[inline(always)]
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// The bytes of scratch memory that it needs.
    #[inline(always)]
    pub fn scratch_len(&self) -> usize {
        self.scratch
    }

    /// How far it moves along the board.
    #[inline(always)]
    pub fn units(&self) -> u32 {
        self.units
    }

    /// Whether it needs neither messages nor scratch memory.
    pub fn is_on_board(&self) -> bool {
        self.scratch == 0 && !self.steps.contains(&Step::Wait)
    }

    pub fn push(&mut self, step: Step) {
        self.steps.push(step);
    }

    /// New scratch memory.
    pub fn scratch(&mut self, len: usize) -> Region {
        let offset = self.scratch.next_multiple_of(64);
        self.scratch = offset + len;
        Region { area: Area::Scratch, offset, len }
    }

    /// The next slot. All members of a host ask for the same ones, whether they use them or not.
    pub fn slot(&mut self, len: usize) -> Slot {
        assert!(len <= Slot::MOST);
        let at = self.units;
        // A gap keeps a reader's processor from fetching on into a slot that is being written.
        let least = if len <= Slot::SHORT { 1 } else { 2 };
        self.units += len.div_ceil(Slot::UNIT).max(least) as u32;
        Slot { at, end: self.units, len: len as u32 }
    }

    pub fn copy(&mut self, from: Region, to: Region) {
        if from != to && from.len > 0 {
            self.push(Step::Copy { from, to: to.part(0, from.len) });
        }
    }

    pub fn reduce(&mut self, first: Region, second: Region, to: Region) {
        if to.len > 0 {
            self.push(Step::Reduce { first, second, to });
        }
    }

    /// Makes these sends and receives together, and waits for them.
    pub fn transfer(
        &mut self,
        sends: impl IntoIterator<Item = (Peer, Region)>,
        receives: impl IntoIterator<Item = (Peer, Region)>,
    ) {
        let before = self.steps.len();
        self.steps.extend(receives.into_iter().map(|(peer, into)| Step::Receive(peer, into)));
        self.steps.extend(sends.into_iter().map(|(peer, from)| Step::Send(peer, from)));
        if self.steps.len() > before {
            self.push(Step::Wait);
        }
    }
}
