//! The functions that NCCL calls. Each of its opaque pointers is the address of a Rust object, or for
//! memory a key. The `SAFETY` lines rest on NCCL passing what its interface says.

use std::ffi::{CStr, CString, c_char, c_int};
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::Arc;

use smallvec::SmallVec;
use ucs::slab::Key;
use ucs::{Result, Span, error, log};

use crate::abi::{Logger, MAX_GROUP, Pointer, Properties, Status, Table};
use crate::communicator::Listener;
use crate::connection::{Buffer, Connection, End, Request};
use crate::handle::Handle;
use crate::instance::Instance;
use crate::logger;
use crate::process::Process;

#[unsafe(export_name = "ncclNetPlugin_v11")]
static TABLE: Table = Table {
    name: c"UCR".as_ptr(),
    init,
    devices,
    properties,
    listen,
    connect,
    accept,
    register,
    register_dma_buf,
    deregister,
    send,
    receive,
    flush,
    test,
    close_send: close::<Connection>,
    close_receive: close::<Connection>,
    close_listener: close::<Listener>,
    device_registration: None,
    receive_consumed: None,
    merge_devices: None,
    finalize,
    set_attributes,
};

/// Logs a failure, which is how NCCL's user learns its cause, and lets no panic out.
fn boundary(call: &str, body: impl FnOnce() -> Result<()>) -> Status {
    let (status, error) = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return Status::Success,
        Ok(Err(error)) => (error.kind().into(), error),
        Err(panic) => (Status::InternalError, ucs::Error::from_panic(panic)),
    };
    log!(Warn, "{call}: {error}");
    status
}

/// As [`boundary`], for a call that gives NCCL an object. It is NULL for "not yet", and on failure.
unsafe fn giving<T>(
    call: &str,
    out: *mut Pointer,
    body: impl FnOnce() -> Result<Option<*const T>>,
) -> Status {
    let mut object = None;
    let status = boundary(call, || body().map(|made| object = made));
    // SAFETY: the callers pass on NCCL's place for it.
    unsafe { out.write(object.map_or(ptr::null_mut(), |object| object.cast_mut().cast())) };
    status
}

/// An object that NCCL was given, and has not closed.
unsafe fn borrow<T>(object: Pointer) -> Result<ManuallyDrop<Arc<T>>> {
    // SAFETY: NCCL's count is left as it is.
    let borrowed = || ManuallyDrop::new(unsafe { Arc::from_raw(object.cast()) });
    (!object.is_null()).then(borrowed).ok_or_else(|| error!(InvalidInput, "its object is NULL"))
}

unsafe fn borrow_end(object: Pointer, end: End) -> Result<ManuallyDrop<Arc<Connection>>> {
    // SAFETY: passed on to the caller.
    let connection = unsafe { borrow::<Connection>(object) }?;
    let is_right = connection.name.end == end;
    is_right.then_some(connection).ok_or_else(|| error!(InvalidInput, "a connection is one-way"))
}

fn group_len(count: c_int) -> Result<usize> {
    let len = usize::try_from(count).ok().filter(|len| (1..=MAX_GROUP).contains(len));
    len.ok_or_else(|| error!(Unsupported, "a receive has 1 to {MAX_GROUP} buffers, not {count}"))
}

/// NCCL before 2.30 forgets its plugin's name with the last communicator, and looks for the default
/// one with the next. The installation has a library with that name and nothing but a dependency on
/// this one. While it stays loaded, whoever asks for the name gets it, and this library's symbols.
fn answer_to_the_default_name() {
    let path = c"$ORIGIN/ucr/nccl/libnccl-net.so";
    // SAFETY: the path ends in NUL, and the library has no code of its own.
    if unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY) }.is_null() {
        log!(Info, "lib/ucr/nccl is missing, so set NCCL_NET_PLUGIN_REF_COUNT=1");
    }
}

unsafe extern "C" fn init(
    out: *mut Pointer,
    _communicator_id: u64,
    _configuration: Pointer,
    logger: Option<Logger>,
    _profiler: Pointer,
) -> Status {
    let init = || {
        logger.into_iter().for_each(logger::install);
        answer_to_the_default_name();
        let instance = Instance::new()?;
        for (index, Properties { name, speed, latency, .. }) in
            instance.process.properties().enumerate()
        {
            // SAFETY: the name is a string that lasts.
            let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
            log!(Info, "device {index} is {name}, with {speed} Mb/s and {latency:.1} us");
        }
        Ok(Some(Arc::into_raw(Arc::new(instance))))
    };
    // SAFETY: see the module.
    unsafe { giving("init", out, init) }
}

/// NCCL calls it after a failed `init` too, with NULL.
unsafe extern "C" fn finalize(communicator: Pointer) -> Status {
    boundary("finalize", || {
        // SAFETY: see the module.
        if let Ok(communicator) = unsafe { borrow::<Instance>(communicator) } {
            ManuallyDrop::into_inner(communicator).close();
        }
        Ok(())
    })
}

unsafe extern "C" fn close<T>(object: Pointer) -> Status {
    boundary("close", || {
        // SAFETY: see the module.
        drop(unsafe { borrow::<T>(object) }.map(ManuallyDrop::into_inner));
        Ok(())
    })
}

unsafe extern "C" fn devices(count: *mut c_int) -> Status {
    boundary("devices", || {
        // SAFETY: see the module.
        Process::current().map(|it| unsafe { count.write(it.properties().len() as c_int) })
    })
}

unsafe extern "C" fn properties(device: c_int, out: *mut Properties) -> Status {
    boundary("getProperties", || {
        let process = Process::current()?;
        let properties = process.properties().nth(process.index(device)?);
        // SAFETY: see the module.
        properties.into_iter().for_each(|properties| unsafe { out.write(properties) });
        Ok(())
    })
}

/// The attributes are hints about the traffic to come, and UCR needs none.
extern "C" fn set_attributes(_communicator: Pointer, _attributes: Pointer) -> Status {
    Status::Success
}

unsafe extern "C" fn listen(
    communicator: Pointer,
    device: c_int,
    handle: Pointer,
    out: *mut Pointer,
) -> Status {
    // SAFETY: see the module.
    unsafe {
        giving("listen", out, || {
            let (listener, made) = borrow::<Instance>(communicator)?.on(device)?.listen()?;
            handle.cast::<Handle>().write(made);
            Ok(Some(Arc::into_raw(Arc::new(listener))))
        })
    }
}

unsafe extern "C" fn connect(
    communicator: Pointer,
    device: c_int,
    handle: Pointer,
    out: *mut Pointer,
    _offload: Pointer,
) -> Status {
    // SAFETY: see the module.
    unsafe {
        giving("connect", out, || {
            let connection =
                borrow::<Instance>(communicator)?.on(device)?.connect(&*handle.cast())?;
            Ok(connection.map(Arc::into_raw))
        })
    }
}

unsafe extern "C" fn accept(listener: Pointer, out: *mut Pointer, _offload: Pointer) -> Status {
    // SAFETY: see the module.
    unsafe {
        giving("accept", out, || Ok(borrow::<Listener>(listener)?.accept()?.map(Arc::into_raw)))
    }
}

unsafe extern "C" fn register(
    connection: Pointer,
    address: Pointer,
    len: usize,
    pointer: c_int,
    out: *mut Pointer,
) -> Status {
    // SAFETY: see the module. NCCL deregisters memory before it frees it.
    unsafe {
        giving("regMr", out, || {
            let connection = borrow::<Connection>(connection)?;
            let key = connection.communicator.device.register(Span::new(address, len), pointer)?;
            Ok(Some(ptr::without_provenance::<()>(key.to_bits() as usize)))
        })
    }
}

/// NCCL closes its dma-buf after the call, and the adapter is given the memory only at its first transfer. So
/// that gets another dma-buf of the same pages.
unsafe extern "C" fn register_dma_buf(
    connection: Pointer,
    address: Pointer,
    len: usize,
    pointer: c_int,
    _offset: u64,
    _dma_buf: c_int,
    out: *mut Pointer,
) -> Status {
    // SAFETY: see the module.
    unsafe { register(connection, address, len, pointer, out) }
}

fn key(registration: Pointer) -> Key {
    Key::from_bits(registration.addr() as u64)
}

unsafe extern "C" fn deregister(connection: Pointer, registration: Pointer) -> Status {
    boundary("deregMr", || {
        // SAFETY: see the module.
        unsafe { borrow::<Connection>(connection) }?.communicator.device.release(key(registration))
    })
}

unsafe extern "C" fn send(
    connection: Pointer,
    address: Pointer,
    len: usize,
    tag: c_int,
    registration: Pointer,
    _profiler: Pointer,
    out: *mut Pointer,
) -> Status {
    let buffer = Buffer { span: Span::new(address, len), registration: key(registration), tag };
    // SAFETY: see the module.
    unsafe { giving("isend", out, || borrow_end(connection, End::Sending)?.send(buffer)) }
}

unsafe extern "C" fn receive(
    connection: Pointer,
    count: c_int,
    addresses: *const Pointer,
    lens: *const usize,
    tags: *const c_int,
    registrations: *const Pointer,
    _profilers: Pointer,
    out: *mut Pointer,
) -> Status {
    // SAFETY: see the module. Each array has `count` elements.
    unsafe {
        giving("irecv", out, || {
            let buffer = |index| Buffer {
                span: Span::new(*addresses.add(index), *lens.add(index)),
                registration: key(*registrations.add(index)),
                tag: *tags.add(index),
            };
            let buffers: SmallVec<[_; MAX_GROUP]> = (0..group_len(count)?).map(buffer).collect();
            borrow_end(connection, End::Receiving)?.receive(&buffers)
        })
    }
}

/// A receive that is done is visible on the GPU already. No request means nothing to wait for.
unsafe extern "C" fn flush(
    _connection: Pointer,
    count: c_int,
    _addresses: Pointer,
    _lens: Pointer,
    _registrations: Pointer,
    out: *mut Pointer,
) -> Status {
    // SAFETY: see the module.
    unsafe { giving::<Request>("iflush", out, || group_len(count).map(|_| None)) }
}

unsafe extern "C" fn test(request: Pointer, done: *mut c_int, lens: *mut c_int) -> Status {
    // SAFETY: see the module. A request's connection outlives it, and `lens` has room for each buffer.
    boundary("test", || unsafe {
        done.write(0);
        let request = request.cast_const().cast::<Request>();
        let open = request.as_ref().ok_or_else(|| error!(InvalidInput, "its request is NULL"))?;
        let Some(lengths) = (*open.connection).test(request)? else { return Ok(()) };
        for (index, &len) in lengths.iter().enumerate().filter(|_| !lens.is_null()) {
            lens.add(index).write(len as c_int);
        }
        done.write(1);
        Ok(())
    })
}

/// UCR's addition: calls `each` with `argument`, and the name and value of each of a communicator's
/// counters. `finalize` logs the same.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucr_nccl_counters(
    communicator: Pointer,
    each: unsafe extern "C" fn(Pointer, *const c_char, u64),
    argument: Pointer,
) -> Status {
    // SAFETY: the caller passes what `init` gave, and a function that reads the name during its call.
    boundary("counters", || unsafe {
        for (name, count) in borrow::<Instance>(communicator)?.counters() {
            each(argument, CString::new(name).unwrap_or_default().as_ptr(), count);
        }
        Ok(())
    })
}
