//! The system calls on a socket. None blocks, raises SIGPIPE or fails with `EINTR`.
//!
//! Data moves through `syscall`, because libc's wrappers are thread cancellation points, which cost
//! locked instructions. One buffer takes the plain call, which copies no message header.

use std::os::fd::AsRawFd;
use std::{io, mem, ptr};

use libc::{c_int, c_long};
use ucs::Span;
use ucs::os::Socket;

/// Writes what fits of `parts`; `None` if nothing does.
///
/// # Safety
/// The parts are readable.
#[inline]
pub unsafe fn write(socket: &Socket, parts: &[Span]) -> io::Result<Option<usize>> {
    // SAFETY: passed on to the caller.
    unsafe { transfer(socket, [libc::SYS_sendto, libc::SYS_sendmsg], parts, libc::MSG_NOSIGNAL) }
}

/// Reads what has arrived into `parts`; `None` if nothing has, and zero at the end of the stream.
///
/// # Safety
/// The parts are writable.
#[inline]
pub unsafe fn read(socket: &Socket, parts: &[Span], flags: c_int) -> io::Result<Option<usize>> {
    // SAFETY: passed on to the caller.
    unsafe { transfer(socket, [libc::SYS_recvfrom, libc::SYS_recvmsg], parts, flags) }
}

#[inline(always)]
unsafe fn transfer(
    socket: &Socket,
    [plain, vectored]: [c_long; 2],
    parts: &[Span],
    flags: c_int,
) -> io::Result<Option<usize>> {
    let (socket, flags) = (c_long::from(socket.as_raw_fd()), c_long::from(flags));
    loop {
        // SAFETY: the caller vouches for the parts, a span is laid out as an `iovec`, and zeroes
        // are a message header with no address and no control data.
        let count = unsafe {
            if let [part] = parts {
                libc::syscall(plain, socket, part.address, part.len, flags, 0usize, 0usize)
            } else {
                let mut message: libc::msghdr = mem::zeroed();
                message.msg_iov = parts.as_ptr().cast_mut().cast();
                message.msg_iovlen = parts.len() as _;
                libc::syscall(vectored, socket, &raw mut message, flags)
            }
        };
        if count >= 0 {
            return Ok(Some(count as usize));
        }
        let cause = io::Error::last_os_error();
        match cause.raw_os_error() {
            Some(libc::EAGAIN) => return Ok(None),
            Some(libc::EINTR) => {}
            _ => return Err(cause),
        }
    }
}

/// Whether a transfer failed because one of its parts is not all mapped.
pub fn is_bad_buffer(cause: &io::Error) -> bool {
    cause.raw_os_error() == Some(libc::EFAULT)
}

/// Whether the peer's host has stopped answering, or cannot be reached.
pub fn is_silence(cause: &io::Error) -> bool {
    use libc::{EHOSTDOWN, EHOSTUNREACH, ENETUNREACH, ETIMEDOUT};
    matches!(cause.raw_os_error(), Some(ETIMEDOUT | EHOSTUNREACH | ENETUNREACH | EHOSTDOWN))
}

/// How many written bytes the peer's host has not acknowledged. The end of the stream counts as one.
pub fn unacknowledged(socket: &Socket) -> io::Result<usize> {
    let mut count: c_int = 0;
    // SAFETY: the request, known to sockets as SIOCOUTQ, writes one `int`.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut count) })?;
    Ok(count as usize)
}

/// The kernel's view of the connection.
pub fn info(socket: &Socket) -> io::Result<libc::tcp_info> {
    let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: the structure is plain numbers, and the call writes at most `len` bytes of it.
    unsafe {
        let mut info: libc::tcp_info = mem::zeroed();
        let place = ptr::from_mut(&mut info).cast();
        check(libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_TCP,
            libc::TCP_INFO,
            place,
            &mut len,
        ))?;
        Ok(info)
    }
}

/// Bounds the pause between retransmissions and between window probes. It needs Linux 6.15.
pub fn limit_backoff(socket: &Socket, milliseconds: c_int) -> io::Result<()> {
    const TCP_RTO_MAX_MS: c_int = 44;
    let (value, len) = (ptr::from_ref(&milliseconds).cast(), size_of::<c_int>() as libc::socklen_t);
    // SAFETY: the call reads one `int`.
    check(unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_TCP, TCP_RTO_MAX_MS, value, len)
    })
}

fn check(status: c_int) -> io::Result<()> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
