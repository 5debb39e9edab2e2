//! `ucp_ep_h`: a handle on a peer, with the caller's error handler.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ffi::{CString, c_char, c_uint};
use std::fmt::Write;
use std::net::SocketAddr;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use ucp::Reach;
use ucp::raw::{Completion, ConnectionRequest, Entered, Outcome, PeerId, RequestId, Started};
use ucs::{MemoryKind::Host, Result, error};

use crate::abi::*;
use crate::call::{Older, Params, Plain, block, start};
use crate::services::socket;
use crate::status::{StatusPtr, account_for, boundary, required, status_of};
use crate::worker::{Owner, Worker, read_address};

/// Sizes at which a connection takes its path for short messages, and for long ones.
const SAMPLE_SIZES: [usize; 2] = [0, 1 << 30];

/// How many retired endpoints a worker keeps.
const RETIRED: usize = 4096;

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

/// A worker's open endpoints.
#[derive(Default)]
pub struct Endpoints {
    by_peer: FxHashMap<PeerId, Vec<Rc<Endpoint>>>,
    /// The texts that queries have given out.
    names: Vec<CString>,
    /// The worker's own that are over. A handler may have kept one, whose use should fail and not crash.
    retired: VecDeque<Rc<Endpoint>>,
    /// At this many peers, the worker's own endpoints to those that have failed are retired.
    review_at: usize,
}

impl Endpoints {
    /// The newest endpoint to each peer.
    pub fn iter(&self) -> impl Iterator<Item = &Endpoint> {
        self.by_peer.values().filter_map(|endpoints| endpoints.last()).map(Rc::as_ref)
    }

    /// Gives up the worker's own endpoint to `peer`, if it has one.
    fn retire(&mut self, peer: PeerId, entered: &Entered<'_>) {
        let Some(own) = self.remove(peer, |endpoint| endpoint.is_own) else { return };
        entered.release(peer, false);
        self.retired.truncate(RETIRED - 1);
        self.retired.push_front(own);
    }

    fn retire_failed(&mut self, entered: &Entered<'_>) {
        let failed = self.by_peer.keys().copied().filter(|&peer| entered.failure(peer).is_some());
        Vec::from_iter(failed).into_iter().for_each(|peer| self.retire(peer, entered));
        self.review_at = 2 * self.by_peer.len();
    }

    fn remove(&mut self, peer: PeerId, is_it: impl Fn(&Endpoint) -> bool) -> Option<Rc<Endpoint>> {
        let others = self.by_peer.get_mut(&peer)?;
        let removed = others.extract_if(.., |other| is_it(other)).next();
        if others.is_empty() {
            self.by_peer.remove(&peer);
        }
        removed
    }

    fn keep_name(&mut self, name: &str) -> *const c_char {
        let known = self.names.iter().position(|known| known.as_bytes() == name.as_bytes());
        let index = known.unwrap_or_else(|| {
            self.names.push(CString::new(name).unwrap_or_default());
            self.names.len() - 1
        });
        self.names[index].as_ptr()
    }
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
        let mut endpoints = endpoint.worker().endpoints.borrow_mut();
        endpoints.by_peer.entry(endpoint.peer).or_default().push(endpoint.clone());
        drop(endpoints);
        endpoint
    }

    /// An endpoint on which to answer `peer`. If the caller has none, the worker makes and owns one.
    pub fn for_reply(worker: &Worker, peer: PeerId) -> Result<Pointer> {
        let mut endpoints = worker.endpoints.borrow_mut();
        if let Some(endpoint) = endpoints.by_peer.get(&peer).and_then(|endpoints| endpoints.last())
        {
            return Ok(endpoint.handle());
        }
        if endpoints.by_peer.len() >= endpoints.review_at {
            endpoints.retire_failed(&worker.enter());
        }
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
        && !endpoint.worker().is_closing.get()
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
        let flags = given!(params.flags, UCP_EP_PARAM_FIELD_FLAGS).unwrap_or(0);
        let id = worker.client_id.to_le_bytes();
        let id = if flags & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID != 0 { &id[..] } else { &[] };
        return Ok((entered.connect(server, id)?, Some(server)));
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
    start::<Plain>(owner.get(), params, |entered, call| {
        let mut endpoints = owner.get().endpoints.borrow_mut();
        let closed = endpoints.remove(peer, |other| std::ptr::eq(other, endpoint));
        if closed.is_none() && endpoints.retired.iter().any(|it| Rc::as_ptr(it) == endpoint) {
            return Ok(Ok(()).into());
        }
        let closed = closed.ok_or_else(|| error!(InvalidInput, "the endpoint is not open"))?;
        // The worker's own handle must not keep a connection that the caller breaks.
        let is_forced = params.has_flag(UCP_EP_CLOSE_FLAG_FORCE);
        if is_forced && endpoints.by_peer.get(&peer).is_some_and(|others| others.len() == 1) {
            endpoints.retire(peer, entered);
        }
        drop(endpoints);
        closed.handler.set(None);
        closed.watch.get().into_iter().for_each(|watch| entered.cancel(watch));
        if !is_forced {
            return Ok(entered.close(peer, call.if_pending()));
        }
        entered.release(peer, true);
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

impl Endpoint {
    fn name(&self) -> String {
        let peer = || format!("to {:016x}", self.worker().enter().name(self.peer));
        self.name.clone().unwrap_or_else(peer)
    }

    /// Fills the caller's list with the transports that carry host memory.
    ///
    /// # Safety
    /// The list has as many entries as it says, of the size that it says.
    unsafe fn list_transports(&self, list: ucp_transports_t) -> Result<ucp_transports_t> {
        let (worker, entered) = (self.worker(), self.worker().enter());
        let paths = SAMPLE_SIZES.map(|size| entered.path(self.peer, size, Host, Host));
        let mut names =
            paths.into_iter().map(|path| Ok(path?.transport)).collect::<Result<Vec<_>>>()?;
        names.dedup();
        names.truncate(list.num_entries as usize);
        let mut endpoints = worker.endpoints.borrow_mut();
        for (index, &name) in names.iter().enumerate() {
            let mut all = worker.inner.context().transports().iter().map(|it| it.attributes());
            let far = all.any(|it| it.name == name && it.reach == Reach::Network);
            let entry = ucp_transport_entry_t {
                transport_name: endpoints.keep_name(name),
                device_name: endpoints.keep_name(if far { "network" } else { "memory" }),
            };
            // SAFETY: the entry exists, and no more is written than either side has of it.
            unsafe {
                let to = list.entries.byte_add(index * list.entry_size).cast::<u8>();
                to.copy_from((&raw const entry).cast(), list.entry_size.min(size_of_val(&entry)));
            }
        }
        Ok(ucp_transports_t { num_entries: names.len() as c_uint, ..list })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_query(endpoint: &Endpoint, attr: Masked<ucp_ep_attr_t>) -> Status {
    boundary(|| {
        answer!(attr.name, UCP_EP_ATTR_FIELD_NAME, entity_name(&endpoint.name()));
        answer!(attr.user_data, UCP_EP_ATTR_FIELD_USER_DATA, endpoint.user_data);
        if let Some(list) = given!(attr.transports, UCP_EP_ATTR_FIELD_TRANSPORTS) {
            // SAFETY: the caller passes such a list.
            let list = unsafe { endpoint.list_transports(list) }?;
            answer!(attr.transports, UCP_EP_ATTR_FIELD_TRANSPORTS, list);
        }
        answer!(attr.remote_sockaddr, UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR, {
            let Some(remote) = endpoint.remote else { return Ok(UCS_ERR_NOT_CONNECTED) };
            socket::to_c(remote)
        });
        match attr.with(UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR) {
            Some(_) if endpoint.remote.is_none() => Ok(UCS_ERR_NOT_CONNECTED),
            Some(_) => {
                Err(error!(Unsupported, "an endpoint does not keep its local socket address"))
            }
            None => Ok(UCS_OK),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_evaluate_perf(
    endpoint: &Endpoint,
    params: Masked<ucp_ep_evaluate_perf_param_t>,
    attr: Masked<ucp_ep_evaluate_perf_attr_t>,
) -> Status {
    boundary(|| {
        let size = given!(params.message_size, UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE);
        let size = required(size, "message_size")?;
        let path = endpoint.worker().enter().path(endpoint.peer, size, Host, Host)?;
        answer!(attr.estimated_time, UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME, path.estimate * 1e-9);
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_print_info(endpoint: &Endpoint, stream: File) {
    boundary(|| {
        let mut text = format!("#\n# UCR endpoint {}\n#\n", endpoint.name());
        for (size, label) in SAMPLE_SIZES.into_iter().zip(["short", "long"]) {
            _ = match endpoint.worker().enter().path(endpoint.peer, size, Host, Host) {
                Ok(path) => writeln!(text, "# {label}: {} over {}", path.protocol, path.transport),
                Err(error) => writeln!(text, "# {label}: {error}"),
            };
        }
        stream.print(&text);
        Ok(())
    })
}
