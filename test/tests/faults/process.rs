//! Forked processes that a case can talk to, stop, kill and measure.

use std::fs;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork};
use ucp::Address;

/// Only a hang takes this long.
pub const PATIENCE: Duration = Duration::from_secs(120);
const SKIPPED: i32 = 77;

struct Skip(String);

/// Ends the trial as skipped.
pub fn skip(reason: String) -> ! {
    resume_unwind(Box::new(Skip(reason)))
}

/// One end of the line between a process and its parent.
pub struct Line(UnixStream);

impl Line {
    pub fn say(&self, bytes: &[u8]) {
        (&self.0).write_all(&[&bytes.len().to_le_bytes(), bytes].concat()).unwrap();
    }

    #[track_caller]
    pub fn hear(&self) -> Vec<u8> {
        let mut len = [0; size_of::<usize>()];
        (&self.0).read_exact(&mut len).expect("the other process has failed, or hangs");
        let mut bytes = vec![0; usize::from_le_bytes(len)];
        (&self.0).read_exact(&mut bytes).unwrap();
        bytes
    }

    #[track_caller]
    pub fn hear_address(&self) -> Address {
        Address::from_bytes(&self.hear()).unwrap()
    }

    pub fn has_news(&self) -> bool {
        ucs::os::sleep_on(&[self.0.as_fd()], Some(Instant::now()))[0]
    }

    /// Returns once the other end has called it too.
    #[track_caller]
    pub fn meet(&self) {
        self.say(b"");
        self.hear();
    }
}

/// A child, which is killed when this is dropped or its parent dies.
pub struct Process {
    pub pid: Pid,
    pub line: Line,
    status: Option<WaitStatus>,
}

impl Process {
    /// Runs `body` in a child, which a panic on any thread ends.
    pub fn fork(body: impl FnOnce(&Line)) -> Self {
        let (near, far) = UnixStream::pair().unwrap();
        let [line, theirs] = [near, far].map(|end| {
            end.set_read_timeout(Some(ucr_test::by_form(1, 10) * PATIENCE)).unwrap();
            Line(end)
        });
        // SAFETY: the only other threads are the library's, which is meant to bear this.
        if let ForkResult::Parent { child } = unsafe { fork() }.unwrap() {
            return Self { pid: child, line, status: None };
        }
        drop(line);
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL).unwrap();
        std::panic::set_hook(Box::new(|panic| {
            // The standard error may be on its way to a check of the log.
            println!("\nprocess {}: {panic}", std::process::id());
            exit(1);
        }));
        let Err(reason) = catch_unwind(AssertUnwindSafe(|| body(&theirs))) else { exit(0) };
        theirs.say(reason.downcast::<Skip>().unwrap().0.as_bytes());
        exit(SKIPPED)
    }

    /// Waits for a trial, and returns the reason if it was skipped.
    pub fn verdict(mut self) -> Result<Option<String>, String> {
        let mut said = Vec::new();
        // It says nothing else, so this ends with the process or with our patience.
        self.line.0.read_to_end(&mut said).map_err(|_| "it hangs")?;
        match self.wait() {
            WaitStatus::Exited(_, 0) => Ok(None),
            WaitStatus::Exited(_, SKIPPED) => {
                Ok(Some(String::from_utf8_lossy(&said[size_of::<usize>()..]).into()))
            }
            status => Err(format!("{status:?}")),
        }
    }

    /// Waits until it has ended.
    pub fn wait(&mut self) -> WaitStatus {
        *self.status.get_or_insert_with(|| waitpid(self.pid, None).unwrap())
    }

    /// Waits until it has ended with success.
    #[track_caller]
    pub fn join(mut self) {
        assert_eq!(self.wait(), WaitStatus::Exited(self.pid, 0));
    }

    /// Kills it, which must be what it dies of.
    #[track_caller]
    pub fn kill(mut self) {
        kill(self.pid, Signal::SIGKILL).unwrap();
        assert_eq!(self.wait(), WaitStatus::Signaled(self.pid, Signal::SIGKILL, false));
    }

    /// Stops it, and returns once it has.
    pub fn stop(&self) {
        kill(self.pid, Signal::SIGSTOP).unwrap();
        self.await_stop();
    }

    pub fn await_stop(&self) {
        let status = waitpid(self.pid, Some(WaitPidFlag::WUNTRACED));
        assert_eq!(status, Ok(WaitStatus::Stopped(self.pid, Signal::SIGSTOP)));
    }

    pub fn resume(&self) {
        kill(self.pid, Signal::SIGCONT).unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.status.is_none() {
            kill(self.pid, Signal::SIGKILL).unwrap();
            self.wait();
        }
    }
}

/// Ends this process on the spot, closing nothing in order.
pub fn exit(code: i32) -> ! {
    // SAFETY: the call has no precondition.
    unsafe { libc::_exit(code) }
}

/// What a process holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    pub descriptors: usize,
    /// Mappings of shared memory.
    pub mappings: usize,
    /// Resident bytes of private memory.
    pub memory: usize,
}

impl Usage {
    pub fn of(pid: Pid) -> Self {
        let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
        Self {
            descriptors: fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count(),
            mappings: read("maps").matches("/memfd:").count(),
            memory: status_bytes(&read("status"), "RssAnon"),
        }
    }

    pub fn here() -> Self {
        Self::of(Pid::this())
    }
}

/// One of the sizes in a `/proc/PID/status`.
pub fn status_bytes(status: &str, name: &str) -> usize {
    let line = status.lines().find(|line| line.starts_with(name)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
}
