//! A process that runs out of descriptors or of memory.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::IoSlice;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use ucp::{Endpoint, Error, ErrorKind, MemoryKind, Packed, RemoteKey, Result, Rights, Update};

use crate::heap;
use crate::load::{drain, flooder};
use crate::process::{Line, Process, Usage, skip, status_bytes};
use crate::rig::*;

crate::cases! {
    without_descriptors_new_connections_are_refused_and_old_ones_go_on: BOTH;
    without_memory_new_connections_are_refused_and_old_ones_go_on: BOTH;
    descriptors_that_the_kernel_refuses_for_a_while_are_passed_later: SHM;
    more_allocations_than_descriptors_are_each_mapped_alone: SHM;
    allocations_work_where_no_thread_may_keep_their_descriptors: SHM;
    a_send_whose_ring_cannot_be_mapped_does_not_succeed: SHM;
    a_flood_is_held_back_before_memory_runs_out: BOTH;
    a_message_that_finds_no_memory_fails_its_receive_and_nothing_else: BOTH;
}

fn limit(resource: Resource, soft: Option<usize>) {
    let (_, hard) = getrlimit(resource).unwrap();
    setrlimit(resource, soft.map_or(hard, |soft| soft as u64), hard).unwrap();
}

fn leave_memory(bytes: usize) {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    limit(Resource::RLIMIT_AS, Some(status_bytes(&status, "VmSize") + bytes));
}

#[track_caller]
fn shortage<T>(result: Result<T, impl Into<Error>>) -> Error {
    let error = result.err().expect("it should have failed").into();
    assert_eq!(error.kind(), ErrorKind::OutOfResources, "{error}");
    error
}

/// Connects in both directions while `squeeze` holds, which must fail with `remedy`, and afterwards.
fn refuse_for_a_while<T>(transport: &str, remedy: &str, squeeze: impl FnOnce() -> T) {
    let me = worker(transport);
    let offer_memory = |parent: &Endpoint, line: &Line| {
        let memory =
            parent.worker().context().allocate(8, MemoryKind::Host, Rights::all()).unwrap();
        line.say(&memory.key().to_bytes());
        echo(parent);
    };
    let call_twice = |parent: &Endpoint, line: &Line| {
        line.hear();
        line.say(shortage(parent.send(1, ()).wait()).to_string().as_bytes());
        line.hear();
        echo(&parent.worker().endpoint(me.address()).unwrap());
    };
    let (old, address) = peer_with(&me, || worker(transport), offer_memory);
    let (to_old, key) = (me.endpoint(&address).unwrap(), RemoteKey::from_bytes(&old.line.hear()));
    let (new, address) = peer_with(&me, || worker(transport), call_twice);
    converse(&to_old);
    // On a busy host that was a single copy. These go round the rings, which so are mapped whole.
    for _ in 0..64 {
        to_old.send(ECHO, &[0u8; 8000]).wait().unwrap();
        to_old.receive(ECHO, &mut [0u8; 8000]).wait().unwrap();
    }

    let log = log_of(|| {
        let squeezed = squeeze();
        shortage(me.endpoint(&address).unwrap().send(1, ()).wait());
        shortage(me.context().allocate(64 << 20, MemoryKind::Host, Rights::all()));
        new.line.say(b"");
        let refusal = String::from_utf8(new.line.hear()).unwrap();
        assert!(refusal.contains(remedy), "{refusal}");
        let key = key.unwrap();
        (0..2).for_each(|old| assert_eq!(to_old.fetch(&key, 0, Update::Add(1u64)).wait(), Ok(old)));
        converse(&to_old);
        drop(squeezed);
        limit(Resource::RLIMIT_AS, None);
    });
    assert_eq!(log.matches("callers are being refused").count(), 1, "{log}");
    new.line.say(b"");
    converse(&me.endpoint(&address).unwrap());
}

fn without_descriptors_new_connections_are_refused_and_old_ones_go_on(transport: &'static str) {
    refuse_for_a_while(transport, "ulimit -n", || {
        limit(Resource::RLIMIT_NOFILE, Some(100));
        let all: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        assert!(shortage(ucp::Context::new()).to_string().contains("ulimit -n"));
        all
    });
}

fn without_memory_new_connections_are_refused_and_old_ones_go_on(transport: &'static str) {
    refuse_for_a_while(transport, "ulimit -v", || leave_memory(3 << 20));
}

/// Leaves more descriptors on their way than the kernel allows this user, until the result is dropped.
fn crowd_the_way() -> (UnixStream, UnixStream) {
    let ((near, far), file) = (UnixStream::pair().unwrap(), File::open("/dev/null").unwrap());
    let (byte, files) = ([IoSlice::new(&[0])], [file.as_raw_fd(); 150]);
    let rights = [ControlMessage::ScmRights(&files)];
    let pass = || sendmsg::<()>(near.as_raw_fd(), &byte, &rights, MsgFlags::empty(), None);
    limit(Resource::RLIMIT_NOFILE, None);
    pass().unwrap();
    limit(Resource::RLIMIT_NOFILE, Some(100));
    assert_eq!(pass(), Err(nix::Error::ETOOMANYREFS));
    (near, far)
}

fn descriptors_that_the_kernel_refuses_for_a_while_are_passed_later(transport: &'static str) {
    // The host's root is exempt from the limit.
    isolate();
    let [alice, bob] = [(); 2].map(|()| worker_with(transport, &[UNSERVED]));
    let to_bob = alice.endpoint(bob.address()).unwrap();
    let wait_out = |crowd, connections, mut is_done: Box<dyn FnMut() -> bool + '_>| {
        (0..10_000).for_each(|_| _ = alice.progress() | bob.progress());
        assert!(!is_done());
        assert_eq!(bob.enter().connections().0, connections);
        drop(crowd);
        until(&alice, || !bob.progress() && is_done());
    };
    let crowd = crowd_the_way();
    let (mut send, mut receive) =
        (to_bob.send(1, "ring").start(), bob.receive(1, vec![0u8; 4]).start());
    // The call is not taken meanwhile, as its link would hold a descriptor and keep trying.
    wait_out(crowd, 0, Box::new(|| send.is_done()));
    until(&bob, || receive.is_done());
    assert_eq!((send.wait().is_ok(), receive.wait().unwrap().0), (true, b"ring".into()));

    let memory = bob.context().allocate(8, MemoryKind::Host, Rights::all()).unwrap();
    let (key, crowd) = (memory.key(), crowd_the_way());
    let mut map = to_bob.map(&key).start();
    wait_out(crowd, 1, Box::new(|| map.is_done()));
    assert!(map.wait().is_ok() && key.mapping().is_some());
}

const ALLOCATIONS: usize = 2000;

/// Has a peer allocate twice as often as `ulimit -n` allows descriptors, and reach each allocation itself. Returns the
/// keys once this process has too. The peer may keep `descriptors` for them, and nothing when they are freed.
fn reach_many_allocations(transport: &'static str, descriptors: usize) -> Vec<RemoteKey> {
    limit(Resource::RLIMIT_NOFILE, Some(1024));
    let me = worker(transport);
    let allocate = |parent: &Endpoint, line: &Line| {
        let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
        let myself = parent.worker().endpoint(parent.worker().address()).unwrap();
        parent.send(1, ()).wait().unwrap();
        let (context, before) = (parent.worker().context(), (Usage::here().descriptors, threads()));
        let allocate = |_| context.allocate(8, MemoryKind::Host, Rights::all()).unwrap();
        let mut all = Vec::from_iter((0..ALLOCATIONS).map(allocate));
        assert!(Usage::here().descriptors <= before.0 + descriptors);
        for (index, memory) in (0u64..).zip(&all) {
            assert_eq!(myself.fetch(&memory.key(), 0, Update::Add(index)).wait(), Ok(0));
        }
        Process::fork(|_| all.clear()).join();
        line.say(&all.iter().flat_map(|memory| memory.key().to_bytes()).collect::<Vec<_>>());
        line.hear();
        drop(all);
        until(parent.worker(), || (Usage::here().descriptors, threads()) == before);
    };
    let (process, address) = peer_with(&me, || worker(transport), allocate);
    let (peer, keys) = (me.endpoint(&address).unwrap(), process.line.hear());
    let keys =
        Vec::from_iter(keys.chunks(RemoteKey::LEN).map(|it| RemoteKey::from_bytes(it).unwrap()));
    for (index, key) in (0u64..).zip(&keys) {
        assert_eq!(peer.fetch(key, 0, Update::Add(1u64)).wait(), Ok(index));
    }
    process.line.say(b"");
    process.join();
    keys
}

fn more_allocations_than_descriptors_are_each_mapped_alone(transport: &'static str) {
    // SAFETY: no descriptor has this number.
    if unsafe { libc::syscall(libc::SYS_close_range, u32::MAX, u32::MAX, 0) } != 0 {
        skip("it needs close_range, of Linux 5.9".into());
    }
    let keys = reach_many_allocations(transport, 32);
    assert!(keys.iter().all(|key| key.mapping().is_some()));
    // A peer can map all of a file that it is given, so no two allocations may share one.
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let regions = maps.lines().filter(|line| line.contains("ucr-region"));
    let files = BTreeSet::from_iter(regions.map(|line| line.split_whitespace().nth(4)));
    assert_eq!(files.len(), ALLOCATIONS);
}

/// They take half of the descriptors at most. Operations on the others travel as messages.
fn allocations_work_where_no_thread_may_keep_their_descriptors(transport: &'static str) {
    filter_calls(libc::SYS_close_range, None, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32);
    let keys = reach_many_allocations(transport, 512);
    assert!(keys[400].mapping().is_some() && keys[600].mapping().is_none());
}

/// The credit that the settings allow is four times the memory that is left.
fn a_flood_is_held_back_before_memory_runs_out(transport: &'static str) {
    // The service thread has a heap of its own, whose addresses are reserved already.
    let me = worker_with(transport, &[UNSERVED]);
    let flooders = vec![flooder(me.address(), transport, 6000)];
    leave_memory(16 << 20);
    flooders[0].line.say(b"");
    until(&me, || flooders[0].line.has_news());
    drain(&me, flooders, 6000);
}

/// It tries each place in which the library keeps as many bytes as a sender chose.
fn a_message_that_finds_no_memory_fails_its_receive_and_nothing_else(transport: &'static str) {
    // An eager message is one frame, and a socket's buffer must still be had.
    let (longest, eager) = if transport == "tcp" { (100_000, 200_000) } else { (30_000, 60_000) };
    let me = worker(transport);
    let send = |parent: &Endpoint, line: &Line| {
        line.hear();
        parent.send(1, &pattern(1, eager)).wait().unwrap();
        parent.send_active(1, b"", &pattern(1, eager)).wait().unwrap();
        parent.send(2, &pattern(2, LONG)).wait().unwrap();
        line.hear();
        let _ = parent.send(3, &pattern(3, LONG)).wait();
        line.say(b"");
        shortage(parent.write(&pattern(4, LONG)).wait());
        echo(parent);
    };
    let (process, address) =
        peer_with(&me, || worker_with(transport, &[("UCX_RNDV_THRESH", "1M")]), send);
    let (peer, calls) = (me.endpoint(&address).unwrap(), me.inbox(1).unwrap());
    let mut room = vec![0u8; eager];
    heap::limited_to(longest, || {
        process.line.say(b"");
        let call = calls.next().wait().unwrap();
        shortage(call.data.receive(&mut room).wait());
        shortage(peer.receive(1, &mut room).wait());
        shortage(peer.claim(2).wait().unwrap().into_vec().wait());
        // Bytes for an unpacker are kept while the worker's owner is away.
        let refusals = heap::refusals();
        let unpacked = peer.receive(3, Packed::new(std::io::sink(), LONG)).start();
        process.line.meet();
        while heap::refusals() == refusals {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        shortage(unpacked.wait());
        let mut reads = std::iter::repeat_with(|| peer.read(&mut room[..1000]).wait());
        shortage(reads.find(Result::is_err).unwrap());
    });
    converse(&peer);
}

fn a_send_whose_ring_cannot_be_mapped_does_not_succeed(transport: &'static str) {
    let [me, other] = [(); 2].map(|()| worker(transport));
    let peer = me.endpoint(other.address()).unwrap();
    peer.send(1, ()).wait().unwrap();
    filter_calls(libc::SYS_mremap, None, libc::SECCOMP_RET_ERRNO | libc::ENOMEM as u32);
    shortage(peer.send(2, vec![0u8; 60_000]).wait());
}
