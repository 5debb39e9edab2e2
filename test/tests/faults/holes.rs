//! Buffers in which a page is not mapped.
//!
//! Where the processor copies one, its process dies as it would in `memcpy`. Where the kernel or an
//! adapter does, the operation fails. It never succeeds, and never hangs.

use std::ptr::without_provenance_mut;

use nix::sys::resource::{Resource::RLIMIT_CORE, setrlimit};
use nix::sys::signal::Signal::SIGSEGV;
use nix::sys::wait::WaitStatus::{Exited, Signaled};
use ucp::raw::{Data, Remote};
use ucp::{Result, Rights, Span, Worker};
use ucs::os::page_size;

use crate::process::Process;
use crate::rig::*;

crate::cases! {
    a_send_from_one_never_succeeds: EVERY;
    a_receive_into_one_never_succeeds: EVERY;
    a_put_from_one_never_succeeds: EVERY;
    a_get_into_one_never_succeeds: EVERY;
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Use {
    Send,
    Receive,
    Put,
    Get,
}

fn a_send_from_one_never_succeeds(transport: &'static str) {
    try_every_way(transport, Use::Send);
}

fn a_receive_into_one_never_succeeds(transport: &'static str) {
    try_every_way(transport, Use::Receive);
}

fn a_put_from_one_never_succeeds(transport: &'static str) {
    try_every_way(transport, Use::Put);
}

fn a_get_into_one_never_succeeds(transport: &'static str) {
    try_every_way(transport, Use::Get);
}

fn try_every_way(transport: &'static str, what: Use) {
    let devices = if transport == "rc" { ["lo,rxe0:1", "lo,rxe1:1"] } else { ["lo"; 2] };
    setrlimit(RLIMIT_CORE, 0, 0).unwrap();
    for protocols in ["all", "eager", "rendezvous", "pipelined"] {
        // The length of the buffer and the place of its hole, in pages.
        for (pages, hole) in [(2, 1), (40, 0), (40, 39), (600, 300)] {
            let mut process = Process::fork(|_| {
                let [near, far] = devices.map(|device| {
                    ucr_test::worker(&[
                        ("UCX_TLS", transport),
                        ("UCR_PROTOCOLS", protocols),
                        ("UCX_NET_DEVICES", device),
                        ("UCR_IB_RECEIVE_BUFFERS", "64"),
                    ])
                });
                let far = if transport == "self" { near.clone() } else { far };
                let result = attempt(what, [&near, &far], pages, hole).unwrap();
                let error = result.expect_err("it reported success").to_string();
                assert!(transport != "tcp" || error.contains("not mapped"), "{error}");
            });
            let may_die = transport != "tcp" || matches!(what, Use::Receive | Use::Get);
            let status = process.wait();
            assert!(
                matches!((status, may_die), (Exited(_, 0), _) | (Signaled(_, SIGSEGV, _), true)),
                "{protocols}, page {hole} of {pages}: {status:?}"
            );
        }
    }
}

/// `len` bytes that lack the page numbered `hole`, far from where a later mapping could fill that.
fn with_hole(len: usize, hole: usize) -> Span {
    let (start, protection) = (without_provenance_mut(1 << 36), libc::PROT_READ | libc::PROT_WRITE);
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
    // SAFETY: the pages are new, and replace nothing.
    unsafe {
        let pages = libc::mmap(start, len, protection, flags, -1, 0);
        assert_eq!((pages, libc::munmap(pages.add(hole * page_size()), page_size())), (start, 0));
        Span::new(pages, len)
    }
}

/// The result of the near worker's operation on a buffer with a hole.
fn attempt(what: Use, [near, far]: [&Worker; 2], pages: usize, hole: usize) -> Result<Result<()>> {
    let (len, to_near) = (pages * page_size(), far.endpoint(near.address())?);
    let memory = far.context().register(vec![1u8; len], Rights::all())?;
    let (key, peer) = (memory.key(), near.enter().endpoint(far.address())?);
    let greeting = to_near.send(0, ()).start();
    near.receive(0, ()).wait()?;
    greeting.wait()?;
    let _other_end = match what {
        Use::Send => Some(Ok(far.receive(1, vec![0u8; len]).start())),
        Use::Receive => Some(Err(to_near.send(1, vec![1u8; len]).start())),
        Use::Put | Use::Get => None,
    };

    let (data, place) = (Data::contiguous(with_hole(len, hole)), Remote::At(key.address()));
    // SAFETY: none. The rules are broken on purpose, in a process that may die.
    Ok(result_of([near, far], |near, done| unsafe {
        match what {
            Use::Send => near.send(peer, 1, data, false, done),
            Use::Receive => near.receive(exactly(1), data, done),
            Use::Put => near.put(peer, &key, place, data, done),
            Use::Get => near.get(peer, &key, place, data, done),
        }
    }))
}
