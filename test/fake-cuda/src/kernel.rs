//! UCR's own kernels, known by name and done on the processor. No other kernel runs.
//!
//! They follow `transports/cuda/src/copy_kernel.ptx`, and abort where it would fault.

use crate::address_space::Span;
use crate::device::{MULTIPROCESSORS, THREADS_EACH};
use crate::driver::{Handle, driver};
use crate::engine::{self, DELAY, Work};
use crate::reduce::{self, Formula};
use crate::status::{Error, In, Out, require, undefined};
use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicU32, Ordering};

const COPY_LIST: Handle = 1;
const SERVE: Handle = 2;
/// A reduction's handle is its module's, with its formula's number from this bit on.
const FORMULA_SHIFT: u32 = 48;

/// From, to and length.
type Move = [usize; 3];

#[repr(C)]
struct Mailbox {
    /// Moves posted, and gates opened.
    counts: [AtomicU32; 32],
    done: [AtomicU32; 32],
    left: [AtomicU32; 32],
    ring: [Move; 256],
}

/// The `size` bytes at `address`, as a kernel of `context` reaches them.
fn reach(context: Handle, address: usize, size: usize) -> Vec<Span> {
    let driver = driver().unwrap();
    let departing = driver.departing.find(address).is_some();
    let space = if departing { &driver.departing } else { &driver.space };
    let reached =
        space.find(address).is_some_and(|region| driver.contexts.reaches(context, region));
    let spans = space.resolve(address, size).ok().filter(|_| reached);
    spans.unwrap_or_else(|| undefined("a kernel touched memory that it cannot reach"))
}

fn make(context: Handle, [from, to, size]: Move) {
    crate::copy::between(&reach(context, to, size), &reach(context, from, size));
}

/// Makes the moves that have been posted. Returns whether the gate is open, with none left.
fn serve(context: Handle, mailbox: usize, gate: u32) -> bool {
    let mailbox = mailbox as *const Mailbox;
    // SAFETY: the launch passed a mailbox, which the host changes only as the kernel expects.
    let [counts, done, left] = unsafe { [&(*mailbox).counts, &(*mailbox).done, &(*mailbox).left] };
    let set = |blocks: &[AtomicU32], value| {
        blocks.iter().for_each(|block| block.store(value, Ordering::Release))
    };
    let open = counts[1].load(Ordering::Acquire).wrapping_sub(gate) as i32 >= 0;
    let mut count = done[0].load(Ordering::Relaxed);
    while count != counts[0].load(Ordering::Acquire) {
        // SAFETY: as above.
        make(context, unsafe { (*mailbox).ring[count as usize % 256] });
        count = count.wrapping_add(1);
        set(done, count);
    }
    if open {
        set(left, gate);
    }
    open
}

export! {
    fn cuLinkCreate_v2(_count: u32, _options: usize, _values: usize, link: Out<Handle>) {
        link.set(driver()?.contexts.current()?)
    }
    fn cuLinkAddData_v2(
        _link: Handle, _kind: u32, _source: usize, _len: usize, _name: usize, _count: u32,
        _options: usize, _values: usize,
    ) {
        Ok(())
    }
    fn cuLinkComplete(_link: Handle, code: Out<usize>, len: Out<usize>) {
        code.set(c"".as_ptr() as usize)?;
        len.set(1)
    }
    fn cuLinkDestroy(_link: Handle) {
        Ok(())
    }
    fn cuModuleUnload(module: Handle) {
        drop(engine::finish_context(driver()?, module));
        Ok(())
    }
    fn cuModuleLoadData(module: Out<Handle>, _image: usize) {
        let driver = driver()?;
        let context = driver.contexts.current()?;
        drop(engine::finish_holding(driver, context));
        module.set(context)
    }
    fn cuModuleGetFunction(function: Out<Handle>, module: Handle, name: *const c_char) {
        // SAFETY: the caller passes a C string.
        match unsafe { CStr::from_ptr(name) }.to_bytes() {
            b"ucr_copy_list" => function.set(module + COPY_LIST),
            b"ucr_serve" => function.set(module + SERVE),
            name => function.set(module + (Formula::number(name).ok_or(Error::NotFound)? << FORMULA_SHIFT)),
        }
    }
    fn cuLaunchKernel(
        function: Handle, columns: u32, rows: u32, _layers: u32, threads: u32, _y: u32, _z: u32,
        _shared: u32, stream: Handle, arguments: In<In<usize>>, _extra: usize,
    ) {
        let mut driver = engine::entered()?;
        let context = driver.streams.context(&driver.contexts, stream)?;
        let argument = &arguments.items(1)?[0];
        let work = if function == context + COPY_LIST {
            let list = argument.items(3 * rows as usize)?.as_chunks().0.to_vec();
            Work::Device(Box::new(move || list.into_iter().rev().for_each(|next| make(context, next))))
        } else if let Some(formula) = Formula::numbered(function >> FORMULA_SHIFT) {
            require(function % (1 << FORMULA_SHIFT) == context, Error::InvalidHandle)?;
            let task = argument.items(reduce::TASK_WORDS)?.to_vec();
            Work::Device(Box::new(move || formula.run(&task, |address, size| reach(context, address, size))))
        } else {
            require(function == context + SERVE, Error::InvalidHandle)?;
            if columns > MULTIPROCESSORS * (THREADS_EACH / threads) {
                undefined("blocks that wait for each other do not fit on the GPU together");
            }
            let (mailbox, gate) = (argument.items(2)?[0], argument.items(2)?[1] as u32);
            Work::Host(Box::new(move || {
                while !serve(context, mailbox, gate) {
                    std::thread::sleep(*DELAY);
                }
            }))
        };
        driver.enqueue(stream, *DELAY, work).map(drop)
    }
}
