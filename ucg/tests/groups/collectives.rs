//! The collectives of a real group. The algorithms are tested one by one in the crate's simulation.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::pin::pin;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Barrier};
use std::task::{Context, Poll, Wake};
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{Signal, kill, raise};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;
use ucg::ErrorKind::*;
use ucg::collective::Kind;
use ucg::half::{bf16, f16};
use ucg::{Complex, Element, Group, InPlace, Op};
use ucp::cudarc::driver::{CudaContext, CudaSlice, DeviceRepr};
use zerocopy::IntoBytes;

use crate::ranks::*;

crate::cases! {
    once: every_collective_gives_its_result, many_are_in_flight_and_end_in_any_order, they_can_be_awaited,
        subgroups_work_side_by_side_beyond_the_lanes, a_rank_that_leaves_fails_all_the_others,
        a_killed_rank_fails_all_the_others, calls_whose_data_never_meets_fail_the_group,
        a_difference_that_nobody_saw_fails_the_next_call, a_late_rank_is_waited_for,
        a_late_rank_that_takes_no_connection_is_waited_for,
        counts_hide_no_difference_in_length, a_call_that_differs_fails_the_group, bad_arguments_fail_the_others_too,
        kernels_give_the_same_bits_as_the_host_on_gpus, host_and_device_buffers_mix_on_gpus,
        each_host_is_summed_by_kernels_on_gpus,
        a_rank_that_leaves_midway_fails_the_others_on_gpus,
        a_failed_call_keeps_its_buffers_while_a_live_launcher_may_write_on_gpus;
    each: ;
}

const SHM: Variables = &[("UCX_TLS", "sm,tcp,self,cuda")];
/// One host, none shared, and a host among ranks that are alone.
const LAYOUTS: [&[Variables]; 4] = [&[SHM], &[SHM; 3], &[TCP; 3], &[SHM, TCP, SHM, SHM, TCP]];

fn every_collective_gives_its_result() {
    for (layout, len) in
        LAYOUTS.into_iter().flat_map(|it| [0, 5, 9001, 600_000].map(|len| (it, len)))
    {
        run(layout, |group| {
            let (me, size, root) = (group.rank(), group.size(), group.size() - 1);
            let block =
                |from: usize, to: usize| (0..len).map(move |at| (at * 64 + from * 8 + to) as u64);
            let sums =
                |to| (0..len).map(move |at| (size * (at * 64 + to) + 4 * size * (size - 1)) as u64);
            let all = |each: &dyn Fn(usize) -> (usize, usize)| {
                (0..size).map(each).flat_map(|(from, to)| block(from, to)).collect::<Vec<_>>()
            };
            let (own, spread, gathered) =
                (Vec::from_iter(block(me, 0)), all(&|to| (me, to)), all(&|from| (from, 0)));
            let (mut one, mut many) = (own.clone(), vec![0; len * size]);

            group.broadcast(root, &mut one).wait().unwrap();
            assert!(block(root, 0).eq(one.iter().copied()));
            group.all_reduce(Op::Sum, &own, &mut one).wait().unwrap();
            assert!(sums(0).eq(one.iter().copied()));
            group.reduce_scatter(Op::Sum, &spread, &mut one).wait().unwrap();
            assert!(sums(me).eq(one.iter().copied()));
            group.scatter(root, &spread, &mut one).wait().unwrap();
            assert!(block(root, me).eq(one.iter().copied()));
            let (_, reduced) =
                group.reduce(root, Op::Sum, InPlace, own.clone()).start().wait().unwrap();
            assert!(if me == root { sums(0).eq(reduced) } else { reduced == own });
            group.gather(root, &own, &mut many).wait().unwrap();
            assert!(me != root || many == gathered);
            group.all_gather_into(&own, &mut many).wait().unwrap();
            assert!(many == gathered);
            assert!(
                group.all_to_all(InPlace, spread).start().wait().unwrap().1
                    == all(&|from| (from, me))
            );

            let (counts, mut uneven) =
                (Vec::from_iter(0..size), vec![me as u8; size * (size - 1) / 2]);
            group.all_gather_into(InPlace, &mut uneven).counts(&counts).wait().unwrap();
            assert!((0..size).flat_map(|rank| vec![rank as u8; rank]).eq(uneven));
            let counters = group.counters();
            assert_eq!(counters.of(Kind::AllReduce), 1);
            assert_eq!(counters.in_shared_memory() > 0, size > 1 && layout[me] == SHM);
        });
    }
}

fn many_are_in_flight_and_end_in_any_order() {
    for layout in LAYOUTS {
        run(layout, |group| {
            let start = |index: usize| {
                group.all_reduce(Op::Sum, InPlace, vec![index as u32; 1 + index * 97]).start()
            };
            let mut requests: Vec<_> = (0..60).map(start).enumerate().collect();
            // One that is dropped still does its part.
            drop(requests.remove(group.rank()));
            for (index, request) in requests.into_iter().rev() {
                assert_eq!(
                    request.wait().unwrap().1,
                    vec![(index * group.size()) as u32; 1 + index * 97]
                );
            }
            group.synchronize().wait().unwrap();
        });
    }
}

fn block_on<T>(future: impl IntoFuture<Output = T>) -> T {
    struct Unpark(std::thread::Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (mut future, waker) =
        (pin!(future.into_future()), Arc::new(Unpark(std::thread::current())).into());
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => std::thread::park(),
        }
    }
}

fn they_can_be_awaited() {
    run(LAYOUTS[3], |group| {
        for late in 0..group.size() {
            // The others' tasks go to sleep meanwhile.
            std::thread::sleep(Duration::from_millis(if group.rank() == late { 30 } else { 0 }));
            let (_, highest) =
                block_on(group.all_reduce(Op::Max, vec![group.rank() as f32], vec![0.0])).unwrap();
            assert_eq!(highest, [4.0]);
        }
    });
}

fn subgroups_work_side_by_side_beyond_the_lanes() {
    run(&[SHM; 4], |group| {
        let me = group.rank() as u32;
        let split = |_| {
            let half = group.split(me % 2, 9 - me).unwrap();
            let mut ranks = [0; 2];
            half.all_gather_into(&[me], &mut ranks).wait().unwrap();
            assert_eq!(ranks, [me % 2 + 2, me % 2]);
            half
        };
        let with_lanes =
            |all: &[Group]| all.iter().filter(|it| it.counters().in_shared_memory() > 0).count();
        // The whole group has the 32nd.
        assert_eq!(with_lanes(&Vec::from_iter((0..40).map(split))), 31);
        group.barrier().unwrap();
        assert_eq!(with_lanes(&Vec::from_iter((0..5).map(split))), 5);
    });
}

fn a_rank_that_leaves_fails_all_the_others() {
    for (layout, len) in LAYOUTS[1..].iter().flat_map(|it| [(it, 1), (it, 1 << 20)]) {
        for leaver in [0, layout.len() - 1] {
            let failed = Barrier::new(layout.len() - 1);
            run(layout, |group| {
                if group.rank() != leaver {
                    let sum = || group.all_reduce(Op::Sum, InPlace, &mut vec![1u8; len]).wait();
                    let error = fails(sum(), PeerLost, &format!("rank {leaver} was lost"));
                    assert_eq!(sum(), Err(error));
                    // None is set free by another's leaving.
                    failed.wait();
                }
            });
        }
    }
}

/// Runs one `case` of the `test`, with the rank `apart` in a second run of that test. There only this
/// case runs, and standard input is a socket to this process.
fn run_with_process(
    (test, case): (&str, usize),
    (layout, apart): (&[Variables], usize),
    supervise: impl Fn(Child) + Sync,
    body: impl Fn(Group) + Sync,
) {
    const CASE: &str = "UCR_TEST_CASE";
    let size = layout.len();
    if let Ok(wanted) = std::env::var(CASE) {
        if wanted == case.to_string() {
            let socket = &UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
            let exchange = |own: &[u8], all: &mut [u8]| {
                { socket }.write_all(&[&own.len().to_ne_bytes(), own].concat()).unwrap();
                { socket }.read_exact(all).unwrap();
                Ok(())
            };
            body(Group::from_all_gather(&context(layout[apart]), apart, size, exchange).unwrap());
        }
        return;
    }
    let board = Board::new(size);
    together(size, |rank| {
        if rank != apart {
            let context = context(layout[rank]);
            let group = Group::from_all_gather(&context, rank, size, board.all_gather(rank));
            return body(group.unwrap());
        }
        let (mut ours, theirs) = UnixStream::pair().unwrap();
        let child = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", &format!("collectives::{test}")])
            .env(CASE, case.to_string())
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        let mut part = [0; size_of::<usize>()];
        ours.read_exact(&mut part).unwrap();
        let part = usize::from_ne_bytes(part);
        let (mut own, mut all) = (vec![0; part], vec![0; part * size]);
        ours.read_exact(&mut own).unwrap();
        board.all_gather(rank)(&own, &mut all).unwrap();
        ours.write_all(&all).unwrap();
        supervise(child);
    });
}

fn a_killed_rank_fails_all_the_others() {
    let cases = LAYOUTS[1..].iter().flat_map(|it| [(it, 0, 1), (it, 2, 1), (it, 2, 1 << 20)]);
    for (case, (&layout, victim, len)) in cases.enumerate() {
        let (running, failed) = (Barrier::new(2), Barrier::new(layout.len() - 1));
        let supervise = |mut child: Child| {
            running.wait();
            assert!(!child.kill().and_then(|()| child.wait()).unwrap().success());
        };
        run_with_process(
            ("a_killed_rank_fails_all_the_others", case),
            (layout, victim),
            supervise,
            |group| {
                let sum = || group.all_reduce(Op::Sum, InPlace, &mut vec![1u8; len]).wait();
                if group.rank() == 1 {
                    (0..3).for_each(|_| sum().unwrap());
                    running.wait();
                }
                let error = std::iter::repeat_with(sum).find(Result::is_err).unwrap();
                fails(error, PeerLost, &format!("rank {victim} was lost"));
                failed.wait();
            },
        );
    }
}

/// The others connect to a late rank only to see whether it lives. Here it has no descriptor to spare,
/// or, in the long form, is stopped for longer than a connection may take.
fn a_late_rank_that_takes_no_connection_is_waited_for() {
    const LATE: usize = 3;
    const IMPATIENT: Variables = &[SHM[0], ("UCR_CONNECT_TIMEOUT", "4s")];
    let cases = 1 + usize::from(std::env::var_os("UCR_TEST_FULL").is_some());
    for (case, variables) in [SHM, IMPATIENT].into_iter().take(cases).enumerate() {
        let supervise = |mut child: Child| {
            if variables == IMPATIENT {
                let process = Pid::from_raw(child.id() as i32);
                waitpid(process, Some(WaitPidFlag::WUNTRACED)).unwrap();
                std::thread::sleep(Duration::from_secs(6));
                kill(process, Signal::SIGCONT).unwrap();
            }
            assert!(child.wait().unwrap().success());
        };
        let test = ("a_late_rank_that_takes_no_connection_is_waited_for", case);
        run_with_process(test, (&[variables; 5], LATE), supervise, |group| {
            if group.rank() == LATE && variables == IMPATIENT {
                raise(Signal::SIGSTOP).unwrap();
            } else if group.rank() == LATE {
                setrlimit(Resource::RLIMIT_NOFILE, 256, 256).unwrap();
                let all = Vec::from_iter(std::iter::from_fn(|| File::open("/dev/null").ok()));
                std::thread::sleep(Duration::from_millis(1300));
                drop(all);
                std::thread::sleep(Duration::from_millis(300));
            }
            group.synchronize().wait().unwrap();
            // Each rank now sends to each, so the attempts have left no failure behind.
            let mut blocks = vec![group.rank() as u8; 5 << 16];
            group.all_to_all(InPlace, &mut blocks).wait().unwrap();
            assert!(blocks.iter().step_by(1 << 16).copied().eq(0..5));
            group.synchronize().wait().unwrap();
        });
    }
}

/// Each rank makes its `call`, and then waits in a barrier, until it learns that the calls differ.
fn differ(layout: &[Variables], call: impl Fn(&Group) -> ucg::Result<()> + Sync) {
    let failed = Barrier::new(layout.len());
    run(layout, |group| {
        let result = call(&group).and_then(|()| group.synchronize().wait());
        fails(result, InvalidUsage, "another count, type, operation");
        failed.wait();
    });
}

fn calls_whose_data_never_meets_fail_the_group() {
    together(LAYOUTS.len() - 1, |index| {
        let layout = LAYOUTS[index + 1];
        // Each takes the next one for the root.
        differ(layout, |it| it.broadcast((it.rank() + 1) % it.size(), &mut [0]).wait());
        // One waits for a message, and the others on the board if they have one.
        differ(layout, |it| match it.rank() {
            0 => it.scatter(1, &[0; 0], &mut [0]).wait(),
            _ => it.synchronize().wait(),
        });
    });
    // A ring, against recursive doubling.
    differ(&[TCP; 3], |it| {
        it.all_reduce(Op::Sum, InPlace, &mut vec![0u8; if it.rank() == 0 { 1 } else { 4 << 20 }])
            .wait()
    });
}

fn a_difference_that_nobody_saw_fails_the_next_call() {
    differ(&[SHM; 2], |it| it.broadcast(it.rank(), &mut [0]).wait());
}

fn counts_hide_no_difference_in_length() {
    differ(&[SHM; 2], |it| {
        it.all_reduce(Op::Sum, InPlace, &mut vec![0; 1 + it.rank()]).counts(&[1, 1]).wait()
    });
}

/// The others ask it where it is, and it finds their questions when it waits in turn.
fn a_late_rank_is_waited_for() {
    together(LAYOUTS.len() - 1, |index| {
        run(LAYOUTS[index + 1], |group| {
            for late in [0, 1] {
                if group.rank() == late {
                    std::thread::sleep(Duration::from_millis(1200));
                }
                group.synchronize().wait().unwrap();
            }
        });
    });
}

fn a_call_that_differs_fails_the_group() {
    for (layout, (op, len)) in
        LAYOUTS[1..].iter().flat_map(|it| [(it, (Op::Max, 4)), (it, (Op::Sum, 5))])
    {
        differ(layout, |group| {
            let (mut buffer, (op, len)) =
                ([7i32; 6], if group.rank() == 2 { (op, len) } else { (Op::Sum, 4) });
            let result = group.all_reduce(op, InPlace, &mut buffer[..len]).wait();
            assert!(result.is_err() && buffer[len..].iter().all(|&it| it == 7));
            result
        });
    }
}

fn bad_arguments_fail_the_others_too() {
    type Mistake = fn(&Group) -> ucg::Result<()>;
    let mistakes: [(Mistake, _, _); 5] = [
        (
            |it| it.all_reduce(Op::Sum, &[1, 2], &mut [0]).wait(),
            InvalidInput,
            "8 bytes, and room for 4",
        ),
        (
            |it| it.all_reduce(Op::BitOr, &[1.0f32], &mut [0.0]).wait(),
            Unsupported,
            "F32 has no operation BitOr",
        ),
        (|it| it.broadcast(2, &mut [0]).wait(), InvalidInput, "no root 2"),
        (
            |it| it.all_to_all(InPlace, &mut [0; 3]).wait(),
            InvalidInput,
            "cannot divide 3 elements among 2",
        ),
        (
            |it| it.all_gather_into(InPlace, &mut [0]).counts(&[usize::MAX, 2]).wait(),
            InvalidInput,
            "add up to 1",
        ),
    ];
    for (mistake, kind, text) in mistakes {
        run(&[SHM; 2], |group| {
            fails(
                if group.rank() == 1 { mistake(&group) } else { group.synchronize().wait() },
                kind,
                text,
            )
        });
    }
}

/// Each of the `ops` gives the same on the GPU as on the host.
fn compare<T: Element>(group: &Group, ops: &[Op], value: impl Fn(i32) -> T) {
    let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
    let values: Vec<_> =
        (0..1003).map(|at| value((at * 37 + group.rank() as i32 * 1009) % 23 - 11)).collect();
    for &op in ops {
        let mut wanted = values.clone();
        group.all_reduce(op, InPlace, &mut wanted).wait().unwrap();
        let input = stream.clone_htod(values.as_bytes()).unwrap().leak();
        // SAFETY: the bytes are so many elements, and the slice is their only owner.
        let mut slice: CudaSlice<T> = unsafe { stream.upgrade_device_ptr(input, values.len()) };
        // A kernel is loaded at an idle moment, which the other ranks' work can put off.
        let before = group.counters().by_kernel();
        for _ in (0..200).take_while(|_| group.counters().by_kernel() == before) {
            // SAFETY: as above.
            stream
                .memcpy_htod(
                    values.as_bytes(),
                    &mut unsafe { slice.transmute_mut::<u8>(size_of_val(&values[..])) }.unwrap(),
                )
                .unwrap();
            group.all_reduce(op, InPlace, &mut slice).wait().unwrap();
            // SAFETY: as above.
            let got = stream
                .clone_dtoh(&unsafe { slice.transmute::<u8>(size_of_val(&values[..])) }.unwrap())
                .unwrap();
            assert!(got == wanted.as_bytes(), "{op:?} of {:?}", T::DATATYPE);
        }
        assert_eq!(group.counters().by_kernel(), before + 1, "{op:?} of {:?}", T::DATATYPE);
    }
}

fn kernels_give_the_same_bits_as_the_host_on_gpus() {
    run(&[SHM; 3], |group| {
        macro_rules! integers {
            ($($type:ty)+) => { $(compare(&group, &Op::ALL[..10], |it| (it as i64).wrapping_mul(0x0123_4567_89ab_cdef) as $type);)+ };
        }
        integers!(i8 u8 i16 u16 i32 u32 i64 u64);
        compare(&group, &Op::ALL[..4], |it| f16::from_f32(it as f32 / 7.0));
        compare(&group, &Op::ALL[..4], |it| bf16::from_f32(it as f32 / 7.0));
        compare(&group, &Op::ALL[..4], |it| it as f32 / 7.0);
        compare(&group, &Op::ALL[..4], |it| f64::from(it) / 7.0);
        compare(&group, &[Op::Sum], |it| Complex { re: it as f32 / 7.0, im: it as f32 / 3.0 });
    });
}

fn upload<T: DeviceRepr>(values: &[T]) -> CudaSlice<T> {
    CudaContext::new(0).unwrap().new_stream().unwrap().clone_htod(values).unwrap()
}

fn host_and_device_buffers_mix_on_gpus() {
    for (layout, len) in LAYOUTS.into_iter().flat_map(|it| [(it, 3), (it, 2_500_000)]) {
        run(layout, |group| {
            let (values, size) = (Vec::from_iter(0..len as u32), group.size() as u32);
            let sums = match group.rank() % 3 {
                0 => {
                    group
                        .all_reduce(Op::Sum, upload(&values), vec![0; len])
                        .start()
                        .wait()
                        .unwrap()
                        .1
                }
                1 => group.all_reduce(Op::Sum, InPlace, values).start().wait().unwrap().1,
                _ => {
                    let (_, sums) =
                        block_on(group.all_reduce(Op::Sum, InPlace, upload(&values))).unwrap();
                    sums.stream().clone_dtoh(&sums).unwrap()
                }
            };
            assert!(sums.into_iter().eq((0..len as u32).map(|it| it * size)));
            assert_eq!(group.counters().staged(), u64::from(group.rank() % 3 != 1));
        });
    }
}

/// Ranks 0, 2 and 3 share a host. The data takes several windows, and its sums are not exact.
fn each_host_is_summed_by_kernels_on_gpus() {
    const COUNTS: &[usize] = &[900_000, 70_000, 0, 3, 200_000];
    run(LAYOUTS[3], |group| {
        let (me, len) = (group.rank(), COUNTS.iter().sum());
        let values = Vec::from_iter((0..len).map(|at| (at * (me + 1) % 1009) as f32 / 7.0));
        macro_rules! compare {
            ($room:expr, |$input:pat_param, $output:ident| $call:expr) => {{
                let mut wanted = values[..$room].to_vec();
                let ($input, $output) = (&values, &mut wanted);
                $call.wait().unwrap();
                let before = group.counters().by_kernel();
                // A kernel is loaded at an idle moment, which the other ranks' work can put off.
                let is_summed = (0..200).any(|_| {
                    let mut got = upload(&values[..$room]);
                    let ($input, $output) = (&upload(&values), &mut got);
                    $call.wait().unwrap();
                    assert!(got.stream().clone_dtoh(&got).unwrap() == wanted);
                    let mut kernels = [group.counters().by_kernel() - before];
                    group.all_reduce(Op::Sum, InPlace, &mut kernels).wait().unwrap();
                    kernels == [3]
                });
                assert!(is_summed, stringify!($call));
            }};
        }
        compare!(len, |input, output| group.all_reduce(Op::Sum, input, output));
        compare!(len, |_, output| group.all_reduce(Op::Sum, InPlace, output));
        for root in [1, 3] {
            compare!(len, |input, output| group.reduce(root, Op::Sum, input, output));
        }
        compare!(len, |_, output| group.reduce_scatter(Op::Sum, InPlace, output).counts(COUNTS));
    });
}

/// Rank 0 launches for all. The leaver has made its offer, and perhaps given its verdict.
fn a_rank_that_leaves_midway_fails_the_others_on_gpus() {
    for leaver in [0, 2] {
        run(&[SHM; 3], |group| {
            let start = || group.all_reduce(Op::Sum, InPlace, upload(&[1u32; 5000])).start();
            start().wait().unwrap();
            let mut request = start();
            if group.rank() == leaver {
                request.is_done();
                return;
            }
            let first = request.wait().map(drop).map_err(ucg::Error::from);
            let error =
                first.and_then(|()| start().wait().map(drop).map_err(Into::into)).unwrap_err();
            assert!(matches!(error.kind(), PeerLost | Cancelled), "{error:?}");
        });
    }
}

/// One thread plays all the ranks. Rank 0 launches, and then stands still for longer than a dead one is
/// waited for. Rank 1 fails, and rank 2 reads the verdicts only after that.
fn a_failed_call_keeps_its_buffers_while_a_live_launcher_may_write_on_gpus() {
    let groups = Group::threads(&context(SHM), 3).unwrap();
    let run_on = |request: &mut ucg::Request<_>| {
        for _ in 0..20 {
            request.is_done();
            std::thread::sleep(Duration::from_millis(1));
        }
    };
    let offer = |rank: usize| {
        let buffer = upload(&[1u32; 5000]);
        buffer.stream().synchronize().unwrap();
        let mut request = groups[rank].all_reduce(Op::Sum, InPlace, buffer).start();
        run_on(&mut request);
        request
    };
    let [mut slow, mut failing, mut launcher] = loop {
        let is_loaded = groups[0].counters().by_kernel() > 0;
        // The last to offer gives the first verdict.
        let [mut slow, mut failing, mut launcher] = [2, 1, 0].map(offer);
        run_on(&mut slow);
        run_on(&mut failing);
        if !launcher.is_done() && is_loaded {
            break [slow, failing, launcher];
        }
        while !(slow.is_done() & failing.is_done() & launcher.is_done()) {}
    };
    fails(groups[1].all_to_all(InPlace, &mut [0; 4]).wait(), InvalidInput, "cannot divide");
    let end = Instant::now() + Duration::from_millis(10_500);
    while Instant::now() < end {
        assert!(!failing.is_done());
        assert!(!slow.is_done());
        std::thread::sleep(Duration::from_millis(10));
    }
    while !(slow.is_done() & failing.is_done() & launcher.is_done()) {}
    for request in [slow, failing] {
        assert_eq!(request.wait().unwrap_err().error.kind(), InvalidInput);
    }
}
