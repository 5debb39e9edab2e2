//! The socket on which a process answers `ucr inspect`.
//!
//! It is one abstract Unix socket, on which all the process's service threads sleep. A caller says nothing, and
//! is sent a snapshot as JSON if the kernel says that it is the same user or root.

use std::io::ErrorKind::{Interrupted, WouldBlock};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use socket2::SockAddr;
use ucs::os::{self, Socket};
use ucs::{OsContext, Result, lock, log};

use super::census::{Census, PerProcess};
use crate::snapshot::Snapshot;

/// How long a caller may take to read an answer that the socket cannot hold.
const SLOWEST: Duration = Duration::from_secs(1);
/// How long callers are left waiting when there is no descriptor for them.
const REST: Duration = Duration::from_secs(1);

/// One service thread's hold on the socket.
#[derive(Default)]
pub struct Inquiries {
    listener: Option<Arc<Socket>>,
    deaf_until: Option<Instant>,
}

fn listen() -> Result<Socket> {
    let (user, process) = (os::user(), std::process::id());
    let name = format!("\0{}-{user}-{process}-{:016x}", Snapshot::SOCKET, os::random_id()?);
    let open = || {
        let socket = Socket::bound(&SockAddr::unix(&name)?)?;
        socket.listen(16).map(|()| socket)
    };
    open().os("listen on a Unix socket")
}

impl Inquiries {
    /// A process that cannot listen works all the same.
    pub fn open() -> Self {
        static LISTENER: PerProcess<Mutex<Weak<Socket>>> = PerProcess::new();
        let mut shared = lock(LISTENER.get());
        let listener = shared.upgrade().or_else(|| {
            let log = |error: &_| log!(Info, "`ucr inspect` cannot ask this process: {error}");
            listen().inspect_err(log).ok().map(Arc::new)
        });
        *shared = listener.as_ref().map(Arc::downgrade).unwrap_or_default();
        Self { listener, deaf_until: None }
    }

    /// What becomes readable when someone asks.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.listener.as_deref().filter(|_| self.deaf_until.is_none()).map(AsFd::as_fd)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deaf_until
    }

    /// Answers one caller, if the descriptor `is_readable`.
    pub fn step(&mut self, is_readable: bool, now: Instant) {
        self.deaf_until.take_if(|time| *time <= now);
        match self.listener.as_ref().filter(|_| is_readable).map(|it| it.accept()) {
            Some(Ok((caller, _))) => answer(&caller),
            Some(Err(error)) if error.kind() != WouldBlock => self.deaf_until = Some(now + REST),
            _ => {}
        }
    }
}

fn answer(caller: &Socket) {
    if !caller.peer_user().is_some_and(|user| user == 0 || user == os::user()) {
        return;
    }
    let Ok(text) = serde_json::to_vec(&Census::get().snapshot()) else { return };
    let (mut rest, deadline) = (&text[..], Instant::now() + SLOWEST);
    // With less, a long answer only takes more turns.
    let _ = caller.set_send_buffer_size(text.len().max(1 << 16));
    while !rest.is_empty() && Instant::now() < deadline {
        match caller.write(rest, None) {
            Ok(len) => rest = &rest[len..],
            Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => {
                std::thread::sleep(Duration::from_millis(1))
            }
            Err(_) => return,
        }
    }
}
