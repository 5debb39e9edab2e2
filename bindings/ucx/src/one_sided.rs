//! Put, get and fence.

use ucp::raw::{Completion, Data, Entered, Remote, Started};
use ucs::{Result, Span};

use crate::abi::*;
use crate::call::{Older, Params, Plain, block, implicit, start_in_haste};
use crate::datatype::Direction;
use crate::endpoint::Endpoint;
use crate::memory::{Key, usable};
use crate::scatter_gather;
use crate::status::{StatusPtr, boundary, must_wait};
use crate::worker::Worker;

/// A place in a peer's memory.
#[derive(Clone, Copy)]
struct Target<'a> {
    endpoint: &'a Endpoint,
    address: u64,
    key: Option<&'a Key>,
}

impl Target<'_> {
    /// The data for a put or a get that is to be over at once, if it can be.
    ///
    /// # Safety
    /// The data of a put is readable.
    unsafe fn ready(
        self,
        entered: &Entered<'_>,
        direction: Direction,
        mut data: Data,
    ) -> Result<Option<Data>> {
        let (peer, key) = (self.endpoint.peer, usable(self.key)?);
        match direction {
            // SAFETY: passed on to the caller.
            Direction::Send => unsafe { entered.ready_to_put(peer, key, data) },
            Direction::Receive => Ok(entered.is_mapped(peer, key, &mut data)?.then_some(data)),
        }
    }

    /// Puts or gets. No bytes need no key: an MPI has none for an empty window.
    ///
    /// # Safety
    /// The data is lent until the operation completes, or without a completion until a flush.
    #[inline(always)]
    unsafe fn access(
        self,
        entered: &Entered<'_>,
        direction: Direction,
        data: Data,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Result<Started> {
        if data.is_empty() {
            return Ok(Ok(()).into());
        }
        let key = usable(self.key)?;
        let (peer, remote) = (self.endpoint.peer, Remote::At(self.address));
        // SAFETY: passed on to the caller.
        Ok(unsafe {
            match direction {
                Direction::Send => entered.put(peer, key, remote, data, completion),
                Direction::Receive => entered.get(peer, key, remote, data, completion),
            }
        })
    }
}

/// Defines the four forms of a put or a get. In each, the caller lends the buffer.
macro_rules! forms {
    ($direction:expr, $nbx:ident, $nb:ident, $nbi:ident, $blocking:ident) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $nbx(
            endpoint: &Endpoint,
            buffer: Pointer,
            count: usize,
            address: u64,
            key: Option<&Key>,
            params: Params<'_>,
        ) -> StatusPtr {
            let target = Target { endpoint, address, key };
            // SAFETY: the buffer is lent until the request completes.
            unsafe {
                start_in_haste::<Plain>(
                    endpoint,
                    params,
                    #[inline(always)]
                    move |entered, call| {
                        // A hasty call is put off for any datatype that is not contiguous.
                        if !entered.is_hasty() && params.datatype() == Some(UCP_DATATYPE_SGL) {
                            let each = scatter_gather::describe(buffer, count, params)?;
                            call.check_forced(|| Ok(each.is_empty()))?;
                            let is_put = matches!($direction, Direction::Send);
                            return Ok(entered.access_each(
                                endpoint.peer,
                                is_put,
                                each,
                                call.if_pending(),
                            ));
                        }
                        let mut data = call.data(entered, buffer, count, $direction)?;
                        if call.is_forced() && !data.is_empty() {
                            data =
                                target.ready(entered, $direction, data)?.ok_or_else(must_wait)?;
                        }
                        target.access(entered, $direction, data, call.if_pending())
                    },
                )
            }
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $nb(
            endpoint: &Endpoint,
            buffer: Pointer,
            len: usize,
            address: u64,
            key: Option<&Key>,
            callback: Pointer,
        ) -> StatusPtr {
            // SAFETY: the buffer is lent until the request completes.
            unsafe { $nbx(endpoint, buffer, len, address, key, Older::new().cb(callback).params()) }
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $nbi(
            endpoint: &Endpoint,
            buffer: Pointer,
            len: usize,
            address: u64,
            key: Option<&Key>,
        ) -> Status {
            let target = Target { endpoint, address, key };
            // SAFETY: the buffer is lent until a flush.
            unsafe {
                let data = Data::contiguous(Span::new(buffer, len));
                implicit(
                    #[inline(always)]
                    || target.access(&endpoint.worker().enter(), $direction, data, || None),
                )
            }
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $blocking(
            endpoint: &Endpoint,
            buffer: Pointer,
            len: usize,
            address: u64,
            key: Option<&Key>,
        ) -> Status {
            // SAFETY: the buffer is lent until this returns.
            block(endpoint.worker(), |params| unsafe {
                $nbx(endpoint, buffer, len, address, key, params)
            })
        }
    };
}

forms!(Direction::Send, ucp_put_nbx, ucp_put_nb, ucp_put_nbi, ucp_put);
forms!(Direction::Receive, ucp_get_nbx, ucp_get_nb, ucp_get_nbi, ucp_get);

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_fence(worker: &Worker) -> Status {
    boundary(|| {
        worker.enter().fence(None);
        Ok(UCS_OK)
    })
}
