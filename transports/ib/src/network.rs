//! Which ports can reach each other, and pairing two ends' rails by that.

use std::hash::{BuildHasher, Hash};
use std::net::IpAddr;
use std::sync::Mutex;

use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;
use ucs::lock;
use uct::Token;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The most rails that one buffer or one channel takes.
pub const MAX_RAILS: usize = 8;

/// That of every port which has only a link-local address, wherever it is.
const LINK_LOCAL: u32 = 3 << 30;

/// How a port is joined to its network, which is all that pairing knows of it.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Network {
    /// Two bits for its kind of address, and a hash of its subnet's name.
    subnet: u32,
    /// A hash of the [range that its routes cover](crate::routes), or zero if none leaves the subnet.
    routed_range: u16,
    /// In tens of Gb/s.
    rate: u8,
    /// Whether it was down when this was sent.
    is_down: u8,
}

impl Network {
    fn new(kind: u32, name: impl Hash) -> Self {
        let subnet = kind << 30 | FxBuildHasher.hash_one(name) as u32 >> 2;
        Self { subnet, routed_range: 0, rate: 1, is_down: 0 }
    }

    /// Separate fabrics often keep the default `prefix`, so the LID of the subnet's `manager` counts too.
    pub fn infiniband(prefix: u64, manager: u16) -> Self {
        Self::new(0, (prefix, manager))
    }

    /// The subnet and the routed range are the prefixes of `address` that have these lengths.
    pub fn ip(address: IpAddr, subnet_len: u32, routed_len: Option<u32>) -> Self {
        let (kind, bits) = match address {
            IpAddr::V4(address) => (1, u128::from(address.to_bits()) << 96),
            IpAddr::V6(address) if address.is_unicast_link_local() => {
                return Self { subnet: LINK_LOCAL, ..Self::new(0, ()) };
            }
            IpAddr::V6(address) => (2, address.to_bits()),
        };
        let prefix = |len: u32| bits.checked_shr(u128::BITS - len).unwrap_or(0);
        let hash = |len| (FxBuildHasher.hash_one((prefix(len), len)) as u16).max(1);
        Self { routed_range: routed_len.map_or(0, hash), ..Self::new(kind, prefix(subnet_len)) }
    }

    /// The `rate` is in Gb/s.
    pub fn with_rate(self, rate: f64) -> Self {
        Self { rate: ((rate / 10.0) as u8).max(1), ..self }
    }

    pub fn with_state(self, is_up: bool) -> Self {
        Self { is_down: (!is_up).into(), ..self }
    }

    /// Whether the two are surely on one subnet.
    pub fn shares_subnet(self, other: Self) -> bool {
        self.subnet == other.subnet && self.subnet != LINK_LOCAL
    }

    /// Whether they have one kind of address, so that a router could join them.
    fn is_like(self, other: Self) -> bool {
        self.subnet >> 30 == other.subnet >> 30 && self.subnet != LINK_LOCAL
    }

    /// Whether their routes cover the same range, and so lead to each other.
    pub fn is_routed_to(self, other: Self) -> bool {
        self.is_like(other) && self.routed_range != 0 && self.routed_range == other.routed_range
    }

    /// Whether the two are known to reach each other.
    pub fn reaches(self, other: Self) -> bool {
        self.shares_subnet(other) || self.is_routed_to(other)
    }
}

/// What a worker's channels have heard of their peers' ports, for its movers.
#[derive(Default)]
pub struct PeerNetworks {
    /// Each with a number that tells its channel from the connection's earlier ones.
    known: Mutex<FxHashMap<Token, (u64, Vec<Network>)>>,
}

impl PeerNetworks {
    pub fn note(&self, token: Token, channel: u64, networks: Vec<Network>) {
        lock(&self.known).insert(token, (channel, networks));
    }

    pub fn forget(&self, token: Token, channel: u64) {
        let mut known = lock(&self.known);
        if known.get(&token).is_some_and(|it| it.0 == channel) {
            known.remove(&token);
        }
    }

    /// Whether the peer is known to have a port for which `holds`.
    pub fn any(&self, token: Token, holds: impl Fn(Network) -> bool) -> bool {
        lock(&self.known).get(&token).is_some_and(|it| it.1.iter().copied().any(holds))
    }
}

/// Ports of two ends, by their places in lists that have the best first.
pub type Pairs = SmallVec<[(usize, usize); 2]>;

/// Two ends' ports, and the most pairs that they use at once.
#[derive(Clone, Copy)]
struct Ends<'a> {
    ours: &'a [Network],
    theirs: &'a [Network],
    most: usize,
}

impl Ends<'_> {
    /// The best pairs that `suit`, with no port in two.
    fn matching(self, suit: impl Fn(Network, Network) -> bool) -> Pairs {
        let (Self { ours, theirs, most }, mut pairs) = (self, Pairs::new());
        // A pair is as good as its worse end.
        let ranks = 0..ours.len().max(theirs.len());
        let all =
            ranks.flat_map(|worse| (0..=worse).flat_map(move |it| [(it, worse), (worse, it)]));
        for (here, there) in all {
            if pairs.len() == most.min(ours.len()).min(theirs.len()) {
                break;
            } else if ours.get(here).zip(theirs.get(there)).is_some_and(|(a, b)| suit(*a, *b))
                && pairs.iter().all(|taken| taken.0 != here && taken.1 != there)
            {
                pairs.push((here, there));
            }
        }
        pairs
    }

    /// Those of the pairs that are `allowed` which are likeliest to reach each other.
    fn reaching(self, allowed: fn(Network, Network) -> bool) -> Pairs {
        let rate = |a: Network, b: Network| u32::from(a.rate.min(b.rate));
        let same = self.matching(|a, b| allowed(a, b) && a.shares_subnet(b));
        let best = same.iter().map(|it| rate(self.ours[it.0], self.theirs[it.1])).max();
        let is_faster = |a, b| best.is_none_or(|best| rate(a, b) >= 2 * best);
        let routed = self.matching(|a, b| allowed(a, b) && a.is_routed_to(b) && is_faster(a, b));
        if !routed.is_empty() {
            return with_spares(routed, &same[..same.len().min(1)]);
        } else if !same.is_empty() {
            return same;
        }
        let like = self.matching(|a, b| allowed(a, b) && a.is_like(b));
        let link_local = || self.matching(|a, b| allowed(a, b) && a.subnet == b.subnet);
        if like.is_empty() { link_local() } else { like }
    }
}

fn with_spares(mut pairs: Pairs, spares: &[(usize, usize)]) -> Pairs {
    pairs.truncate(MAX_RAILS - spares.len());
    pairs.extend_from_slice(spares);
    pairs
}

/// Pairs two ends' ports: the `most` that are best, and then any spares, up to [`MAX_RAILS`] in all.
///
/// Ports on one subnet surely reach each other. Those with routes to each other come before them if they are twice as fast,
/// and a pair on the subnet is then a spare. Failing both, a router is counted on, and link-local addresses come last.
/// A port that is down is paired too, as it may come back. If that leaves no pair that is up, the best such are spares.
pub fn pair(ours: &[Network], theirs: &[Network], most: usize) -> Pairs {
    let ends = Ends { ours, theirs, most: most.min(MAX_RAILS) };
    let are_up = |a: Network, b: Network| a.is_down | b.is_down == 0;
    let pairs = ends.reaching(|_, _| true);
    match pairs.iter().any(|it| are_up(ours[it.0], theirs[it.1])) {
        true => pairs,
        false => with_spares(pairs, &ends.reaching(are_up)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn subnets<const N: usize>(numbers: [u8; N]) -> [Network; N] {
        numbers.map(|it| Network::ip([10, it, 0, it].into(), 16, None))
    }

    /// Two ports of this `rate` on the subnets from `first` on, and one of 100 Gb/s on the subnet that all have.
    fn host(first: u8, rate: f64, is_routed: bool) -> [Network; 3] {
        let own =
            |it| Network::ip([10, it, 0, 1].into(), 16, is_routed.then_some(0)).with_rate(rate);
        [own(first), own(first + 1), subnets([0])[0].with_rate(100.0)]
    }

    #[test]
    fn a_common_subnet_is_a_spare_beside_routed_ports_that_are_twice_as_fast() {
        let between = |rate, is_routed| pair(&host(1, rate, true), &host(3, rate, is_routed), 2);
        assert_eq!(between(200.0, true)[..], [(0, 0), (1, 1), (2, 2)]);
        assert_eq!(between(100.0, true)[..], [(2, 2)]);
        assert_eq!(between(400.0, false)[..], [(2, 2)]);
    }

    #[test]
    fn rails_that_are_routed_apart_are_paired_by_the_ranges_of_their_routes() {
        let port = |rail: u8, host| Network::ip([10, rail, host, 1].into(), 24, Some(16));
        let (ours, theirs) = ([0, 1, 2].map(|it| port(it, 1)), [2, 1, 0].map(|it| port(it, 2)));
        assert_eq!(pair(&ours, &theirs, 3)[..], [(1, 1), (0, 2), (2, 0)]);
        assert_eq!(pair(&ours, &theirs[..1], 2)[..], [(2, 0)]);
        for rail in 1..=u8::MAX {
            assert!(port(rail, 1).reaches(port(rail, 2)) && !port(rail, 1).reaches(port(0, 2)));
        }
    }

    #[test]
    fn ports_that_are_down_are_paired_too_and_never_alone_beside_others() {
        let (up, down) = (subnets([1])[0], subnets([1])[0].with_state(false));
        assert_eq!(pair(&[down], &[up], 2)[..], [(0, 0)]);
        assert_eq!(pair(&[down, up, up], &[up; 3], 2)[..], [(0, 0), (1, 1)]);
        assert_eq!(pair(&[down, up], &[up, up], 1)[..], [(0, 0), (1, 0)]);
        let many = [[down; MAX_RAILS], [up; MAX_RAILS]].concat();
        let pairs = pair(&many, &many, 255);
        assert!(pairs.len() == MAX_RAILS && pairs.iter().all(|it| it.0 >= MAX_RAILS));
    }

    #[test]
    fn rails_are_paired_by_their_subnets_and_not_by_their_numbers() {
        assert_eq!(pair(&subnets([1, 2]), &subnets([2, 1]), 2)[..], [(0, 1), (1, 0)]);
        assert_eq!(pair(&subnets([1, 2, 3, 4]), &subnets([4, 9]), 2)[..], [(3, 0)]);
        assert_eq!(pair(&subnets([1, 1, 1]), &subnets([1, 1, 1]), 2)[..], [(0, 0), (1, 1)]);
    }

    #[test]
    fn link_local_addresses_are_paired_only_for_want_of_others() {
        let local = Network::ip("fe80::1".parse().unwrap(), 64, Some(0));
        let [ours, theirs] = subnets([1, 2]);
        assert_eq!(pair(&[local, ours], &[local, theirs], 2)[..], [(1, 1)]);
        assert_eq!(pair(&[ours, local], &[local], 2)[..], [(1, 0)]);
    }

    #[test]
    fn an_earlier_channel_does_not_take_a_later_ones_networks_with_it() {
        let (known, [old, new]) = (PeerNetworks::default(), subnets([1, 2]));
        let has = |token, ours: Network| known.any(token, |theirs| ours.shares_subnet(theirs));
        known.note(7, 1, vec![old]);
        known.note(7, 2, vec![new]);
        known.forget(7, 1);
        assert!(has(7, new) && !has(7, old) && !has(8, new));
        known.forget(7, 2);
        assert!(!has(7, new));
    }

    #[test]
    fn routers_join_subnets_of_one_kind_only() {
        assert_eq!(pair(&subnets([1, 2]), &subnets([3, 4]), 8)[..], [(0, 0), (1, 1)]);
        let fabrics = [1, 2].map(|manager| Network::infiniband(0xfe80 << 48, manager));
        assert_eq!(pair(&fabrics, &fabrics[1..], 2)[..], [(1, 0)]);
        assert!(pair(&fabrics, &subnets([1]), 2).is_empty());
    }
}
