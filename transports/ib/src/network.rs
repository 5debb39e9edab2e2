//! Which ports can reach each other, and pairing two ends' rails by that.

use std::hash::BuildHasher;
use std::net::IpAddr;

use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The subnet that a port is on: two bits for its kind of address, and a hash of its name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Network(u32);

impl Network {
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
            IpAddr::V6(address) => Self::new(2, address.to_bits() & mask),
        }
    }

    /// Whether a router may join the two.
    fn is_like(self, other: Self) -> bool {
        self.0 >> 30 == other.0 >> 30
    }
}

/// Pairs at most `most` of two ends' ports, by their places in lists that have the best first.
///
/// Ports on one subnet surely reach each other. Only where there are none is a router counted on.
pub fn pair(ours: &[Network], theirs: &[Network], most: usize) -> SmallVec<[(usize, usize); 2]> {
    let mut pairs = SmallVec::<[(usize, usize); 2]>::new();
    let most = most.min(ours.len()).min(theirs.len());
    for reaches in [|a, b| a == b, Network::is_like] {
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
    fn routers_join_subnets_of_one_kind_only() {
        assert_eq!(pair(&subnets([1, 2]), &subnets([3, 4]), 8)[..], [(0, 0), (1, 1)]);
        let fabrics = [1, 2].map(|manager| Network::infiniband(0xfe80 << 48, manager));
        assert_eq!(pair(&fabrics, &fabrics[1..], 2)[..], [(1, 0)]);
        assert!(pair(&fabrics, &subnets([1]), 2).is_empty());
    }
}
