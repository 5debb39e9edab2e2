//! Which adapters carry a transfer. These cases run on the eight-gpus tree, with the stand-in driver's dma-bufs.

use std::ffi::c_void;

use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use ucp::{MemoryKind, Worker};
use ucr_test::{Buffer, Layout, POISON, assert_same};

use crate::lab::{ANY, Changes, Lab, counter, device_counter, pattern, run, worker};

crate::cases! {
    eight_ranks_use_the_adapters_of_their_gpus,
    ranks_spread_over_the_adapters_of_their_socket,
    rails_are_paired_by_their_subnets,
}

const LEN: usize = 128 << 10;
/// The adapter that shares each GPU's switch.
const BESIDE: [usize; 8] = [2, 0, 3, 1, 6, 4, 7, 5];

fn on_any_port(changes: Changes<'_>) -> Worker {
    let usual =
        [("UCX_NET_DEVICES", "all"), ("UCR_IB_RECEIVE_BUFFERS", "32"), ("UCX_RC_TIMEOUT", "8s")];
    worker(0, &[&usual, changes].concat())
}

fn on_gpu(ordinal: usize, worker: &Worker, bytes: &[u8]) -> Buffer {
    let mut context = std::ptr::null_mut();
    // SAFETY: these are the driver's functions and their types.
    unsafe {
        let driver = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW);
        let find = |name: &std::ffi::CStr| libc::dlsym(driver, name.as_ptr());
        let start: extern "C" fn(u32) -> u32 = std::mem::transmute(find(c"cuInit"));
        let retain: extern "C" fn(&mut *mut c_void, i32) -> u32 =
            std::mem::transmute(find(c"cuDevicePrimaryCtxRetain"));
        let bind: extern "C" fn(*mut c_void) -> u32 = std::mem::transmute(find(c"cuCtxSetCurrent"));
        assert_eq!([start(0), retain(&mut context, ordinal as i32), bind(context)], [0; 3]);
    }
    Buffer::new(worker.context(), MemoryKind::Cuda, Layout::Contiguous, bytes)
}

/// The devices that send, and that receive, most of a message's packets during `work`.
fn carriers(work: impl FnOnce()) -> [Vec<usize>; 2] {
    let counts = || {
        ["sent_pkts", "rcvd_pkts"]
            .map(|name| Vec::from_iter((0..8).map(|it| device_counter(it, name))))
    };
    let (before, (), after) = (counts(), work(), counts());
    [0, 1].map(|way| {
        (0..8).filter(|&it| after[way][it] - before[way][it] >= LEN as u64 / 4096).collect()
    })
}

fn eight_ranks_use_the_adapters_of_their_gpus() {
    for rails in ["2", "1"] {
        let ranks = [(); 8].map(|()| on_any_port(&[("UCX_MAX_RNDV_RAILS", rails)]));
        for (from, to) in (0..8).map(|rank| (rank, (rank + 1) % 8)) {
            let (lab, bytes) = (Lab::between(&ranks[from], &ranks[to]), pattern(from as u64, LEN));
            let carriers = carriers(|| {
                let receive = lab.far.receive(ANY, on_gpu(to, &ranks[to], &[POISON; LEN]));
                let send = lab.near.send(0, on_gpu(from, &ranks[from], &bytes));
                [&receive, &send].into_iter().for_each(|it| lab.succeed(it));
                assert_same(&receive.received(), &bytes, "a message");
            });
            assert_eq!(
                carriers,
                [[BESIDE[from]], [BESIDE[to]]],
                "from GPU {from} with {rails} rails"
            );
            assert_eq!(counter(&lab.far, &format!("bytes/rxe{}:1/0", BESIDE[to])), LEN as u64);
        }
    }
}

fn ranks_spread_over_the_adapters_of_their_socket() {
    let bound = |processor| {
        let make = move || {
            let mut only = CpuSet::new();
            only.set(processor).and_then(|()| sched_setaffinity(Pid::from_raw(0), &only)).unwrap();
            on_any_port(&[("UCX_MAX_RNDV_RAILS", "1")])
        };
        std::thread::spawn(make).join().unwrap()
    };
    let ranks = [(); 4].map(|()| [0, 1].map(bound));
    for (turn, [first, second]) in ranks.iter().enumerate() {
        let lab = Lab::between(first, second);
        assert_eq!(carriers(|| lab.pass(LEN)), [[turn], [4 + turn]]);
    }
}

/// Two planes that no router joins. Each end prefers the one that the other has second.
fn rails_are_paired_by_their_subnets() {
    let moved = [(4, 1), (5, 2), (6, 2), (7, 1)].map(|(device, plane)| {
        let (old, new) =
            (format!("198.18.0.{}/24", device + 1), format!("198.19.{plane}.{device}/24"));
        (device, old, new)
    });
    let change = |device: usize, old: &str, new: &str| {
        run(&format!("ip address del {old} dev eth{device}"));
        run(&format!("ip address add {new} dev eth{device}"));
    };
    moved.iter().for_each(|(device, old, new)| change(*device, old, new));
    let on = |ports| on_any_port(&[("UCX_NET_DEVICES", ports), ("UCX_MAX_RNDV_RAILS", "1")]);
    let lab = Lab::between(&on("lo,rxe4:1,rxe5:1"), &on("lo,rxe6:1,rxe7:1"));
    assert_eq!(carriers(|| lab.pass(LEN)), [[4], [7]]);
    let by_messages = carriers(|| (0..LEN / 4096).for_each(|_| lab.pass(8000)));
    assert!(
        [[[4], [7]], [[5], [6]]]
            .iter()
            .any(|plane| by_messages.iter().zip(plane).all(|(all, one)| all.contains(&one[0]))),
        "{by_messages:?}"
    );
    drop(lab);
    // The sender's best rail is on a plane that the receiver lacks.
    let lab = Lab::between(&on("lo,rxe4:1,rxe5:1"), &on("lo,rxe6:1"));
    assert_eq!(carriers(|| lab.pass(LEN)), [[5], [6]]);
    assert_eq!(counter(&lab.far, "bytes/rxe6:1/0"), LEN as u64);
    drop(lab);
    moved.iter().for_each(|(device, old, new)| change(*device, new, old));
}
