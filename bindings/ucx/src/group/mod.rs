//! Groups and windows, as `include/ucr_group.h` declares and describes them.

mod communicator;

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int, c_uint};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{ptr, slice};

use ucg::{DeviceWindow, Group, Window};
use ucs::{MemoryKind, Result, error, log};

use crate::abi::{Out, Pointer, Text};
use crate::context::Context;
use crate::status::boundary;

/// `ucr_result_t`.
type Code = c_uint;
type AllGather = unsafe extern "C" fn(*const u8, *mut u8, usize, Pointer) -> c_int;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs the body of a C function, and keeps the message of its failure.
fn call(body: impl FnOnce() -> Result<()>) -> Code {
    let Err(error) = catch_unwind(AssertUnwindSafe(body)).map_err(ucs::Error::from_panic).flatten()
    else {
        return 0;
    };
    log!(Info, "{error}");
    let message = CString::new(error.to_string().replace('\0', " ")).unwrap_or_default();
    let _ = LAST_ERROR.try_with(|last| last.replace(message));
    ucg::result_code(error.kind())
}

fn given<T>(argument: Option<T>) -> Result<T> {
    argument.ok_or_else(|| error!(InvalidInput, "an argument is NULL"))
}

/// As [`call`], for a body that gives a value.
fn answer<T>(out: Option<Out<T>>, body: impl FnOnce() -> Result<T>) -> Code {
    call(|| {
        given(out)?.write(body()?);
        Ok(())
    })
}

/// As [`call`], for a body that makes an object. The handle is null if it fails.
fn create<T>(out: Option<Out<Option<Box<T>>>>, body: impl FnOnce() -> Result<T>) -> Code {
    call(|| {
        let handle = given(out)?.write(None);
        body().map(|made| *handle = Some(Box::new(made)))
    })
}

/// As [`create`], for a collective call, which fails on every rank if one has no place for the handle.
fn create_in<T>(
    group: Option<&Group>,
    out: Option<Out<Option<Box<T>>>>,
    body: impl FnOnce(&Group) -> Result<T>,
) -> Code {
    match (group, given(out)) {
        (Some(group), Err(error)) => call(|| Err(group.refuse(error))),
        (_, out) => create(out.ok(), || body(given(group)?)),
    }
}

fn destroy<T>(object: Option<Box<T>>) {
    boundary(|| {
        drop(object);
        Ok(())
    })
}

fn context_or_new(context: Option<&Context>) -> Result<ucp::Context> {
    context.map_or_else(ucp::Context::new, |context| Ok(context.inner.clone()))
}

#[unsafe(no_mangle)]
extern "C" fn ucr_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucr_group_create_threads(
    context: Option<&Context>,
    size: c_int,
    ranks: *mut Box<Group>,
) -> Code {
    call(|| {
        let ranks = given(ptr::NonNull::new(ranks))?;
        for (rank, group) in
            Group::threads(&context_or_new(context)?, size as usize)?.into_iter().enumerate()
        {
            // SAFETY: the caller has room for `size` handles.
            unsafe { ranks.add(rank).write(Box::new(group)) };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucr_group_create_at(
    context: Option<&Context>,
    rank: c_int,
    size: c_int,
    address: Text,
    secret: Text,
    group: Option<Out<Option<Box<Group>>>>,
) -> Code {
    create(group, || {
        let (address, secret) = (given(address.get())?, given(secret.bytes())?);
        Group::meet(&context_or_new(context)?, rank as usize, size as usize, &address, &secret)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucr_group_create_from_launcher(
    context: Option<&Context>,
    address: Text,
    secret: Text,
    group: Option<Out<Option<Box<Group>>>>,
) -> Code {
    create(group, || {
        Group::from_launcher(
            &context_or_new(context)?,
            &given(address.get())?,
            &given(secret.bytes())?,
        )
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucr_group_create_from_all_gather(
    context: Option<&Context>,
    rank: c_int,
    size: c_int,
    all_gather: Option<AllGather>,
    argument: Pointer,
    group: Option<Out<Option<Box<Group>>>>,
) -> Code {
    call(|| {
        let handle = given(group).map(|out| out.write(None));
        let all_gather = given(all_gather)?;
        // SAFETY: the caller's function keeps to the sizes that it is given.
        let gather = |own: &[u8], all: &mut [u8]| match unsafe {
            all_gather(own.as_ptr(), all.as_mut_ptr(), own.len(), argument)
        } {
            0 => Ok(()),
            status => Err(error!(Io, "the caller's all-gather returned {status}")),
        };
        match handle.and_then(|handle| Ok((handle, context_or_new(context)?))) {
            Ok((handle, context)) => {
                Group::from_all_gather(&context, rank as usize, size as usize, gather)
                    .map(|made| *handle = Some(Box::new(made)))
            }
            Err(error) => Group::decline(&error, size as usize, gather).and(Err(error)),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucr_group_destroy(group: Option<Box<Group>>) {
    destroy(group);
}

#[unsafe(no_mangle)]
extern "C" fn ucr_group_rank(group: Option<&Group>) -> c_int {
    group.map_or(-1, |group| group.rank() as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn ucr_group_size(group: Option<&Group>) -> c_int {
    group.map_or(-1, |group| group.size() as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn ucr_group_barrier(group: Option<&Group>) -> Code {
    call(|| given(group)?.barrier())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucr_group_all_gather(
    group: Option<&Group>,
    own: *const u8,
    size: usize,
    all: *mut u8,
) -> Code {
    call(|| {
        let group = given(group)?;
        if size == 0 {
            return group.all_gather(&[]).map(drop);
        }
        let (own, all) = Group::check_value(size)
            .and_then(|()| given(ptr::NonNull::new(own.cast_mut()).zip(ptr::NonNull::new(all))))
            .map_err(|error| group.refuse(error))?;
        // SAFETY: the caller passes `size` bytes, and room for as many from each rank. They may overlap.
        unsafe {
            let values = group.all_gather(slice::from_raw_parts(own.as_ptr(), size))?.concat();
            all.as_ptr().copy_from(values.as_ptr(), values.len());
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucr_window_create(
    group: Option<&Group>,
    size: usize,
    memory: c_uint,
    window: Option<Out<Option<Box<Window>>>>,
) -> Code {
    // Any other number stands for a kind that is refused, on every rank.
    let kind = MemoryKind::ALL.get(memory as usize).unwrap_or(&MemoryKind::CudaManaged);
    create_in(group, window, |group| group.window(size, *kind))
}

#[unsafe(no_mangle)]
extern "C" fn ucr_window_destroy(window: Option<Box<Window>>) {
    destroy(window);
}

#[unsafe(no_mangle)]
extern "C" fn ucr_window_pointer(
    window: Option<&Window>,
    peer: c_int,
    pointer: Option<Out<*mut u8>>,
) -> Code {
    answer(pointer, || {
        Ok(given(window)?.peer(peer as usize)?.map_or(ptr::null_mut(), |span| span.address))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucr_window_on_device(
    window: Option<&Window>,
    handle: Option<Out<DeviceWindow>>,
) -> Code {
    answer(handle, || given(window)?.on_device())
}
