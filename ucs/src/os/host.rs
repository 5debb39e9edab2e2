//! What this process can learn about its machine: who shares it, and its network interfaces.

use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;

use nix::net::if_::InterfaceFlags;

use crate::{OsContext, Result};

/// A number shared by every process on this kernel, containers included, until it restarts.
pub fn kernel_id() -> Result<u64> {
    const PATH: &str = "/proc/sys/kernel/random/boot_id";
    let id = std::fs::read_to_string(PATH).os(format_args!("read {PATH}"))?;
    let digits = id.chars().filter_map(|digit| digit.to_digit(16));
    Ok(digits.fold(0, |id: u64, digit| id.rotate_left(4) ^ u64::from(digit)))
}

/// A number shared by the threads on this kernel that have the same loopback interface.
pub fn network_id() -> Result<u64> {
    const PATH: &str = "/proc/thread-self/ns/net";
    Ok(std::fs::metadata(PATH).os(format_args!("read {PATH}"))?.ino())
}

/// One address of a network interface that is up.
#[derive(Clone, Debug)]
pub struct Interface {
    /// The interface's name, such as `eth0`.
    pub name: String,
    /// The address.
    pub address: IpAddr,
}

/// The addresses that a peer could dial. IPv6 link-local ones mean nothing elsewhere.
pub fn interfaces() -> Result<Vec<Interface>> {
    let all = nix::ifaddrs::getifaddrs().os("list network interfaces")?;
    let up = all
        .filter(|entry| entry.flags.contains(InterfaceFlags::IFF_UP | InterfaceFlags::IFF_RUNNING));
    let usable = up.filter_map(|entry| {
        let address = entry.address?;
        let v6 =
            address.as_sockaddr_in6().map(|v6| v6.ip()).filter(|ip| !ip.is_unicast_link_local());
        let address = address.as_sockaddr_in().map(|v4| v4.ip().into()).or(v6.map(IpAddr::from))?;
        Some(Interface { name: entry.interface_name, address })
    });
    Ok(usable.collect())
}
