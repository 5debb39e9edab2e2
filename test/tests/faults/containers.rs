//! Peers on one host that are walled off from each other.

use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::time::Duration;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use ucp::MemoryKind::Host;
use ucp::{Endpoint, Protocol, RemoteKey, Rights, Update};
use ucr_test::assert_same;
use ucs::os::{Mapping, Place};

use crate::process::{Line, Process};
use crate::rig::*;

crate::cases! {
    containers_that_share_a_directory_use_shared_memory: ALL;
    the_sockets_of_killed_processes_are_removed_and_no_other_file: SHM;
    long_messages_flow_where_reading_a_process_is_denied: ALL;
    peers_use_tcp_where_either_is_denied_shared_memory: ALL;
    threads_share_a_worker_after_membarrier_is_denied: SHM;
}

/// The first thread has earned the bias of the worker's lock by the time of the filter.
fn threads_share_a_worker_after_membarrier_is_denied(transport: &'static str) {
    let worker = worker_with(transport, &[UNSERVED]);
    let myself = worker.endpoint(worker.address()).unwrap();
    (0..1000).for_each(|_| _ = worker.progress());
    filter_calls(libc::SYS_membarrier, None, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32);
    std::thread::scope(|scope| _ = scope.spawn(|| exchange(&myself)));
    exchange(&myself);
}

/// Both sides send at once, which is when reading the other's memory is the protocol of choice.
fn exchange(peer: &Endpoint) {
    for seed in 0..4 {
        let send = peer.send(1, pattern(seed, LONG)).start();
        let (got, _) = peer.receive(1, vec![0u8; LONG]).start().wait().unwrap();
        assert_same(&got, &pattern(seed, LONG), "the message");
        send.wait().unwrap();
    }
}

/// Each has its own PID, IPC, network and mount namespaces, and one page of `/dev/shm`.
fn containers_that_share_a_directory_use_shared_memory(transport: &'static str) {
    isolate();
    let directory = std::env::temp_dir().join(format!("ucr-containers-{}", std::process::id()));
    std::fs::create_dir(&directory).unwrap();
    let run = |line: &Line| {
        assert_eq!(std::process::id(), 1);
        let worker = worker_with(transport, &[("UCR_SOCKET_DIR", directory.to_str().unwrap())]);
        line.say(&worker.address().to_bytes());
        let peer = worker.endpoint(&line.hear_address()).unwrap();
        exchange(&peer);
        let path = peer.path(LONG, Host, Host).unwrap();
        assert_eq!((path.transport, path.connected), ("shm", true));
        let (_, why) = path.rejected.iter().find(|it| it.0 == Protocol::Rendezvous).unwrap();
        assert!(why.contains("PID namespace"), "{why}");
        line.meet();
    };
    let containers = [(); 2].map(|()| {
        Process::fork(|line| {
            use CloneFlags as New;
            unshare(New::CLONE_NEWPID | New::CLONE_NEWIPC | New::CLONE_NEWNET | New::CLONE_NEWNS)
                .unwrap();
            mount(Some("shm"), "/dev/shm", Some("tmpfs"), MsFlags::empty(), Some("size=4k"))
                .unwrap();
            Process::fork(|_| run(line)).join();
        })
    });
    let addresses = containers.each_ref().map(|it| it.line.hear());
    containers.iter().zip(addresses.iter().rev()).for_each(|(it, other)| it.line.say(other));
    containers.iter().for_each(|it| _ = it.line.hear());
    containers.iter().for_each(|it| it.line.say(b""));
    containers.into_iter().for_each(Process::join);
    std::fs::remove_dir(&directory).unwrap();
}

fn the_sockets_of_killed_processes_are_removed_and_no_other_file(transport: &'static str) {
    let directory = std::env::temp_dir().join(format!("ucr-stale-{}", std::process::id()));
    std::fs::create_dir(&directory).unwrap();
    let make = || worker_with(transport, &[("UCR_SOCKET_DIR", directory.to_str().unwrap())]);
    let files = || BTreeSet::from_iter(directory.read_dir().unwrap().map(|it| it.unwrap().path()));
    let me = make();
    let (stopped, _) = peer_with(&me, make, |_, _| std::thread::park());
    stopped.stop();
    // Something that is no socket under a worker's name, and a socket of another host's.
    std::fs::write(files().first().unwrap().with_extension("log"), "").unwrap();
    std::os::unix::net::UnixListener::bind(directory.join("ucr-00000000-0000000000000001"))
        .unwrap();
    let kept = files();
    (0..3).for_each(|_| peer_with(&me, make, |_, _| std::thread::park()).0.kill());
    assert!(files().len() > kept.len());
    std::thread::sleep(Duration::from_millis(1100));
    drop(make());
    assert_eq!(files(), kept);
    std::fs::remove_dir_all(&directory).unwrap();
}

/// The refusal is the one that a container's seccomp profile gives.
fn long_messages_flow_where_reading_a_process_is_denied(transport: &'static str) {
    filter_calls(libc::SYS_process_vm_readv, None, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32);
    let me = worker(transport);
    let (process, address) = peer_with(
        &me,
        || worker(transport),
        |parent, line| {
            exchange(parent);
            line.hear();
        },
    );
    let peer = me.endpoint(&address).unwrap();
    exchange(&peer);
    let why = peer.path(LONG, Host, Host).unwrap().fallback.unwrap().to_string();
    assert!(why.contains("seccomp") && why.contains("ptrace_scope"), "{why}");
    process.line.say(b"");
    process.join();
}

/// The sandboxed end is the caller in one round, and is called in the other.
fn peers_use_tcp_where_either_is_denied_shared_memory(transport: &'static str) {
    for sandbox_calls in [true, false] {
        let me = worker(transport);
        let sandboxed = || {
            let mut made = None;
            let log = log_of(|| {
                let denial = libc::SECCOMP_RET_ERRNO | libc::EPERM as u32;
                filter_calls(libc::SYS_memfd_create, None, denial);
                made = Some(worker(transport));
            });
            assert!(log.contains("memfd_create") && log.contains("TCP"), "{log}");
            made.unwrap()
        };
        let (process, address) = peer_with(&me, sandboxed, |parent, line| {
            // OpenSHMEM allocates its heap at an address of its choice.
            let address = ManuallyDrop::new(Mapping::private(8).unwrap()).span().address;
            // SAFETY: the page is given up.
            let place = unsafe { Place::new(address.addr()) }.ok();
            let memory =
                parent.worker().context().allocate_span(8, Host, place, Rights::all()).unwrap();
            assert_eq!(memory.span().address, address);
            if sandbox_calls {
                parent.send(2, ()).wait().unwrap();
            }
            line.say(&memory.key());
            parent.worker().receive(2, ()).wait().unwrap();
            exchange(parent);
            line.hear();
        });
        let key = RemoteKey::from_bytes(&process.line.hear()).unwrap();
        let peer = me.endpoint(&address).unwrap();
        peer.send(2, ()).wait().unwrap();
        exchange(&peer);
        (0..2).for_each(|old| assert_eq!(peer.fetch(&key, 0, Update::Add(1u64)).wait(), Ok(old)));
        assert_eq!(peer.path(8, Host, Host).unwrap().transport, "tcp");
        process.line.say(b"");
        process.join();
    }
}
