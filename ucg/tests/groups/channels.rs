//! The host's channels. They start their operations with the same code as the proxy does.

use std::sync::Barrier;

use ucg::ErrorKind::*;
use ucg::MemoryKind::Host;
use ucg::{Communicator, Group, MemoryKind, Requirements};

use crate::ranks::*;

crate::cases! {
    once: data_comes_before_its_signal_on_soft_roce, a_wait_names_whom_it_missed,
        bad_arguments_are_refused;
    each: data_comes_before_its_signal, signals_are_counted_for_each_channel,
        a_flood_of_puts_is_flushed, no_signal_follows_a_put_to_a_freed_window;
}

const SIZES: [usize; 6] = [4, 64, 1 << 10, 16 << 10, 256 << 10, 4 << 20];

fn is_full() -> bool {
    std::env::var("UCR_TEST_FULL").is_ok_and(|value| value == "1")
}

/// One buffer goes to and fro with a new pattern each time, whole or in two puts and a signal. Each size
/// has as many rounds as it takes to send `most` bytes, and at least one.
fn ping_pong(group: &Group, kind: MemoryKind, most: usize) -> Communicator {
    let (window, communicator) = (group.window(SIZES[5], kind).unwrap(), communicator(group));
    let (channel, at) =
        (communicator.channel(1 - group.rank(), 0).unwrap(), |offset| (&window, offset));
    for size in SIZES {
        let rounds = (most / size).clamp(1, if is_full() { 1000 } else { 101 });
        let mut seen = vec![0u32; size / 4];
        for turn in 0..2 * rounds {
            let pattern = (0..size / 4).map(|index| (size + index + turn * 0x01_0101) as u32);
            if turn % 2 != group.rank() {
                channel.wait().unwrap();
                window.memory().read(0, &mut seen).unwrap();
                assert!(
                    pattern.eq(seen.iter().copied()),
                    "stale data in turn {turn} of {size} bytes"
                );
                continue;
            }
            window.memory().write(0, pattern.collect::<Vec<_>>()).unwrap();
            if turn % 4 < 2 {
                channel.put_with_signal(at(0), at(0), size).unwrap();
            } else {
                channel.put(at(0), at(0), size - 1).unwrap();
                channel.put(at(size - 1), at(size - 1), 1).unwrap();
                channel.signal().unwrap();
            }
            if turn / 2 % 100 == 99 {
                channel.flush().unwrap();
            }
        }
    }
    channel.flush().unwrap();
    communicator
}

fn assert_carried_by(communicator: &Communicator, transport: &str) {
    let counters = communicator.counters();
    let bytes: u64 =
        counters.iter().filter(|it| it.transport == transport).map(|it| it.bytes).sum();
    assert!(bytes >= SIZES[5] as u64, "{transport} did not carry the data: {counters:?}");
}

fn data_comes_before_its_signal(setup: Setup) {
    setup.run(2, |group| {
        let communicator =
            ping_pong(&group, setup.kind, if is_full() { usize::MAX } else { 16 << 20 });
        match (setup.path.name, setup.kind) {
            ("tcp", _) => assert_carried_by(&communicator, "tcp"),
            (_, MemoryKind::Cuda) => assert_carried_by(&communicator, "cuda_ipc"),
            _ => {}
        }
    });
}

/// Each end has two ports of its own, and splits every transfer over two queue pairs on each.
fn data_comes_before_its_signal_on_soft_roce() {
    let split = |devices| {
        context(&[
            ("UCX_TLS", "rc,self"),
            ("UCX_NET_DEVICES", devices),
            ("UCR_IB_QUEUE_PAIRS", "2"),
            ("UCR_IB_SPLIT", "y"),
            ("UCR_WINDOW_MAPPING", "n"),
            ("UCR_GROUP_TIMEOUT", "2m"),
        ])
    };
    run_in(&["lo,rxe0:1,rxe2:1", "lo,rxe1:1,rxe3:1"].map(split), |group| {
        // The guest is emulated, and moves a few megabytes a second.
        ping_pong(&group, Host, if is_full() { 16 << 20 } else { 512 << 10 });
        let counters = group.context().transports().iter().flat_map(|it| it.counters());
        let used: Vec<_> =
            counters.filter(|(name, bytes)| name.starts_with("bytes/") && *bytes > 0).collect();
        assert_eq!(used.len(), 4, "the data did not cross every queue pair: {used:?}");
    });
}

fn signals_are_counted_for_each_channel(setup: Setup) {
    setup.run(3, |group| {
        let requirements =
            Requirements { channels: 3, timeout_ms: 2000, ..Requirements::default() };
        let communicator = group.communicator(&requirements).unwrap();
        let channels =
            || (0..9).map(|index| (communicator.channel(index / 3, index % 3).unwrap(), index % 3));
        channels().for_each(|(channel, count)| (0..count).for_each(|_| channel.signal().unwrap()));
        communicator.flush().unwrap();
        group.barrier().unwrap();
        channels().for_each(|(channel, count)| (0..count).for_each(|_| channel.wait().unwrap()));
        if setup.kind == Host {
            fails(
                communicator.channel(1, 2).unwrap().wait(),
                TimedOut,
                "a signal from rank 1 on channel 2",
            );
        }
    });
}

fn a_flood_of_puts_is_flushed(setup: Setup) {
    const COUNT: usize = 3000;
    setup.run(2, |group| {
        let (window, communicator) =
            (group.window(2 * COUNT, setup.kind).unwrap(), communicator(&group));
        let pattern =
            |rank| (0..COUNT).map(|index| (index % 251 + 1 + rank) as u8).collect::<Vec<_>>();
        window.memory().write(0, pattern(group.rank())).unwrap();
        let channel = communicator.channel(1 - group.rank(), 0).unwrap();
        (0..COUNT)
            .for_each(|index| channel.put((&window, COUNT + index), (&window, index), 1).unwrap());
        channel.flush().unwrap();
        group.barrier().unwrap();
        assert!(read(&window, COUNT, COUNT) == pattern(1 - group.rank()));
    });
}

fn no_signal_follows_a_put_to_a_freed_window(setup: Setup) {
    setup.run(2, |group| {
        let timeout_ms = if group.rank() == 1 { 50 } else { 0 };
        let communicator =
            group.communicator(&Requirements { timeout_ms, ..Requirements::default() }).unwrap();
        let window = Some(group.window(64, setup.kind).unwrap()).filter(|_| group.rank() == 0);
        let channel = communicator.channel(1 - group.rank(), 0).unwrap();
        group.barrier().unwrap();
        if let Some(window) = &window {
            let sent = channel
                .put_with_signal((window, 0), (window, 0), 64)
                .and_then(|()| channel.flush());
            let error = fails(sent, AccessDenied, "an operation on rank 1");
            assert_eq!([communicator.check(), channel.signal()], [Err(error.clone()), Err(error)]);
        }
        group.barrier().unwrap();
        if window.is_none() {
            fails(channel.wait(), TimedOut, "a signal from rank 0");
        }
    });
}

fn a_wait_names_whom_it_missed() {
    let over = Barrier::new(2);
    run(&[&[][..]; 2], |group| {
        let requirements = Requirements { barriers: 2, timeout_ms: 30, ..Requirements::default() };
        let communicator = group.communicator(&requirements).unwrap();
        if group.rank() == 0 {
            let error =
                fails(communicator.barrier(1), TimedOut, "30ms in vain for rank 1 at barrier 1");
            assert_eq!(communicator.check(), Err(error));
        }
        over.wait();
    });
}

fn bad_arguments_are_refused() {
    let [group, other] = [(); 2].map(|()| Group::threads(&context(&[]), 1).unwrap().remove(0));
    let [window, foreign] = [&group, &other].map(|group| group.window(64, Host).unwrap());
    let communicator = communicator(&group);
    fails(communicator.channel(1, 0).map(drop), InvalidInput, "has no rank 1");
    fails(communicator.channel(0, 1).map(drop), InvalidInput, "no channel 1");
    fails(communicator.barrier(1), InvalidInput, "no barrier 1");
    let channel = communicator.channel(0, 0).unwrap();
    fails(channel.put((&window, 60), (&window, 0), 5), InvalidInput, "outside a window of 64");
    fails(channel.put((&window, 0), (&window, usize::MAX), 2), InvalidInput, "outside");
    fails(channel.put((&window, 0), (&foreign, 0), 1), InvalidInput, "another group");
    fails(channel.put((&window, 0), (&window, 7), 8), InvalidInput, "overlap");
    window.memory().write(0, b"eight by").unwrap();
    channel.put_with_signal((&window, 56), (&window, 0), 8).and_then(|()| channel.wait()).unwrap();
    assert_eq!(read(&window, 56, 8), b"eight by");
}
