//! Cables that lose packets, and cables that are pulled.

use std::collections::BTreeSet;
use std::fs::{DirEntry, File};
use std::io::Write;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

use nix::fcntl::OFlag;
use nix::sys::resource::{UsageWho, getrusage};
use ucp::raw::Remote;
use ucr_test::{Endpoint, Operation, assert_same};

use crate::lab::{
    Changes, Lab, ONE_RAIL, WRITES, count, counter, device_counter, holding, pattern, rise, room,
    run, until, usual_worker, worker,
};
use crate::one_sided::{ADAPTER_ATOMICS, ADD};

crate::cases! {
    a_slow_transfer_is_slept_through,
    data_is_right_when_one_packet_in_a_hundred_is_lost,
    a_read_ends_on_the_other_rail,
    a_write_ends_on_the_other_rail,
    a_put_ends_on_the_other_rail,
    a_transfer_ends_over_tcp,
    messages_return_to_a_rail_that_has_recovered,
    a_fatal_event_moves_everything_off_its_adapter,
    a_fatal_event_leaves_the_other_adapter_its_transfers,
    a_port_that_is_down_at_one_end_holds_up_neither,
    messages_take_a_port_that_was_down_when_they_began,
    with_no_path_left_requests_fail_within_ten_seconds,
    an_atomic_whose_fate_is_unknown_fails,
}

/// A fault in the cable of one device, which is mended on drop.
pub struct Fault(String, usize);

impl Fault {
    fn pull(device: usize) -> Self {
        // Starting a program would take long enough for a transfer to end.
        const BROADCAST_AND_MULTICAST: &str = "0x1002";
        std::fs::write(format!("/sys/class/net/port{device}/flags"), BROADCAST_AND_MULTICAST)
            .unwrap();
        Self(format!("ip link set port{device} up"), device)
    }

    /// Drops, delays or slows the packets that are bound for the device, in the words of `tc`.
    pub fn netem(device: usize, effect: &str) -> Self {
        run(&format!("tc qdisc add dev port{device} root netem {effect} limit 100000"));
        Self(format!("tc qdisc del dev port{device} root"), device)
    }

    /// Loses all that the control sockets send, and returns once the kernel has given those up.
    pub fn silence_sockets(lab: &Lab) -> Self {
        run("tc qdisc add dev lo root netem loss 100%");
        let fault = Self("tc qdisc del dev lo root".into(), 0);
        let is_established = |line: &str| line.split_whitespace().nth(3) == Some("01");
        lab.until("the sockets have timed out", || {
            !std::fs::read_to_string("/proc/net/tcp").unwrap().lines().any(is_established)
        });
        (0..10).for_each(|_| lab.pass(8));
        fault
    }

    /// How many packets it is holding back.
    pub fn backlog(&self) -> usize {
        let state = run(&format!("tc -s qdisc show dev port{}", self.1));
        let packets = state.split_whitespace().skip_while(|word| *word != "backlog").nth(2);
        packets.unwrap().trim_end_matches('p').parse().unwrap()
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        run(&self.0);
        let state = format!("/sys/class/infiniband/rxe{}/ports/1/state", self.1);
        let is_active = || std::fs::read_to_string(&state).unwrap().contains("ACTIVE");
        let is_forwarding =
            || run(&format!("bridge link show dev port{}", self.1)).contains("forwarding");
        while !(is_active() && is_forwarding()) {
            std::thread::sleep(Duration::from_millis(20));
        }
        run("ip neighbour flush all");
    }
}

/// The service threads are left to it, and the answer takes a second and a half.
fn a_slow_transfer_is_slept_through() {
    let lab = Lab::new(&[ONE_RAIL, ("UCX_RC_TIMEOUT", "8s")]);
    lab.pass(100_000);
    let (_slow, bytes) = (Fault::netem(0, "delay 1500ms"), pattern(1, 100_000));
    let operations = lab.start(&bytes);
    lab.until("the read is posted", || counter(&lab.far, "reads") == 2);
    let sleeps = || getrusage(UsageWho::RUSAGE_SELF).unwrap().voluntary_context_switches();
    let (before, start) = (sleeps(), Instant::now());
    while counter(&lab.far, "bytes/rxe1:1/0") < 200_000 {
        assert!(start.elapsed() < Duration::from_secs(30), "the completion woke nobody");
        std::thread::sleep(Duration::from_millis(250));
    }
    let sleeps = sleeps() - before;
    assert!(sleeps < 200, "threads woke {sleeps} times in {:?}", start.elapsed());
    lab.finish(&operations, &bytes);
}

fn data_is_right_when_one_packet_in_a_hundred_is_lost() {
    for changes in [&[][..], &[WRITES]] {
        let lab = Lab::new(&[changes, &[("UCX_RC_TIMEOUT", "130ms")]].concat());
        let gaps = || (0..4).map(|it| device_counter(it, "out_of_seq_request")).sum::<u64>();
        let (before, _faults) =
            (gaps(), [0, 1, 2, 3].map(|device| Fault::netem(device, "loss 1%")));
        let sizes = [8, 8000, 3000, 8000, 16_000, 8000, 150_000].into_iter().cycle();
        let messages: Vec<_> =
            (0..).zip(sizes.take(count(140, 700))).map(|(seed, len)| pattern(seed, len)).collect();
        for (operations, bytes) in Vec::from_iter(messages.iter().map(|it| (lab.start(it), it))) {
            lab.finish(&operations, bytes);
        }
        // It goes on until the devices have seen a loss, which the first burst nearly always has.
        lab.until("a packet is lost", || gaps() > before || (lab.pass(16_000), false).1);
    }
}

/// Pulls the first rail's cable while the transfer that `start` begins is crossing it, and while short
/// messages are. Returns once those have all come, once and in order.
fn pull_in_the_middle<T>(lab: &Lab, start: impl FnOnce(&[u8]) -> T) -> (T, Vec<u8>, Fault) {
    let bytes = pattern(1, count(8 << 20, 64 << 20));
    lab.pass(200_000);
    let crossed = || device_counter(1, "rcvd_pkts") as usize * 4096;
    // A narrow cable keeps the transfer from ending before the pull.
    let narrow = Fault::netem(1, "rate 32mbit");
    let (before, started) = (crossed(), start(&bytes));
    lab.until("the transfer is under way", || crossed() - before > bytes.len() / 16);
    let short = |seeds: std::ops::Range<u64>| -> Vec<_> {
        seeds.map(|seed| pattern(seed, 2000)).map(|bytes| (lab.start(&bytes), bytes)).collect()
    };
    let (early, fault) = (short(0..20), Fault::pull(1));
    assert!(crossed() - before < bytes.len() / 2, "the cable was pulled too late");
    run(&std::mem::ManuallyDrop::new(narrow).0);
    for (operations, bytes) in early.into_iter().chain(short(20..40)) {
        lab.finish(&operations, &bytes);
    }
    (started, bytes, fault)
}

fn a_message_survives(changes: Changes<'_>) -> Lab {
    let lab = Lab::new(changes);
    let (operations, bytes, _fault) = pull_in_the_middle(&lab, |bytes| lab.start(bytes));
    lab.finish(&operations, &bytes);
    lab.pass(200_000);
    assert!(lab.far.enter().probe(crate::lab::ANY).is_none(), "a message came twice");
    assert!(counter(&lab.near, "failed_paths") > 0);
    lab
}

fn a_read_ends_on_the_other_rail() {
    let lab = a_message_survives(&[]);
    let [pulled, other] = [1, 3].map(|it| counter(&lab.far, &format!("bytes/rxe{it}:1/0")));
    assert_eq!(pulled + other, (count(8 << 20, 64 << 20) + 400_000) as u64);
    assert!(other > 2 * pulled);
}

fn a_write_ends_on_the_other_rail() {
    a_message_survives(&[WRITES, ("UCR_IB_QUEUE_PAIRS", "2"), ("UCR_IB_SPLIT", "y")]);
}

fn a_transfer_ends_over_tcp() {
    let lab = a_message_survives(&[ONE_RAIL, ("UCX_TLS", "rc,tcp")]);
    assert!(counter(&lab.near, "socket_sends") as usize > count(8 << 20, 64 << 20) / (16 << 10));
}

/// Messages flow both ways throughout, so each change of path has some in flight.
fn messages_return_to_a_rail_that_has_recovered() {
    let lab = Lab::new(&[ONE_RAIL, ("UCX_TLS", "rc,tcp")]);
    let back = Lab { near: lab.far.clone(), far: lab.near.clone() };
    let by_socket = || {
        let on_socket = || counter(&lab.near, "socket_sends") + counter(&lab.far, "socket_sends");
        let (before, messages) = (on_socket(), [8, 3000, 100].map(|len| pattern(len as u64, len)));
        let both = messages.iter().flat_map(|it| [&lab, &back].map(|lab| (lab.start(it), it)));
        Vec::from_iter(both).iter().for_each(|(operations, bytes)| lab.finish(operations, bytes));
        on_socket() > before
    };
    for _ in 0..2 {
        let fault = Fault::netem(1, "loss 100%");
        lab.until("messages go over TCP", by_socket);
        drop(fault);
        lab.until("messages take the rail again", || !by_socket());
        assert!((0..20).all(|_| !by_socket()));
    }
}

/// The far end hears of it from its adapter, and gives the rail up before the near end has used it.
fn a_port_that_is_down_at_one_end_holds_up_neither() {
    let lab = Lab::new(&[]);
    let _fault = Fault::pull(3);
    std::thread::sleep(Duration::from_secs(2));
    lab.pass(200_000);
    Lab { near: lab.far.clone(), far: lab.near.clone() }.pass(200_000);
}

fn messages_take_a_port_that_was_down_when_they_began() {
    for make in [worker, usual_worker] {
        let [near, far] = [(0, "lo,rxe0:1"), (1, "lo,rxe1:1")]
            .map(|(side, ports)| make(side, &[("UCX_NET_DEVICES", ports), ("UCX_TLS", "rc,tcp")]));
        let fault = Fault::pull(1);
        until(&[], "the far end knows that its port is down", || {
            far.context().transports().iter().all(|it| it.ports_for(None).is_empty())
        });
        let lab = Lab { near: Endpoint::new(&near, &far), far: Endpoint::new(&far, &near) };
        (0..3).for_each(|_| lab.pass(8));
        drop(fault);
        lab.until("messages take the rail", || {
            rise(&lab.near, ["socket_sends"], || lab.pass(8)) == [0]
        });
    }
}

fn a_put_ends_on_the_other_rail() {
    let lab @ Lab { near, .. } = &Lab::new(&[]);
    let region = lab.region(count(8 << 20, 64 << 20));
    let put =
        |bytes: &[u8]| near.put(&region.key(), Remote::At(region.address(0)), holding(near, bytes));
    let (put, bytes, _fault) = pull_in_the_middle(lab, put);
    lab.succeed(&put);
    assert_same(&region.read(), &bytes, "the region");
}

fn a_fatal_event_moves_everything_off_its_adapter() {
    with_a_failed_adapter("1", |lab| assert!(counter(&lab.far, "failed_paths") > 0));
}

fn a_fatal_event_leaves_the_other_adapter_its_transfers() {
    with_a_failed_adapter("2", |lab| {
        assert_eq!(rise(&lab.far, ["registrations"], || lab.pass(400_000)), [1]);
    });
}

/// Soft-RoCE has no fatal errors. So its descriptor of events is replaced by a pipe that reports one, and a
/// cable that loses everything, with an hour's patience, stands for an adapter that completes nothing.
fn with_a_failed_adapter(rails: &str, then: fn(&Lab)) {
    const DEVICE_FATAL: u64 = 8;
    let events = || -> BTreeSet<i32> {
        let open = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
        let is_events = |it: &DirEntry| {
            it.path().read_link().is_ok_and(|it| it.to_string_lossy().contains("infinibandevent"))
        };
        open.filter(is_events).map(|it| it.file_name().to_str().unwrap().parse().unwrap()).collect()
    };
    let changes = [("UCX_TLS", "rc,tcp"), ("UCX_RC_TIMEOUT", "1h"), ("UCX_MAX_RNDV_RAILS", rails)];
    let (near, before) = (worker(0, &changes), events());
    let far = worker(1, &changes);
    let descriptor = *events().difference(&before).next().unwrap();
    let lab = Lab::between(&near, &far);
    lab.pass(200_000);
    let _fault = Fault::netem(1, "loss 100%");
    let messages = [8, 200_000].map(|len| pattern(1, len));
    let started = messages.each_ref().map(|bytes| lab.start(bytes));

    let (reader, mut writer) =
        nix::unistd::pipe2(OFlag::O_NONBLOCK).map(|(a, b)| (a, File::from(b))).unwrap();
    writer.write_all(&[0, DEVICE_FATAL].map(u64::to_ne_bytes).concat()).unwrap();
    // SAFETY: the device only reads the descriptor, and closes it once. The real one is kept open.
    let _real = unsafe {
        let real = BorrowedFd::borrow_raw(descriptor).try_clone_to_owned().unwrap();
        assert_eq!(nix::libc::dup2(reader.as_raw_fd(), descriptor), descriptor);
        real
    };
    // The transport's thread looks at the events when a port changes.
    drop(Fault::pull(1));
    started.iter().zip(&messages).for_each(|(operations, bytes)| lab.finish(operations, bytes));
    then(&lab);
}

fn with_no_path_left_requests_fail_within_ten_seconds() {
    let lab = Lab::new(&[]);
    lab.pass(200_000);
    let (_faults, start) = ([1, 3].map(Fault::pull), Instant::now());
    let send = lab.near.send(0, room(&lab.near, 200_000));
    let wanted = ucp::raw::Match { peer: Some(lab.far.peer), ..crate::lab::ANY };
    for operation in [send, lab.far.receive(wanted, room(&lab.far, 200_000))] {
        lab.until("a request fails", || operation.is_over());
        let error = operation.outcome().result.as_ref().unwrap_err().to_string();
        assert!(error.contains("no RDMA path is left") && error.contains("rxe"), "{error}");
    }
    eprintln!("with no path left, both ends failed after {:.1?}", start.elapsed());
    assert!(start.elapsed() < Duration::from_secs(10));
}

/// The atomic reaches its target, and the answer is lost.
fn an_atomic_whose_fate_is_unknown_fails() {
    let lab @ Lab { near, .. } = &Lab::new(&[ADAPTER_ATOMICS]);
    let region = lab.region(16);
    let (key, word) = (region.key(), region.first_word());
    let add = || -> Operation { near.atomic(&key, region.address(word), ADD, Some(room(near, 8))) };
    lab.succeed(&add());
    let (_fault, unanswered) = (Fault::netem(0, "loss 100%"), add());
    lab.until("the atomic ends", || unanswered.is_over());
    let error = unanswered.outcome().result.as_ref().unwrap_err().to_string();
    assert!(error.contains("may or may not have been done"), "{error}");
    lab.pass(200_000);
    assert_eq!(region.word(word), 10);
}
