//! `ucp_listener_h` and `ucp_conn_request_h`.

use std::net::SocketAddr;
use std::sync::Arc;

use ucp::raw::{ConnectionRequest, ListenerId};
use ucs::error;

use crate::abi::*;
use crate::endpoint::Endpoint;
use crate::services::socket;
use crate::status::{boundary, report, required};
use crate::worker::{Owner, Worker};

pub struct Listener {
    owner: Owner,
    id: ListenerId,
    address: SocketAddr,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_listener_create(
    worker: &Worker,
    params: Masked<ucp_listener_params_t>,
    listener: Out<Box<Listener>>,
) -> Status {
    boundary(|| {
        let address = given!(params.sockaddr, UCP_LISTENER_PARAM_FIELD_SOCK_ADDR);
        // SAFETY: the caller passes a socket address.
        let address = unsafe { socket::from_c(required(address, "sockaddr")?.addr) }?;
        let accept = given!(params.accept_handler, UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER);
        let ask = given!(params.conn_handler, UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
        let (accepts_all, handler, arg) = match (accept, ask) {
            (Some(accept), None) => (true, accept.cb, accept.arg),
            (None, Some(ask)) => (false, ask.cb, ask.arg),
            _ => return Err(error!(InvalidInput, "give either accept_handler or conn_handler")),
        };
        let (owner, handler, arg) = (Owner::new(worker), required(handler, "cb")?, Argument(arg));
        let on_client = move |request: ConnectionRequest| {
            let subject = if accepts_all {
                let (worker, client) = (owner.get(), request.client_address());
                let Ok(peer) = worker.enter().accept(request).map_err(report) else { return };
                Endpoint::open(worker, peer, Some(client)).handle()
            } else {
                Box::into_raw(Box::new(request)).cast()
            };
            // SAFETY: each kind of handler gets what it expects.
            unsafe { handler(subject, arg.get()) }
        };
        let (id, address) = worker.enter().listen(address, Arc::new(on_client))?;
        listener.write(Box::new(Listener { owner, id, address }));
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_destroy(listener: Box<Listener>) {
    boundary(|| {
        listener.owner.get().enter().stop_listening(listener.id);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_query(listener: &Listener, attr: Masked<ucp_listener_attr_t>) -> Status {
    answer!(attr.sockaddr, UCP_LISTENER_ATTR_FIELD_SOCKADDR, socket::to_c(listener.address));
    UCS_OK
}

/// Dropping a request rejects it.
#[unsafe(no_mangle)]
extern "C" fn ucp_listener_reject(_listener: Pointer, _request: Box<ConnectionRequest>) -> Status {
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_conn_request_query(
    request: &ConnectionRequest,
    attr: Masked<ucp_conn_request_attr_t>,
) -> Status {
    let client = socket::to_c(request.client_address());
    answer!(attr.client_address, UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR, client);
    // UCX gives zero for a client that sent none.
    let id = request.private_data().try_into().map_or(0, u64::from_le_bytes);
    answer!(attr.client_id, UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID, id);
    UCS_OK
}
