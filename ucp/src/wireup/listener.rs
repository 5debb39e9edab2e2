//! Client and server: connections made through a socket address that the application listens on.
//!
//! The listener only introduces the two. Once admitted, the client connects to the accepting worker
//! over the best transport, and the connection belongs to that one pair of endpoints.

use std::io::ErrorKind::AddrInUse;
use std::net::SocketAddr;
use std::sync::Arc;

use ucs::os::{self, Socket};
use ucs::slab::Key;
use ucs::{OsContext, Result, error};
use zerocopy::{FromZeros, IntoBytes};

use super::Stage;
use super::dial::Knocking;
use super::handshake::{Admission, GREETING, Knock, MAX_PRIVATE_DATA, secret_for};
use crate::address::Address;
use crate::engine::{Engine, Event, PeerId};

/// Runs for each client that knocks, on a thread that is progressing the listener's worker.
pub type ConnectionHandler = Arc<dyn Fn(ConnectionRequest) + Send + Sync>;

/// A client that waits to be admitted. Any worker can accept it; dropping it rejects it.
#[derive(Debug)]
pub struct ConnectionRequest {
    socket: Option<Socket>,
    from: SocketAddr,
    data: Vec<u8>,
}

impl ConnectionRequest {
    /// Where the client called from.
    pub fn client_address(&self) -> SocketAddr {
        self.from
    }

    /// What the client attached. Nothing vouches for it.
    pub fn private_data(&self) -> &[u8] {
        &self.data
    }
}

impl Drop for ConnectionRequest {
    fn drop(&mut self) {
        if let Some(socket) = &self.socket {
            // A client that has gone needs no answer.
            let _ = socket.write(
                Admission { greeting: GREETING, ..Admission::new_zeroed() }.as_bytes(),
                None,
            );
        }
    }
}

/// Fails unless `server` can be called from `local`. A dial would only report that as unreachable.
fn check_local_address(local: SocketAddr, server: SocketAddr) -> Result<()> {
    if local.is_ipv4() != server.is_ipv4() {
        return Err(error!(
            InvalidInput,
            "{server} cannot be called from {local}, of another family"
        ));
    }
    match Socket::bound(&local.into()) {
        Err(error) if error.kind() == AddrInUse => Err(error!(InUse, "{local} is in use")),
        bound => bound.map(drop).os(format_args!("call from {local}")),
    }
}

impl Engine {
    pub fn add_paired_peer(&mut self, name: u64) -> PeerId {
        let id = self.add_peer(name);
        let peer = &mut self.peers[id.0];
        (peer.paired, peer.handles) = (true, 1);
        id
    }

    /// Notes this end of the call through a listener that introduces the peer.
    pub(super) fn note_local_address(&mut self, id: PeerId, socket: &Socket) {
        let address = socket.local_addr().ok().and_then(|address| address.as_socket());
        self.peers[id.0].local_address = address.map(Box::new);
    }

    /// A handle on the worker that will accept us through the listener at `address`.
    pub fn knock(
        &mut self,
        from: Option<SocketAddr>,
        address: SocketAddr,
        data: &[u8],
    ) -> Result<PeerId> {
        self.context.check_fork()?;
        from.map_or(Ok(()), |from| check_local_address(from, address))?;
        let mut knock = Knock { greeting: GREETING, len: data.len() as u16, ..Knock::new_zeroed() };
        let too_long = || {
            error!(
                InvalidInput,
                "{} bytes of private data are more than {MAX_PRIVATE_DATA}",
                data.len()
            )
        };
        knock.data.get_mut(..data.len()).ok_or_else(too_long)?.copy_from_slice(data);
        let id = self.add_paired_peer(os::random_id()?);
        let knocking = Knocking { message: knock.as_bytes().to_vec(), from };
        self.begin_dial(id, vec![address.into()], Some(knocking));
        Ok(id)
    }

    pub(super) fn on_knock(
        &mut self,
        key: Key,
        listener: Key,
        from: Option<SocketAddr>,
        knock: &Knock,
    ) -> Result<()> {
        let data = knock.data.get(..knock.len.into()).ok_or_else(crate::wire::malformed)?.to_vec();
        let from = from.ok_or_else(crate::wire::malformed)?;
        let socket = self.end_handshake(key).map(|handshake| handshake.socket);
        self.due
            .push_back(Event::Knock(listener, Box::new(ConnectionRequest { socket, from, data })));
        Ok(())
    }

    /// Admits a client, and returns a handle on it.
    pub fn admit(&mut self, mut request: ConnectionRequest) -> Result<PeerId> {
        self.context.check_fork()?;
        let id = self.add_paired_peer(os::random_id()?);
        let (ticket, me) = (self.peers[id.0].name, &self.wiring.address);
        let address = Address { secret: secret_for(&me.secret, ticket), ..me.clone() }.to_bytes();
        let mut admission = Admission { greeting: GREETING, ticket, ..Admission::new_zeroed() };
        admission.address[..address.len()].copy_from_slice(&address);
        self.begin_dial(id, Vec::new(), None);
        let socket = request.socket.take().ok_or_else(crate::wire::malformed);
        match socket.and_then(|socket| {
            self.note_local_address(id, &socket);
            self.begin_handshake(socket, Stage::Hello, admission.as_bytes().to_vec(), Some(id))
        }) {
            Ok(key) => self.peers[id.0]
                .dial
                .iter_mut()
                .for_each(|dial| dial.attempts.push((key, request.from.to_string()))),
            Err(error) => self.fail_peer(id, &error),
        }
        Ok(id)
    }
}
