//! What happens at the worst moment: in the middle of a copy.
//!
//! The copy meets a closed page, whose fault handler plays the other thread and then opens the page.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use nix::sys::signal::{SigHandler, Signal::SIGSEGV, signal};
use ucp::raw::{Data, Started};
use ucp::{MemoryKind, Rights, Span};
use ucs::os::{Mapping, page_size};

use crate::rig::*;

crate::cases! {
    a_send_wakes_a_receiver_that_falls_asleep_with_no_further_call: SHM;
    a_write_to_registered_memory_leaves_no_word_half_written: SHM;
}

type Trap = (Span, Box<dyn FnOnce()>);

thread_local!(static TRAP: RefCell<Option<Trap>> = const { RefCell::new(None) });

fn protect(page: Span, protection: i32) {
    // SAFETY: the page is the test's.
    assert_eq!(unsafe { libc::mprotect(page.address.cast(), page.len, protection) }, 0);
}

extern "C" fn on_fault(_: i32) {
    let (page, meanwhile) = TRAP.take().expect("only the trap faults");
    meanwhile();
    protect(page, libc::PROT_READ);
}

/// Has `meanwhile` run when this thread next reads `page`.
fn set_trap(page: Span, meanwhile: impl FnOnce() + 'static) {
    TRAP.set(Some((page, Box::new(meanwhile))));
    // SAFETY: the handler runs inside a copy, which holds no lock that it takes.
    unsafe { signal(SIGSEGV, SigHandler::Handler(on_fault)) }.unwrap();
    protect(page, libc::PROT_NONE);
}

fn has_sprung() -> bool {
    TRAP.with_borrow(Option::is_none)
}

/// There is no service thread to make that call.
fn a_send_wakes_a_receiver_that_falls_asleep_with_no_further_call(transport: &'static str) {
    let [sender, receiver] = [(); 2].map(|()| worker_with(transport, &[UNSERVED]));
    let (page, peer) = (Mapping::private(1024).unwrap(), receiver.address());
    let (endpoint, peer) = (sender.endpoint(peer).unwrap(), sender.enter().endpoint(peer).unwrap());
    for len in [8, 1024] {
        let data = page.span().take(len);
        // A short frame takes its quickest way only while the receiver is known to be awake.
        until(&sender, || {
            let mut both = (endpoint.send(0, ()).start(), receiver.receive(0, ()).start());
            until(&sender, || both.0.is_done() & both.1.is_done());
            let receiver = receiver.clone();
            set_trap(page.span(), move || _ = until(&receiver, || receiver.enter().arm()));
            // SAFETY: the page can be read once the trap has sprung.
            let started = unsafe { sender.enter().send(peer, 1, Data::host(data), false, || None) };
            matches!(started, Started::Done(_))
        });
        assert!(has_sprung());
        let descriptors = [receiver.descriptor().unwrap()];
        let is_woken = ucs::os::sleep_on(&descriptors, Some(Instant::now()))[0];
        assert!(is_woken, "{len} bytes were sent, and their receiver sleeps on");
        receiver.receive(1, vec![0u8; len]).wait().unwrap();
    }
}

/// The source lies across two pages in every way, and either is the trap.
fn a_write_to_registered_memory_leaves_no_word_half_written(transport: &'static str) {
    let context = worker(transport).context().clone();
    let memory = Arc::new(context.allocate(1024, MemoryKind::Host, Rights::all()).unwrap());
    let pages = Mapping::private(2 * page_size()).unwrap();
    let traps = [pages.span().take(page_size()), pages.span().skip(page_size())];
    for (offset, len) in [(8, 12), (4, 12), (3, 29), (5, 1000)] {
        for (trap, first) in (1..len).flat_map(|first| traps.map(|trap| (trap, first))) {
            memory.write(0, &[0xffu8; 1024]).unwrap();
            let theirs = memory.clone();
            set_trap(trap, move || {
                for word in usize::div_ceil(offset, 8)..(offset + len) / 8 {
                    let seen = theirs.word::<u64>(8 * word).unwrap().load(Relaxed);
                    assert!(seen == 0 || seen == !0, "{len} bytes at {offset} left {seen:#x}");
                }
            });
            let start = pages.span().skip(page_size() - first).address;
            // SAFETY: the pages are zeroes, which can be read once the trap has sprung.
            memory.write(offset, unsafe { std::slice::from_raw_parts(start, len) }).unwrap();
            assert!(has_sprung());
        }
    }
}
