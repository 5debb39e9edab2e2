//! A mover with which the receiver reads the sender's buffer through the kernel.
//!
//! Nothing ever writes another process. Each offer has a random *cookie*, which is zeroed when
//! the offer ends. The receiver reads the cookie after the data: if it is still there, the
//! buffer was on offer throughout, and the process number still meant the sender.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst, fence};
use std::task::Poll;

use ucs::{Error, MemoryKind, Result, Span, error};
use uct::{Attributes, Buffer, Capabilities, Cost, Fetch, Mover, Peer, Reach, Report};
use uct::{Interface, Token, TransferId, Transport};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The most that is asked of one call. The kernel stops short of 2 GiB.
const PIECE: usize = 1 << 30;

/// Whether loads keep their order with no fence, so that one call can read data and then cookie.
const ORDERED_LOADS: bool = cfg!(target_arch = "x86_64");

const ATTRIBUTES: Attributes = Attributes {
    name: "cma",
    aliases: &["sm", "shm"],
    capabilities: Capabilities::MOVER.union(Capabilities::IMMEDIATE),
    reach: Reach::Host,
    memory: &[MemoryKind::Host],
    cost: Cost { latency: 0.0, overhead: 700.0, bandwidth: 7.0 },
    max_frame: 0,
    fragment: 0,
};

/// Whole messages between processes on one host, in one copy by `process_vm_readv`.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct CrossMemory;

impl CrossMemory {
    /// The transport. Whether the kernel allows it is learnt from each peer's first message.
    pub fn new() -> Self {
        Self
    }
}

impl Transport for CrossMemory {
    fn attributes(&self) -> &Attributes {
        &ATTRIBUTES
    }

    fn interface(&self) -> Result<Box<dyn Interface>> {
        Ok(Box::new(Self))
    }
}

impl Interface for CrossMemory {
    fn mover(&mut self, peer: &Peer, _: Token) -> Result<Box<dyn Mover>> {
        if peer.reach > Reach::Host {
            return Err(error!(Unreachable, "the peer is on another host"));
        }
        let Some(process) = peer.process.or(peer.same_process.then(std::process::id)) else {
            return Err(error!(
                Unreachable,
                "the peer's process is unknown: it is in another PID namespace, or was not \
                 reached through a Unix socket"
            ));
        };
        let (process, latest) =
            (process as libc::pid_t, u64::from_ne_bytes(ucs::os::random()?) | 1);
        Ok(Box::new(CrossCopier { process, cookies: BTreeMap::new(), latest, refusal: None }))
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Key {
    address: usize,
    len: usize,
    cookie_address: usize,
    /// Inverted, so that a copy of the key in the cookie's freed memory cannot pass for it.
    inverted_cookie: u64,
}

struct Cookie(Box<AtomicU64>);

impl Drop for Cookie {
    fn drop(&mut self) {
        // SAFETY: the cookie is ours. The store is volatile because its reader is another process.
        unsafe { self.0.as_ptr().write_volatile(0) };
        // Whoever sees a later change to the offered buffer must see this too.
        fence(SeqCst);
    }
}

struct CrossCopier {
    process: libc::pid_t,
    cookies: BTreeMap<TransferId, Cookie>,
    /// The value of the last. They are odd, and differ, as the next may well have the same address.
    latest: u64,
    /// Why the kernel will never let this process read the peer.
    refusal: Option<Error>,
}

impl CrossCopier {
    /// Fills each span of `to` from the peer's span in `from`, in order.
    ///
    /// # Safety
    /// The spans of `to` are writable.
    unsafe fn read<const N: usize>(&self, from: [Span; N], to: [Span; N]) -> io::Result<()> {
        let (local, remote) = (to.as_ptr().cast(), from.as_ptr().cast());
        // SAFETY: a span is laid out as an iovec, and the kernel checks the peer's addresses.
        let read =
            unsafe { libc::process_vm_readv(self.process, local, N as _, remote, N as _, 0) };
        match usize::try_from(read) {
            Ok(read) if read == to.iter().map(|span| span.len).sum() => Ok(()),
            Ok(_) => Err(io::Error::from_raw_os_error(libc::EFAULT)),
            Err(_) => Err(io::Error::last_os_error()),
        }
    }

    /// Copies from the offered buffer, and returns whether it was still on offer afterwards.
    ///
    /// # Safety
    /// `to` is writable.
    unsafe fn copy(&self, key: &Key, offset: usize, mut to: Span) -> io::Result<bool> {
        let mut from = Span::new(key.address as *const u8, key.len).skip(offset).take(to.len);
        let mut cookie = 0u64;
        let theirs = Span::new(key.cookie_address as *const u8, size_of::<u64>());
        let ours = Span::new(&raw mut cookie, size_of::<u64>());
        // SAFETY: the caller vouches for `to`, and `ours` is a local variable.
        unsafe {
            while to.len > if ORDERED_LOADS { PIECE } else { 0 } {
                self.read([from.take(PIECE)], [to.take(PIECE)])?;
                (from, to) = (from.skip(PIECE), to.skip(PIECE));
                fence(SeqCst);
            }
            self.read([from, theirs], [to, ours])?;
        }
        Ok(cookie == !key.inverted_cookie)
    }

    /// Why the copy failed. A cause that will not pass is remembered.
    #[cold]
    fn explain(&mut self, cause: &io::Error) -> Error {
        let failed = format!("cannot read the memory of process {}: {cause}", self.process);
        match cause.raw_os_error() {
            Some(libc::EFAULT) => error!(Unsupported, "{failed}; a buffer is not ordinary memory"),
            Some(libc::ENOMEM) => error!(OutOfResources, "{failed}"),
            // The process may live on without its first thread, so the channel is left to judge.
            Some(libc::ESRCH) => error!(PeerLost, "{failed}"),
            _ => {
                let remedy = "process_vm_readv needs one user on both ends, a seccomp profile \
                              that allows it, and kernel.yama.ptrace_scope=0 or CAP_SYS_PTRACE";
                self.refusal.insert(error!(Unsupported, "{failed}; {remedy}")).clone()
            }
        }
    }
}

impl Mover for CrossCopier {
    unsafe fn offer(
        &mut self,
        id: TransferId,
        from: Buffer,
        key: &mut Vec<u8>,
        _reports: &mut Vec<Report>,
    ) -> Result<()> {
        self.latest = self.latest.wrapping_add(2);
        let cookie = Cookie(Box::new(self.latest.into()));
        let offer = Key {
            address: from.span.address.expose_provenance(),
            len: from.span.len,
            cookie_address: cookie.0.as_ptr().expose_provenance(),
            inverted_cookie: !self.latest,
        };
        key.extend_from_slice(offer.as_bytes());
        self.cookies.insert(id, cookie);
        Ok(())
    }

    fn release(&mut self, id: TransferId) {
        self.cookies.remove(&id);
    }

    fn revoke(&mut self, id: TransferId) -> bool {
        self.release(id);
        true
    }

    unsafe fn fetch(&mut self, fetch: Fetch<'_>, reports: &mut Vec<Report>) {
        let Fetch { id, offset, to: Buffer { span: to, .. }, .. } = fetch;
        let covers = |key: &Key| key.len.checked_sub(offset).is_some_and(|left| to.len <= left);
        let Some(key) = Key::read_from_bytes(fetch.key).ok().filter(covers) else {
            let cause = error!(Protocol, "the peer's cma key is garbled, or its buffer too short");
            return reports.push(Report::Fetched(id, Err(cause)));
        };
        if let Some(refusal) = &self.refusal {
            return reports.push(Report::Declined(id, refusal.clone()));
        }
        // SAFETY: the caller vouches for the buffer.
        reports.push(match unsafe { self.copy(&key, offset, to) } {
            Ok(true) => Report::Fetched(id, Ok(())),
            Ok(false) => {
                Report::Fetched(id, Err(error!(PeerLost, "the peer withdrew its message")))
            }
            Err(cause) => Report::Declined(id, self.explain(&cause)),
        });
    }

    fn close(&mut self) -> Poll<()> {
        self.cookies.clear();
        Poll::Ready(())
    }
}

#[cfg(test)]
mod tests {
    use ucs::ErrorKind;

    use super::*;

    fn mover(process: Option<u32>) -> Result<Box<dyn Mover>> {
        let reach = Reach::Host;
        let peer = Peer {
            local_id: 1,
            id: 2,
            identity: Default::default(),
            reach,
            same_process: false,
            process,
            descriptors: true,
        };
        CrossMemory::new().mover(&peer, 0)
    }

    /// An end that offers `from`, and the key.
    fn offer(from: Span) -> (Box<dyn Mover>, Vec<u8>) {
        let (mut sender, mut key) = (mover(Some(std::process::id())).unwrap(), Vec::new());
        let from = Buffer { span: from, kind: MemoryKind::Host };
        // SAFETY: only the kernel reads the buffer, and it checks the address.
        unsafe { sender.offer(1, from, &mut key, &mut Vec::new()).unwrap() };
        (sender, key)
    }

    /// Four bytes from `offset`, or whether the fetch was declined and why it failed.
    fn fetch(end: &mut dyn Mover, key: &[u8], offset: usize) -> Result<[u8; 4], (bool, ErrorKind)> {
        let (mut bytes, mut reports) = ([0; 4], Vec::new());
        let to = Buffer { span: bytes.as_mut_slice().into(), kind: MemoryKind::Host };
        // SAFETY: the fetch ends inside the call.
        unsafe { end.fetch(Fetch { id: 1, offer: 1, key, offset, to }, &mut reports) };
        match &reports[..] {
            [Report::Fetched(1, Ok(()))] => Ok(bytes),
            [Report::Fetched(1, Err(error))] => Err((false, error.kind())),
            [Report::Declined(1, error)] => Err((true, error.kind())),
            other => panic!("unexpected reports: {other:?}"),
        }
    }

    #[test]
    fn a_withdrawn_buffer_is_not_mistaken_for_the_message() {
        let (mut receiver, _) = offer(Span::EMPTY);
        let (mut sender, key) = offer(b"message".as_slice().into());
        assert_eq!(fetch(&mut *receiver, &key, 3), Ok(*b"sage"));
        assert!(sender.close().is_ready());
        assert_eq!(fetch(&mut *receiver, &key, 3), Err((false, ErrorKind::PeerLost)));
        let (sender, key) = offer(b"message".as_slice().into());
        drop(sender);
        assert!(fetch(&mut *receiver, &key, 3).is_err());
    }

    #[test]
    fn a_bad_key_or_range_is_a_protocol_error() {
        let (mut end, key) = offer(b"message".as_slice().into());
        for (key, offset) in [(&key[1..], 0), (&key[..], 4), (&key[..], usize::MAX)] {
            assert_eq!(fetch(&mut *end, key, offset), Err((false, ErrorKind::Protocol)));
        }
    }

    #[test]
    fn an_unreadable_buffer_declines_only_its_own_transfer() {
        let (mut end, unreadable) = offer(Span::new(std::ptr::null::<u8>(), 4));
        assert_eq!(fetch(&mut *end, &unreadable, 0), Err((true, ErrorKind::Unsupported)));
        let (_sender, key) = offer(b"fine".as_slice().into());
        assert_eq!(fetch(&mut *end, &key, 0), Ok(*b"fine"));
    }

    #[test]
    fn a_peer_whose_process_is_unknown_is_refused_with_the_reason() {
        assert!(mover(None).is_err_and(|error| error.to_string().contains("PID namespace")));
    }
}
