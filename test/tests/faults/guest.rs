//! What the library leaves alone in its process, and what the process may do to it.

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use nix::sys::signal::{self, SaFlags, SigAction, SigHandler, SigSet, Signal};
use ucp::raw::{ActiveFlags, ActiveMessage, EndpointId, Handle};
use ucp::{Endpoint, MemoryKind, Result, Rights, Span, Worker};
use ucr_test::assert_same;

use crate::process::{Line, Process};
use crate::rig::*;

crate::cases! {
    signals_stdout_and_the_ptrace_policy_are_untouched: BOTH;
    interrupted_calls_and_broken_pipes_are_harmless: BOTH;
    a_forked_child_cannot_disturb_its_parent_and_can_start_afresh: BOTH;
    a_forked_child_does_not_hide_its_parents_death: BOTH;
    a_childs_request_fails_though_another_thread_was_inside_its_worker: SHM;
    a_handler_that_waits_for_its_own_peer_is_named: BOTH;
}

fn handle(signal: Signal, handler: SigHandler) {
    // SAFETY: the only handler counts in an atomic.
    unsafe {
        signal::sigaction(signal, &SigAction::new(handler, SaFlags::empty(), SigSet::empty()))
    }
    .unwrap();
}

fn dispositions() -> (Vec<usize>, Vec<Signal>, bool) {
    let handler = |signal| {
        let mut action = MaybeUninit::<libc::sigaction>::zeroed();
        // SAFETY: the call only fills the structure in.
        unsafe {
            libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
            action.assume_init().sa_sigaction
        }
    };
    let blocked = SigSet::thread_get_mask().unwrap().iter().collect();
    ((1..=64).map(handler).collect(), blocked, nix::sys::prctl::get_dumpable().unwrap())
}

fn signals_stdout_and_the_ptrace_policy_are_untouched(transport: &'static str) {
    // This setting cannot be read back, so the kernel kills whoever changes it.
    filter_calls(
        libc::SYS_prctl,
        Some(libc::PR_SET_PTRACER as u32),
        libc::SECCOMP_RET_KILL_PROCESS,
    );
    let before = dispositions();
    let printed = output_of(std::io::stdout(), nix::unistd::dup2_stdout, || {
        let me = worker(transport);
        let (process, peer) = bystander(&me, transport);
        assert_eq!(dispositions(), before);
        let ours = || -> Vec<_> {
            let threads = std::fs::read_dir("/proc/self/task").unwrap().map(Result::unwrap);
            let statuses =
                threads.map(|it| std::fs::read_to_string(it.path().join("status")).unwrap());
            statuses.filter(|status| status.contains("ucr-")).collect()
        };
        // A thread has its name once it has run.
        until(&me, || !ours().is_empty());
        assert!(ours().iter().all(|it| it.contains("SigBlk:\tfffffffe7ffbfeff")));
        process.kill();
        peer.watch().wait().unwrap_err();
    });
    assert_eq!((printed.as_str(), dispositions()), ("", before));
}

fn interrupted_calls_and_broken_pipes_are_harmless(transport: &'static str) {
    static SIGNALS: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count(_: libc::c_int) {
        SIGNALS.fetch_add(1, Relaxed);
    }
    handle(Signal::SIGPIPE, SigHandler::SigDfl);
    handle(Signal::SIGALRM, SigHandler::Handler(count));
    let ring_every = |tv_usec| {
        let period = libc::timeval { tv_sec: 0, tv_usec };
        let timer = libc::itimerval { it_interval: period, it_value: period };
        // SAFETY: the call only reads the structure.
        assert_eq!(unsafe { libc::setitimer(libc::ITIMER_REAL, &timer, std::ptr::null_mut()) }, 0);
    };
    for _ in 0..5 {
        let me = worker_with(transport, &[UNSERVED]);
        let (process, address) = peer_with(&me, || worker(transport), |parent, _| echo(parent));
        let (peer, wanted) = (me.endpoint(&address).unwrap(), SIGNALS.load(Relaxed) + 500);
        ring_every(200);
        while SIGNALS.load(Relaxed) < wanted {
            converse(&peer);
            me.claim(1).wait_for(Duration::from_millis(2)).unwrap_err();
        }
        ring_every(0);
        // The peer is armed, so a send rings; and nothing has looked at its socket since it died.
        std::thread::sleep(Duration::from_millis(20));
        process.kill();
        (0..100).for_each(|_| drop(peer.send(1, pattern(1, 100)).start()));
        peer.watch().wait().unwrap_err();
    }
}

#[track_caller]
fn refused<T>(result: Result<T, impl Into<ucp::Error>>) {
    let error = result.err().expect("an inherited handle worked").into();
    assert!(error.to_string().contains("inherited through fork"), "{error}");
}

/// The parent has traffic under way at each fork, which its service thread is often busy with.
fn a_forked_child_cannot_disturb_its_parent_and_can_start_afresh(transport: &'static str) {
    let me = worker(transport);
    let (_process, peer) = bystander(&me, transport);
    let memory = me.context().allocate(8, MemoryKind::Host, Rights::all()).unwrap();
    let listener = me.listen("127.0.0.1:0").unwrap();
    let mut handles = Some((me, peer, memory, listener));
    for round in 0..by_form(10, 200) {
        let (me, peer, ..) = handles.as_ref().unwrap();
        // So many calls give this thread the lock's bias.
        (0..round % 2 * 1000).for_each(|_| _ = me.progress());
        let mut open = Some((
            peer.receive(ECHO, vec![0u8; LONG]).start(),
            peer.send(ECHO, pattern(round, LONG)).start(),
        ));
        let mut unmatched = Some(peer.receive(2, ()).start());
        let child = Process::fork(|line| {
            let ((me, peer, memory, listener), (receive, send)) =
                handles.take().zip(open.take()).unwrap();
            refused(peer.send(ECHO, "from the child").wait());
            refused(unmatched.take().unwrap().wait());
            match receive.wait() {
                // The service thread may have finished it before the fork.
                Ok((echo, _)) => assert_same(&echo, &pattern(round, LONG), "the echo"),
                failed => refused(failed),
            }
            drop(send.wait());
            refused(me.receive(1, ()).wait());
            refused(me.claim(1).wait());
            refused(peer.put(&memory.key(), 0, "x").wait());
            refused(peer.flush().wait());
            refused(listener.next().wait());
            refused(me.listen("127.0.0.1:0"));
            refused(me.endpoint(me.address()));
            refused(me.context().worker());
            refused(me.context().allocate(8, MemoryKind::Host, Rights::all()));
            let parent = me.address().clone();
            drop((me, peer, memory, listener));

            let fresh = worker(transport);
            line.say(&fresh.address().to_bytes());
            echo(&fresh.endpoint(&parent).unwrap());
        });
        let (me, peer, ..) = handles.as_ref().unwrap();
        converse(&me.endpoint(&child.line.hear_address()).unwrap());
        let (receive, send) = open.unwrap();
        assert_same(&receive.wait().unwrap().0, &send.wait().unwrap(), "the parent's message");
        converse(peer);
    }
}

fn a_forked_child_does_not_hide_its_parents_death(transport: &'static str) {
    let me = worker(transport);
    let fork_and_wait = |parent: &Endpoint, line: &Line| {
        parent.send_synchronous(1, ()).wait().unwrap();
        // The child outlives its parent, and ends when the case has answered it.
        let _child = Process::fork(|_| {
            nix::sys::prctl::set_pdeathsig(None).unwrap();
            (0..2).for_each(|_| line.meet());
        });
        std::thread::park();
    };
    let (mut process, address) = peer_with(&me, || worker(transport), fork_and_wait);
    let peer = me.endpoint(&address).unwrap();
    peer.receive(1, ()).wait().unwrap();
    process.line.meet();
    signal::kill(process.pid, Signal::SIGKILL).unwrap();
    process.wait();
    assert!(until(&me, || peer.failure().is_some()) < Duration::from_secs(1));
    process.line.meet();
}

fn a_childs_request_fails_though_another_thread_was_inside_its_worker(transport: &'static str) {
    let (me, barrier) = (worker(transport), Barrier::new(2));
    let mut posted = Some(me.receive(1, ()).start());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let _inside = me.enter();
            (0..2).for_each(|_| _ = barrier.wait());
        });
        barrier.wait();
        let child = Process::fork(|line| {
            let mut posted = posted.take().unwrap();
            until(&me, || posted.is_done());
            refused(posted.wait());
            line.meet();
        });
        barrier.wait();
        child.line.meet();
    });
}

fn a_handler_that_waits_for_its_own_peer_is_named(transport: &'static str) {
    /// Polls for as many seconds as its message's header has bytes.
    struct Waiter(Worker);
    impl Handle for Waiter {
        fn take(&self, _: ActiveMessage) {}

        fn borrows(&self) -> bool {
            true
        }

        fn borrow(&self, _: EndpointId, _: ActiveFlags, header: Span, _: Span) {
            let start = Instant::now();
            while start.elapsed().as_secs() < header.len as u64 {
                self.0.progress();
            }
        }
    }
    let (me, other) = (worker_with(transport, &[UNSERVED]), worker(transport));
    me.enter().set_handler(1, Some(Arc::new(Waiter(me.clone()))), true);
    let to_me = other.endpoint(me.address()).unwrap();
    let warnings = |header: &[u8]| {
        let _sends = (to_me.send_active(1, header, ()).start(), to_me.send(1, ()).start());
        log_of(|| _ = me.receive(1, ()).wait().unwrap()).matches("PERSISTENT_DATA").count()
    };
    assert_eq!([warnings(&[]), warnings(&[0; 3])], [0, 1]);
    me.enter().set_handler(1, None, true);
}
