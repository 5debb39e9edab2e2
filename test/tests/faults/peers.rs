//! Peers that die or stop.

use std::io::Read;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use nix::sys::mman::{ProtFlags, mprotect};
use nix::sys::signal::{SigHandler, Signal, raise, signal};
use nix::sys::wait::WaitStatus;
use ucp::raw::Data;
use ucp::{Endpoint, ErrorKind, Packed, RemoteKey, Rights, Tags, Update};
use ucr_test::assert_same;
use ucs::os::{Mapping, page_size};

use crate::process::{Line, Process, Usage};
use crate::rig::*;

crate::cases! {
    a_death_at_any_step_fails_its_requests_and_leaves_nothing: BOTH;
    a_death_in_the_middle_of_a_frame_delivers_none_of_it: BOTH;
    a_sender_that_stops_within_a_frame_ends_it_or_fails_its_receive: SHM;
    a_new_process_on_the_same_port_is_not_the_old_one: SOCKETS;
    a_stopped_peer_is_waited_for: BOTH;
    a_peer_that_was_given_up_writes_nothing_when_it_resumes: BOTH;
}

/// Starts a long transfer of each kind in each direction, and dies after `steps` rounds with work.
/// How much a round does depends on timing, so without `steps` it dies in the middle of its send.
fn live_briefly(parent: &Endpoint, key: &RemoteKey, steps: Option<usize>, line: &Line) {
    let worker = parent.worker();
    let memory = worker.context().register(pattern(4, LONG), Rights::all()).unwrap();
    line.say(&memory.key().to_bytes());
    line.hear();
    let Some(steps) = steps else {
        return drop(parent.send(1, Packed::new(Halfway(0, Signal::SIGKILL), LONG)).wait());
    };
    let _open = (
        parent.send(1, pattern(1, LONG)).start(),
        parent.receive(2, vec![0u8; LONG]).start(),
        parent.put(key, 0, pattern(3, LONG)).start(),
    );
    for _ in 0..steps {
        let idle = Instant::now();
        while !worker.progress() && idle.elapsed() < Duration::from_millis(20) {}
    }
    raise(Signal::SIGKILL).unwrap();
}

fn a_death_at_any_step_fails_its_requests_and_leaves_nothing(transport: &'static str) {
    static FAILURES: AtomicUsize = AtomicUsize::new(0);
    let me = worker(transport);
    let (_process, other) = bystander(&me, transport);
    me.enter().on_peer_failure(|_, _| _ = FAILURES.fetch_add(1, SeqCst));
    let (before, mut slowest, mut kinds) = (Usage::here(), Duration::ZERO, Vec::new());
    let steps = (0..16).chain([24, 32, 64]).cycle().take(by_form(19, 190)).map(Some).chain([None]);
    for (round, steps) in steps.enumerate() {
        let memory = me.context().register(vec![0u8; LONG], Rights::all()).unwrap();
        let (mut victim, address) = peer_with(
            &me,
            || worker_with(transport, &[UNSERVED]),
            |parent, line| live_briefly(parent, &memory.key(), steps, line),
        );
        let (peer, key) = (me.endpoint(&address).unwrap(), victim.line.hear());
        let key = RemoteKey::from_bytes(&key).unwrap();
        let mut receive = peer.receive(1, vec![0u8; LONG]).start();
        let mut send = peer.send(2, pattern(2, LONG)).start();
        let mut get = peer.get(&key, 0, vec![0u8; LONG]).start();
        let signal = (&key, 0, Update::Or(0u64));
        let mut put = peer.put_with_signal(&key, 0, pattern(4, LONG), signal).start();
        let mut never = peer.send_synchronous(3, ()).start();
        let (mut read, mut watch) = (peer.read(vec![0u8]).start(), peer.watch().start());
        victim.line.say(b"");
        assert!(matches!(victim.wait(), WaitStatus::Signaled(_, Signal::SIGKILL, _)));

        slowest = slowest.max(until(&me, || {
            receive.is_done()
                & send.is_done()
                & get.is_done()
                & put.is_done()
                & never.is_done()
                & read.is_done()
                & watch.is_done()
        }));
        let cause = watch.wait().unwrap_err().error;
        assert!(cause.to_string().starts_with(&address.identity().to_string()), "{cause}");
        assert!(never.wait().is_err() && read.wait().is_err());
        kinds.push((cause.kind(), receive.wait().map(|(got, _)| got == pattern(1, LONG)).ok()));
        get.wait().into_iter().for_each(|got| assert_same(&got, &pattern(4, LONG), "the get"));
        assert_eq!(FAILURES.load(SeqCst), round + 1);
        drop((peer, memory, victim));
        converse(&other);
        until(&me, || {
            let now = Usage::here();
            (now.descriptors, now.mappings) == (before.descriptors, before.mappings)
        });
    }
    eprintln!("the slowest of {} deaths failed its requests in {slowest:?}", kinds.len());
    assert!(slowest < Duration::from_secs(1));
    assert!(kinds.iter().all(|&(_, is_right)| is_right != Some(false)), "a wrong byte arrived");
    // Some died during wire-up, and some during their transfers.
    assert!(kinds.contains(&(ErrorKind::Unreachable, None)), "{kinds:?}");
    assert!(kinds.contains(&(ErrorKind::PeerLost, None)), "{kinds:?}");
}

/// The second half of the message cannot be read, so its sender dies while it copies.
fn a_death_in_the_middle_of_a_frame_delivers_none_of_it(transport: &'static str) {
    for len in [100, 2000] {
        let me = worker(transport);
        let send_half = |parent: &Endpoint, _: &_| {
            nix::sys::prctl::set_dumpable(false).unwrap();
            parent.send(1, "whole").wait().unwrap();
            let (pages, entered) =
                (Mapping::private(2 * page_size()).unwrap(), parent.worker().enter());
            let barred = std::ptr::NonNull::new(pages.span().skip(page_size()).address).unwrap();
            let data = Data::host(pages.span().skip(page_size() - len / 2).take(len));
            // SAFETY: the pages are ours, and the fault that reading them raises ends the process.
            unsafe {
                mprotect(barred.cast(), page_size(), ProtFlags::PROT_NONE).unwrap();
                let _ =
                    entered.send(entered.endpoint(me.address()).unwrap(), 2, data, false, || None);
            }
        };
        let (mut victim, address) = peer_with(&me, || worker(transport), send_half);
        assert!(matches!(victim.wait(), WaitStatus::Signaled(_, Signal::SIGSEGV, _)));
        assert_eq!(me.claim(Tags::ANY).wait().unwrap().bytes(), Some(&b"whole"[..]));
        me.endpoint(&address).unwrap().claim(Tags::ANY).wait().unwrap_err();
    }
}

/// Sends `bytes` from pages whose second half stops the process when it is first read.
fn stop_while_sending(parent: &Endpoint, bytes: &[u8], line: &Line) {
    static BARRED: AtomicUsize = AtomicUsize::new(0);
    fn protect(access: ProtFlags) {
        let page = std::ptr::with_exposed_provenance_mut(BARRED.load(SeqCst));
        // SAFETY: the page is ours, and a fault on it is handled.
        unsafe { mprotect(std::ptr::NonNull::new(page).unwrap(), page_size(), access) }.unwrap();
    }
    extern "C" fn on_fault(_: libc::c_int) {
        raise(Signal::SIGSTOP).unwrap();
        protect(ProtFlags::PROT_READ);
    }
    parent.send(0, ()).wait().unwrap();
    line.hear();
    let middle = bytes[bytes.len() / 2..].as_ptr().expose_provenance();
    BARRED.store(middle.next_multiple_of(page_size()), SeqCst);
    // SAFETY: the handler only makes system calls.
    unsafe { signal(Signal::SIGSEGV, SigHandler::Handler(on_fault)) }.unwrap();
    protect(ProtFlags::PROT_NONE);
    parent.send(1, bytes).wait().unwrap();
}

/// The receive is posted, so the first pieces go straight into its buffer, and it is too late to cancel it.
fn a_sender_that_stops_within_a_frame_ends_it_or_fails_its_receive(transport: &'static str) {
    let (bytes, eager) = (pattern(1, 50_000), ("UCX_RNDV_THRESH", "1M"));
    for resumes in [true, false] {
        let me = worker_with(transport, &[UNSERVED]);
        let (process, _) = peer_with(
            &me,
            || worker_with(transport, &[UNSERVED, eager]),
            |parent, line| stop_while_sending(parent, &bytes, line),
        );
        me.receive(0, ()).wait().unwrap();
        let mut receive = me.receive(1, vec![0u8; bytes.len()]).start();
        process.line.say(b"");
        process.await_stop();
        me.claim(2).wait_for(Duration::from_millis(20)).unwrap_err();
        receive.cancel();
        assert!(!receive.is_done(), "the receive had not begun");
        if resumes {
            process.resume();
            assert_same(&receive.wait().unwrap().0, &bytes, "the message");
            process.join();
        } else {
            process.kill();
            assert_eq!(receive.wait().unwrap_err().error.kind(), ErrorKind::PeerLost);
        }
    }
}

fn a_new_process_on_the_same_port_is_not_the_old_one(transport: &'static str) {
    let me = worker(transport);
    let serve = |place: &str| {
        let server = Process::fork(|line| {
            let worker = worker(transport);
            let listener = worker.listen(place).unwrap();
            line.say(&worker.address().to_bytes());
            line.say(listener.address().to_string().as_bytes());
            echo(&worker.accept(listener.next().wait().unwrap()).unwrap());
        });
        let address = server.line.hear_address();
        let place = String::from_utf8(server.line.hear()).unwrap();
        let endpoint = me.connect(&place, b"").unwrap();
        converse(&endpoint);
        (server, address, place, endpoint)
    };
    let (old, old_address, place, to_old) = serve("127.0.0.1:0");
    old.kill();
    let (_new, new_address, _, to_new) = serve(&place);
    assert_eq!(to_old.send_synchronous(1, ()).wait().unwrap_err().kind(), ErrorKind::PeerLost);

    let stale = me.endpoint(&moved_to(&old_address, socket_of(&new_address))).unwrap();
    let error = stale.send(1, ()).wait().unwrap_err();
    assert!(error.to_string().contains("another worker listens there"), "{error}");
    converse(&to_new);
}

/// One peer stops with its socket filling up, and the other before it is first called.
fn a_stopped_peer_is_waited_for(transport: &'static str) {
    let (settings, pause) = by_form((&[("UCR_NETWORK_TIMEOUT", "2s")][..], 6), (&[], 150));
    let me = worker_with(transport, settings);
    let offer_memory = |parent: &Endpoint, line: &Line| {
        let memory =
            parent.worker().context().register(vec![0u8; 8 * LONG], Rights::all()).unwrap();
        line.say(&memory.key().to_bytes());
        line.hear();
        assert_same(&memory.into_inner(), &pattern(1, 8 * LONG), "what was put");
    };
    let peers = [true, false].map(|connects| {
        let (process, address) = peer_with(&me, || worker_with(transport, settings), offer_memory);
        let (peer, key) = (me.endpoint(&address).unwrap(), process.line.hear());
        let key = RemoteKey::from_bytes(&key).unwrap();
        if connects {
            peer.get(&key, 0, &mut [0u8]).wait().unwrap();
        }
        process.stop();
        for (offset, piece) in (0..).step_by(8000).zip(pattern(1, 8 * LONG).chunks(8000)) {
            drop(peer.put(&key, offset, piece.to_vec()).start());
        }
        (process, peer.flush().start(), peer)
    });
    let log = log_of(|| _ = me.claim(1).wait_for(Duration::from_secs(pause)).unwrap_err());
    assert_eq!(log.matches("may be stopped").count(), 1, "{log}");
    for (process, mut flush, peer) in peers {
        assert!(!flush.is_done() && peer.failure().is_none(), "{:?}", peer.failure());
        process.resume();
        flush.wait().unwrap();
        process.line.say(b"");
        process.join();
    }
}

/// Sends zeros, and raises a signal once, in the middle.
struct Halfway(usize, Signal);

impl Read for Halfway {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        if (self.0..self.0 + buffer.len()).contains(&(LONG / 2)) {
            raise(self.1).unwrap();
        }
        self.0 += buffer.len();
        std::io::repeat(0).read(buffer)
    }
}

fn a_peer_that_was_given_up_writes_nothing_when_it_resumes(transport: &'static str) {
    for is_put in [false, true] {
        let me = worker_with(transport, &[("UCR_CLOSE_TIMEOUT", "200ms")]);
        let memory = me.context().register(vec![1u8; LONG], Rights::all()).unwrap();
        let key = memory.key();
        let stall = |parent: &Endpoint, _: &_| {
            let (offered, data) =
                (parent.claim(2).wait().unwrap(), Packed::new(Halfway(0, Signal::SIGSTOP), LONG));
            let write = if is_put { parent.put(&key, 0, data) } else { parent.send(1, data) };
            let _ = write.wait();
            offered.into_vec().wait().expect_err("a withdrawn buffer was taken for the message");
        };
        let (process, address) = peer_with(&me, || worker(transport), stall);
        let peer = me.endpoint(&address).unwrap();
        let (receive, send) =
            (peer.receive(1, vec![1u8; LONG]).start(), peer.send(2, pattern(2, LONG)).start());
        process.await_stop();
        // The first bytes may still be in the socket. Arming has the next round look there.
        me.enter().arm();
        while me.progress() {}

        let region = memory.into_inner();
        peer.abort();
        let mut buffers =
            [region, receive.wait().unwrap_err().buffer, send.wait().unwrap_err().buffer];
        assert_eq!(buffers[usize::from(!is_put)][0], 0, "the write had not begun");
        buffers.iter_mut().for_each(|buffer| buffer.fill(7));
        process.resume();
        process.join();
        while me.progress() {}
        buffers
            .iter()
            .for_each(|it| assert_same(it, &vec![7; LONG], "a buffer that was handed back"));
    }
}
