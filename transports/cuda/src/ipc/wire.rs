//! What the two ends of a mover between processes tell each other. All of it is checked on arrival.

use std::os::fd::OwnedFd;

use postcard::ser_flavors::Size;
use rustc_hash::FxHashMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteArray;
use smallvec::SmallVec;
use ucs::{Error, Result, error};
use uct::{MAX_KEY, Report, TransferId};

use crate::driver::context::Uuid;

/// The longest that a region may be on the wire, leaving room for a notice around it.
const LONGEST_REGION: usize = MAX_KEY - 64;

/// How another process can map a block.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Share {
    /// With this `CUipcMemHandle`.
    Classic(ByteArray<64>),
    /// With this `CUmemFabricHandle`.
    Fabric(ByteArray<64>),
    /// With a descriptor, which it must [ask for](Notice::Want).
    Descriptor,
}

/// What is mapped as one: an allocation, or a chunk of virtual memory. Addresses are its owner's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Block {
    pub id: u64,
    pub base: u64,
    pub end: u64,
    pub share: Share,
}

/// A range of one process's GPU memory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Region {
    #[serde(with = "serde_bytes")]
    pub uuid: Uuid,
    pub start: u64,
    pub end: u64,
    /// The blocks that cover it, in order; none if it cannot be mapped.
    pub blocks: SmallVec<[Block; 1]>,
}

/// One item of a mover's notice.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Notice {
    /// The descriptor is the sender's board. If the connection carries none, the board is open in this
    /// process under this number.
    Board { name: u64, process: u32, descriptor: i32 },
    /// The descriptor is the sender's pidfd.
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
    /// This block has been freed.
    Freed(u64),
}

pub fn malformed() -> Error {
    error!(Protocol, "the peer sent a malformed CUDA IPC key or notice")
}

pub fn write(value: &impl Serialize, bytes: &mut Vec<u8>) {
    bytes.reserve(256);
    *bytes = postcard::to_extend(value, std::mem::take(bytes)).expect("a vector has room");
}

/// Takes a value off the front of `bytes`.
pub fn read<T: DeserializeOwned>(bytes: &mut &[u8]) -> Result<T> {
    let (value, rest) = postcard::take_from_bytes(bytes).map_err(|_| malformed())?;
    *bytes = rest;
    Ok(value)
}

impl Region {
    pub fn len(&self) -> u64 {
        self.end.wrapping_sub(self.start)
    }

    pub fn is_mappable(&self) -> bool {
        !self.blocks.is_empty()
    }

    /// Whether a key or a notice has room for it.
    pub fn fits(&self) -> bool {
        self.blocks.len() == 1
            || postcard::serialize_with_flavor(self, Size::default())
                .is_ok_and(|len| len <= LONGEST_REGION)
    }

    /// The `len` bytes from `offset` on, of a region that came from the peer. This checks it.
    pub fn part(mut self, offset: u64, len: u64) -> Result<Self> {
        let is_covered =
            |(first, last): (&Block, &Block)| first.base <= self.start && self.end <= last.end;
        let is_sound = self.blocks.iter().all(|block| block.base < block.end)
            && self.blocks.is_sorted_by(|block, next| block.end == next.base)
            && self.blocks.first().zip(self.blocks.last()).is_none_or(is_covered);
        let end = self.start.checked_add(offset).and_then(|start| start.checked_add(len));
        let end =
            end.filter(|&end| is_sound && len > 0 && end <= self.end).ok_or_else(malformed)?;
        self.blocks.retain(|block| block.base < end && end - len < block.end);
        Ok(Self { start: end - len, end, ..self })
    }
}

/// Reports on their way up, with notices gathered into as few as will hold them.
#[derive(Default)]
pub struct Outbox {
    reports: Vec<Report>,
    gathered: Vec<u8>,
    /// The lists that are made in parts: how many of those are open, and the first failure.
    divided: FxHashMap<TransferId, (usize, Result<()>)>,
}

impl Outbox {
    pub fn report(&mut self, report: Report) {
        self.reports.push(report);
    }

    /// Notes that the list `id` is over only once it has been [ended](Outbox::end) `count` times.
    pub fn divide(&mut self, id: TransferId, count: usize) {
        if count > 1 {
            self.divided.insert(id, (count, Ok(())));
        }
    }

    /// Ends a fetch or a one-sided operation. A copy that failed here may still work through the host; if
    /// the cause is the buffer itself, that path reports it.
    pub fn end(&mut self, id: TransferId, mut outcome: Result<()>) {
        if let Some((open, earlier)) = self.divided.remove(&id) {
            outcome = earlier.and(outcome);
            if open > 1 {
                self.divided.insert(id, (open - 1, outcome));
                return;
            }
        }
        self.report(
            outcome.map_or_else(|why| Report::Declined(id, why), |()| Report::Fetched(id, Ok(()))),
        );
    }

    pub fn post(&mut self, notice: &Notice) {
        let before = self.gathered.len();
        write(notice, &mut self.gathered);
        if self.gathered.len() > MAX_KEY {
            self.reports.push(Report::Notice(self.gathered.drain(..before).collect(), None));
        }
    }

    /// Sends `notice` by itself, so that it is clear whose the descriptor is.
    pub fn post_with(&mut self, notice: &Notice, descriptor: Option<OwnedFd>) {
        self.seal(None);
        write(notice, &mut self.gathered);
        self.seal(descriptor);
    }

    fn seal(&mut self, descriptor: Option<OwnedFd>) {
        if !self.gathered.is_empty() {
            self.reports.push(Report::Notice(std::mem::take(&mut self.gathered), descriptor));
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

    #[test]
    fn gathered_notices_arrive_whole_and_in_order() {
        let longest = |share| (2..).map(move |count| region(count, share)).take_while(Region::fits);
        let regions = longest(Share::Descriptor).chain(longest(Share::Fabric([9; 64].into())));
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
                arrived.push(read::<Notice>(&mut rest).unwrap());
            }
        }
        assert_eq!(arrived, sent);
        assert!(reports.len() < sent.len());
    }

    #[test]
    fn a_region_must_be_covered_by_its_blocks() {
        let good = region(3, Share::Descriptor);
        let read = |region: &Region| region.clone().part(0, region.len());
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
