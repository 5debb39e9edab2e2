//! Client and server: connections made through a socket address that the application listens on.
//!
//! The listener only introduces the two. Once admitted, the client connects to the accepting worker
//! over the best transport, and the connection belongs to that one pair of endpoints.

use std::net::SocketAddr;
use std::sync::Arc;

use ucs::os::Socket;
use zerocopy::{FromZeros, IntoBytes};

use super::handshake::{Admission, GREETING};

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
    pub(super) fn new(socket: Socket, from: SocketAddr, data: Vec<u8>) -> Self {
        Self { socket: Some(socket), from, data }
    }

    pub(super) fn into_socket(mut self) -> Socket {
        self.socket.take().expect("only this takes the socket")
    }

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
