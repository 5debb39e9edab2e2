//! What real adapters do and Soft-RoCE does not, as played by the preloaded `test/rdma/quirks.c`.

use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::SeqCst};

use ucp::ErrorKind;
use ucp::raw::{Match, Remote};
use ucr_test::{Endpoint, assert_same};

use crate::lab::{
    Lab, ONE_RAIL, count, counter, holding, pattern, rise, room, usual_worker, worker,
};

crate::cases! {
    a_flag_behind_a_fence_never_shows_old_data,
    a_flush_means_that_the_data_has_landed,
    a_queue_pair_may_be_granted_no_inline_data,
    windows_that_cannot_be_made_are_asked_for_once,
    a_transition_that_times_out_is_tried_again,
    an_address_that_does_not_work_is_passed_over,
    a_step_of_the_set_up_is_refused_on_a_queue_pair,
    the_defaults_are_those_that_fabrics_are_set_up_for,
    receive_buffers_are_added_as_peers_come,
    only_bulk_regions_have_relaxed_ordering,
}

/// It is striped over both rails.
const STRIPED: usize = 64 << 10;

fn symbol(name: &CStr) -> *mut c_void {
    // SAFETY: the name ends in a zero.
    let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    assert!(!address.is_null(), "these cases need test/rdma/quirks.c to be preloaded");
    address
}

fn seen(name: &CStr) -> &'static AtomicI32 {
    // SAFETY: the callers name the layer's atomic numbers.
    unsafe { &*symbol(name).cast() }
}

/// The address that the latest RDMA read named.
pub fn last_read() -> u64 {
    // SAFETY: this is the variable's type.
    unsafe { &*symbol(c"quirks_last_read").cast::<AtomicU64>() }.load(SeqCst)
}

/// Plays a quirk during `work`, and returns how often it showed.
fn playing(quirk: &'static CStr, work: impl FnOnce()) -> i32 {
    // SAFETY: this is the function's type.
    let play = unsafe {
        std::mem::transmute::<*mut c_void, extern "C" fn(*const c_char)>(symbol(c"quirks_play"))
    };
    play(quirk.as_ptr());
    let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
    let shown = seen(c"quirks_shown").load(SeqCst);
    play(c"".as_ptr());
    result.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    assert!(shown > 0, "{quirk:?} never showed");
    shown
}

fn a_flag_behind_a_fence_never_shows_old_data() {
    let (lab @ Lab { near, .. }, rounds) = (&Lab::new(&[]), count(200, 10_000));
    // It outlives a failure, as writes may still be on their way.
    let region = std::mem::ManuallyDrop::new(lab.region(STRIPED + 16));
    let (key, flag) = (region.key(), region.first_word());
    let place = |offset| Remote::At(region.address(offset));
    let shown = playing(c"late-writes", || {
        for round in 1..=rounds as u64 {
            let bytes = vec![round as u8; STRIPED];
            let data = near.put(&key, place(16), holding(near, &bytes));
            near.enter().fence(Some(near.peer));
            let raised = near.put(&key, place(flag), holding(near, &round.to_ne_bytes()));
            lab.until("the flag is raised", || region.word(flag) == round);
            assert_same(&region.part(16, STRIPED), &bytes, format!("round {round}"));
            [data, raised].iter().for_each(|it| lab.succeed(it));
        }
    });
    assert!(shown as usize >= rounds, "only {shown} writes were late");
    drop(std::mem::ManuallyDrop::into_inner(region));
}

fn a_flush_means_that_the_data_has_landed() {
    let lab @ Lab { near, .. } = &Lab::new(&[]);
    let region = std::mem::ManuallyDrop::new(lab.region(8 * STRIPED));
    let key = region.key();
    playing(c"late-writes", || {
        for round in 0..20 {
            let bytes = pattern(round, 8 * STRIPED);
            let put =
                |(part, at)| near.put(&key, Remote::At(region.address(at)), holding(near, part));
            let _puts = Vec::from_iter(bytes.chunks(STRIPED).zip((0..).step_by(STRIPED)).map(put));
            lab.succeed(&near.flush());
            assert_same(&region.read(), &bytes, format!("round {round}"));
        }
    });
    drop(std::mem::ManuallyDrop::into_inner(region));
}

fn a_queue_pair_may_be_granted_no_inline_data() {
    playing(c"no-inline", || {
        let lab @ Lab { near, .. } = &Lab::new(&[]);
        [0, 8, 100_000].into_iter().for_each(|len| lab.pass(len));
        let region = lab.region(8);
        let _put = near.put(&region.key(), Remote::At(region.address(0)), holding(near, b"inline"));
        lab.succeed(&near.flush());
        assert_eq!(region.part(0, 6), b"inline");
        assert_eq!(
            ["writes", "inline_sends", "failed_paths"].map(|it| counter(near, it)),
            [1, 0, 0]
        );
    });
}

fn windows_that_cannot_be_made_are_asked_for_once() {
    playing(c"no-windows", || {
        let lab = Lab::new(&[ONE_RAIL]);
        let asked = seen(c"quirks_shown").load(SeqCst);
        assert_eq!(rise(&lab.far, ["reads"], || (0..3).for_each(|_| lab.pass(100_000))), [3]);
        assert_eq!(seen(c"quirks_shown").load(SeqCst), asked);
    });
}

fn a_transition_that_times_out_is_tried_again() {
    playing(c"slow-neighbour", || {
        let lab = Lab::new(&[]);
        lab.pass(200_000);
        assert_eq!(["reads", "failed_paths"].map(|it| counter(&lab.far, it)), [2, 0]);
        let patient = [0, 1]
            .map(|side| usual_worker(side, &[("UCX_RC_TIMEOUT", "60s"), ("UCR_IB_BUSY", "inf")]));
        let quiet = Lab::between(&patient[0], &patient[1]);
        assert_eq!(["datagram_paths", "proven_paths"].map(|it| counter(&quiet.far, it)), [1, 0]);
    });
}

fn an_address_that_does_not_work_is_passed_over() {
    playing(c"dead-address", || {
        let near = worker(0, &[ONE_RAIL]);
        let lines = near.context().transports().iter().flat_map(|it| it.describe().unwrap());
        let port = Vec::from_iter(lines).into_iter().find(|it| it.starts_with("rxe0")).unwrap();
        assert!(port.contains("GID 0 is fe80"), "{port}");
    });
}

fn a_step_of_the_set_up_is_refused_on_a_queue_pair() {
    playing(c"misplaced-step", || {
        let [near, far] = [0, 1].map(|side| worker(side, &[ONE_RAIL]));
        let lab = Lab { near: Endpoint::new(&near, &far), far: Endpoint::new(&far, &near) };
        let receives = [&lab.near, &lab.far].map(|side| {
            side.receive(Match { tag: 1, mask: !0, peer: Some(side.peer) }, room(side, 8))
        });
        let _send = lab.near.send(0, room(&lab.near, 8));
        lab.until("the connection fails", || receives.iter().all(|it| it.is_over()));
        // The end that finds it out first hangs up.
        assert!(receives.iter().any(|it| it.failure() == Some(ErrorKind::Protocol)));
    });
}

fn the_defaults_are_those_that_fabrics_are_set_up_for() {
    Lab::new(&[ONE_RAIL, ("UCX_RC_TIMEOUT", "auto")]);
    let asked = [c"quirks_traffic_class", c"quirks_timeout", c"quirks_queue_depth"];
    // The time is 4.096 µs times two to the power of its number, so this is 1.07 s.
    assert_eq!(asked.map(|it| seen(it).load(SeqCst)), [106, 18, 4095]);
}

fn receive_buffers_are_added_as_peers_come() {
    let (hub, posted) = (worker(0, &[ONE_RAIL]), seen(c"quirks_shared_receives"));
    let spokes = worker(1, &[ONE_RAIL, ("UCR_IB_RECEIVE_BUFFERS", "64")]);
    posted.store(0, SeqCst);
    let mut labs = Vec::new();
    for (peers, buffers) in [(8, 512), (9, 1024)] {
        labs.resize_with(peers, || Lab::between(&hub, &spokes.context().worker().unwrap()));
        assert_eq!(posted.load(SeqCst), buffers, "with {peers} peers");
    }
    // Buffers are filled in the order of their posting, so these reach the new ones.
    let last = labs.pop().unwrap();
    let back = Lab { near: last.far.clone(), far: last.near.clone() };
    (0..600).for_each(|round| back.pass(round));
}

fn only_bulk_regions_have_relaxed_ordering() {
    let relaxed = seen(c"quirks_relaxed_regions");
    for (setting, regions) in [("auto", 2), ("no", 0)] {
        relaxed.store(0, SeqCst);
        let changes =
            [ONE_RAIL, crate::one_sided::ADAPTER_ATOMICS, ("UCX_IB_PCI_RELAXED_ORDERING", setting)];
        let lab @ Lab { near, .. } = &Lab::new(&changes);
        let region = lab.region(16);
        lab.succeed(&near.atomic(
            &region.key(),
            region.address(region.first_word()),
            crate::one_sided::ADD,
            None,
        ));
        lab.succeed(&near.flush());
        assert_eq!(relaxed.load(SeqCst), 0, "messages and atomics keep their order");
        lab.pass(100_000);
        assert_eq!(relaxed.load(SeqCst), regions, "with {setting}");
    }
}
