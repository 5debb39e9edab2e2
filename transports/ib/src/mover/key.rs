//! What a peer needs to use a grant, and the way from this end's buffer to the memory that it names.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;
use ucs::{MemoryKind, Result, error};
use uct::{Action, Buffer};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::fabric::{Fabric, MAX_PORTS};
use crate::nearness::Rails;
use crate::network::{MAX_RAILS, Network, pair};

/// Through which of its rails the memory takes atomics.
pub const NO_ATOMICS: u8 = 0;
pub const FIRST_RAIL: u8 = 1;
pub const EVERY_RAIL: u8 = 2;

pub fn is_atomic(action: Action) -> bool {
    !matches!(action, Action::Put | Action::Get)
}

/// One of the owner's rails on which the memory is open.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct RailKey {
    rail: u8,
    network: Network,
    key: u32,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct GrantKey {
    pub address: u64,
    pub len: u64,
    /// Tells the owner's GPUs apart. It is zero for host memory.
    pub gpu: u32,
    pub atomics: u8,
    /// The first `count`, the nearest first.
    count: u8,
    rails: [RailKey; MAX_RAILS],
}

/// A rail of this end's, one of the peer's, and the memory's key on that.
#[derive(Clone, Copy)]
pub struct RailPair {
    pub rail: u8,
    pub far_rail: u8,
    pub key: u32,
}

/// The pairs of rails that share a transfer, the best first.
pub struct Route(pub SmallVec<[RailPair; 2]>);

impl Route {
    pub fn rails(&self) -> Rails {
        self.0.iter().map(|rail_pair| rail_pair.rail).collect()
    }
}

impl GrantKey {
    /// One for `buffer` that is open on no rail yet.
    pub fn new(fabric: &Fabric, buffer @ Buffer { span, kind }: Buffer) -> Self {
        let name = || FxBuildHasher.hash_one(fabric.pci_address(buffer)) as u32 | 1;
        let gpu = if kind == MemoryKind::Host { 0 } else { name() };
        Self { address: span.address as u64, len: span.len as u64, gpu, ..Self::new_zeroed() }
    }

    /// If it is full, `rail` takes the place of the last.
    pub fn add(&mut self, fabric: &Fabric, rail: u8, key: u32) {
        let network = fabric.rail(rail).port.network;
        self.count = self.count.min(MAX_RAILS as u8 - 1);
        self.rails[usize::from(self.count)] = RailKey { rail, network, key };
        self.count += 1;
    }

    fn open(&self) -> &[RailKey] {
        self.rails.get(..self.count.into()).unwrap_or_default()
    }

    pub fn rails(&self) -> Rails {
        self.open().iter().map(|it| it.rail).collect()
    }

    pub fn is_open_on(&self, rails: &[u8]) -> bool {
        self.open().iter().map(|it| it.rail).eq(rails.iter().copied())
    }

    /// Reads a key that a peer sent, and narrows it to `len` bytes at `offset`.
    pub fn part(bytes: &[u8], offset: usize, len: usize) -> Result<Self> {
        let key = Self::read_from_bytes(bytes).map_err(|_| error!(Protocol, "a key is garbled"))?;
        let (offset, len, size) = (offset as u64, len as u64, key.len);
        if offset > size || len > size - offset {
            return Err(error!(AccessDenied, "{len} bytes at {offset} lie outside {size} granted"));
        }
        Ok(Self { address: key.address.wrapping_add(offset), len, ..key })
    }

    /// Whether `action` is an atomic that is atomic only on the owner's first adapter.
    pub fn confines(&self, action: Action) -> bool {
        is_atomic(action) && self.atomics == FIRST_RAIL
    }

    /// The way between its memory and `local`. One that `is_confined` leads only to its first rail. `reaches_owner` says
    /// whether a port is known to reach any of the owner's.
    pub fn route(
        &self,
        fabric: &Fabric,
        (local, is_confined): (Buffer, bool),
        reaches_owner: impl Fn(Network) -> bool,
    ) -> Result<Route> {
        let (ranking, open) = (fabric.ranking(local), self.open());
        let open = if is_confined { open.get(..1).unwrap_or_default() } else { open };
        if open.iter().any(|it| usize::from(it.rail) >= MAX_PORTS) {
            return Err(error!(Protocol, "a key is garbled"));
        }
        let rails = ranking.all(|rail| fabric.is_up(rail));
        let ours: SmallVec<[_; 16]> =
            rails.iter().map(|&it| fabric.rail(it).port.network).collect();
        let theirs: SmallVec<[_; MAX_RAILS]> = open.iter().map(|it| it.network).collect();
        let mut pairs = pair(&ours, &theirs, fabric.settings.ib_rails.0);
        pairs.truncate(fabric.settings.ib_rails.0);
        // A way for which there is no route takes seconds to fail, so it is tried only for want of any other.
        let is_last_resort = || is_confined || !ours.iter().any(|it| reaches_owner(*it));
        pairs.retain(|&mut (here, there)| ours[here].reaches(theirs[there]) || is_last_resort());
        let none =
            || error!(Unreachable, "no RDMA path is left: no port that is up reaches the peer's");
        let first = rails[pairs.first().ok_or_else(none)?.0];
        let rail_pair = |&(here, there): &(usize, usize)| RailPair {
            rail: rails[here],
            far_rail: open[there].rail,
            key: open[there].key,
        };
        Ok(Route(
            pairs
                .iter()
                .map(rail_pair)
                .filter(|rail_pair| ranking.goes_with(first, rail_pair.rail))
                .collect(),
        ))
    }
}
