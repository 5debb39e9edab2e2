//! Recognising, settling and copying GPU memory.

use std::collections::HashSet;
use std::ptr::null_mut;
use std::thread::sleep;
use std::time::Duration;

use cudarc::driver::sys;
use ucs::{ErrorKind, MemoryKind, Span};
use uct::Piece;

use crate::application::*;
use crate::{eventually, for_a_while};

crate::cases! {
    host_memory_is_located_without_starting_the_driver,
    every_allocator_is_recognised_up_to_its_end_and_until_it_is_freed,
    many_pieces_of_any_alignment_are_copied_exactly,
    a_pool_on_another_gpu_is_copied_without_access_to_it,
    a_chunk_is_copied_on_the_gpu_that_it_is_mapped_for,
    a_thread_with_no_context_copies_and_still_has_none,
    a_fill_that_has_returned_is_seen_on_first_use_and_on_reuse,
    only_a_context_that_has_not_been_idle_follows_its_default_stream,
    a_context_prepared_at_start_up_never_follows_its_default_stream,
    a_context_prepared_at_start_up_shows_all_its_streams_beside_graphs,
    a_default_stream_that_moves_is_waited_for_afresh,
    a_short_idle_time_between_long_kernels_is_used,
    many_releases_beside_graphs_leave_all_streams_in_sight,
    a_copy_passes_a_blocking_call_that_has_met_a_kernel,
    a_copy_on_a_full_gpu_waits_for_such_a_call,
    a_context_may_end_straight_after_its_first_transfer,
    a_graph_capture_survives_transfers_beside_it,
    staging_and_copies_survive_a_reset,
    pinned_staging_is_bounded_and_used_again,
    a_dropped_allocation_outlasts_the_streams_and_then_serves_again,
    a_fill_of_allocated_memory_is_over_when_it_returns,
    a_gpu_whose_context_is_gone_refuses_to_allocate,
    copies_of_memory_that_kernels_wait_for_are_exact,
    running_out_of_memory_says_so,
    an_adapter_can_tell_allocations_apart_and_flush_its_writes,
}

fn host_memory_is_located_without_starting_the_driver() {
    let device = device();
    let (small, large, on_stack) = (vec![0u8; 8], vec![0u8; 8 << 20], [0u8; 8]);
    let check = || {
        for bytes in [&small[..], &large[..], &on_stack[..]] {
            assert_eq!(device.locate(bytes.into()), Ok(MemoryKind::Host));
        }
    };
    check();
    ucr_cuda::prepare_current_context();
    assert_eq!(unsafe { sys::cuDeviceGetCount(&mut 0) }, sys::CUresult::CUDA_ERROR_NOT_INITIALIZED);
    start();
    check();
    assert_eq!(device.locate(Memory::new(Allocator::Plain, 8).span()), Ok(MemoryKind::Cuda));
}

fn every_allocator_is_recognised_up_to_its_end_and_until_it_is_freed() {
    let device = start();
    for allocator in Allocator::ALL {
        let memory = Memory::new(allocator, 3 * CHUNK);
        let (whole, tail) = (memory.buffer(0, memory.len), memory.span().skip(5));
        assert_eq!(device.locate(whole.span), Ok(whole.kind));
        assert_eq!(device.locate(tail), Ok(whole.kind));
        let error = device.locate(Span { len: tail.len + 1, ..tail }).unwrap_err();
        assert!(error.to_string().contains("past the end"), "{allocator:?}: {error}");
        drop(memory);
        for span in [tail, tail.take(8)] {
            let error = device.locate(span).unwrap_err();
            assert!(error.to_string().contains("freed"), "{allocator:?}: {error}");
        }
    }
}

/// With one GPU it is a pool in another context.
fn a_pool_on_another_gpu_is_copied_without_access_to_it() {
    let (device, bytes, mut count) = (start(), pattern(1, 3 * CHUNK), 0);
    let from = Memory::holding(Allocator::Pool, &bytes);
    cu!(cuCtxSynchronize());
    cu!(cuDeviceGetCount(&mut count));
    push_new_context(count - 1);
    let to = Memory::new(Allocator::Plain, bytes.len());
    copy(&*device, from.span(), to.span());
    assert!(to.read() == bytes);
    std::mem::forget(from);
}

fn many_pieces_of_any_alignment_are_copied_exactly() {
    const LEN: usize = 3 * CHUNK;
    let (device, bytes) = (start(), pattern(1, LEN));
    for allocator in Allocator::ALL {
        let (from, to) =
            (Memory::holding(allocator, &bytes), Memory::holding(allocator, &vec![0; LEN]));
        let (mut pieces, mut expected, mut at) = (Vec::new(), vec![0; LEN], 0usize);
        for len in (1..300).chain([4096, 16_385, 100_003, 1 << 20, (1 << 20) + 1, CHUNK]) {
            at = (at + 1).next_multiple_of([1, 4, 16][len % 3]);
            let source = if len % 2 == 0 { at } else { len };
            pieces.push(Piece { from: from.buffer(source, len).span, to: to.buffer(at, len).span });
            expected[at..][..len].copy_from_slice(&bytes[source..][..len]);
            at += len;
        }
        finish(unsafe { device.copy(&pieces) }.unwrap());
        assert!(to.read() == expected, "{allocator:?}");
    }
}

fn a_thread_with_no_context_copies_and_still_has_none() {
    let (device, bytes) = (start(), pattern(2, 1000));
    for allocator in Allocator::ALL {
        let memory = Memory::holding(allocator, &bytes);
        let (device, span) = (device.clone(), memory.span());
        let reader = std::thread::spawn(move || {
            device.settle(span).unwrap().into_iter().for_each(finish);
            let staging = device.staging(span).unwrap();
            copy(&*device, span, staging.span().take(span.len));
            assert!(current().is_null());
            contents(staging.span().take(span.len))
        });
        assert!(reader.join().unwrap() == bytes, "{allocator:?}");
    }
}

fn a_fill_that_has_returned_is_seen_on_first_use_and_on_reuse() {
    let device = start();
    for allocator in Allocator::ALL {
        let memory = Memory::new(allocator, 16 * CHUNK);
        let (tail, staging) =
            (memory.span().skip(memory.len - 64), device.staging(memory.span()).unwrap());
        for value in 1..5 {
            cu!(cuMemsetD8_v2(memory.address, value, memory.len));
            device.settle(tail).unwrap().into_iter().for_each(finish);
            copy(&*device, tail, staging.span().take(64));
            assert_eq!(contents(staging.span().take(64)), [value; 64], "{allocator:?}");
        }
    }
}

fn only_a_context_that_has_not_been_idle_follows_its_default_stream() {
    let device = start();
    let memories = Allocator::ALL.map(|allocator| Memory::new(allocator, 100));
    let busy = Busy::new(DEFAULT_STREAM);
    let mut first = device.settle(memories[0].span()).unwrap().expect("there may be a fill");
    for_a_while("it waits", || first.poll().is_pending());
    drop(busy);
    finish(first);
    prepare(&*device);
    let _busy = Busy::new(DEFAULT_STREAM);
    assert!(memories.iter().all(|memory| device.settle(memory.span()).unwrap().is_none()));
}

/// Once there is a graph the flag could not be set, and a fill behind a long kernel would be missed.
fn a_context_prepared_at_start_up_never_follows_its_default_stream() {
    let (device, mut flags) = (start(), 0);
    ucr_cuda::prepare_current_context();
    cu!(cuCtxGetFlags(&mut flags));
    assert_ne!(flags & 0x80, 0, "fills are not synchronous");
    cu!(cuGraphCreate(&mut null_mut(), 0));
    let memories = Allocator::ALL.map(|allocator| Memory::new(allocator, 100));
    let _busy = Busy::new(DEFAULT_STREAM);
    assert!(memories.iter().all(|memory| device.settle(memory.span()).unwrap().is_none()));
}

fn a_context_prepared_at_start_up_shows_all_its_streams_beside_graphs() {
    let (device, stream, other) = (start(), new_stream(), new_stream());
    let memory = Memory::new(Allocator::Plain, 16);
    ucr_cuda::prepare_current_context();
    cu!(cuGraphCreate(&mut null_mut(), 0));
    let _busy = Busy::new(stream);
    device.settle(memory.span()).unwrap();
    sleep(Duration::from_millis(1500));
    // This would not return while loading UCR's kernels waits for the other stream.
    cu!(cuMemcpyDtoDAsync_v2(memory.address, memory.address + 8, 8, other));
}

fn a_default_stream_that_moves_is_waited_for_afresh() {
    let device = start();
    let memories = [(); 2].map(|()| Memory::new(Allocator::Plain, 8));
    let _side = Busy::new(new_stream());
    let [(earlier, first), (later, mut second)] = memories
        .each_ref()
        .map(|it| (Busy::new(DEFAULT_STREAM), device.settle(it.span()).unwrap().unwrap()));
    sleep(Duration::from_secs(2));
    drop(earlier);
    finish(first);
    sleep(Duration::from_millis(1100));
    assert!(second.poll().is_pending());
    drop(later);
    finish(second);
}

fn a_short_idle_time_between_long_kernels_is_used() {
    let (device, stream, memory) = (start(), new_stream(), Memory::new(Allocator::Plain, 8));
    prepare(&*device);
    let (allocation, mut busy) = (device.allocate(MemoryKind::Cuda, 8).unwrap(), Busy::new(stream));
    let span = allocation.span();
    drop(allocation);
    eventually("it is freed", || {
        sleep(Duration::from_millis(1200));
        busy.end();
        for _ in 0..20 {
            device.settle(memory.span()).unwrap();
            sleep(Duration::from_millis(5));
        }
        busy = Busy::new(stream);
        device.locate(span).err()
    });
}

fn many_releases_beside_graphs_leave_all_streams_in_sight() {
    let (device, stream, other) = (start(), new_stream(), new_stream());
    let memory = Memory::new(Allocator::Plain, 16);
    prepare(&*device);
    device.settle(memory.span()).unwrap();
    cu!(cuGraphCreate(&mut null_mut(), 0));
    let mut all = Vec::from_iter((0..60).map(|_| device.allocate(MemoryKind::Cuda, 8).unwrap()));
    let (kept, last) = (all.pop(), all[58].span());
    drop(all);
    eventually("they are freed", || device.locate(last).err());
    let _busy = Busy::new(stream);
    drop(kept);
    sleep(Duration::from_millis(1500));
    // This would not return while a blocking call waits for the other stream.
    cu!(cuMemcpyDtoDAsync_v2(memory.address, memory.address + 8, 8, other));
}

fn a_context_may_end_straight_after_its_first_transfer() {
    let device = start();
    for round in 0..12 {
        push_new_context(0);
        let [from, to] = [7, 0].map(|value| Memory::holding(Allocator::Plain, &[value; 64]));
        device.settle(from.span()).unwrap().into_iter().for_each(finish);
        copy(&*device, from.span(), to.span());
        assert_eq!(to.read(), [7; 64]);
        std::mem::forget((from, to));
        sleep(Duration::from_micros(50 << round));
        cu!(cuCtxDestroy_v2(current()));
    }
}

/// With a graph and none of UCR's modules, the context's other streams cannot be seen.
fn a_copy_passes_a_blocking_call_that_has_met_a_kernel() {
    let (device, stream) = (start(), new_stream());
    let [from, to] = [7, 0].map(|value| Memory::holding(Allocator::Plain, &[value; 64]));
    cu!(cuGraphCreate(&mut null_mut(), 0));
    let busy = Busy::new(stream);
    device.settle(from.span()).unwrap().into_iter().for_each(finish);
    // The calls are overdue by then, however late their thread has started.
    sleep(Duration::from_millis(1200));
    copy(&*device, from.span(), to.span());
    drop(busy);
    assert_eq!(to.read(), [7; 64]);
}

fn a_copy_on_a_full_gpu_waits_for_such_a_call() {
    let (device, stream) = (start(), new_stream());
    stand_in("a real GPU's memory is shared with the other cases");
    let [from, to] = [7, 0].map(|value| Memory::holding(Allocator::Plain, &[value; 64]));
    cu!(cuGraphCreate(&mut null_mut(), 0));
    for bits in (20..36).rev() {
        while unsafe { sys::cuMemAlloc_v2(&mut 0, 1 << bits) } as u32 == 0 {}
    }
    let busy = Busy::new(stream);
    device.settle(from.span()).unwrap().into_iter().for_each(finish);
    sleep(Duration::from_millis(1600));
    let mut work = unsafe { device.copy(&[Piece { from: from.span(), to: to.span() }]) }.unwrap();
    for_a_while("it waits", || work.poll().is_pending());
    drop(busy);
    finish(work);
    assert_eq!(to.read(), [7; 64]);
}

fn a_graph_capture_survives_transfers_beside_it() {
    let (device, bytes) = (start(), pattern(3, 1000));
    for flags in [0, 1] {
        push_new_context(0);
        let (memory, mut stream) = (Memory::holding(Allocator::Plain, &bytes), null_mut());
        cu!(cuStreamCreate(&mut stream, flags));
        cu!(cuStreamBeginCapture_v2(
            stream,
            sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL
        ));
        device.settle(memory.span()).unwrap().into_iter().for_each(finish);
        let staging = device.staging(memory.span()).unwrap();
        copy(&*device, memory.span(), staging.span().take(1000));
        cu!(cuStreamEndCapture(stream, &mut null_mut()));
        assert!(contents(staging.span().take(1000)) == bytes);
    }
}

fn staging_and_copies_survive_a_reset() {
    let mut kept = Vec::new();
    for round in 0..3 {
        let (device, bytes) = (start(), pattern(round, 1000));
        let memory = std::mem::ManuallyDrop::new(Memory::holding(Allocator::Plain, &bytes));
        let staging = device.staging(memory.span()).unwrap();
        copy(&*device, memory.span(), staging.span().take(1000));
        let _allocation = device.allocate(MemoryKind::Cuda, 8).unwrap();
        cu!(cuDevicePrimaryCtxReset_v2(0));
        kept.push((staging, bytes));
    }
    assert!(kept.iter().all(|(staging, bytes)| contents(staging.span().take(1000)) == *bytes));
}

fn pinned_staging_is_bounded_and_used_again() {
    let (device, memory, mut pinned) = (start(), Memory::new(Allocator::Plain, 8), HashSet::new());
    let is_pinned = |&it: &*mut u8| unsafe { sys::cuMemHostGetDevicePointer_v2(&mut 0, it.cast(), 0) } as u32 == 0;
    for _ in 0..3 {
        let burst = Vec::from_iter((0..140).map(|_| device.staging(memory.span()).unwrap()));
        pinned.extend(burst.iter().map(|staging| staging.span().address).filter(is_pinned));
    }
    assert_eq!(pinned.len(), 128);
}

fn a_dropped_allocation_outlasts_the_streams_and_then_serves_again() {
    let (device, busy, mut free) = (start(), Busy::new(new_stream()), 0);
    let allocate = |len| device.allocate(MemoryKind::Cuda, len).unwrap().span();
    let first = allocate(CHUNK);
    for_a_while("it is kept", || {
        allocate(CHUNK).address != first.address && device.locate(first).is_ok()
    });
    drop(busy);
    eventually("it is freed", || device.locate(first).err());
    cu!(cuMemGetInfo_v2(&mut free, &mut 0));
    (0..40).for_each(|_| _ = allocate(free / 8));
}

fn a_fill_of_allocated_memory_is_over_when_it_returns() {
    let device = start();
    for kind in [MemoryKind::Cuda, MemoryKind::CudaManaged] {
        let (memory, mut is_set) = (device.allocate(kind, CHUNK).unwrap(), 0u32);
        let mut name = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
        let (mut result, address) = ((&raw mut is_set).cast(), memory.span().address as u64);
        cu!(cuPointerGetAttributes(1, &mut name, &mut result, address));
        assert_eq!(is_set, 1, "{kind}");
    }
}

/// With one GPU, or two that cannot reach each other, it stays mapped for its own.
fn a_chunk_is_copied_on_the_gpu_that_it_is_mapped_for() {
    let (device, bytes, mut reaches) = (start(), pattern(1, 64), 0);
    let memory = Memory::holding(Allocator::Private, &bytes);
    _ = unsafe { sys::cuDeviceCanAccessPeer(&mut reaches, 1, 0) };
    for (ordinal, flags) in [(0, 0), (reaches, 3)] {
        let access: sys::CUmemAccessDesc = unsafe { std::mem::transmute([1, ordinal, flags]) };
        cu!(cuMemSetAccess(memory.address, CHUNK, &access, 1));
    }
    let (staging, mut is_started) = (device.staging(memory.span()).unwrap(), 0);
    copy(&*device, memory.span(), staging.span().take(64));
    cu!(cuDevicePrimaryCtxGetState(reaches, &mut 0, &mut is_started));
    assert_eq!((contents(staging.span().take(64)), is_started), (bytes, 1));
}

fn a_gpu_whose_context_is_gone_refuses_to_allocate() {
    start();
    push_new_context(0);
    let gpu = ucr_cuda::Gpu::current().unwrap();
    cu!(cuCtxDestroy_v2(current()));
    // This one is likely to get the same handle.
    push_new_context(0);
    for error in [gpu.allocate(8).err(), gpu.pin(8).err(), gpu.serve_kernels().err()] {
        assert!(error.unwrap().to_string().contains("destroyed"));
    }
}

fn copies_of_memory_that_kernels_wait_for_are_exact() {
    const LEN: usize = 2 * CHUNK + 9;
    let (device, bytes) = (start(), pattern(4, LEN));
    for allocator in [Allocator::Shareable, Allocator::Plain] {
        let [from, to] = [&bytes, &vec![0; LEN]].map(|bytes| Memory::holding(allocator, bytes));
        let _served = [&from, &to].map(|memory| device.serve_kernels(memory.span()).unwrap());
        for len in [1, 2, 6, 7, 1000, 65_534, LEN - 4] {
            copy(&*device, from.buffer(1, len).span, to.buffer(3, len).span);
            let expected = [&[0; 3], &bytes[1..][..len], &vec![0; LEN - 3 - len]].concat();
            assert!(to.read() == expected, "{len} bytes of {allocator:?}");
        }
    }
}

fn running_out_of_memory_says_so() {
    let error = device().allocate(MemoryKind::Cuda, 1 << 42).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::OutOfResources, "{error}");
    assert!(current().is_null());
}

fn an_adapter_can_tell_allocations_apart_and_flush_its_writes() {
    let device = start();
    let (first, chunks) =
        (Memory::new(Allocator::Plain, CHUNK), Memory::new(Allocator::Private, 2 * CHUNK));
    let (span, id) = (first.span(), device.identify(first.span()).unwrap());
    assert_eq!(device.identify(span.skip(9)), Some(id));
    assert_eq!(device.identify(chunks.span()), None);
    assert_eq!(device.flush_adapter_writes(span), Ok(()));
    // Whether there are dma-bufs depends on the GPU and on the kernel's module.
    if let Err(error) = device.export(span) {
        assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
    }
    drop(first);
    assert_eq!(device.identify(span), None);
    assert_ne!(device.identify(Memory::new(Allocator::Plain, CHUNK).span()), Some(id));
}
