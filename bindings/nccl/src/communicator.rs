//! One communicator's worker on one device: its listeners, how connections come about, and who gets each notice.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};

use rustc_hash::FxHashMap;
use ucp::Worker;
use ucp::raw::{self, ActiveFlags, ActiveMessage, EndpointId, Entered};
use ucs::{Result, Span, error, lock, log};

use crate::connection::{Connection, End, Name};
use crate::device::Device;
use crate::handle::Handle;
use crate::notice::{self, Notice};

pub struct Communicator {
    pub worker: Worker,
    pub device: Arc<Device>,
    directory: Mutex<Directory>,
}

/// A connection is never dropped while this is locked, as it takes itself out.
#[derive(Default)]
struct Directory {
    last_number: u32,
    open: FxHashMap<Name, Weak<Connection>>,
    /// Those that wait for `accept`, by listener.
    listeners: FxHashMap<u32, VecDeque<Arc<Connection>>>,
    /// Those that `connect` has yet to return, by worker and listener.
    connecting: FxHashMap<(u64, u32), Arc<Connection>>,
}

impl Directory {
    /// A number for a listener or a connection. A stale handle or notice must not meet it again.
    fn next_number(&mut self) -> Result<u32> {
        let spent = || error!(OutOfResources, "a communicator can make 2^32 connections in all");
        self.last_number = self.last_number.checked_add(1).ok_or_else(spent)?;
        Ok(self.last_number)
    }
}

/// It does not keep its communicator, as NCCL closes only the listeners that have accepted.
pub struct Listener {
    communicator: Weak<Communicator>,
    number: u32,
}

/// Hands each notice to its communicator.
struct Notices(Weak<Communicator>);

impl Notices {
    fn pass_on(&self, peer: EndpointId, header: &[u8]) {
        if let Some(Err(error)) = self.0.upgrade().map(|it| it.on_notice(peer, header)) {
            log!(Warn, "{error}");
        }
    }
}

impl raw::Handle for Notices {
    fn take(&self, message: ActiveMessage) {
        self.pass_on(message.peer, &message.header);
    }

    fn borrows(&self) -> bool {
        true
    }

    fn borrow(&self, peer: EndpointId, _: ActiveFlags, header: Span, _: Span) {
        // A faulty peer may change what is lent. One word too many is enough to refuse it.
        let mut copy = [0; notice::LONGEST + 4];
        // SAFETY: the header is readable during this call.
        let len = unsafe { header.copy_to(copy.as_mut_slice().into()) };
        self.pass_on(peer, &copy[..len]);
    }
}

impl Communicator {
    pub fn new(device: Arc<Device>) -> Result<Arc<Self>> {
        let worker = device.context.worker()?;
        let this = Arc::new(Self { worker, device, directory: Mutex::default() });
        let handler = Notices(Arc::downgrade(&this));
        this.worker.enter().set_handler(notice::ID, Some(Arc::new(handler)), true);
        Ok(this)
    }

    pub fn listen(self: &Arc<Self>) -> Result<(Listener, Handle)> {
        let mut directory = lock(&self.directory);
        let number = directory.next_number()?;
        directory.listeners.insert(number, VecDeque::new());
        let handle = Handle::new(self.worker.address(), number);
        Ok((Listener { communicator: Arc::downgrade(self), number }, handle))
    }

    /// The sending end, once the workers are connected. A peer that cannot be reached is an error
    /// here, as its `accept` would never hear of it.
    pub fn connect(self: &Arc<Self>, handle: &Handle) -> Result<Option<Arc<Connection>>> {
        let (address, listener) = handle.read()?;
        self.worker.progress();
        let (entered, key) = (self.worker.enter(), (address.id(), listener));
        let begun = lock(&self.directory).connecting.remove(&key);
        let connection = match begun {
            Some(connection) => connection,
            None => {
                let number = lock(&self.directory).next_number()?;
                let peer = entered.endpoint(&address)?;
                let connection = self.open(Name { peer, number, end: End::Sending });
                Notice::Connect(listener).send(&entered, peer, number)?;
                connection
            }
        };
        connection.check(&entered)?;
        if entered.is_connected(connection.name.peer) {
            return Ok(Some(connection));
        }
        lock(&self.directory).connecting.insert(key, connection);
        Ok(None)
    }

    /// A connection, which takes over one handle on its peer.
    fn open(self: &Arc<Self>, name: Name) -> Arc<Connection> {
        let connection = Arc::new(Connection::new(self.clone(), name));
        lock(&self.directory).open.insert(name, Arc::downgrade(&connection));
        connection
    }

    pub fn forget(&self, name: Name) {
        lock(&self.directory).open.remove(&name);
    }

    fn on_notice(self: &Arc<Self>, peer: EndpointId, header: &[u8]) -> Result<()> {
        let (number, notice) = Notice::read(header)?;
        let end = match notice {
            Notice::Connect(_) | Notice::SenderClosed => End::Receiving,
            Notice::Posted(_) | Notice::ReceiverClosed => End::Sending,
        };
        let (entered, name) = (self.worker.enter(), Name { peer, number, end });
        let connection = lock(&self.directory).open.get(&name).and_then(Weak::upgrade);
        match (notice, connection) {
            (Notice::Connect(listener), None) => self.admit(&entered, name, listener)?,
            (Notice::Posted(rooms), Some(connection)) => connection.on_posted(&entered, &rooms),
            (Notice::SenderClosed, None) => name.discard_unreceived(&entered),
            (Notice::SenderClosed | Notice::ReceiverClosed, Some(connection)) => {
                let cause = error!(
                    Closed,
                    "{} has closed the connection, or its listener",
                    entered.label(peer)
                );
                connection.end(&entered, cause);
            }
            // It crossed with this end's closing.
            _ => {}
        }
        Ok(())
    }

    /// Queues a new receiving end for `accept`. If the listener is gone, it is closed at once.
    fn admit(self: &Arc<Self>, entered: &Entered, name: Name, listener: u32) -> Result<()> {
        entered.retain(name.peer)?;
        let connection = self.open(name);
        if let Some(waiting) = lock(&self.directory).listeners.get_mut(&listener) {
            waiting.push_back(connection.clone());
        }
        Ok(())
    }

    /// What is open, and what has been sent by each transport and protocol.
    pub fn counters(&self) -> Vec<(String, u64)> {
        self.worker.progress();
        let connections = lock(&self.directory).open.len();
        let (peers, peers_opened) = self.worker.enter().connections();
        let mut counters = vec![
            ("peers".into(), peers as u64),
            ("peers_opened".into(), peers_opened.into()),
            ("connections".into(), connections as u64),
        ];
        for sent in self.worker.enter().counters() {
            let counts =
                [("messages", sent.messages), ("bytes", sent.bytes), ("fallbacks", sent.fallbacks)];
            let name = |what| format!("{what}/{}/{}", sent.transport, sent.protocol);
            counters.extend(counts.map(|(what, count)| (name(what), count)));
        }
        counters
    }

    /// Ends everything. After a failure NCCL leaves some listeners and connections open for good.
    pub fn close(&self) {
        let entered = self.worker.enter();
        let directory = std::mem::take(&mut *lock(&self.directory));
        drop(directory);
        entered.shut_down();
    }
}

impl Listener {
    pub fn accept(&self) -> Result<Option<Arc<Connection>>> {
        let finalized = || error!(InvalidInput, "its communicator has been finalized");
        let communicator = self.communicator.upgrade().ok_or_else(finalized)?;
        communicator.worker.progress();
        let mut directory = lock(&communicator.directory);
        Ok(directory.listeners.get_mut(&self.number).ok_or_else(finalized)?.pop_front())
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let Some(communicator) = self.communicator.upgrade() else { return };
        let waiting = lock(&communicator.directory).listeners.remove(&self.number);
        drop(waiting);
    }
}
