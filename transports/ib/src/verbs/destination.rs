//! The way from a port to a peer's queue pair.

use std::sync::Arc;

use rdma_sys::*;
use ucs::{Result, Settings, error};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::device::SOURCE_PORTS;
use super::library::{Owned, zeroed};
use super::work::Recipient;
use super::{Address, Port};

/// How often a way is looked for. On RoCE each try waits a second for the neighbour's answer, which a busy fabric loses.
pub(super) const TRIES: u32 = 4;

/// What a peer needs to reach a queue pair.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Endpoint {
    pub(super) address: Address,
    pub(super) number: u32,
    pub(super) first_packet: u32,
}

pub(super) fn route(from: &Port, to: Address, settings: &Settings) -> Result<ibv_ah_attr> {
    let ours = from.address;
    if ours.ethernet != to.ethernet {
        return Err(error!(Unreachable, "one port is InfiniBand and the other Ethernet"));
    }
    let mut route = zeroed!(ibv_ah_attr);
    (route.dlid, route.port_num) = (to.lid, from.number);
    route.sl = settings.ib_service_level.map_or(0, |level| level.0 as u8);
    let same_subnet = ours.gid[..8] == to.gid[..8];
    if ours.needs_global_route != 0 || to.needs_global_route != 0 || !same_subnet {
        (route.is_global, route.grh.dgid.raw, route.grh.hop_limit) = (1, to.gid, u8::MAX);
        route.grh.sgid_index = from.gid_index;
        route.grh.traffic_class = from.traffic_class;
    }
    Ok(route)
}

/// A peer's queue pair for datagrams.
pub struct Destination {
    handle: Owned<ibv_ah>,
    endpoint: Endpoint,
    from: Arc<Port>,
}

impl Destination {
    pub fn new(from: &Arc<Port>, endpoint: Endpoint, settings: &Settings) -> Result<Self> {
        let (device, mut route) = (&from.device, route(from, endpoint.address, settings)?);
        if from.is_ethernet() {
            route.dlid = SOURCE_PORTS | endpoint.number as u16;
        }
        // SAFETY: the domain is live.
        let mut make = || unsafe { (device.library.create_ah)(device.domain.raw(), &mut route) };
        let is_final = |raw: &*mut ibv_ah| {
            !raw.is_null() || nix::errno::Errno::last() != nix::errno::Errno::ETIMEDOUT
        };
        let raw = (0..TRIES).map(|_| make()).find(is_final).unwrap_or_default();
        // SAFETY: the handle is paired with its destructor.
        let handle =
            unsafe { Owned::new(raw, device.library.destroy_ah, "make an address handle") }?;
        Ok(Self { handle, endpoint, from: from.clone() })
    }

    /// The longest datagram that both ports take.
    pub fn mtu(&self) -> usize {
        128 << self.endpoint.address.mtu.min(self.from.address.mtu)
    }

    /// What a work request names it by, for as long as it lives.
    pub fn recipient(&self) -> Recipient {
        Recipient { handle: self.handle.raw(), number: self.endpoint.number }
    }
}
