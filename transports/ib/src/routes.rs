//! How far an interface leads beyond its own subnet, by the kernel's routes.
//!
//! Its routed range is the longest prefix that holds its own address and every destination of its routes. Rails that no
//! router joins have routes only to their own addresses, so their ranges differ. A default route covers everything.
//!
//! Hosts with several adapters often keep each one's routes in a table of its own, which only netlink shows.

use std::fs::File;
use std::io::{self, Read, Write};
use std::iter;
use std::net::IpAddr;

use libc::{
    RT_TABLE_LOCAL, RTA_DST, RTA_GATEWAY, RTA_MULTIPATH, RTA_OIF, RTN_UNICAST, RTPROT_KERNEL,
};
use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// The kernel puts no more into one answer.
const LONGEST: usize = 32 << 10;
/// A gateway with the other kind of address.
const RTA_VIA: u16 = 18;

/// `nlmsghdr` and `rtmsg`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    len: u32,
    kind: u16,
    flags: u16,
    _sender: [u32; 2],
    family: u8,
    prefix_len: u8,
    _source: [u8; 2],
    table: u8,
    protocol: u8,
    _scope: u8,
    route_kind: u8,
    _route_flags: u32,
}

/// Netlink's messages, attributes and next hops, each of which starts with its length.
fn records(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    iter::from_fn(move || {
        let len = usize::from(u16::from_le_bytes(*bytes.first_chunk()?));
        let record = bytes.get(..len).filter(|_| len >= 4)?;
        bytes = bytes.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some(record)
    })
}

/// Whether a route takes `interface`, either to a gateway or to more than a subnet with this prefix.
fn is_outward(route: &Header, attributes: &[u8], interface: u32, prefix_len: u32) -> bool {
    let names_it = |record: &[u8]| record.get(4..8) == Some(interface.as_bytes());
    let of_kind = |kind: u16| records(attributes).filter(move |it| it[2..4] == *kind.as_bytes());
    let has_gateway = of_kind(RTA_GATEWAY).chain(of_kind(RTA_VIA)).next().is_some();
    let is_wide = u32::from(route.prefix_len) < prefix_len && route.protocol != RTPROT_KERNEL;
    route.route_kind == RTN_UNICAST
        && route.table != RT_TABLE_LOCAL
        && (((has_gateway || is_wide) && of_kind(RTA_OIF).any(names_it))
            || of_kind(RTA_MULTIPATH).flat_map(|it| records(&it[4..])).any(names_it))
}

/// The length of the longest prefix that holds both `address` and the route's destinations.
fn common_prefix(route: &Header, attributes: &[u8], address: IpAddr) -> u32 {
    let destination = records(attributes).find(|it| it[2..4] == *RTA_DST.as_bytes());
    let ours = match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    };
    let differences =
        iter::zip(ours, destination.map_or(&[][..], |it| &it[4..])).map(|(a, b)| a ^ b);
    let first = (0..).zip(differences).find(|&(_, bits)| bits != 0);
    first
        .map_or(u32::MAX, |(byte, bits)| 8 * byte + bits.leading_zeros())
        .min(route.prefix_len.into())
}

/// The prefix length of the routed range of the `interface` that has this address and prefix, if any route leaves its subnet.
pub fn routed_range(interface: u32, address: IpAddr, prefix_len: u32) -> io::Result<Option<u32>> {
    let (kind, flags) = (SockType::Raw, SockFlag::SOCK_CLOEXEC);
    let mut kernel =
        File::from(socket(AddressFamily::Netlink, kind, flags, SockProtocol::NetlinkRoute)?);
    let request = Header {
        len: size_of::<Header>() as u32,
        kind: libc::RTM_GETROUTE,
        flags: (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16,
        family: if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 } as u8,
        ..Header::new_zeroed()
    };
    kernel.write_all(request.as_bytes())?;
    let (mut answer, mut range) = (vec![0; LONGEST], None);
    loop {
        let len = kernel.read(&mut answer)?;
        for message in records(&answer[..len]) {
            match Header::read_from_prefix(message) {
                Ok((route, attributes)) if route.kind == libc::RTM_NEWROUTE => {
                    if is_outward(&route, attributes, interface, prefix_len) {
                        let common = common_prefix(&route, attributes, address);
                        range = Some(common.min(range.unwrap_or(prefix_len)));
                    }
                }
                // The list ends with a message of another kind.
                _ => return Ok(range),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(kind: u16, body: &[u8]) -> Vec<u8> {
        [[4 + body.len() as u16, kind].as_bytes(), body].concat()
    }

    #[test]
    fn a_gateway_a_next_hop_or_a_wider_prefix_leads_beyond_the_subnet() {
        let [ours, other] = [7u32, 8].map(|it| record(RTA_OIF, it.as_bytes()));
        let gateway = record(RTA_GATEWAY, &[10, 0, 0, 1]);
        let hop = |interface: u32| record(0, &[interface.as_bytes(), &gateway].concat());
        for (prefix_len, attributes, expected) in [
            (24, ours.clone(), false),
            (8, ours.clone(), true),
            (32, [&gateway[..], &ours].concat(), true),
            (0, [&gateway[..], &other].concat(), false),
            (0, record(RTA_MULTIPATH, &[hop(8), hop(7)].concat()), true),
            (0, record(RTA_MULTIPATH, &[hop(8), hop(9)].concat()), false),
        ] {
            let route = Header { prefix_len, route_kind: RTN_UNICAST, ..Header::new_zeroed() };
            assert_eq!(is_outward(&route, &attributes, 7, 24), expected, "{attributes:?}");
        }
    }

    #[test]
    fn a_routed_range_holds_the_address_and_the_destination() {
        for (destination, prefix_len, expected) in [
            (&[10, 1, 0, 0][..], 16, 16),
            (&[10, 1, 3, 0], 24, 23),
            (&[10, 129, 0, 0], 16, 8),
            (&[], 0, 0),
        ] {
            let route = Header { prefix_len, ..Header::new_zeroed() };
            let attributes = record(RTA_DST, destination);
            assert_eq!(common_prefix(&route, &attributes, [10, 1, 2, 3].into()), expected);
        }
    }

    #[test]
    fn the_kernels_list_is_read_to_its_end() {
        assert_eq!(routed_range(u32::MAX, [127, 0, 0, 1].into(), 8).unwrap(), None);
    }
}
