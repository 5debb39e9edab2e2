//! What the two ends of a mover between processes tell each other. All of it is checked on arrival.

use std::os::fd::OwnedFd;

use smallvec::SmallVec;
use ucs::{Error, Result, error};
use uct::{MAX_KEY, Report, TransferId};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::context::Uuid;

/// The longest that a region may be on the wire, leaving room for a notice around it.
const LONGEST_REGION: usize = MAX_KEY - 64;

/// How another process can map a block.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Share {
    /// With this `CUipcMemHandle`.
    Classic([u8; 64]),
    /// With this `CUmemFabricHandle`.
    Fabric([u8; 64]),
    /// With a descriptor, which it must [ask for](Notice::Want).
    Descriptor,
}

/// What is mapped as one: an allocation, or a chunk of virtual memory. Addresses are its owner's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Block {
    pub id: u64,
    pub base: u64,
    pub end: u64,
    pub share: Share,
}

/// A range of one process's GPU memory.
#[derive(Clone, Debug, PartialEq)]
pub struct Region {
    pub uuid: Uuid,
    pub start: u64,
    pub end: u64,
    /// The blocks that cover it, in order; none if it cannot be mapped.
    pub blocks: SmallVec<[Block; 1]>,
}

/// One item of a mover's notice.
#[derive(Debug, PartialEq)]
pub enum Notice {
    /// The descriptor is the sender's board.
    Board,
    /// The descriptor is the sender's pidfd, and it is willing to push.
    Process,
    /// Asks the sender to claim `token` and copy part of an offer into `to`.
    Push { token: u64, offer: TransferId, offset: u64, to: Region },
    /// That push is over, and the text says why if it failed.
    Pushed { token: u64, failure: Option<String> },
    /// Asks for a block's descriptor.
    Want(u64),
    /// The answer. Without a descriptor it is a refusal.
    Block(u64),
    /// Asks a sender that has no board whether it was still open after this fetch's copy.
    Confirm(TransferId),
    /// It was.
    Confirmed(TransferId),
}

pub fn malformed() -> Error {
    error!(Protocol, "the peer sent a malformed CUDA IPC key or notice")
}

fn put(bytes: &mut Vec<u8>, value: impl IntoBytes + Immutable) {
    bytes.extend_from_slice(value.as_bytes());
}

fn take<T: FromBytes>(bytes: &mut &[u8]) -> Result<T> {
    let (value, rest) = T::read_from_prefix(bytes).map_err(|_| malformed())?;
    *bytes = rest;
    Ok(value)
}

impl Region {
    pub fn len(&self) -> u64 {
        self.end - self.start
    }

    pub fn is_mappable(&self) -> bool {
        !self.blocks.is_empty()
    }

    /// Whether a key or a notice has room for it.
    pub fn fits(&self) -> bool {
        self.size_on_wire() <= LONGEST_REGION
    }

    fn size_on_wire(&self) -> usize {
        let size = |block: &Block| if block.share == Share::Descriptor { 25 } else { 25 + 64 };
        33 + self.blocks.iter().map(size).sum::<usize>()
    }

    /// The `len` bytes from `offset` on.
    pub fn part(mut self, offset: u64, len: u64) -> Result<Self> {
        if len == 0 || offset.checked_add(len).is_none_or(|end| end > self.len()) {
            return Err(malformed());
        }
        let (start, end) = (self.start + offset, self.start + offset + len);
        self.blocks.retain(|block| block.base < end && start < block.end);
        Ok(Self { start, end, ..self })
    }

    pub fn write(&self, bytes: &mut Vec<u8>) {
        bytes.reserve(self.size_on_wire());
        put(bytes, self.uuid);
        put(bytes, [self.start, self.end]);
        bytes.push(self.blocks.len() as u8);
        for block in &self.blocks {
            put(bytes, [block.id, block.base, block.end]);
            let (kind, handle): (u8, &[u8]) = match &block.share {
                Share::Classic(handle) => (0, handle),
                Share::Fabric(handle) => (1, handle),
                Share::Descriptor => (2, &[]),
            };
            bytes.push(kind);
            bytes.extend_from_slice(handle);
        }
    }

    pub fn read(bytes: &mut &[u8]) -> Result<Self> {
        let (uuid, [start, end]) = (take(bytes)?, take::<[u64; 2]>(bytes)?);
        let mut blocks = SmallVec::<[Block; 1]>::new();
        for _ in 0..take::<u8>(bytes)? {
            let [id, base, end] = take::<[u64; 3]>(bytes)?;
            let share = match take::<u8>(bytes)? {
                0 => Share::Classic(take(bytes)?),
                1 => Share::Fabric(take(bytes)?),
                2 => Share::Descriptor,
                _ => return Err(malformed()),
            };
            if base >= end || !blocks.last().map_or(base <= start, |last| last.end == base) {
                return Err(malformed());
            }
            blocks.push(Block { id, base, end, share });
        }
        if start >= end || blocks.last().is_some_and(|last| last.end < end) {
            return Err(malformed());
        }
        Self { uuid, start, end, blocks }.part(0, end - start)
    }
}

impl Notice {
    fn write(&self, bytes: &mut Vec<u8>) {
        let (kind, number): (u8, u64) = match *self {
            Self::Board => (0, 0),
            Self::Process => (1, 0),
            Self::Push { token, .. } => (2, token),
            Self::Pushed { token, failure: None } => (3, token),
            Self::Pushed { token, .. } => (4, token),
            Self::Want(block) => (5, block),
            Self::Block(block) => (6, block),
            Self::Confirm(id) => (7, id),
            Self::Confirmed(id) => (8, id),
        };
        bytes.push(kind);
        put(bytes, number);
        match self {
            Self::Push { offer, offset, to, .. } => {
                put(bytes, [*offer, *offset]);
                to.write(bytes);
            }
            Self::Pushed { failure: Some(text), .. } => {
                let len = text.len().min(u8::MAX.into());
                bytes.push(len as u8);
                bytes.extend_from_slice(&text.as_bytes()[..len]);
            }
            _ => {}
        }
    }

    /// Reads the next item of a notice.
    pub fn read(bytes: &mut &[u8]) -> Result<Self> {
        let (kind, number) = (take::<u8>(bytes)?, take::<u64>(bytes)?);
        Ok(match kind {
            0 => Self::Board,
            1 => Self::Process,
            2 => {
                let [offer, offset] = take::<[u64; 2]>(bytes)?;
                Self::Push { token: number, offer, offset, to: Region::read(bytes)? }
            }
            3 => Self::Pushed { token: number, failure: None },
            4 => {
                let len = take::<u8>(bytes)?.into();
                let text = bytes.split_off(..len).ok_or_else(malformed)?;
                Self::Pushed { token: number, failure: Some(String::from_utf8_lossy(text).into()) }
            }
            5 => Self::Want(number),
            6 => Self::Block(number),
            7 => Self::Confirm(number),
            8 => Self::Confirmed(number),
            _ => return Err(malformed()),
        })
    }
}

/// Reports on their way up, with notices gathered into as few as will hold them.
#[derive(Default)]
pub struct Outbox {
    reports: Vec<Report>,
    gathered: Vec<u8>,
}

impl Outbox {
    pub fn report(&mut self, report: Report) {
        self.reports.push(report);
    }

    pub fn post(&mut self, notice: &Notice) {
        let before = self.gathered.len();
        notice.write(&mut self.gathered);
        if self.gathered.len() > MAX_KEY {
            self.reports.push(Report::Notice(self.gathered.drain(..before).collect(), None));
        }
    }

    /// Sends `notice` by itself, so that it is clear whose the descriptor is.
    pub fn post_with(&mut self, notice: &Notice, descriptor: Option<OwnedFd>) {
        self.seal(None);
        notice.write(&mut self.gathered);
        self.seal(descriptor);
    }

    fn seal(&mut self, descriptor: Option<OwnedFd>) {
        if !self.gathered.is_empty() {
            self.reports.push(Report::Notice(self.gathered.clone(), descriptor));
            self.gathered.clear();
        }
    }

    pub fn flush(&mut self, reports: &mut Vec<Report>) {
        self.seal(None);
        reports.append(&mut self.reports);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn region(blocks: u64, share: Share) -> Region {
        let block = |id| Block { id, base: 1000 * id, end: 1000 * (id + 1), share };
        let end = 1000 * blocks + 1;
        Region { uuid: [7; 16], start: 1500, end, blocks: (1..=blocks).map(block).collect() }
    }

    fn read(region: &Region) -> Result<Region> {
        let mut bytes = Vec::new();
        region.write(&mut bytes);
        Region::read(&mut &bytes[..])
    }

    #[test]
    fn gathered_notices_arrive_whole_and_in_order() {
        let longest = |share| (2..).map(move |count| region(count, share)).take_while(Region::fits);
        let regions = longest(Share::Descriptor).chain(longest(Share::Fabric([9; 64])));
        let mut sent: Vec<_> =
            regions.map(|to| Notice::Push { token: 1, offer: 2, offset: 3, to }).collect();
        sent.extend([Notice::Pushed { token: 4, failure: Some("no".into()) }, Notice::Want(5)]);
        let (mut outbox, mut reports, mut arrived) = (Outbox::default(), Vec::new(), Vec::new());
        sent.iter().for_each(|notice| outbox.post(notice));
        outbox.flush(&mut reports);
        for report in &reports {
            let Report::Notice(bytes, None) = report else { panic!("{report:?}") };
            assert!(bytes.len() <= MAX_KEY);
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                arrived.push(Notice::read(&mut rest).unwrap());
            }
        }
        assert_eq!(arrived, sent);
        assert!(reports.len() < sent.len());
    }

    #[test]
    fn a_region_must_be_covered_by_its_blocks() {
        let good = region(3, Share::Descriptor);
        assert_eq!(read(&good).unwrap(), good);
        assert!(read(&Region { start: 999, ..good.clone() }).is_err());
        assert!(read(&Region { end: 4001, ..good.clone() }).is_err());
        let mut holed = good.clone();
        holed.blocks.remove(1);
        assert!(read(&holed).is_err());
        assert!(good.clone().part(u64::MAX, 2).is_err());
        assert_eq!(good.part(500, 1000).unwrap().blocks.len(), 1);
    }
}
