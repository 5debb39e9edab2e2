//! `ucp_ep_h`: a handle on a peer, with the caller's error handler.

mod list;
mod query;

use std::cell::Cell;
use std::ffi::c_uint;
use std::net::SocketAddr;
use std::rc::Rc;

use ucp::raw::{Completion, ConnectionRequest, Entered, Outcome, PeerId, RequestId, Started};
use ucs::{Result, error};

pub use self::list::Endpoints;
use crate::abi::*;
use crate::call::flush::{Flushed, check_forced, flush};
use crate::call::{Older, Params, block, start};
use crate::services::socket;
use crate::status::{StatusPtr, account_for, boundary, required, status_of};
use crate::worker::{Owner, Stage, Worker, read_address};

/// Its worker's list holds it, and so does the wait for its peer's failure.
pub struct Endpoint {
    owner: Owner,
    pub peer: PeerId,
    pub user_data: Pointer,
    name: Option<String>,
    /// The other end of a connection that was made through a listener.
    remote: Option<SocketAddr>,
    /// Whether the worker made it, for replies.
    is_own: bool,
    handler: Cell<Option<ErrorHandler>>,
    watch: Cell<Option<RequestId>>,
}

impl Endpoint {
    /// Takes over a handle on `peer`.
    pub fn new(worker: &Worker, peer: PeerId, remote: Option<SocketAddr>) -> Self {
        let (owner, user_data) = (Owner::new(worker), Pointer::default());
        let (handler, watch) = Default::default();
        Self { owner, peer, user_data, name: None, remote, is_own: false, handler, watch }
    }

    /// Adds it to its worker, whose lock is held.
    pub fn open(self) -> Rc<Self> {
        let endpoint = Rc::new(self);
        endpoint.worker().endpoints.borrow_mut().add(endpoint.clone());
        endpoint
    }

    /// An endpoint on which to answer `peer`. If the caller has none, the worker makes and owns one.
    pub fn for_reply(worker: &Worker, peer: PeerId) -> Result<Pointer> {
        let mut endpoints = worker.endpoints.borrow_mut();
        if let Some(endpoint) = endpoints.to(peer).last() {
            return Ok(endpoint.handle());
        }
        endpoints.review(&worker.enter());
        drop(endpoints);
        worker.enter().retain(peer)?;
        Ok(Self { is_own: true, ..Self::new(worker, peer, None) }.open().handle())
    }

    #[inline(always)]
    pub fn worker(&self) -> &Worker {
        self.owner.get()
    }

    pub fn handle(&self) -> Pointer {
        std::ptr::from_ref(self).cast_mut().cast()
    }

    fn watch(self: &Rc<Self>, entered: &Entered<'_>) {
        let counted = Rc::into_raw(self.clone()).cast_mut().cast();
        // SAFETY: `failed` takes that count over, once, under the worker's lock.
        let completion = unsafe { Completion::new(failed, counted) };
        self.watch.set(Some(match entered.watch(self.peer, || Some(completion)) {
            Started::Pending(id) => id,
            Started::Done(outcome) => {
                _ = outcome.result.as_ref().map_err(account_for);
                entered.defer(outcome, completion)
            }
        }));
    }
}

/// # Safety
/// `endpoint` holds a count of an `Rc<Endpoint>`, and the worker's lock is held.
unsafe fn failed(endpoint: *mut (), outcome: Outcome) {
    // SAFETY: passed on to the caller.
    let endpoint = unsafe { Rc::from_raw(endpoint.cast::<Endpoint>()) };
    endpoint.watch.set(None);
    if let (Some(handler), Err(error)) = (endpoint.handler.take(), outcome.result)
        && endpoint.worker().stage.get() == Stage::Open
    {
        // SAFETY: the caller set this handler for this endpoint, which is still open.
        unsafe { handler(endpoint.user_data, endpoint.handle(), status_of(&error)) };
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_create(
    worker: &Worker,
    params: Masked<ucp_ep_params_t>,
    handle: Out<Pointer>,
) -> Status {
    boundary(|| {
        let entered = worker.enter();
        // SAFETY: the caller passes what the mask names.
        let (peer, remote) = unsafe { reach(worker, &entered, &params) }?;
        let handler = given!(params.err_handler, UCP_EP_PARAM_FIELD_ERR_HANDLER);
        let user_data = given!(params.user_data, UCP_EP_PARAM_FIELD_USER_DATA);
        let endpoint = Endpoint {
            // UCX's header has the one override the other.
            user_data: user_data.or(handler.map(|handler| handler.arg)).unwrap_or_default(),
            name: given!(params.name, UCP_EP_PARAM_FIELD_NAME).and_then(Text::get),
            handler: Cell::new(handler.and_then(|handler| handler.cb)),
            ..Endpoint::new(worker, peer, remote)
        };
        let endpoint = endpoint.open();
        if endpoint.handler.get().is_some() {
            endpoint.watch(&entered);
        }
        handle.write(endpoint.handle());
        Ok(UCS_OK)
    })
}

/// A handle on the peer that the parameters name, in one of three ways.
unsafe fn reach(
    worker: &Worker,
    entered: &Entered<'_>,
    params: &Masked<ucp_ep_params_t>,
) -> Result<(PeerId, Option<SocketAddr>)> {
    if let Some(request) = given!(params.conn_request, UCP_EP_PARAM_FIELD_CONN_REQUEST) {
        // SAFETY: a listener's handler was given this request, and accepting uses it up.
        let request = unsafe { Box::from_raw(request.cast::<ConnectionRequest>()) };
        let client = request.client_address();
        return Ok((entered.accept(*request)?, Some(client)));
    }
    if let Some(server) = given!(params.sockaddr, UCP_EP_PARAM_FIELD_SOCK_ADDR) {
        // SAFETY: the caller passes a socket address.
        let server = unsafe { socket::from_c(server.addr) }?;
        let local = given!(params.local_sockaddr, UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR);
        // SAFETY: as for the server's.
        let local = local.map(|local| unsafe { socket::from_c(local.addr) }).transpose()?;
        let flags = given!(params.flags, UCP_EP_PARAM_FIELD_FLAGS).unwrap_or(0);
        let id = worker.client_id.to_le_bytes();
        let id = if flags & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID != 0 { &id[..] } else { &[] };
        return Ok((entered.connect_from(local, server, id)?, Some(server)));
    }
    let address = given!(params.address, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS);
    let address = required(address, "one of address, sockaddr and conn_request")?;
    // SAFETY: the caller passes a worker's address.
    Ok((entered.endpoint(&unsafe { read_address(address) }?)?, None))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_close_nbx(endpoint: *const Endpoint, params: Params<'_>) -> StatusPtr {
    // SAFETY: the caller gives up an open endpoint, which lives until it leaves the list below.
    let Endpoint { owner, peer, .. } = *unsafe { &*endpoint };
    start::<Flushed>(owner.get(), params, |entered, call| {
        let is_broken = params.has_flag(UCP_EP_CLOSE_FLAG_FORCE);
        let has_flush = !is_broken && entered.failure(peer).is_none();
        if has_flush {
            check_forced(entered, params, Some(peer))?;
        }
        let mut endpoints = owner.get().endpoints.borrow_mut();
        let closed = endpoints.remove(peer, |other| std::ptr::eq(other, endpoint));
        if closed.is_none() && endpoints.is_retired(endpoint) {
            return Ok(Ok(()).into());
        }
        let closed = closed.ok_or_else(|| error!(InvalidInput, "the endpoint is not open"))?;
        // The worker's own handle must not keep a connection that the caller breaks.
        if is_broken && endpoints.to(peer).len() == 1 {
            endpoints.retire(peer, entered);
        }
        let is_last = endpoints.to(peer).is_empty();
        drop(endpoints);
        closed.handler.set(None);
        closed.watch.get().into_iter().for_each(|watch| entered.cancel(watch));
        if has_flush {
            let close = || entered.close(peer, call.if_pending());
            return Ok(flush(owner.get(), (entered, call), Some(peer), close));
        }
        if is_last {
            owner.get().unheard.borrow_mut().forget(peer);
        }
        entered.release(peer, is_broken);
        Ok(Ok(()).into())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_close_nb(endpoint: *const Endpoint, mode: c_uint) -> StatusPtr {
    let flags = if mode == UCP_EP_CLOSE_MODE_FORCE { UCP_EP_CLOSE_FLAG_FORCE } else { 0 };
    // SAFETY: the contracts are the same.
    unsafe { ucp_ep_close_nbx(endpoint, Older::new().flags(flags).params()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_disconnect_nb(endpoint: *const Endpoint) -> StatusPtr {
    // SAFETY: the contracts are the same.
    unsafe { ucp_ep_close_nbx(endpoint, Older::new().params()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_destroy(endpoint: *const Endpoint) {
    // SAFETY: the contracts are the same.
    unsafe {
        let owner = (*endpoint).owner;
        block(owner.get(), |params| ucp_ep_close_nbx(endpoint, params));
    }
}
