//! The peer process that `ucr perf` starts for itself, and the processors that the two run on.
//!
//! The child never outlives its parent: it is killed when its [`Child`] is dropped, and by the kernel
//! if the parent dies first.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{self, Command, Stdio};
use std::{env, fs, io};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::{prctl, signal::Signal};
use nix::unistd::Pid;
use ucs::{OsContext, Result, Settings};

use super::control::Control;

const THIS_THREAD: Pid = Pid::from_raw(0);

#[derive(Clone, Copy)]
pub struct Processors {
    pub here: usize,
    pub peer: usize,
}

impl Processors {
    /// Two of those that this process may use, on different cores if there are such.
    pub fn choose() -> Result<Self> {
        let set = sched_getaffinity(THIS_THREAD).os("read which processors may be used")?;
        let mut allowed = (0..CpuSet::count()).filter(|it| set.is_set(*it) == Ok(true));
        let here = allowed.next().expect("this code is running on some processor");
        let core = |processor: usize| {
            fs::read(format!("/sys/devices/system/cpu/cpu{processor}/topology/thread_siblings"))
                .ok()
        };
        let peer = allowed.clone().find(|it| core(*it) != core(here)).or(allowed.next());
        Ok(Self { here, peer: peer.unwrap_or(here) })
    }
}

/// Keeps this thread, and those that it starts, on one processor.
pub fn pin(processor: usize) -> Result<()> {
    let mut set = CpuSet::new();
    let pinned = set.set(processor).and_then(|()| sched_setaffinity(THIS_THREAD, &set));
    pinned.os(format_args!("move to processor {processor}"))
}

pub struct Child(process::Child);

impl Child {
    /// Starts a peer with exactly these settings.
    pub fn start(settings: &Settings, processor: Option<usize>) -> Result<(Self, Control)> {
        let (ours, theirs) = UnixStream::pair().os("create a socket pair")?;
        let mut command = Command::new(env::current_exe().os("find the ucr command")?);
        command.arg("peer").args(processor.map(|it| it.to_string()));
        // The parent has already spoken of misspelt and ignored names.
        for (name, _) in env::vars_os().filter(|it| it.0.as_encoded_bytes().starts_with(b"UCR_")) {
            command.env_remove(name);
        }
        for name in &settings.ignored {
            command.env_remove(name);
        }
        command.envs(settings.entries().map(|(setting, value)| (setting.name, value)));
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        let child = Self(command.spawn().os("start a peer process")?);
        Ok((child, Control::new(ours.into(), false)?))
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The child's side of [`Child::start`]. A parent that died before this has hung up the socket.
pub fn attach(processor: Option<usize>) -> Result<Control> {
    prctl::set_pdeathsig(Signal::SIGKILL).os("follow the parent process")?;
    processor.map_or(Ok(()), pin)?;
    let socket = io::stdin().as_fd().try_clone_to_owned().os("take the parent's socket")?;
    Control::new(socket.into(), true)
}
