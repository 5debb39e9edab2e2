//! Which ports can reach each other, and pairing two ends' rails by that.

use std::hash::BuildHasher;
use std::net::IpAddr;
use std::sync::Mutex;

use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;
use ucs::lock;
use ucs::os::fork_generation;
use uct::Token;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The subnet that a port is on: two bits for its kind of address, and a hash of its name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Network(u32);

impl Network {
    /// That of every port which has only such an address, wherever it is.
    const LINK_LOCAL: Self = Self(3 << 30);

    fn new(kind: u32, name: u128) -> Self {
        Self(kind << 30 | FxBuildHasher.hash_one(name) as u32 >> 2)
    }

    /// Separate fabrics often keep the default `prefix`, so the LID of the subnet's `manager` counts too.
    pub fn infiniband(prefix: u64, manager: u16) -> Self {
        Self::new(0, u128::from(prefix) << 16 | u128::from(manager))
    }

    pub fn ip(address: IpAddr, mask: u128) -> Self {
        match address {
            IpAddr::V4(address) => Self::new(1, u128::from(address.to_bits()) & mask),
            IpAddr::V6(address) if address.is_unicast_link_local() => Self::LINK_LOCAL,
            IpAddr::V6(address) => Self::new(2, address.to_bits() & mask),
        }
    }

    /// Whether the two are surely one subnet.
    fn is_same(self, other: Self) -> bool {
        self == other && self != Self::LINK_LOCAL
    }

    /// Whether a router may join the two.
    fn is_like(self, other: Self) -> bool {
        self.0 >> 30 == other.0 >> 30 && self != Self::LINK_LOCAL
    }
}

/// What a worker's channels have heard of their peers' ports, for its movers.
pub struct PeerNetworks {
    /// Each with a number that tells its channel from the connection's earlier ones.
    known: Mutex<FxHashMap<Token, (u64, Vec<Network>)>>,
    forks: u32,
}

impl PeerNetworks {
    pub fn new() -> Self {
        Self { known: Mutex::default(), forks: fork_generation() }
    }

    pub fn note(&self, token: Token, channel: u64, networks: Vec<Network>) {
        lock(&self.known).insert(token, (channel, networks));
    }

    pub fn forget(&self, token: Token, channel: u64) {
        // In a child, the lock may be held by a thread that it lacks.
        if self.forks == fork_generation() {
            let mut known = lock(&self.known);
            if known.get(&token).is_some_and(|it| it.0 == channel) {
                known.remove(&token);
            }
        }
    }

    /// Whether the peer is known to have a port on this subnet.
    pub fn has(&self, token: Token, network: Network) -> bool {
        lock(&self.known).get(&token).is_some_and(|it| it.1.iter().any(|it| it.is_same(network)))
    }
}

/// Pairs at most `most` of two ends' ports, by their places in lists that have the best first.
///
/// Ports on one subnet surely reach each other. Only where there are none is a router counted on, and
/// link-local addresses come last.
pub fn pair(ours: &[Network], theirs: &[Network], most: usize) -> SmallVec<[(usize, usize); 2]> {
    let mut pairs = SmallVec::<[(usize, usize); 2]>::new();
    let most = most.min(ours.len()).min(theirs.len());
    for reaches in [Network::is_same, Network::is_like, |a, b| a == b] {
        // A pair is as good as its worse end.
        let ranks = 0..ours.len().max(theirs.len());
        let all =
            ranks.flat_map(|worse| (0..=worse).flat_map(move |it| [(it, worse), (worse, it)]));
        for (here, there) in all {
            if pairs.len() == most {
                break;
            } else if ours.get(here).zip(theirs.get(there)).is_some_and(|(a, b)| reaches(*a, *b))
                && pairs.iter().all(|taken| taken.0 != here && taken.1 != there)
            {
                pairs.push((here, there));
            }
        }
        if !pairs.is_empty() {
            break;
        }
    }
    pairs
}

#[cfg(test)]
mod tests {
    use super::*;

    fn subnets<const N: usize>(numbers: [u8; N]) -> [Network; N] {
        numbers.map(|it| Network::ip([10, it, 0, it].into(), 0xffff_0000))
    }

    #[test]
    fn rails_are_paired_by_their_subnets_and_not_by_their_numbers() {
        assert_eq!(pair(&subnets([1, 2]), &subnets([2, 1]), 2)[..], [(0, 1), (1, 0)]);
        assert_eq!(pair(&subnets([1, 2, 3, 4]), &subnets([4, 9]), 2)[..], [(3, 0)]);
        assert_eq!(pair(&subnets([1, 1, 1]), &subnets([1, 1, 1]), 2)[..], [(0, 0), (1, 1)]);
    }

    #[test]
    fn link_local_addresses_are_paired_only_for_want_of_others() {
        let local = Network::ip("fe80::1".parse().unwrap(), !0 << 64);
        let [ours, theirs] = subnets([1, 2]);
        assert_eq!(pair(&[local, ours], &[local, theirs], 2)[..], [(1, 1)]);
        assert_eq!(pair(&[ours, local], &[local], 2)[..], [(1, 0)]);
    }

    #[test]
    fn an_earlier_channel_does_not_take_a_later_ones_networks_with_it() {
        let (known, [old, new]) = (PeerNetworks::new(), subnets([1, 2]));
        known.note(7, 1, vec![old]);
        known.note(7, 2, vec![new]);
        known.forget(7, 1);
        assert!(known.has(7, new) && !known.has(7, old) && !known.has(8, new));
        known.forget(7, 2);
        assert!(!known.has(7, new));
    }

    #[test]
    fn routers_join_subnets_of_one_kind_only() {
        assert_eq!(pair(&subnets([1, 2]), &subnets([3, 4]), 8)[..], [(0, 0), (1, 1)]);
        let fabrics = [1, 2].map(|manager| Network::infiniband(0xfe80 << 48, manager));
        assert_eq!(pair(&fabrics, &fabrics[1..], 2)[..], [(1, 0)]);
        assert!(pair(&fabrics, &subnets([1]), 2).is_empty());
    }
}
