//! Client and server: endpoints that are made through a socket address.
//!
//! The socket only introduces the two, and the data then takes the best path, shared memory included.

use std::collections::VecDeque;
use std::fmt::Display;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::task::Waker;

use maybe_dangling::MaybeDangling;
use ucs::{ErrorKind, Result, error, log, os};

use super::next::{Mailbox, Next, SetAside, Supply};
use super::{Endpoint, Request};
use crate::Worker;
use crate::raw::{ConnectionRequest, Entered, ListenerId};

/// A socket address at which clients ask to be let in. Dropping it rejects those that still wait.
pub struct Listener {
    worker: Worker,
    id: ListenerId,
    address: SocketAddr,
    queue: Arc<SetAside<ConnectionRequest>>,
}

/// At least one address. IPv4 comes first: so both ends of `localhost` agree, and find `0.0.0.0`.
fn resolve(address: impl ToSocketAddrs) -> Result<VecDeque<SocketAddr>> {
    let unknown = |cause| error!(InvalidAddress, "cannot resolve the socket address: {cause}");
    let mut all = VecDeque::from_iter(address.to_socket_addrs().map_err(unknown)?);
    all.make_contiguous().sort_by_key(SocketAddr::is_ipv6);
    if all.is_empty() {
        Err(error!(InvalidAddress, "the host name has no address"))
    } else {
        Ok(all)
    }
}

/// Resolves `address`, on a thread of its own if it has a host name.
fn look_up(worker: &Worker, address: String) -> Arc<Mailbox<Result<VecDeque<SocketAddr>>>> {
    let (found, worker) = (Arc::new(Mailbox::new()), worker.share_core());
    let result = found.clone();
    if let Ok(numeric) = address.parse::<SocketAddr>() {
        found.give(resolve(numeric));
    } else if let Err(error) = os::thread::spawn("ucr-look-up", move || {
        result.give(resolve(&address).map_err(|error| error.context(address.escape_debug())));
        worker.signal();
    }) {
        found.give(Err(error));
    }
    found
}

impl Worker {
    /// Listens on `address`, such as `"0.0.0.0:7000"`. Port 0 stands for any free port.
    pub fn listen(&self, address: impl ToSocketAddrs) -> Result<Listener> {
        let (address, queue) = (resolve(address)?[0], Arc::new(SetAside::new()));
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

    /// Asks the listener at `address`, such as `"node7:7000"`, to let us in, and shows it `private_data`, of at most
    /// [`MAX_PRIVATE_DATA`](crate::raw::MAX_PRIVATE_DATA) bytes. The result is an endpoint that is connected.
    ///
    /// It tries each address of a host name until one answers, and fails with [`Rejected`](crate::ErrorKind::Rejected)
    /// if the answer is no. Looking up the name blocks no task.
    pub fn dial(&self, address: impl Display, private_data: &[u8]) -> Next<'_, Endpoint> {
        let (found, private_data) =
            (look_up(self, address.to_string().trim().into()), private_data.to_vec());
        let (mut untried, mut endpoint, mut attempt) = (VecDeque::new(), None, None);
        let mut step =
            move |entered: &Entered, waker: Option<&Waker>| -> Result<Option<Endpoint>> {
                untried.extend(found.take(waker).transpose()?.into_iter().flatten());
                loop {
                    match Request::take_result(&mut attempt, entered, waker) {
                        Some(Err(error))
                            if untried.is_empty() || error.kind() == ErrorKind::Rejected =>
                        {
                            return Err(error);
                        }
                        Some(Ok(())) => return Ok(endpoint.take()),
                        _ if attempt.is_some() => return Ok(None),
                        _ => {}
                    }
                    let Some(address) = untried.pop_front() else { return Ok(None) };
                    attempt = Some(match self.connect(address, &private_data) {
                        Ok(made) => endpoint.insert(made).connected().start(),
                        Err(error) => Request::over(MaybeDangling::new(()), Err(error)),
                    });
                }
            };
        Next::after(self, move |entered: &Entered, waker: Option<&Waker>| {
            step(entered, waker).transpose()
        })
    }

    /// As [`Worker::dial`], but it returns the endpoint before there is an answer, and blocks to look up a host name.
    /// Operations wait for the answer, and fail if that is no or none.
    pub fn connect(&self, address: impl ToSocketAddrs, private_data: &[u8]) -> Result<Endpoint> {
        let address = resolve(address)?[0];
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
        Next::new(&self.worker, Supply::SetAside(&self.queue))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.worker.enter().stop_listening(self.id);
    }
}
