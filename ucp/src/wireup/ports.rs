//! Opening listening sockets, a worker's own on a port that `UCX_TCP_PORT_RANGE` allows.

use std::io;
use std::io::ErrorKind::{AddrInUse, PermissionDenied};
use std::net::{IpAddr, SocketAddr};

use socket2::SockAddr;
use ucs::os::{self, Socket};
use ucs::settings::Ports;
use ucs::{OsContext, Result, error};

fn open(address: &SockAddr) -> io::Result<Socket> {
    let socket = Socket::new(address.domain())?;
    socket.set_reuse_address(true)?;
    socket.bind(address)?;
    socket.listen(i32::MAX).map(|()| socket)
}

/// A socket that listens at exactly `address`.
pub fn listen_at(address: &SockAddr) -> Result<Socket> {
    let place = address.as_socket().map_or("a Unix socket".into(), |address| address.to_string());
    match open(address) {
        Err(error) if error.kind() == AddrInUse => Err(error!(InUse, "{place} is in use")),
        socket => socket.os(format_args!("listen on {place}")),
    }
}

/// A socket that listens at `ip`, on any of `ports` that is free.
pub fn listen_within(ip: IpAddr, ports: Option<Ports>) -> Result<Socket> {
    let Some(Ports { first, last }) = ports else {
        return listen_at(&SocketAddr::new(ip, 0).into());
    };
    // Ranks that start together begin at different ports, and each tries every port once.
    let count = (first..=last).len();
    let start = os::random_id()? as usize % count.max(1);
    for port in (first..=last).cycle().skip(start).take(count) {
        let address = SocketAddr::new(ip, port);
        match open(&address.into()) {
            Err(error) if matches!(error.kind(), AddrInUse | PermissionDenied) => {}
            socket => return socket.os(format_args!("listen on {address}")),
        }
    }
    Err(error!(
        OutOfResources,
        "UCX_TCP_PORT_RANGE={first}-{last} has no free port on {ip}; widen it, as each worker on \
         this host takes one"
    ))
}
