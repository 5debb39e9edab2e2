//! Copies, fills and stream memory operations, which return as early as CUDA allows them to.
//!
//! A pageable source is read before the call returns, after the stream's earlier work if the call
//! is "synchronous". A pageable destination is written before it returns. Otherwise the synchronous
//! calls wait only when pinned memory or `SYNC_MEMOPS` is involved.

use crate::address_space::{AddressSpace, Kind, Region, Span};
use crate::driver::{Driver, Guard, Handle, driver};
use crate::engine::{self, DELAY, Work};
use crate::status::{Error, In, Out, Outcome, require};
use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

/// The synchronous calls are later by this factor, so that other streams overtake them.
const SYNCHRONOUS_LATENESS: u32 = 50;

#[unsafe(export_name = "copying_streams")]
static COPYING_STREAMS: AtomicUsize = AtomicUsize::new(0);

/// The stream of an asynchronous call; none for a synchronous one.
type Order = Option<Handle>;

/// Whether a synchronous call that touches `address` waits for its work.
fn makes_wait(driver: &Driver, address: usize) -> bool {
    let waits = |region: &Region| region.sync_memops || region.kind.is_host();
    driver.contexts.current_syncs_memops() || driver.space.find(address).is_some_and(waits)
}

/// Only a copy that names both contexts reaches a pool on another device without access to it.
fn check_pool_access(address: usize, stream: Handle) -> Outcome {
    let Driver { streams, contexts, space, .. } = &*driver()?;
    let context = streams.context(contexts, stream)?;
    let pool = space.find(address).filter(|region| matches!(region.kind, Kind::Pool));
    require(pool.is_none_or(|pool| contexts.reaches(context, pool)), Error::InvalidValue)
}

fn issue(
    mut driver: Guard,
    order: Order,
    wait: bool,
    work: impl FnOnce() + Send + 'static,
) -> Outcome {
    let delay = *DELAY * if order.is_some() { 1 } else { SYNCHRONOUS_LATENESS };
    let ticket = driver.enqueue(order.unwrap_or(0), delay, Work::Device(Box::new(work)))?;
    if wait {
        drop(engine::finish(driver, ticket));
    }
    Ok(())
}

/// Each span with its offset in the whole range.
fn with_offsets(spans: &[Span]) -> impl Iterator<Item = (usize, &Span)> {
    spans
        .iter()
        .scan(0, |offset, span| Some((std::mem::replace(offset, *offset + span.size), span)))
}

/// Copies the part of `size` bytes at `source`, which belong at `offset`, into each span.
fn scatter(destination: &[Span], offset: usize, source: usize, size: usize) {
    for (span_offset, span) in with_offsets(destination) {
        let (start, end) = (offset.max(span_offset), (offset + size).min(span_offset + span.size));
        if start < end {
            let (from, to) = (source + start - offset, span.address + start - span_offset);
            // SAFETY: both are within spans, which are kept alive or vouched for by the caller.
            unsafe { std::ptr::copy(from as *const u8, to as *mut u8, end - start) };
        }
    }
}

pub fn between(destination: &[Span], source: &[Span]) {
    for (offset, span) in with_offsets(source) {
        scatter(destination, offset, span.address, span.size);
    }
}

fn copy(to: usize, from: usize, size: usize, order: Order) -> Outcome {
    let driver = driver()?;
    let context = driver.streams.context(&driver.contexts, order.unwrap_or(0))?;
    let [first, second] = [to, from].map(|end| driver.space.find(end).map_or(0, |it| it.context));
    let mut driver = engine::admitted(driver, &[context, first, second]);
    if size == 0 {
        return Ok(());
    }
    let (destination, source) =
        (driver.space.resolve(to, size)?, driver.space.resolve(from, size)?);
    let wait = driver.space.is_pageable(to)
        || order.is_none() && (makes_wait(&driver, to) || makes_wait(&driver, from));
    if driver.space.is_pageable(from) && !wait {
        if order.is_none() {
            let earlier = driver.enqueue(0, Duration::ZERO, Work::Marker)?;
            driver = engine::finish(driver, earlier);
        }
        // SAFETY: the caller vouches for its own memory.
        let staged = unsafe { std::slice::from_raw_parts(from as *const u8, size) }.to_vec();
        return issue(driver, order, false, move || {
            scatter(&destination, 0, staged.as_ptr() as usize, size)
        });
    }
    issue(driver, order, wait, move || between(&destination, &source))
}

/// A copy whose name says which of its ends are device memory.
fn directed(to: usize, from: usize, size: usize, order: Order, on_device: &[usize]) -> Outcome {
    for &address in on_device {
        let driver = driver()?;
        driver.streams.key(&driver.contexts, order.unwrap_or(0))?;
        require(size == 0 || driver.space.find(address).is_some(), Error::InvalidValue)?;
    }
    copy(to, from, size, order)
}

fn batch(
    to: In<usize>,
    from: In<usize>,
    sizes: In<usize>,
    count: usize,
    stream: Handle,
) -> Outcome {
    require(stream > 1 && count > 0, Error::InvalidValue)?;
    let (to, from, sizes) = (to.items(count)?, from.items(count)?, sizes.items(count)?);
    // A batch has no order within it, so run it in the one least expected.
    (0..count).rev().try_for_each(|index| copy(to[index], from[index], sizes[index], Some(stream)))
}

/// One end of a `CUDA_MEMCPY2D`.
#[repr(C)]
struct Plane {
    x: usize,
    y: usize,
    memory_type: u32,
    host: usize,
    device: usize,
    array: Handle,
    pitch: usize,
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
struct Rows {
    from: Plane,
    to: Plane,
    width: usize,
    height: usize,
}

impl Plane {
    fn row(&self, index: usize) -> usize {
        const HOST: u32 = 1;
        let start = if self.memory_type == HOST { self.host } else { self.device };
        start + (self.y + index) * self.pitch + self.x
    }
}

fn fill<T: Copy + Send + 'static>(address: usize, value: T, count: usize, order: Order) -> Outcome {
    let driver = driver()?;
    driver.streams.key(&driver.contexts, order.unwrap_or(0))?;
    require(address.is_multiple_of(size_of::<T>()), Error::InvalidValue)?;
    let spans = driver.space.resolve_on_device(address, count * size_of::<T>())?;
    let wait = order.is_none() && makes_wait(&driver, address);
    issue(driver, order, wait, move || {
        let block = [value; 1024];
        for offset in (0..count * size_of::<T>()).step_by(size_of_val(&block)) {
            scatter(&spans, offset, block.as_ptr() as usize, size_of_val(&block));
        }
    })
}

/// The aligned word that a stream memory operation names.
struct Word(Span);

impl Word {
    fn new(space: &AddressSpace, address: usize, size: usize) -> Outcome<Self> {
        require(address.is_multiple_of(size), Error::InvalidValue)?;
        Ok(Self(space.resolve_on_device(address, size)?.remove(0)))
    }

    fn load(&self) -> u64 {
        // SAFETY: the word is aligned, and alive as long as its span.
        unsafe {
            match self.0.size {
                4 => AtomicU32::from_ptr(self.0.address as _).load(Ordering::Acquire).into(),
                _ => AtomicU64::from_ptr(self.0.address as _).load(Ordering::Acquire),
            }
        }
    }

    fn store(&self, value: u64) {
        // SAFETY: as in `load`.
        unsafe {
            match self.0.size {
                4 => {
                    AtomicU32::from_ptr(self.0.address as _).store(value as u32, Ordering::Release)
                }
                _ => AtomicU64::from_ptr(self.0.address as _).store(value, Ordering::Release),
            }
        }
    }
}

fn write_value(stream: Handle, address: usize, size: usize, value: u64) -> Outcome {
    let driver = driver()?;
    let word = Word::new(&driver.space, address, size)?;
    issue(driver, Some(stream), false, move || word.store(value))
}

fn wait_value(stream: Handle, address: usize, size: usize, value: u64, flags: u32) -> Outcome {
    let mut driver = driver()?;
    let word = Word::new(&driver.space, address, size)?;
    let unused_bits = 64 - 8 * size;
    let condition = move || match flags & 3 {
        0 => (word.load().wrapping_sub(value) << unused_bits) as i64 >= 0,
        1 => word.load() == value,
        2 => word.load() & value != 0,
        _ => !(word.load() | value) << unused_bits != 0,
    };
    driver.enqueue(stream, *DELAY, Work::Until(Box::new(condition))).map(drop)
}

export! {
    fn cuMemcpy(to: usize, from: usize, size: usize) {
        copy(to, from, size, None)
    }
    fn cuMemcpyAsync(to: usize, from: usize, size: usize, stream: Handle) {
        copy(to, from, size, Some(stream))
    }
    fn cuMemcpy2DAsync_v2(rows: In<Rows>, stream: Handle) {
        let Rows { from, to, width, height } = &rows.items(1)?[0];
        require(*width <= from.pitch.min(to.pitch) && from.array | to.array == 0, Error::InvalidValue)?;
        (0..*height).try_for_each(|row| copy(to.row(row), from.row(row), *width, Some(stream)))
    }
    fn cuMemcpyHtoD_v2(to: usize, from: usize, size: usize) {
        directed(to, from, size, None, &[to])
    }
    fn cuMemcpyHtoDAsync_v2(to: usize, from: usize, size: usize, stream: Handle) {
        directed(to, from, size, Some(stream), &[to])
    }
    fn cuMemcpyDtoH_v2(to: usize, from: usize, size: usize) {
        directed(to, from, size, None, &[from])
    }
    fn cuMemcpyDtoHAsync_v2(to: usize, from: usize, size: usize, stream: Handle) {
        directed(to, from, size, Some(stream), &[from])
    }
    fn cuMemcpyDtoD_v2(to: usize, from: usize, size: usize) {
        directed(to, from, size, None, &[to, from])
    }
    fn cuMemcpyDtoDAsync_v2(to: usize, from: usize, size: usize, stream: Handle) {
        static SEEN: Mutex<BTreeSet<Handle>> = Mutex::new(BTreeSet::new());
        COPYING_STREAMS.fetch_add(SEEN.lock().unwrap().insert(stream).into(), Ordering::Relaxed);
        [to, from].into_iter().try_for_each(|end| check_pool_access(end, stream))?;
        directed(to, from, size, Some(stream), &[to, from])
    }
    fn cuMemcpyPeerAsync(
        to: usize,
        _to_context: Handle,
        from: usize,
        _from_context: Handle,
        size: usize,
        stream: Handle,
    ) {
        directed(to, from, size, Some(stream), &[to, from])
    }
    fn cuMemcpyBatchAsync(
        to: In<usize>,
        from: In<usize>,
        sizes: In<usize>,
        count: usize,
        _attributes: usize,
        _indices: usize,
        _attribute_count: usize,
        failed: Out<usize>,
        stream: Handle,
    ) {
        failed.set_if_wanted(usize::MAX)?;
        batch(to, from, sizes, count, stream)
    }
    fn cuMemcpyBatchAsync_v2(
        to: In<usize>,
        from: In<usize>,
        sizes: In<usize>,
        count: usize,
        _attributes: usize,
        _indices: usize,
        _attribute_count: usize,
        stream: Handle,
    ) {
        batch(to, from, sizes, count, stream)
    }

    fn cuMemsetD8_v2(address: usize, value: u8, count: usize) {
        fill(address, value, count, None)
    }
    fn cuMemsetD8Async(address: usize, value: u8, count: usize, stream: Handle) {
        fill(address, value, count, Some(stream))
    }
    fn cuMemsetD32_v2(address: usize, value: u32, count: usize) {
        fill(address, value, count, None)
    }
    fn cuMemsetD32Async(address: usize, value: u32, count: usize, stream: Handle) {
        fill(address, value, count, Some(stream))
    }

    fn cuStreamWriteValue32_v2(stream: Handle, address: usize, value: u32, _flags: u32) {
        write_value(stream, address, 4, value.into())
    }
    fn cuStreamWriteValue64_v2(stream: Handle, address: usize, value: u64, _flags: u32) {
        write_value(stream, address, 8, value)
    }
    fn cuStreamWaitValue32_v2(stream: Handle, address: usize, value: u32, flags: u32) {
        wait_value(stream, address, 4, value.into(), flags)
    }
    fn cuStreamWaitValue64_v2(stream: Handle, address: usize, value: u64, flags: u32) {
        wait_value(stream, address, 8, value, flags)
    }
}
