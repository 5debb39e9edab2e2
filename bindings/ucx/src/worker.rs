//! `ucp_worker_h`: its life, its address, progress and sleep.

use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_uint};
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;
use std::slice;

use ucp::Address;
use ucp::raw::{Entered, MAX_HEADER};
use ucs::{Error, OsContext, Result, error, log};

use crate::abi::*;
use crate::active::Loans;
use crate::context::Context;
use crate::endpoint::Endpoints;
use crate::request::Unheard;
use crate::status::{account_for, boundary};

/// Room for any text that `ucp_request_query` gives.
const MAX_INFO_STRING: usize = 128;

/// How far a worker's destruction has come.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Open,
    /// As in UCX, only what was on its way out still calls back. NIXL frees its notifications there.
    Closing,
    Closed,
}

/// The cells are guarded by the inner worker's lock, and are never borrowed across a callback.
pub struct Worker {
    /// Dropped first, as that completes requests, which look at the rest.
    pub inner: ManuallyDrop<ucp::Worker>,
    pub stage: Cell<Stage>,
    pub endpoints: RefCell<Endpoints>,
    pub loans: RefCell<Loans>,
    pub unheard: RefCell<Unheard>,
    /// The alignment of the data that an active message's handler gets.
    pub alignment: usize,
    pub client_id: u64,
    name: String,
}

impl Worker {
    #[inline(always)]
    pub fn enter(&self) -> Entered<'_> {
        self.inner.enter()
    }
}

/// A worker's address, for a handler that the worker owns.
#[derive(Clone, Copy)]
pub struct Owner(*const Worker);

// SAFETY: handlers run under the worker's lock, which guards its cells.
unsafe impl Send for Owner {}
// SAFETY: as for `Send`.
unsafe impl Sync for Owner {}

impl Owner {
    pub fn new(worker: &Worker) -> Self {
        Self(worker)
    }

    #[inline(always)]
    pub fn get(&self) -> &Worker {
        // SAFETY: the worker outlives its handlers, and UCX lets nothing be used after its worker.
        unsafe { &*self.0 }
    }
}

/// Logs a lost peer even if nothing fails on it: a receive would otherwise hang without a word.
fn note_peer_failure(error: &Error, expected: bool) {
    if account_for(error) && !expected {
        log!(Error, "{error}");
    }
}

/// Every worker is safe on any thread, so the thread mode is not read.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_create(
    context: &Context,
    params: Masked<ucp_worker_params_t>,
    worker: Out<*mut Worker>,
) -> Status {
    boundary(|| {
        let alignment = given!(params.am_alignment, UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT);
        let alignment = alignment.unwrap_or(1).max(1);
        if !alignment.is_power_of_two() {
            return Err(error!(InvalidInput, "am_alignment is {alignment}, not a power of two"));
        }
        let inner = context.inner.worker()?;
        inner.enter().on_peer_failure(note_peer_failure);
        inner.enter().shape_records(context.room);
        context.layout.into_iter().for_each(|layout| crate::tag_layouts::apply(layout, &inner));
        if let Some(set) = given!(params.event_fd, UCP_WORKER_PARAM_FIELD_EVENT_FD) {
            join_epoll_set(&inner, set, &params)?;
        }
        let name = given!(params.name, UCP_WORKER_PARAM_FIELD_NAME).and_then(Text::get);
        worker.write(Box::into_raw(Box::new(Worker {
            name: name.unwrap_or_else(|| format!("{:016x}", inner.address().id())),
            inner: ManuallyDrop::new(inner),
            stage: Cell::new(Stage::Open),
            endpoints: RefCell::default(),
            loans: RefCell::default(),
            unheard: RefCell::default(),
            alignment,
            client_id: given!(params.client_id, UCP_WORKER_PARAM_FIELD_CLIENT_ID).unwrap_or(0),
        })));
        Ok(UCS_OK)
    })
}

fn join_epoll_set(
    worker: &ucp::Worker,
    set: c_int,
    params: &Masked<ucp_worker_params_t>,
) -> Result<()> {
    let events = given!(params.events, UCP_WORKER_PARAM_FIELD_EVENTS).unwrap_or(0);
    let edge = if events & UCP_WAKEUP_EDGE != 0 { libc::EPOLLET } else { 0 };
    let user_data = given!(params.user_data, UCP_WORKER_PARAM_FIELD_USER_DATA).unwrap_or_default();
    let (events, token) = ((libc::EPOLLIN | edge) as u32, user_data.expose_provenance() as u64);
    let (descriptor, mut event) = (worker.descriptor()?, libc::epoll_event { events, u64: token });
    // SAFETY: the event is only read.
    match unsafe { libc::epoll_ctl(set, libc::EPOLL_CTL_ADD, descriptor.as_raw_fd(), &mut event) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()).os("add the worker to the epoll set in event_fd"),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_destroy(worker: *mut Worker) {
    // SAFETY: the caller gives the worker up, and no other thread is using it.
    boundary(|| unsafe {
        (*worker).stage.set(Stage::Closing);
        (*worker).inner.shut_down();
        (*worker).stage.set(Stage::Closed);
        drop((&raw const (*worker).inner).cast::<ucp::Worker>().read());
        drop(Box::from_raw(worker));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_worker_progress(worker: &Worker) -> c_uint {
    boundary(
        #[inline(always)]
        || Ok(worker.inner.progress().into()),
    )
}

/// A copy for the caller to hand back to a function that frees it.
pub fn copy_out(bytes: &[u8]) -> Result<Pointer> {
    // SAFETY: the new memory is as long as the bytes.
    unsafe {
        let copy = libc::malloc(bytes.len());
        if copy.is_null() {
            return Err(error!(OutOfResources, "no memory for an address or a key"));
        }
        copy.copy_from(bytes.as_ptr().cast(), bytes.len());
        Ok(copy)
    }
}

/// Reads a worker's address, which comes without a length.
///
/// # Safety
/// `bytes` has as many bytes as its start says, if it starts as an address does.
pub unsafe fn read_address(bytes: *const u8) -> Result<Address> {
    // SAFETY: passed on to the caller.
    unsafe {
        let prefix = bytes.cast::<[u8; Address::PREFIX]>().as_ref();
        let prefix = prefix.ok_or_else(|| error!(InvalidAddress, "the worker address is null"))?;
        Address::from_bytes(slice::from_raw_parts(bytes, Address::length(prefix)?))
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_query(worker: &Worker, attr: Masked<ucp_worker_attr_t>) -> Status {
    boundary(|| {
        let address = worker.inner.address().to_bytes();
        answer!(attr.address, UCP_WORKER_ATTR_FIELD_ADDRESS, copy_out(&address)?);
        answer!(attr.address_length, UCP_WORKER_ATTR_FIELD_ADDRESS, address.len());
        answer!(attr.thread_mode, UCP_WORKER_ATTR_FIELD_THREAD_MODE, UCS_THREAD_MODE_MULTI);
        answer!(attr.max_am_header, UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER, MAX_HEADER);
        answer!(attr.name, UCP_WORKER_ATTR_FIELD_NAME, entity_name(&worker.name));
        answer!(attr.max_debug_string, UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING, MAX_INFO_STRING);
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_get_address(worker: &Worker, to: Out<Pointer>, len: Out<usize>) -> Status {
    boundary(|| {
        let address = worker.inner.address().to_bytes();
        to.write(copy_out(&address)?);
        len.write(address.len());
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_release_address(_worker: Pointer, address: Pointer) {
    // SAFETY: it came from `copy_out`.
    unsafe { libc::free(address) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_address_query(
    address: *const u8,
    attr: Masked<ucp_worker_address_attr_t>,
) -> Status {
    boundary(|| {
        // SAFETY: the caller passes an address.
        let address = unsafe { read_address(address) }?;
        answer!(attr.worker_uid, UCP_WORKER_ADDRESS_ATTR_FIELD_UID, address.id());
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_print_info(worker: &Worker, stream: File) {
    let (name, len) = (&worker.name, worker.inner.address().to_bytes().len());
    stream.print(&format!("#\n# UCR worker {name}\n#\n# address: {len} bytes\n"));
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_get_efd(worker: &Worker, descriptor: Out<c_int>) -> Status {
    boundary(|| {
        descriptor.write(worker.inner.descriptor()?.as_raw_fd());
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_arm(worker: &Worker) -> Status {
    boundary(|| Ok(if worker.enter().arm() { UCS_OK } else { UCS_ERR_BUSY }))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait(worker: &Worker) -> Status {
    boundary(|| {
        if ucp_worker_arm(worker) == UCS_OK {
            worker.inner.sleep(None);
        }
        Ok(UCS_OK)
    })
}

/// It may return at any time, and the caller looks at the memory again.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait_mem(_worker: &Worker, _address: Pointer) {
    std::hint::spin_loop();
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_signal(worker: &Worker) -> Status {
    worker.inner.signal();
    UCS_OK
}
