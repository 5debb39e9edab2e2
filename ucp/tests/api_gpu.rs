//! cudarc's slices in the safe interface, on a real driver or the stand-in of `test/fake-cuda`.

use std::error::Error;
use std::process::ExitCode;
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::Duration;

use libtest_mimic::{Arguments, Completion, Trial};
use ucp::cudarc::driver::{CudaContext, CudaSlice, CudaStream, result, sys};
use ucp::raw::Gate;
use ucp::{Context, Endpoint, ErrorKind, MemoryKind, Part, Rights, Settings, StreamGroup};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const COUNT: usize = 100_000;

struct Bench {
    context: Context,
    to_bob: Endpoint,
    to_alice: Endpoint,
    hers: Arc<CudaStream>,
    his: Arc<CudaStream>,
    sevens: CudaSlice<u32>,
}

impl Bench {
    fn new(transports: &str) -> Result<Self> {
        let mut settings = Settings::default();
        settings.set("UCX_TLS", transports)?;
        settings.set("UCX_NET_DEVICES", "lo")?;
        let (context, gpu) = (Context::with_settings(settings)?, CudaContext::new(0)?);
        let (alice, bob) = (context.worker()?, context.worker()?);
        let (to_bob, to_alice) = (alice.endpoint(bob.address())?, bob.endpoint(alice.address())?);
        let (hers, his) = (gpu.new_stream()?, gpu.new_stream()?);
        let sevens = hers.clone_htod(&vec![7; COUNT])?;
        hers.synchronize()?;
        Ok(Self { context, to_bob, to_alice, hers, his, sevens })
    }

    /// A slice of her stream that holds zeros until the gate is dropped, and then `writer` copies sevens.
    fn late_sevens(&self, writer: &Arc<CudaStream>) -> Result<(CudaSlice<u32>, Gate)> {
        let mut slice = self.hers.alloc_zeros(COUNT)?;
        self.hers.synchronize()?;
        // SAFETY: the stream is alive.
        let gate = unsafe { self.context.gate(uct::Stream(writer.cu_stream().addr())) }?;
        writer.memcpy_dtod(&self.sevens, &mut slice)?;
        Ok((slice, gate))
    }
}

/// Far longer than a transfer that did not wait would take.
fn linger() {
    thread::sleep(Duration::from_millis(50));
}

/// The bytes that a forked child would not inherit, as pinned staging memory is marked.
fn pinned_bytes() -> Result<usize> {
    let (mut size, mut total) = (0, 0);
    for line in std::fs::read_to_string("/proc/self/smaps")?.lines() {
        match Vec::from_iter(line.split_whitespace())[..] {
            ["Size:", kib, _] => size = kib.parse::<usize>()? << 10,
            ["VmFlags:", ref flags @ ..] if flags.contains(&"dc") => total += size,
            _ => {}
        }
    }
    Ok(total)
}

fn sends_that_wait_for_an_answer_hold_no_staging(bench: &Bench) -> Result {
    let mut settings = bench.context.settings().clone();
    settings.set("UCX_TLS", "tcp,cuda_copy")?;
    settings.set("UCR_SERVICE_THREAD", "n")?;
    let context = Context::with_settings(settings)?;
    let (alice, bob) = (context.worker()?, context.worker()?);
    let (to_bob, word) =
        (alice.endpoint(bob.address())?, Arc::new(bench.hers.clone_htod(&[7u32])?));
    bench.hers.synchronize()?;
    let mut sends = Vec::from_iter((0..2000).map(|_| to_bob.send(1, word.clone()).start()));
    let mut last = to_bob.send(2, ()).start();
    while bob.claim(2).now()?.is_none() {
        last.is_done();
        bob.progress();
    }
    let rooms: Vec<_> = (0..2000)
        .map(|_| bench.his.alloc_zeros::<u32>(1))
        .collect::<std::result::Result<_, _>>()?;
    bench.his.synchronize()?;
    let before = pinned_bytes()?;
    // Bob asks for all the data, and then stands still.
    let mut receives = Vec::from_iter(rooms.into_iter().map(|room| bob.receive(1, room).start()));
    bench.his.synchronize()?;
    (0..2000).for_each(|_| _ = bob.progress());
    let staged = || {
        alice
            .counters()
            .iter()
            .filter(|it| it.protocol == ucp::Protocol::Staged)
            .map(|it| it.messages)
            .sum::<u64>()
    };
    let start = std::time::Instant::now();
    while staged() < 1000 {
        assert!(start.elapsed() < Duration::from_secs(60), "the data was never asked for");
        alice.progress();
    }
    let until = std::time::Instant::now() + Duration::from_millis(500);
    while std::time::Instant::now() < until {
        alice.progress();
    }
    let grown = pinned_bytes()?.saturating_sub(before);
    while !(sends.iter_mut().all(|it| it.is_done()) & receives.iter_mut().all(|it| it.is_done())) {}
    assert!(grown < 100 << 20, "{grown} bytes were pinned");
    Ok(())
}

fn a_put_to_many_segments_waits_for_queued_work_too(bench: &Bench) -> Result {
    let memory =
        bench.context.register(vec![0u32; COUNT], Rights::all()).map_err(ucp::Error::from)?;
    let (slice, gate) = bench.late_sevens(&bench.hers)?;
    let segments = ucp::Place::List((0..1000).map(|at| (400 * at, 400)).collect());
    let put = bench.to_bob.put(&memory.key(), segments, slice).start();
    linger();
    drop(gate);
    put.wait()?;
    bench.to_bob.flush().wait()?;
    assert!(memory.into_inner() == [7; COUNT]);
    Ok(())
}

fn a_context_without_gpu_support_refuses_a_slice(bench: &Bench) -> Result {
    let mut settings = bench.context.settings().clone();
    settings.set("UCX_TLS", "^cuda")?;
    let worker = Context::with_settings(settings)?.worker()?;
    let (myself, mut slice) =
        (worker.endpoint(worker.address())?, bench.hers.alloc_zeros::<u32>(1)?);
    let errors = [
        myself.send(1, &slice).wait().err(),
        myself.receive(1, &mut slice).wait().err(),
        StreamGroup::new(&bench.hers)
            .send(&bench.to_bob, 1, &slice)
            .send(&myself, 1, &slice)
            .start()
            .err(),
        worker.context().register(slice, Rights::all()).err().map(Into::into),
    ];
    assert_eq!(errors.map(|error| error.map(|it| it.kind())), [Some(ErrorKind::Unsupported); 4]);
    Ok(())
}

fn a_send_waits_for_work_queued_on_any_stream(bench: &Bench) -> Result {
    for writer in [&bench.hers, &bench.his] {
        let (slice, gate) = bench.late_sevens(writer)?;
        let receive = bench.to_alice.receive(1, vec![1u32; COUNT - 1]).start();
        let send = bench.to_bob.send(1, Part(slice, 4..4 * COUNT)).start();
        linger();
        drop(gate);
        send.wait()?;
        assert!(receive.wait()?.0 == [7; COUNT - 1]);
    }
    Ok(())
}

fn a_receive_is_not_overwritten_by_earlier_work(bench: &Bench) -> Result {
    let (slice, gate) = bench.late_sevens(&bench.his)?;
    let receive = bench.to_alice.receive(1, slice).start();
    drop(bench.to_bob.send(1, vec![9u32; COUNT]).start());
    linger();
    drop(gate);
    assert!(bench.hers.clone_dtoh(&receive.wait()?.0)? == [9; COUNT]);
    Ok(())
}

fn a_thread_with_no_context_is_left_with_none(bench: &Bench) -> Result {
    let (slice, gate) = bench.late_sevens(&bench.hers)?;
    let (mut copy, to_bob) = (bench.his.alloc_zeros::<u32>(COUNT)?, &bench.to_bob);
    let transfer = || {
        // The slice is freed by whichever call finds that its send has ended.
        drop(to_bob.send(1, slice).start());
        drop(gate);
        bench.to_alice.receive(1, &mut copy).wait().unwrap();
        bench.to_alice.send(2, ()).wait().unwrap();
        to_bob.receive(2, ()).wait().unwrap();
        result::ctx::get_current().unwrap().is_none()
    };
    assert!(thread::scope(|scope| scope.spawn(transfer).join().unwrap()));
    assert!(bench.his.clone_dtoh(&copy)? == [7; COUNT]);
    Ok(())
}

fn a_group_orders_its_stream_and_outlives_its_handles(bench: &Bench) -> Result {
    let Bench { to_bob, to_alice, hers, his, .. } = bench;
    let (mut answer, mut question) =
        (hers.alloc_zeros::<u32>(COUNT)?, his.alloc_zeros::<u32>(COUNT)?);
    let nines = his.clone_htod(&vec![9u32; COUNT])?;
    let (slice, gate) = bench.late_sevens(hers)?;
    StreamGroup::new(hers).send(to_bob, 1, &slice).receive(to_bob, 1, &mut answer).start()?;
    drop(slice);
    let group = StreamGroup::new(his).send(to_alice, 1, &nines);
    let requests = group.receive_any(to_alice.worker(), 1, &mut question).start()?;
    linger();
    drop(gate);
    assert!(hers.clone_dtoh(&answer)? == [9; COUNT] && his.clone_dtoh(&question)? == [7; COUNT]);
    let envelopes = requests.into_iter().map(|it| it.wait()).collect::<ucp::Result<Vec<_>, _>>()?;
    assert_eq!(envelopes[1].1.len, 4 * COUNT);
    Ok(())
}

fn a_group_that_is_refused_or_cancelled_lets_its_stream_go(bench: &Bench) -> Result {
    let foreign = StreamGroup::new(&bench.his).send(&bench.to_bob, 1, &bench.sevens).start();
    assert_eq!(foreign.unwrap_err().kind(), ErrorKind::InvalidInput);
    let mut slice = bench.his.alloc_zeros::<u32>(1)?;
    for request in StreamGroup::new(&bench.his).receive(&bench.to_alice, 1, &mut slice).start()? {
        request.cancel();
        assert_eq!(request.wait().unwrap_err().error.kind(), ErrorKind::Cancelled);
    }
    assert_eq!(bench.his.clone_dtoh(&slice)?, [0]);
    Ok(())
}

fn registered_gpu_memory_is_copied_in_and_out(bench: &Bench) -> Result {
    let memory = bench.context.register(bench.hers.alloc_zeros::<u32>(3)?, Rights::all())?;
    assert!(memory.kind() == MemoryKind::Cuda && memory.word::<u32>(0).is_err());
    memory.write(0, &[1u32])?;
    bench.to_bob.put(&memory.key(), 4, Part(&bench.sevens, 0..4)).wait()?;
    bench.to_bob.flush().wait()?;
    let mut words = [9u32; 3];
    memory.read(0, &mut words)?;
    assert_eq!(words, [1, 7, 0]);
    assert_eq!(bench.hers.clone_dtoh(&memory.into_inner())?, words);
    Ok(())
}

fn run(case: fn(&Bench) -> Result) -> Result<Completion> {
    // A context is slow to start, so one is kept for all the cases.
    static GPU: LazyLock<Option<Arc<CudaContext>>> = LazyLock::new(|| {
        // SAFETY: it only tries to load the driver.
        unsafe { sys::is_culib_present() }.then(|| CudaContext::new(0).ok())?
    });
    if GPU.is_none() {
        return Ok(Completion::ignored_with("there is no CUDA driver with a GPU"));
    }
    ["shm,cuda", "tcp,cuda_copy"].into_iter().try_for_each(|it| case(&Bench::new(it)?))?;
    Ok(Completion::Completed)
}

fn main() -> ExitCode {
    macro_rules! trials {
        ($($case:ident),+) => {
            vec![$(Trial::ignorable_test(concat!("gpu::", stringify!($case)), || Ok(run($case)?))),+]
        };
    }
    let trials = trials![
        a_send_waits_for_work_queued_on_any_stream,
        a_receive_is_not_overwritten_by_earlier_work,
        a_thread_with_no_context_is_left_with_none,
        a_group_orders_its_stream_and_outlives_its_handles,
        a_group_that_is_refused_or_cancelled_lets_its_stream_go,
        registered_gpu_memory_is_copied_in_and_out,
        sends_that_wait_for_an_answer_hold_no_staging,
        a_put_to_many_segments_waits_for_queued_work_too,
        a_context_without_gpu_support_refuses_a_slice
    ];
    // One case's gate would hold up another's calls that wait for the whole GPU.
    libtest_mimic::run(&Arguments { test_threads: Some(1), ..Arguments::from_args() }, trials)
        .exit_code()
}
