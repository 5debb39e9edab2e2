//! Workers, peers in other processes, and the surroundings that several cases set up.

use std::cell::RefCell;
use std::io::{Read, Seek};
use std::net::SocketAddr;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use nix::sched::{CloneFlags, unshare};
use nix::unistd::{getgid, getuid};
use ucp::raw::{Completion, Entered, Started};
use ucp::{Address, Endpoint, Result, Worker};
use ucr_test::assert_same;
pub use ucr_test::{UNSERVED, by_form, exactly, pattern};

use crate::process::{Line, PATIENCE, Process, skip};

/// Longer than any eager message.
pub const LONG: usize = 3 << 20;
pub const ECHO: u64 = 1 << 40;

pub fn worker_with(transport: &str, more: &[(&str, &str)]) -> Worker {
    ucr_test::worker(&[&[("UCX_TLS", transport), ("UCX_LOG_LEVEL", "warn")], more].concat())
}

pub fn worker(transport: &str) -> Worker {
    worker_with(transport, &[])
}

/// Progresses the worker until `done`, and returns how long that took.
#[track_caller]
pub fn until(worker: &Worker, mut done: impl FnMut() -> bool) -> Duration {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < PATIENCE, "it hangs");
        if !worker.progress() {
            std::thread::sleep(Duration::from_micros(100));
        }
    }
    start.elapsed()
}

/// Starts an operation of the raw interface on the first worker, and progresses both until it is over.
pub fn result_of(
    [worker, peer]: [&Worker; 2],
    start: impl FnOnce(&Entered, fn() -> Option<Completion>) -> Started,
) -> Result<()> {
    thread_local!(static RESULT: RefCell<Option<Result<()>>> = const { RefCell::new(None) });
    // SAFETY: the function is a safe one.
    let done = || Some(unsafe { Completion::new(|_, it| RESULT.set(Some(it.result)), null_mut()) });
    if let Started::Done(outcome) = start(&worker.enter(), done) {
        return outcome.result;
    }
    until(worker, || {
        peer.progress();
        RESULT.with_borrow(Option::is_some)
    });
    RESULT.take().unwrap()
}

/// Sends back each message that [`converse`] sends, until the peer has gone.
pub fn echo(peer: &Endpoint) {
    let round =
        || -> Result<()> { peer.send(ECHO, &peer.claim(ECHO).wait()?.into_vec().wait()?).wait() };
    while round().is_ok() {}
}

/// Has a peer that [echoes](echo) send back a short message and a long one.
#[track_caller]
pub fn converse(peer: &Endpoint) {
    for len in [8, 300_000] {
        peer.send(ECHO, &pattern(len as u64, len)).wait().unwrap();
        let (answer, _) = peer.receive(ECHO, vec![0u8; len]).start().wait().unwrap();
        assert_same(&answer, &pattern(len as u64, len), "the echo");
    }
}

/// Starts a process that has the worker from `make` and runs `body` with an endpoint to `parent`.
pub fn peer_with(
    parent: &Worker,
    make: impl FnOnce() -> Worker,
    body: impl FnOnce(&Endpoint, &Line),
) -> (Process, Address) {
    let process = Process::fork(|line| {
        let worker = make();
        line.say(&worker.address().to_bytes());
        body(&worker.endpoint(parent.address()).unwrap(), line);
    });
    let address = process.line.hear_address();
    (process, address)
}

/// A process that echoes, and a connection to it that has been seen to work.
pub fn bystander(parent: &Worker, transport: &str) -> (Process, Endpoint) {
    let (process, address) = peer_with(parent, || worker(transport), |parent, _| echo(parent));
    let endpoint = parent.endpoint(&address).unwrap();
    converse(&endpoint);
    (process, endpoint)
}

/// The loopback socket on which a worker listens. It ends the address, before the checksum.
pub fn socket_of(address: &Address) -> SocketAddr {
    let [low, high, 127, 0, 0, 1, _, _, _, _] = *address.to_bytes().last_chunk().unwrap() else {
        panic!("{address:?} is not on loopback")
    };
    ([127, 0, 0, 1], u16::from_le_bytes([low, high])).into()
}

/// The same worker's address, with another port on loopback.
pub fn moved_to(address: &Address, socket: SocketAddr) -> Address {
    let mut bytes = address.to_bytes();
    let end = bytes.len() - 4;
    bytes[end - 6..][..2].copy_from_slice(&socket.port().to_le_bytes());
    let checksum = blake3::hash(&bytes[..end]);
    bytes[end..].copy_from_slice(&checksum.as_bytes()[..4]);
    Address::from_bytes(&bytes).unwrap()
}

/// Runs `body`, and returns what it wrote to the standard output or error that `redirect` replaces.
pub fn output_of(
    stream: impl std::os::fd::AsFd,
    redirect: fn(std::os::fd::OwnedFd) -> nix::Result<()>,
    body: impl FnOnce(),
) -> String {
    let file = nix::sys::memfd::memfd_create("output", nix::sys::memfd::MFdFlags::empty()).unwrap();
    let (saved, mut text) = (stream.as_fd().try_clone_to_owned().unwrap(), String::new());
    redirect(file.try_clone().unwrap()).unwrap();
    body();
    redirect(saved).unwrap();
    let mut file = std::fs::File::from(file);
    file.rewind().and_then(|()| file.read_to_string(&mut text)).unwrap();
    text
}

/// Runs `body`, and returns what it logged.
pub fn log_of(body: impl FnOnce()) -> String {
    output_of(std::io::stderr(), nix::unistd::dup2_stderr, body)
}

/// Makes this process root in a user namespace with no network, or skips the trial.
pub fn isolate() {
    let (user, group) = (getuid(), getgid());
    let write = |file, text: String| std::fs::write(format!("/proc/self/{file}"), text);
    unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNET)
        .map_err(Into::into)
        .and_then(|()| write("setgroups", "deny".into()))
        .and_then(|()| write("uid_map", format!("0 {user} 1")))
        .and_then(|()| write("gid_map", format!("0 {group} 1")))
        .unwrap_or_else(|error| skip(format!("cannot make namespaces: {error}")));
}

/// Has the kernel answer this process's calls of `number` with `action`, if their first argument is
/// `first`, or any.
pub fn filter_calls(number: libc::c_long, first: Option<u32>, action: u32) {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, number as u32, 3),
        step(BPF_LD | BPF_W | BPF_ABS, 16, 0),
        step(BPF_JMP | first.map_or(BPF_JGE, |_| BPF_JEQ), first.unwrap_or(0), 1),
        step(BPF_RET, action, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    nix::sys::prctl::set_no_new_privs().unwrap();
    // SAFETY: the kernel copies the program.
    if unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) } != 0 {
        skip(format!("cannot filter system calls: {}", std::io::Error::last_os_error()));
    }
}
