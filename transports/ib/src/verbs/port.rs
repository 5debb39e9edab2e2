//! Finding adapters and their ports, and the address by which a port is reached.

use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::{fmt, fs};

use nix::net::if_::if_nametoindex;
use nix::sys::socket::SockaddrStorage;
use rdma_sys::*;
use ucs::settings::{Partition, Size};
use ucs::topology::Location;
use ucs::{Error, OsContext, Result, Settings, error};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Device;
use super::library::{check, library, text, zeroed};
use crate::counters::Counters;
use crate::network::Network;
use crate::routes;

/// The InfiniBand port reaches nobody without a global route header.
const GRH_REQUIRED: u8 = 1;

/// DSCP 26 with congestion notification, which is what lossless RoCE fabrics are usually set up for.
const LOSSLESS_CLASS: u8 = 106;

/// What a peer must know of a port.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Address {
    pub(super) gid: [u8; 16],
    pub(super) lid: u16,
    /// As `ibv_mtu`.
    pub(super) mtu: u8,
    pub(super) ethernet: u8,
    pub(super) needs_global_route: u8,
    /// How many reads and atomics it serves at once on a queue pair.
    pub(super) reads: u8,
}

/// One port of an adapter.
pub struct Port {
    pub device: Arc<Device>,
    pub number: u8,
    /// As in `mlx5_0:1`.
    pub name: String,
    /// In Gb/s.
    pub rate: f64,
    /// The longest transfer of one work request.
    pub max_message: usize,
    /// Why it cannot be used.
    pub fault: Option<String>,
    pub network: Network,
    pub(super) address: Address,
    pub(super) gid_index: u8,
    pub(super) traffic_class: u8,
    pub(super) partition_index: u16,
    state: &'static str,
    gid_type: String,
}

/// An entry of a port's table of addresses.
#[derive(Clone, Default)]
struct Gid {
    index: u8,
    address: [u8; 16],
    kind: String,
}

impl Gid {
    /// The lowest is best. RoCE v2 crosses routers, and sites that run it mostly set up IPv4.
    fn rank(&self) -> (bool, bool, bool) {
        let address = Ipv6Addr::from(self.address);
        let ipv4 = address.to_ipv4_mapped();
        let link_local = ipv4.map_or(address.is_unicast_link_local(), |it| it.is_link_local());
        (self.kind != "RoCE v2", link_local, ipv4.is_none())
    }
}

/// The place in a port's table of the partition that is `wanted`, else of the first of which the port is
/// a full member, as limited members cannot reach each other.
fn choose_partition(keys: &[u16], wanted: Option<Partition>) -> Option<u16> {
    const FULL_MEMBER: u16 = 0x8000;
    let suits = |number| number != 0 && wanted.is_none_or(|it| it.0 & !FULL_MEMBER == number);
    let suitable = (0..).zip(keys).filter(|(_, key)| suits(*key & !FULL_MEMBER));
    suitable.min_by_key(|(_, key)| *key & FULL_MEMBER == 0).map(|(index, _)| index)
}

/// The traffic class for all of a port's packets, among the rules that its driver lists.
fn global_class(rules: &str) -> Option<u8> {
    rules.lines().find_map(|rule| rule.strip_prefix("Global tclass=")?.trim().parse().ok())
}

/// The IP subnet of a RoCE address. One that no interface has stands for the usual subnet of its kind. Unless the
/// kernel says otherwise, it has a default route.
fn subnet_of(gid: [u8; 16]) -> Network {
    let address = Ipv6Addr::from(gid).to_canonical();
    let ip = |it: Option<SockaddrStorage>| {
        let v4 = it?.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip()));
        v4.or(it?.as_sockaddr_in6().map(|v6| v6.ip().into()))
    };
    let mut interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten();
    let interface = interfaces.find(|it| ip(it.address) == Some(address));
    let prefix_len = match interface.as_ref().and_then(|it| ip(it.netmask)) {
        Some(IpAddr::V4(mask)) => mask.to_bits().count_ones(),
        Some(IpAddr::V6(mask)) => mask.to_bits().count_ones(),
        None if address.is_ipv4() => 24,
        None => 64,
    };
    let index = interface.and_then(|it| if_nametoindex(it.interface_name.as_str()).ok());
    let routed_len = index.and_then(|it| routes::routed_range(it, address, prefix_len).ok());
    Network::ip(address, prefix_len, routed_len.unwrap_or(Some(0)))
}

/// Every port of every adapter, and an error for each adapter that does not open.
pub fn discover(settings: &Settings, counters: &Arc<Counters>) -> Result<(Vec<Port>, Vec<Error>)> {
    let (library, mut count) = (library()?, 0);
    // SAFETY: the count is ours.
    let list = unsafe { (library.get_device_list)(&mut count) };
    if list.is_null() {
        return Err(std::io::Error::last_os_error()).os("list the RDMA devices");
    }
    let (mut ports, mut closed) = (Vec::new(), Vec::new());
    for index in 0..count as usize {
        // SAFETY: the list has `count` entries, and is freed below.
        let (name, device) = unsafe {
            let listed = *list.add(index);
            let device = match (*listed).transport_type {
                ibv_transport_type::IBV_TRANSPORT_IB => {
                    Device::open(library, listed, counters.clone()).map(Arc::new)
                }
                _ => Err(error!(Unsupported, "it is neither InfiniBand nor RoCE")),
            };
            (text((*listed).name.as_ptr()), device)
        };
        let found = device.and_then(|device| {
            (1..=device.limits.phys_port_cnt).try_for_each(|number| {
                Port::query(device.clone(), number, settings).map(|port| ports.push(port))
            })
        });
        closed.extend(found.err().map(|error| error.context(name)));
    }
    // SAFETY: open devices outlive their list.
    unsafe { (library.free_device_list)(list) };
    Ok((ports, closed))
}

impl Port {
    fn query(device: Arc<Device>, number: u8, settings: &Settings) -> Result<Self> {
        let (library, context) = (device.library, device.context.raw());
        let mut port = zeroed!(ibv_port_attr);
        // SAFETY: the call fills the front of the structure.
        check(unsafe { (library.query_port)(context, number, &mut port) }, "query a port")?;
        let read = |file: &str| {
            let path = format!("/sys/class/infiniband/{}/ports/{number}/{file}", device.name);
            fs::read_to_string(path).unwrap_or_default().trim().to_owned()
        };
        let gid = |index: u8| {
            let mut address = [0; 16];
            // SAFETY: a GID is 16 bytes, and the device checks the index.
            let status =
                unsafe { (library.query_gid)(context, number, index.into(), &mut address) };
            (status == 0 && address[8..] != [0; 8]).then(|| Gid {
                index,
                address,
                kind: read(&format!("gid_attrs/types/{index}")),
            })
        };
        // IBV_LINK_LAYER_ETHERNET, which rdma-sys leaves out.
        let ethernet = port.link_layer == 2;
        let chosen = match settings.ib_gid_index {
            Some(index) => gid(index),
            None if ethernet => {
                let mut all =
                    Vec::from_iter((0..=u8::MAX).take(port.gid_tbl_len as usize).filter_map(gid));
                all.sort_by_key(Gid::rank);
                let works = |it: &&Gid| device.can_send_from(number, (it.index, it.address));
                all.iter().find(works).or(all.first()).cloned()
            }
            None => gid(0),
        };
        let key = |index: u16| {
            let mut key = 0;
            // SAFETY: the device checks the index, and leaves the key alone if it is bad.
            unsafe { (library.query_pkey)(context, number, index.into(), &mut key) };
            u16::from_be(key)
        };
        let partition = match ethernet {
            true => Some(0),
            false => choose_partition(
                &Vec::from_iter((0..port.pkey_tbl_len).map(key)),
                settings.ib_partition,
            ),
        };
        let states = ["unknown", "down", "initializing", "armed", "active"];
        let state = states.get(port.state as usize).unwrap_or(&states[0]);
        let fault = match (&chosen, settings.ib_gid_index) {
            _ if port.state != ibv_port_state::IBV_PORT_ACTIVE => {
                let remedy = match (ethernet, port.state == ibv_port_state::IBV_PORT_DOWN) {
                    (true, _) => "check its cable, and `ip link set INTERFACE up`",
                    (false, true) => "check its cable and its switch port",
                    (false, false) => "start a subnet manager, such as opensm",
                };
                Some(format!("it is {state}; {remedy}"))
            }
            (None, Some(index)) => Some(format!("UCX_IB_GID_INDEX={index} names no address")),
            (None, None) => Some("it has no address".into()),
            _ if partition.is_none() => {
                Some("it is in no partition that UCX_IB_PKEY allows".into())
            }
            (Some(_), _) => None,
        };
        let gid = chosen.unwrap_or_default();
        let usual_class = || {
            let path = format!("/sys/class/infiniband/{}/tc/{number}/traffic_class", device.name);
            let set = global_class(&fs::read_to_string(path).unwrap_or_default());
            if ethernet { set.unwrap_or(LOSSLESS_CLASS) } else { 0 }
        };
        let reads = device.limits.max_qp_rd_atom.min(device.limits.max_qp_init_rd_atom).min(16);
        let rate = read("rate").split(' ').next().and_then(|it| it.parse().ok()).unwrap_or(10.0);
        let prefix = (u128::from_be_bytes(gid.address) >> 64) as u64;
        let network = match ethernet {
            true => subnet_of(gid.address),
            false => Network::infiniband(prefix, port.sm_lid),
        };
        Ok(Self {
            name: format!("{}:{number}", device.name),
            rate,
            max_message: port.max_msg_sz as usize,
            network: network.with_rate(rate),
            address: Address {
                gid: gid.address,
                lid: port.lid,
                mtu: port.active_mtu as u8,
                ethernet: ethernet.into(),
                needs_global_route: (ethernet || port.flags & GRH_REQUIRED != 0).into(),
                reads: reads as u8,
            },
            gid_index: gid.index,
            traffic_class: settings.ib_traffic_class.unwrap_or_else(usual_class),
            partition_index: partition.unwrap_or(0),
            gid_type: gid.kind,
            device,
            number,
            fault,
            state,
        })
    }

    /// What the layers above know of it.
    pub fn summary(&self) -> uct::Port {
        let link = format!("/sys/class/infiniband/{}/device", self.device.name);
        let guid = u64::from_be(self.device.limits.sys_image_guid);
        uct::Port {
            name: self.name.clone(),
            location: Location::of(link.as_ref()),
            guid,
            rate: self.rate,
        }
    }

    pub fn is_ethernet(&self) -> bool {
        self.address.ethernet != 0
    }

    /// The payload of its largest packet.
    pub fn mtu(&self) -> usize {
        128 << self.address.mtu
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, state, rate, gid_index, gid_type, device, .. } = self;
        let (gid, lid) = (Ipv6Addr::from(self.address.gid).to_canonical(), self.address.lid);
        write!(f, "{name}: {state}, {rate} Gb/s, ")?;
        match self.is_ethernet() {
            true if gid.is_unspecified() => write!(f, "no GID")?,
            true => write!(f, "GID {gid_index} is {gid} ({gid_type})")?,
            false => write!(f, "InfiniBand LID {lid}, GID {gid_index} is {gid}")?,
        }
        let atomics = match (device.has_atomics(), device.has_global_atomics()) {
            (_, true) => "global atomics",
            (true, _) => "atomics within the adapter",
            _ => "no atomics",
        };
        let (mtu, longest) = (self.mtu(), Size(self.max_message));
        let (pairs, regions) = (device.limits.max_qp, device.limits.max_mr);
        write!(f, ", MTU {mtu}, {longest} a message, {pairs} QPs, {regions} regions, {atomics}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_partition_with_full_membership_is_preferred_unless_one_is_named() {
        let keys = [0x7fff, 0x8000, 0x8003, 0x8004];
        let wanted = [None, Some(0x7fff), Some(4), Some(0x8004), Some(5)];
        let chosen = wanted.map(|wanted| choose_partition(&keys, wanted.map(Partition)));
        assert_eq!(chosen, [Some(2), Some(0), Some(3), Some(3), None]);
        assert_eq!(choose_partition(&keys[..2], None), Some(0));
    }

    #[test]
    fn a_ports_own_traffic_class_is_its_global_rule() {
        let rules = ["Global tclass=162\n", "src_ip=1.1.1.2,tclass=16\n", ""];
        assert_eq!(rules.map(global_class), [Some(162), None, None]);
    }

    #[test]
    fn a_routable_roce_v2_address_is_preferred_and_ipv4_among_those() {
        let best_first = [
            ("::ffff:10.0.0.1", "RoCE v2"),
            ("2001:db8::1", "RoCE v2"),
            ("::ffff:169.254.0.1", "RoCE v2"),
            ("fe80::1", "RoCE v2"),
            ("::ffff:10.0.0.1", "IB/RoCE v1"),
        ];
        let ranks = best_first.map(|(address, kind)| {
            let address = address.parse::<Ipv6Addr>().unwrap().octets();
            Gid { index: 0, address, kind: kind.into() }.rank()
        });
        assert!(ranks.is_sorted_by(|a, b| a < b), "{ranks:?}");
    }
}
