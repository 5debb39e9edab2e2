//! Holding the application's streams, and copying while they are held.

use std::ptr::null_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUstream};
use ucr_cuda::{Formula, Reducer, SharedBuffer};
use ucs::os::Event;
use uct::{Device, Pending, Piece, Stream};

use crate::application::*;
use crate::{eventually, for_a_while};

crate::cases! {
    a_gate_follows_earlier_work_wakes_a_sleeper_and_holds_later_work,
    a_gate_on_a_blocking_stream_follows_the_default_stream,
    a_gate_dropped_early_holds_nothing_and_opens_no_other,
    a_capturing_stream_is_refused,
    a_first_gate_holds_up_no_other_transfer_of_a_context_prepared_at_start_up,
    a_flag_that_was_cleared_before_a_first_gate_is_not_relied_on,
    more_gates_than_a_queue_holds_can_be_queued_while_the_first_are_served,
    copies_pass_a_gate,
    copies_pass_a_gate_on_the_only_hardware_queue,
    copies_pass_gates_on_more_streams_than_there_are_queues,
    copies_pass_a_gate_while_the_application_frees_memory,
    copies_pass_a_gate_while_the_application_loads_a_module,
    more_staging_than_is_pinned_passes_a_gate_while_the_application_frees_memory,
    copies_between_contexts_pass_a_gate_while_the_application_frees_memory,
    a_copy_does_not_wait_for_the_work_before_a_gate,
    a_copy_before_the_stream_arrives_does_not_block_while_the_application_frees_memory,
    gates_are_made_while_another_thread_frees_memory,
    a_first_gate_has_a_kernel_after_long_work_and_beside_another_contexts_gate,
    gates_in_a_row_on_the_only_hardware_queue_open_in_turn,
    a_reduction_that_was_accepted_passes_a_later_gate,
}

fn gate(device: &dyn Device, stream: CUstream) -> Box<dyn Pending> {
    unsafe { device.gate(Stream(stream as usize)) }.unwrap()
}

fn arrive(gate: &mut dyn Pending) {
    eventually("the stream arrives", || gate.poll().is_ready().then_some(()));
}

fn start_with_one_queue() -> Arc<dyn Device> {
    unsafe { std::env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", "1") };
    start()
}

fn a_gate_follows_earlier_work_wakes_a_sleeper_and_holds_later_work() {
    let device = start();
    drop(gate(&*device, DEFAULT_STREAM));
    for stream in [new_stream(), DEFAULT_STREAM] {
        let (busy, event) = (Busy::new(stream), Arc::new(Event::new().unwrap()));
        let mut gate = gate(&*device, stream);
        assert!(gate.wake(&event.clone().into()));
        for_a_while("it waits", || gate.poll().is_pending() && !event.take());
        drop(busy);
        eventually("the sleeper is woken", || event.take().then_some(()));
        assert!(gate.poll().is_ready());
        for_a_while("the stream is held", || !is_idle(stream));
        drop(gate);
        cu!(cuStreamSynchronize(stream));
    }
}

fn a_gate_on_a_blocking_stream_follows_the_default_stream() {
    let (device, mut stream) = (start(), null_mut());
    cu!(cuStreamCreate(&mut stream, 0));
    drop(gate(&*device, stream));
    cu!(cuCtxSynchronize());
    let busy = Busy::new(DEFAULT_STREAM);
    let mut gate = gate(&*device, stream);
    for_a_while("it waits", || gate.poll().is_pending());
    drop(busy);
    arrive(&mut *gate);
}

fn a_gate_dropped_early_holds_nothing_and_opens_no_other() {
    let (device, first, second) = (start(), new_stream(), new_stream());
    drop(gate(&*device, first));
    let busy = Busy::new(first);
    drop(gate(&*device, first));
    let other = gate(&*device, second);
    drop(busy);
    cu!(cuStreamSynchronize(first));
    for_a_while("the other stream is held", || !is_idle(second));
    drop(other);
    cu!(cuStreamSynchronize(second));
}

fn a_first_gate_holds_up_no_other_transfer_of_a_context_prepared_at_start_up() {
    let (device, memory) = (start(), Memory::new(Allocator::Private, 100));
    ucr_cuda::prepare_current_context();
    let _gate = gate(&*device, DEFAULT_STREAM);
    assert!(device.settle(memory.span()).unwrap().is_none());
}

fn a_flag_that_was_cleared_before_a_first_gate_is_not_relied_on() {
    let (device, memory) = (start(), Memory::new(Allocator::Private, 100));
    ucr_cuda::prepare_current_context();
    cu!(cuDevicePrimaryCtxSetFlags_v2(0, 0));
    let (_gate, _busy) = (gate(&*device, new_stream()), Busy::new(DEFAULT_STREAM));
    assert!(device.settle(memory.span()).unwrap().is_some());
}

fn a_capturing_stream_is_refused() {
    let (device, stream) = (start(), new_stream());
    cu!(cuStreamBeginCapture_v2(stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL));
    let error = unsafe { device.gate(Stream(stream as usize)) }.err().unwrap();
    assert!(error.to_string().contains("captured"), "{error}");
    cu!(cuStreamEndCapture(stream, &mut null_mut()));
}

/// Gates `count` streams, puts every kind of copy behind each gate, and copies in every direction on
/// another thread while the application is inside `stall`.
fn copy_past_gates(device: Arc<dyn Device>, count: usize, stall: fn(Memory)) {
    const LEN: usize = 256 << 10;
    let [from, to, scratch, unused] =
        [(); 4].map(|()| Memory::holding(Allocator::Plain, &[0; LEN]));
    let [down, up, spare, seen] = [(); 4].map(|()| device.staging(from.span()).unwrap());
    let streams: Vec<_> = (0..count).map(|_| new_stream()).collect();
    cu!(cuMemsetD8Async(from.address, 5, LEN, streams[0]));
    let mut gates = Vec::new();
    for &stream in &streams {
        gates.push(gate(&*device, stream));
        cu!(cuMemcpyAsync(scratch.address, spare.span().address as u64, LEN, stream));
        cu!(cuMemcpyAsync(scratch.address, to.address, LEN, stream));
        cu!(cuMemcpyAsync(seen.span().address as u64, to.address, LEN, stream));
    }
    let (from, to) = (from.span(), to.span());
    let worker = std::thread::spawn(move || {
        std::thread::sleep(Duration::from_millis(20));
        arrive(&mut *gates[0]);
        let (down, up) = (down.span().take(LEN), up.span().take(LEN));
        copy(&*device, from, down);
        assert!(contents(down) == [5; LEN]);
        unsafe { ucs::Span::from(&pattern(4, LEN)[..]).copy_to(up) };
        copy(&*device, up, from);
        // More pieces than the kernel's ring holds.
        let piece = |at| Piece { from: from.skip(at).take(256), to: to.skip(at).take(256) };
        let pieces: Vec<_> = (0..LEN).step_by(256).map(piece).collect();
        finish(unsafe { device.copy(&pieces) }.unwrap());
    });
    stall(unused);
    cu!(cuCtxSynchronize());
    worker.join().unwrap();
    assert!(contents(seen.span().take(LEN)) == pattern(4, LEN));
}

fn synchronise(_unused: Memory) {
    cu!(cuCtxSynchronize());
}

fn copies_pass_a_gate() {
    copy_past_gates(start(), 1, synchronise);
}

fn copies_pass_a_gate_on_the_only_hardware_queue() {
    let device = start_with_one_queue();
    for _ in 0..3 {
        copy_past_gates(device.clone(), 1, synchronise);
    }
}

fn copies_pass_gates_on_more_streams_than_there_are_queues() {
    copy_past_gates(start(), 12, synchronise);
}

fn copies_pass_a_gate_while_the_application_frees_memory() {
    copy_past_gates(start(), 1, drop);
}

fn copies_pass_a_gate_while_the_application_loads_a_module() {
    copy_past_gates(start(), 1, |spare| {
        let source =
            c".version 6.0\n.target sm_50\n.address_size 64\n.visible .entry nothing() { ret; }";
        cu!(cuModuleLoadData(&mut null_mut(), source.as_ptr().cast()));
        drop(spare);
    });
}

/// Runs `serve` on another thread, while this one is in a `cuMemFree` that waits for `gate`.
fn while_freeing(unused: Memory, gate: Box<dyn Pending>, serve: impl FnOnce() + Send) {
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let _shut = gate;
            std::thread::sleep(Duration::from_millis(50));
            serve();
        });
        drop(unused);
    });
}

fn more_staging_than_is_pinned_passes_a_gate_while_the_application_frees_memory() {
    const STEP: usize = 300_000;
    const LEN: usize = 40 * STEP;
    let (device, bytes) = (start(), pattern(5, LEN));
    let [from, to] = [&bytes, &vec![0; LEN]].map(|bytes| Memory::holding(Allocator::Plain, bytes));
    let (source, target) = (from.span(), to.span());
    while_freeing(Memory::new(Allocator::Plain, 8), gate(&*device, new_stream()), || {
        let buffers: Vec<_> = (0..LEN / STEP).map(|_| device.staging(source).unwrap()).collect();
        let (mut down, mut up) = (Vec::new(), Vec::new());
        for (buffer, at) in buffers.iter().zip((0..).step_by(STEP)) {
            let host = buffer.span().take(STEP);
            down.push(Piece { from: source.skip(at).take(STEP), to: host });
            up.push(Piece { from: host, to: target.skip(at).take(STEP) });
        }
        finish(unsafe { device.copy(&down) }.unwrap());
        finish(unsafe { device.copy(&up) }.unwrap());
    });
    assert!(to.read() == bytes);
}

fn copies_between_contexts_pass_a_gate_while_the_application_frees_memory() {
    const LEN: usize = (1 << 20) + 3;
    let (device, stream, mut count) = (start(), new_stream(), 0);
    cu!(cuDeviceGetCount(&mut count));
    for (ordinal, allocator) in
        (0..count.min(2)).flat_map(|at| [(at, Allocator::Plain), (at, Allocator::Pool)])
    {
        let bytes = pattern(ordinal as usize + allocator as usize, LEN);
        let here = Memory::holding(Allocator::Plain, &vec![0; LEN]);
        push_new_context(ordinal);
        let [from, to] = [&bytes, &vec![0; LEN]].map(|bytes| Memory::holding(allocator, bytes));
        let mut other = null_mut();
        cu!(cuCtxPopCurrent_v2(&mut other));
        let spans = [&from, &here, &to].map(Memory::span);
        while_freeing(Memory::new(Allocator::Plain, 8), gate(&*device, stream), || {
            copy(&*device, spans[0], spans[1]);
            copy(&*device, spans[1], spans[2]);
        });
        cu!(cuCtxPushCurrent_v2(other));
        assert!(to.read() == bytes, "{allocator:?} on GPU {ordinal}");
        drop((from, to));
        cu!(cuCtxPopCurrent_v2(&mut other));
    }
}

fn a_copy_does_not_wait_for_the_work_before_a_gate() {
    let (device, stream) = (start(), new_stream());
    let [from, to] = [7, 0].map(|value| Memory::holding(Allocator::Plain, &[value; 64]));
    drop(gate(&*device, stream));
    let (busy, mut gate) = (Busy::new(stream), gate(&*device, stream));
    (0..64).for_each(|at| copy(&*device, from.buffer(at, 1).span, to.buffer(at, 1).span));
    assert!(gate.poll().is_pending());
    drop((busy, gate));
    assert_eq!(to.read(), [7; 64]);
}

fn a_copy_before_the_stream_arrives_does_not_block_while_the_application_frees_memory() {
    let (device, stream) = (start(), new_stream());
    let [from, to] = [7, 0].map(|value| Memory::holding(Allocator::Private, &[value; 64]));
    let (unused, piece) =
        (Memory::new(Allocator::Plain, 8), Piece { from: from.span(), to: to.span() });
    drop(gate(&*device, stream));
    let busy = Busy::new(stream);
    while_freeing(unused, gate(&*device, stream), || {
        device.settle(piece.from).unwrap().into_iter().for_each(finish);
        let copying = unsafe { device.copy(&[piece]) }.unwrap();
        drop(busy);
        finish(copying);
    });
    assert_eq!(to.read(), [7; 64]);
}

fn gates_are_made_while_another_thread_frees_memory() {
    let (device, stream) = (start(), new_stream());
    drop(gate(&*device, stream));
    let end = Instant::now() + Duration::from_secs(1);
    let freeing = std::thread::spawn(move || {
        start();
        while Instant::now() < end {
            drop(Memory::new(Allocator::Plain, 8));
        }
    });
    while !freeing.is_finished() {
        arrive(&mut *gate(&*device, stream));
    }
    freeing.join().unwrap();
    cu!(cuStreamSynchronize(stream));
}

fn a_first_gate_has_a_kernel_after_long_work_and_beside_another_contexts_gate() {
    let device = start();
    let _elsewhere = gate(&*device, new_stream());
    push_new_context(0);
    let [from, to] = [7, 0].map(|value| Memory::holding(Allocator::Plain, &[value; 64]));
    let (unused, stream) = (Memory::new(Allocator::Plain, 8), new_stream());
    let busy = Busy::new(stream);
    std::thread::spawn(move || {
        std::thread::sleep(Duration::from_millis(1200));
        drop(busy);
    });
    let spans = [from.span(), to.span()];
    while_freeing(unused, gate(&*device, stream), || copy(&*device, spans[0], spans[1]));
    assert_eq!(to.read(), [7; 64]);
}

fn gates_in_a_row_on_the_only_hardware_queue_open_in_turn() {
    let (device, stream) = (start_with_one_queue(), new_stream());
    let [from, to] = [(); 2].map(|()| Memory::holding(Allocator::Plain, &[0; 64]));
    let fill_and_gate = |value| {
        cu!(cuMemsetD8Async(from.address, value, 64, stream));
        gate(&*device, stream)
    };
    let gates: Vec<_> = (0..64).map(fill_and_gate).collect();
    for (at, mut gate) in gates.into_iter().enumerate() {
        arrive(&mut *gate);
        copy(&*device, from.buffer(at, 1).span, to.buffer(at, 1).span);
    }
    cu!(cuStreamSynchronize(stream));
    assert_eq!(to.read(), Vec::from_iter(0..64));
}

fn more_gates_than_a_queue_holds_can_be_queued_while_the_first_are_served() {
    const COUNT: usize = 600;
    let (device, stream) = (start(), new_stream());
    let [from, to] = [(); 2].map(|()| Memory::holding(Allocator::Plain, &[0; COUNT]));
    let (sender, gates) = std::sync::mpsc::channel::<Box<dyn Pending>>();
    let (copier, source, target) = (device.clone(), from.span(), to.span());
    let worker = std::thread::spawn(move || {
        std::thread::sleep(Duration::from_millis(200));
        for (at, mut gate) in gates.into_iter().enumerate() {
            arrive(&mut *gate);
            copy(&*copier, source.take(1), target.skip(at).take(1));
        }
    });
    for value in 0..COUNT {
        cu!(cuMemsetD8Async(from.address, value as u8, 1, stream));
        sender.send(gate(&*device, stream)).unwrap();
    }
    drop(sender);
    cu!(cuStreamSynchronize(stream));
    worker.join().unwrap();
    assert!(to.read() == Vec::from_iter((0..COUNT).map(|value| value as u8)));
}

/// The gate's transfer may be with a rank that is waiting for the reduction.
fn a_reduction_that_was_accepted_passes_a_later_gate() {
    let (device, stream, bytes) = (start(), new_stream(), pattern(1, 4096));
    drop(gate(&*device, stream));
    let from = Memory::holding(Allocator::Plain, &bytes);
    let to = Memory::new(Allocator::Plain, bytes.len());
    let mut reducer =
        eventually("its kernel is loaded", || Reducer::new(to.span(), Formula::COPY).ok());
    let [source, target] =
        [&from, &to].map(|it| reducer.map(&SharedBuffer::describe(it.span()).unwrap()).unwrap());
    reducer.add(&[source], &[target], bytes.len()).unwrap();
    let shut = gate(&*device, stream);
    finish(unsafe { reducer.launch() });
    drop(shut);
    assert!(to.read() == bytes);
}
