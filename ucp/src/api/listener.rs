//! Client and server: endpoints that are made through a socket address.
//!
//! The socket only introduces the two, and the data then takes the best path, shared memory included.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;

use ucs::{Result, error, log};

use super::Endpoint;
use super::next::{Next, Origin, Queue};
use crate::Worker;
use crate::raw::{ConnectionRequest, ListenerId};

/// A socket address at which clients ask to be let in. Dropping it rejects those that still wait.
pub struct Listener {
    worker: Worker,
    id: ListenerId,
    address: SocketAddr,
    queue: Arc<Queue<ConnectionRequest>>,
}

/// The first address, or the first IPv4 one: so both ends of `localhost` agree, and find `0.0.0.0`.
fn resolve(address: impl ToSocketAddrs) -> Result<SocketAddr> {
    address
        .to_socket_addrs()
        .map_err(|cause| error!(InvalidAddress, "cannot resolve the socket address: {cause}"))?
        .min_by_key(SocketAddr::is_ipv6)
        .ok_or_else(|| error!(InvalidAddress, "the host name has no address"))
}

impl Worker {
    /// Listens on `address`, such as `"0.0.0.0:7000"`. Port 0 stands for any free port.
    pub fn listen(&self, address: impl ToSocketAddrs) -> Result<Listener> {
        let (address, queue) = (resolve(address)?, Arc::new(Queue::new()));
        let (worker, waiting) = (self.downgrade(), queue.clone());
        let on_knock = move |request: ConnectionRequest| {
            let Some(worker) = worker.upgrade() else { return };
            if waiting.items().len() >= Listener::BACKLOG {
                let (client, limit) = (request.client_address(), Listener::BACKLOG);
                return log!(Warn, "rejected {client}: {limit} clients are waiting to be accepted");
            }
            waiting.items().push_back(request);
            worker.waiters(&worker.enter()).announce_handler();
        };
        let (id, address) = self.enter().listen(address, Arc::new(on_knock))?;
        Ok(Listener { worker: self.clone(), id, address, queue })
    }

    /// Lets in a client that came to any worker's listener. When either side drops its endpoint, the
    /// other sees [`Closed`](crate::ErrorKind::Closed).
    pub fn accept(&self, request: ConnectionRequest) -> Result<Endpoint> {
        self.enter().accept(request).map(|peer| Endpoint::new(self, peer))
    }

    /// Asks the listener at `address` to let us in, and shows it `private_data`, of at most
    /// [`MAX_PRIVATE_DATA`](crate::raw::MAX_PRIVATE_DATA) bytes.
    ///
    /// It blocks only to look up a host name. Operations wait for the answer, and fail with
    /// [`Rejected`](crate::ErrorKind::Rejected) if that is no.
    pub fn connect(&self, address: impl ToSocketAddrs, private_data: &[u8]) -> Result<Endpoint> {
        let address = resolve(address)?;
        self.enter().connect(address, private_data).map(|peer| Endpoint::new(self, peer))
    }
}

impl Listener {
    /// How many clients may wait to be taken. Any more are rejected.
    pub const BACKLOG: usize = 1024;

    /// The address that it is bound to.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The client that has waited longest. [Accept](Worker::accept) it, or drop it to reject it.
    pub fn next(&self) -> Next<'_, ConnectionRequest> {
        Next::new(&self.worker, Origin::Queue(&self.queue))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.worker.enter().stop_listening(self.id);
    }
}
