//! A process that runs out of descriptors or of memory.

use std::fs::File;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use ucp::{Endpoint, Error, ErrorKind, MemoryKind, RemoteKey, Result, Rights, Update};

use crate::load::{drain, flooder};
use crate::process::{Line, status_bytes};
use crate::rig::*;

crate::cases! {
    without_descriptors_new_connections_are_refused_and_old_ones_go_on: BOTH;
    without_memory_new_connections_are_refused_and_old_ones_go_on: BOTH;
    a_flood_is_held_back_before_memory_runs_out: BOTH;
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
fn shortage<T>(result: Result<T>) -> Error {
    let error = result.err().expect("it should have failed");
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
