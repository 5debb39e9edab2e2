//! Socket addresses between C and Rust, and the helpers with which `ucx_perftest` meets its peer.

use std::ffi::{c_char, c_int};
use std::io;
use std::net::SocketAddr;

use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage, socklen_t};
use socket2::{SockAddr, SockAddrStorage};
use ucs::{OsContext, Result, error};

use crate::abi::*;
use crate::status::boundary;

/// Reads an IPv4 or IPv6 address.
///
/// # Safety
/// `address` is null, or a whole address of the family that it states.
pub unsafe fn from_c(address: *const sockaddr) -> Result<SocketAddr> {
    let unknown = || error!(InvalidInput, "the socket address is neither IPv4 nor IPv6");
    // SAFETY: the family says how many bytes there are, and the storage holds any address.
    unsafe {
        let len = match address.as_ref().map(|address| address.sa_family.into()) {
            Some(libc::AF_INET) => size_of::<sockaddr_in>(),
            Some(libc::AF_INET6) => size_of::<sockaddr_in6>(),
            _ => return Err(unknown()),
        };
        let mut storage = SockAddrStorage::zeroed();
        (&raw mut storage).cast::<u8>().copy_from(address.cast(), len);
        SockAddr::new(storage, len as socklen_t).as_socket().ok_or_else(unknown)
    }
}

/// The address as C holds it.
pub fn to_c(address: SocketAddr) -> sockaddr_storage {
    // SAFETY: the storage is a `sockaddr_storage`.
    unsafe { *SockAddr::from(address).as_storage().view_as() }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_sockaddr_str(
    address: *const sockaddr,
    to: *mut c_char,
    room: usize,
) -> *const c_char {
    // SAFETY: the caller passes an address, and `room` bytes.
    unsafe {
        let text = from_c(address).map_or("<invalid>".into(), |address| address.to_string());
        store_text(text.as_bytes(), to, room);
    }
    to
}

#[unsafe(no_mangle)]
extern "C" fn ucs_sock_port_from_string(text: Text, port: Out<u16>) -> Status {
    boundary(|| {
        let text = text.get().unwrap_or_default();
        let invalid = |_| error!(InvalidAddress, "{text:?} is not a port; expected 0 to 65535");
        port.write(text.trim().parse().map_err(invalid)?);
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_socket_setopt(
    socket: c_int,
    level: c_int,
    option: c_int,
    value: Pointer,
    len: socklen_t,
) -> Status {
    // SAFETY: the caller passes a value of `len` bytes.
    boundary(|| match unsafe { libc::setsockopt(socket, level, option, value, len) } {
        0 => Ok(UCS_OK),
        _ => Err(io::Error::last_os_error()).os(format_args!("set socket option {option}")),
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_close_fd(descriptor: &mut c_int) {
    // SAFETY: the descriptor is the caller's to close, or is -1.
    unsafe { libc::close(std::mem::replace(descriptor, -1)) };
}
