//! Which adapters carry a transfer. These cases run on the eight-gpus tree, with the stand-in driver's dma-bufs.

use std::ffi::c_void;

use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use ucp::raw::Remote;
use ucp::{MemoryKind, Worker};
use ucr_test::{Buffer, Endpoint, Layout, POISON, assert_same};

use crate::cables::Fault;
use crate::lab::{ANY, Changes, Lab, counter, device_counter, holding, pattern, run, worker};

crate::cases! {
    eight_ranks_use_the_adapters_of_their_gpus,
    ranks_spread_over_the_adapters_of_their_socket,
    rails_are_paired_by_their_subnets,
    rails_that_are_routed_apart_are_paired_by_their_routes,
    a_put_reaches_its_target_on_the_subnet_that_they_share,
    a_slow_port_on_a_common_subnet_serves_where_fast_ones_are_isolated,
    fast_ports_with_routes_come_before_a_slow_one_on_a_common_subnet,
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

/// Changes to the guest, with the commands that undo them on drop.
#[derive(Default)]
struct Site(Vec<String>);

impl Site {
    /// One whose devices 4 to 7 are on the subnets with these numbers.
    fn with_subnets(subnets: [usize; 4]) -> Self {
        let mut site = Self::default();
        for (device, subnet) in (4..).zip(subnets) {
            let old = format!("198.18.0.{}/24 dev eth{device}", device + 1);
            let new = format!("198.19.{subnet}.{device}/24 dev eth{device}");
            site.change(&format!("ip address del {old}"), format!("ip address add {old}"));
            site.change(&format!("ip address add {new}"), format!("ip address del {new}"));
        }
        site
    }

    /// Devices 5 and 6 share a subnet. Devices 4 and 7 are far faster, and each has one of its own.
    fn with_a_slow_common_subnet() -> Self {
        let (mut site, file) = (Self::with_subnets([1, 2, 2, 3]), "/dev/shm/rate");
        std::fs::write(file, "400 Gb/sec\n").unwrap();
        for rate in [4, 7].map(|it| format!("/sys/class/infiniband/rxe{it}/ports/1/rate")) {
            site.change(&format!("mount --bind {file} {rate}"), format!("umount {rate}"));
        }
        site
    }

    /// Routes `range` from a device on this `subnet`, in a table of its own. No rule looks at that table, and the
    /// guest's switch carries packets between subnets by itself.
    fn route(&mut self, range: &str, device: usize, subnet: usize) {
        let route = format!("{range} via 198.19.{subnet}.254 dev eth{device} table 10{device}");
        self.change(&format!("ip route add {route}"), format!("ip route del {route}"));
    }

    fn change(&mut self, command: &str, undo: String) {
        run(command);
        self.0.push(undo);
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        self.0.iter().rev().for_each(|undo| _ = run(undo));
    }
}

/// A worker on these devices, which takes one rail for a transfer.
fn on(devices: &[usize]) -> Worker {
    let ports = String::from_iter(devices.iter().map(|it| format!("rxe{it}:1,"))) + "lo";
    on_any_port(&[("UCX_NET_DEVICES", &ports), ("UCX_MAX_RNDV_RAILS", "1")])
}

/// Whether short messages go one of these `ways`, from one device to another.
fn messages_take(lab: &Lab, ways: &[[usize; 2]]) -> bool {
    let [from, to] = carriers(|| (0..LEN / 4096).for_each(|_| lab.pass(8000)));
    ways.iter().any(|way| from.contains(&way[0]) && to.contains(&way[1]))
}

/// Two planes that no router joins. Each end prefers the one that the other has second.
fn rails_are_paired_by_their_subnets() {
    let _site = Site::with_subnets([1, 2, 2, 1]);
    assert_rails_cross();
}

/// Device 4 must reach only 7, and 5 only 6.
fn assert_rails_cross() {
    let lab = Lab::between(&on(&[4, 5]), &on(&[6, 7]));
    assert_eq!(carriers(|| lab.pass(LEN)), [[4], [7]]);
    assert!(messages_take(&lab, &[[4, 7], [5, 6]]));
    drop(lab);
    // The sender's best rail is on a plane that the receiver lacks.
    let lab = Lab::between(&on(&[4, 5]), &on(&[6]));
    assert_eq!(carriers(|| lab.pass(LEN)), [[5], [6]]);
    assert_eq!(counter(&lab.far, "bytes/rxe6:1/0"), LEN as u64);
}

/// Each port has a subnet of its own, and a route to its own plane only.
fn rails_that_are_routed_apart_are_paired_by_their_routes() {
    let subnets = [1, 129, 130, 2];
    let mut site = Site::with_subnets(subnets);
    for (device, subnet) in (4..).zip(subnets) {
        site.route(&format!("198.19.{}.0/17", subnet & 128), device, subnet);
    }
    assert_rails_cross();
}

/// The target's best rail is on a plane that the other end lacks.
fn a_put_reaches_its_target_on_the_subnet_that_they_share() {
    let _site = Site::with_subnets([1, 2, 2, 1]);
    let lab @ Lab { near, .. } = &Lab::between(&on(&[6]), &on(&[4, 5]));
    let (region, bytes) = (lab.region(LEN), pattern(1, LEN));
    let carriers = carriers(|| {
        let put = near.put(&region.key(), Remote::At(region.address(0)), holding(near, &bytes));
        [put, near.flush()].iter().for_each(|it| lab.succeed(it));
    });
    assert_eq!(carriers, [[6], [5]]);
    assert_eq!(counter(near, "bytes/rxe6:1/0"), LEN as u64);
    assert_same(&region.read(), &bytes, "the region");
}

fn a_slow_port_on_a_common_subnet_serves_where_fast_ones_are_isolated() {
    let _site = Site::with_a_slow_common_subnet();
    let (near, far) = (on(&[4, 5]), on(&[6, 7]));
    let lab = Lab { near: Endpoint::new(&near, &far), far: Endpoint::new(&far, &near) };
    let sent = || [4, 7].map(|it| device_counter(it, "sent_pkts"));
    let before = sent();
    // The first is offered before its sender knows the peer's ports.
    lab.pass(LEN);
    let read = counter(&lab.far, "bytes/rxe6:1/0");
    lab.pass(LEN);
    assert_eq!((sent(), counter(&lab.far, "bytes/rxe6:1/0") - read), (before, LEN as u64));
}

fn fast_ports_with_routes_come_before_a_slow_one_on_a_common_subnet() {
    let mut site = Site::with_a_slow_common_subnet();
    site.route("default", 4, 1);
    site.route("default", 7, 3);
    let impatient = |ports| on_any_port(&[("UCX_NET_DEVICES", ports), ("UCX_RC_TIMEOUT", "500ms")]);
    let lab = Lab::between(&impatient("lo,rxe4:1,rxe5:1"), &impatient("lo,rxe6:1,rxe7:1"));
    lab.until("both pairs of rails are proven", || counter(&lab.near, "proven_paths") == 2);
    assert!(messages_take(&lab, &[[4, 7]]));
    lab.pass(LEN);
    assert!(counter(&lab.far, "bytes/rxe7:1/0") > LEN as u64 * 9 / 10);
    let _fault = Fault::netem(7, "loss 100%");
    assert!(messages_take(&lab, &[[5, 6]]));
}
