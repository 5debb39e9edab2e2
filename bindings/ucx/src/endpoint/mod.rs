//! `ucp_ep_h`: an endpoint, with the caller's error handler.

mod list;
mod query;

use std::cell::{Cell, OnceCell};
use std::ffi::c_uint;
use std::net::SocketAddr;
use std::rc::Rc;

use ucp::raw::{Completion, ConnectionRequest, EndpointId, Entered, Outcome, RequestId, Started};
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
    pub peer: EndpointId,
    pub user_data: Cell<Pointer>,
    name: OnceCell<String>,
    /// The other end of a connection that was made through a listener.
    remote: Option<SocketAddr>,
    /// Whether the worker made it, for replies, and the caller has not asked for it since.
    is_own: Cell<bool>,
    handler: Cell<Option<ErrorHandler>>,
    watch: Cell<Option<RequestId>>,
}

impl Endpoint {
    /// Takes over a handle on `peer`, and joins its worker, whose lock is held.
    pub fn open(worker: &Worker, peer: EndpointId, remote: Option<SocketAddr>) -> Rc<Self> {
        let (user_data, name, is_own, handler, watch) = Default::default();
        let endpoint = Rc::new(Self {
            owner: Owner::new(worker),
            peer,
            user_data,
            name,
            remote,
            is_own,
            handler,
            watch,
        });
        worker.endpoints.borrow_mut().add(endpoint.clone());
        endpoint
    }

    /// The endpoint that a message came to. If the caller has not made it, the worker does, and owns it.
    pub fn for_reply(worker: &Worker, peer: EndpointId) -> Result<Pointer> {
        if let Some(endpoint) = worker.endpoints.borrow().get(peer) {
            return Ok(endpoint.handle());
        }
        worker.endpoints.borrow_mut().review(&worker.enter());
        worker.enter().retain(peer)?;
        let endpoint = Self::open(worker, peer, None);
        endpoint.is_own.set(true);
        Ok(endpoint.handle())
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
        unsafe { handler(endpoint.user_data.get(), endpoint.handle(), status_of(&error)) };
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
        // A message that came early has made it already.
        let early =
            worker.endpoints.borrow().get(peer).cloned().inspect(|_| entered.release(peer, false));
        let endpoint = early.unwrap_or_else(|| Endpoint::open(worker, peer, remote));
        endpoint.is_own.set(false);
        // UCX's header has the one override the other.
        endpoint
            .user_data
            .set(user_data.or(handler.map(|handler| handler.arg)).unwrap_or_default());
        endpoint.handler.set(handler.and_then(|handler| handler.cb));
        given!(params.name, UCP_EP_PARAM_FIELD_NAME)
            .and_then(Text::get)
            .map(|name| endpoint.name.set(name));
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
) -> Result<(EndpointId, Option<SocketAddr>)> {
    let flags = given!(params.flags, UCP_EP_PARAM_FIELD_FLAGS).unwrap_or(0);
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
        let id = worker.client_id.to_le_bytes();
        let id = if flags & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID != 0 { &id[..] } else { &[] };
        return Ok((entered.connect_from(local, server, id)?, Some(server)));
    }
    let address = given!(params.address, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS);
    let address = required(address, "one of address, sockaddr and conn_request")?;
    // SAFETY: the caller passes a worker's address.
    let address = unsafe { read_address(address) }?;
    match flags & UCP_EP_PARAMS_FLAGS_NO_LOOPBACK {
        0 => Ok((entered.endpoint(&address)?, None)),
        _ => Ok((entered.endpoint_without_loopback(&address)?, None)),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_close_nbx(endpoint: *const Endpoint, params: Params<'_>) -> StatusPtr {
    // SAFETY: the caller gives up an open endpoint, which lives until it leaves the list below.
    let Endpoint { owner, peer, .. } = *unsafe { &*endpoint };
    start::<Flushed>(owner.get(), params, |entered, call| {
        let is_broken = params.has_flag(UCP_EP_CLOSE_FLAG_FORCE);
        let has_flush = !is_broken && entered.failure(peer).is_none();
        if has_flush {
            check_forced(entered, call, Some(peer))?;
        }
        let mut endpoints = owner.get().endpoints.borrow_mut();
        let closed = endpoints.remove(peer, endpoint);
        if closed.is_none() && endpoints.is_retired(endpoint) {
            return Ok(Ok(()).into());
        }
        let closed = closed.ok_or_else(|| error!(InvalidInput, "the endpoint is not open"))?;
        // The worker's own handles must not keep a connection that the caller breaks.
        if is_broken {
            endpoints.retire_beside(peer, entered);
        }
        drop(endpoints);
        closed.handler.set(None);
        closed.watch.get().into_iter().for_each(|watch| entered.cancel(watch));
        if has_flush {
            return Ok(flush(owner.get(), call, Some(peer), |call| {
                entered.close(peer, call.if_pending())
            }));
        }
        owner.get().unheard.borrow_mut().forget(peer);
        if is_broken {
            entered.release(peer, true);
            return Ok(Ok(()).into());
        }
        Ok(entered.close(peer, call.if_pending()))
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
