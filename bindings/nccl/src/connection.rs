//! One end of a one-way connection, and its requests.
//!
//! Both ends number the buffers in the order in which they are posted, and a buffer's tag in UCR is
//! that number with the connection's. The receiver posts before it tells the sender, and the sender
//! sends no more than fits, so a message always finds its buffer.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};

use smallvec::SmallVec;
use ucp::raw::{Completion, Data, EndpointId, Entered, Match, Outcome, RequestId, Started};
use ucs::slab::Key;
use ucs::{Error, ErrorKind, Result, Span, error, lock};

use crate::abi::{MAX_GROUP, MAX_LEN, MAX_RECEIVES};
use crate::communicator::Communicator;
use crate::notice::{Notice, Room};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum End {
    Sending,
    Receiving,
}

/// Tells an end from every other on its worker.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Name {
    pub peer: EndpointId,
    /// Chosen by the sending end.
    pub number: u32,
    pub end: End,
}

impl Name {
    fn tag(self, buffer: u32) -> u64 {
        u64::from(self.number) << 32 | u64::from(buffer)
    }

    /// Drops the messages whose receives were cancelled while they were on their way.
    pub fn discard_unreceived(self, entered: &Entered) {
        let all = Match { tag: self.tag(0), mask: u64::MAX << 32, peer: Some(self.peer) };
        while let Some((_, message)) = entered.claim(all) {
            entered.discard(message);
        }
    }
}

/// A buffer as NCCL gives it.
#[derive(Clone, Copy)]
pub struct Buffer {
    pub span: Span,
    pub registration: Key,
    pub tag: i32,
}

/// Dropping it closes it. A transfer that has begun goes on until its memory is deregistered.
pub struct Connection {
    pub communicator: Arc<Communicator>,
    pub name: Name,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each lives until it tests as done, or the connection is closed.
    requests: VecDeque<Arc<Request>>,
    buffers_posted: u32,
    /// At the sending end, each receive's unfilled buffers, with their numbers.
    receives: VecDeque<SmallVec<[(u32, Room); MAX_GROUP]>>,
    ended: Option<Error>,
}

impl State {
    fn next_buffer(&mut self) -> u32 {
        self.buffers_posted = self.buffers_posted.wrapping_add(1);
        self.buffers_posted
    }
}

pub struct Request {
    pub connection: *const Connection,
    transfers: SmallVec<[Transfer; 1]>,
}

// SAFETY: the pointer is only read, and is to the connection that owns the request.
unsafe impl Send for Request {}
// SAFETY: as for `Send`.
unsafe impl Sync for Request {}

/// The lengths of a request's messages.
pub type Lengths = SmallVec<[usize; MAX_GROUP]>;

/// One message on its way.
struct Transfer {
    id: Option<RequestId>,
    /// A send's length. A receive has its own from the outcome.
    sent: Option<usize>,
    outcome: Arc<OnceLock<Outcome>>,
}

impl Transfer {
    fn start(
        sent: Option<usize>,
        start: impl FnOnce(&dyn Fn() -> Option<Completion>) -> Started,
    ) -> Self {
        unsafe fn notify(cell: *mut (), outcome: Outcome) {
            // SAFETY: the completion owns this count, and runs once.
            _ = unsafe { Arc::<OnceLock<Outcome>>::from_raw(cell.cast()) }.set(outcome);
        }
        let outcome = Arc::new(OnceLock::new());
        let cell = || Arc::into_raw(outcome.clone()).cast_mut().cast();
        // SAFETY: `notify` takes what `cell` gives, on any thread.
        let id = match start(&|| Some(unsafe { Completion::new(notify, cell()) })) {
            Started::Pending(id) => Some(id),
            Started::Done(done) => {
                _ = outcome.set(done);
                None
            }
        };
        Self { id, sent, outcome }
    }
}

impl Request {
    /// A failure is reported at once, though other transfers of the request may still run.
    fn lengths(&self) -> Result<Option<Lengths>> {
        let mut lengths = Lengths::new();
        for transfer in &self.transfers {
            if let Some(outcome) = transfer.outcome.get() {
                outcome.result.clone()?;
                lengths.push(transfer.sent.unwrap_or(outcome.len));
            }
        }
        Ok((lengths.len() == self.transfers.len()).then_some(lengths))
    }
}

impl Connection {
    pub fn new(communicator: Arc<Communicator>, name: Name) -> Self {
        Self { communicator, name, state: Mutex::default() }
    }

    /// Fails if the other end is closed or lost.
    pub fn check(&self, entered: &Entered) -> Result<()> {
        let ended = lock(&self.state).ended.clone();
        ended.or_else(|| entered.failure(self.name.peer)).map_or(Ok(()), Err)
    }

    fn data(&self, buffer: Buffer, most: usize) -> Result<Data> {
        self.communicator.device.data(buffer.registration, buffer.span.take(most))
    }

    fn keep(&self, transfers: SmallVec<[Transfer; 1]>) -> *const Request {
        let request = Arc::new(Request { connection: self, transfers });
        let pointer = Arc::as_ptr(&request);
        lock(&self.state).requests.push_back(request);
        pointer
    }

    /// Sends as much as fits into the oldest receive's buffer with the same tag. `None` if there is no
    /// such buffer yet, or no free request.
    ///
    /// # Safety
    /// Nothing writes the buffer until the request is done.
    pub unsafe fn send(&self, buffer: Buffer) -> Result<Option<*const Request>> {
        let len = buffer.span.len;
        if len > MAX_LEN {
            return Err(error!(
                Unsupported,
                "a send of {len} bytes is over the limit of {MAX_LEN}"
            ));
        }
        let find = || {
            let state = lock(&self.state);
            let has_request = state.requests.len() < MAX_RECEIVES * MAX_GROUP;
            let rooms = state.receives.front().filter(|_| has_request).into_iter().flatten();
            rooms.copied().enumerate().find(|(_, (_, room))| room.tag == buffer.tag)
        };
        let mut entered = self.communicator.worker.enter();
        let mut found = find();
        if found.is_none() {
            drop(entered);
            self.communicator.worker.progress();
            entered = self.communicator.worker.enter();
            found = find();
        }
        self.check(&entered)?;
        let Some((index, (number, room))) = found else { return Ok(None) };
        let data = self.data(buffer, room.len as usize)?;
        // The worker's lock has kept the receives as they were.
        lock(&self.state).receives.pop_front_if(|rooms| {
            rooms.remove(index);
            rooms.is_empty()
        });
        let (peer, tag) = (self.name.peer, self.name.tag(number));
        // SAFETY: the data holds its registration, and the caller vouches for the rest.
        let transfer = Transfer::start(Some(data.len()), |completion| unsafe {
            entered.send(peer, tag, data, false, completion)
        });
        Ok(Some(self.keep([transfer].into())))
    }

    /// Posts a receive of 1 to [`MAX_GROUP`] buffers. `None` if there is no free request.
    ///
    /// # Safety
    /// Nothing else writes the buffers until the request is done.
    pub unsafe fn receive(&self, buffers: &[Buffer]) -> Result<Option<*const Request>> {
        let entered = self.communicator.worker.enter();
        self.check(&entered)?;
        if lock(&self.state).requests.len() == MAX_RECEIVES {
            return Ok(None);
        }
        let shaped = |data: Data| {
            if self.communicator.device.is_read_in_lines { data.in_lines() } else { data }
        };
        let all = buffers.iter().map(|&buffer| self.data(buffer, MAX_LEN).map(shaped));
        let all = all.collect::<Result<SmallVec<[_; MAX_GROUP]>>>()?;
        let (mut rooms, mut transfers) = (SmallVec::new(), SmallVec::new());
        for (buffer, data) in buffers.iter().zip(all) {
            rooms.push(Room { tag: buffer.tag, len: data.len() as u32 });
            let tag = self.name.tag(lock(&self.state).next_buffer());
            let wanted = Match { tag, mask: u64::MAX, peer: Some(self.name.peer) };
            // SAFETY: the data holds its registration, and the caller vouches for the rest.
            transfers.push(Transfer::start(None, |completion| unsafe {
                entered.receive(wanted, data, completion)
            }));
        }
        let request = self.keep(transfers);
        Notice::Posted(rooms).send(&entered, self.name.peer, self.name.number)?;
        Ok(Some(request))
    }

    /// The lengths of `request`, once it is done. It is then freed.
    ///
    /// # Safety
    /// The request is this connection's, and has not tested as done.
    pub unsafe fn test(&self, request: *const Request) -> Result<Option<Lengths>> {
        // SAFETY: the connection still keeps it.
        let lengths = || unsafe { (*request).lengths() };
        if matches!(lengths(), Ok(None)) {
            self.communicator.worker.progress();
        }
        match lengths() {
            Ok(None) => Ok(None),
            Ok(done) => {
                let requests = &mut lock(&self.state).requests;
                let index = requests.iter().position(|kept| Arc::as_ptr(kept) == request);
                index.and_then(|index| requests.remove(index));
                Ok(done)
            }
            Err(error) if error.kind() == ErrorKind::Cancelled => {
                Err(lock(&self.state).ended.clone().unwrap_or(error))
            }
            Err(error) => Err(error),
        }
    }

    pub fn on_posted(&self, entered: &Entered, rooms: &[Room]) {
        let mut state = lock(&self.state);
        if state.receives.len() == MAX_RECEIVES {
            drop(state);
            let peer = entered.label(self.name.peer);
            return self.end(entered, error!(Protocol, "{peer} posted too many receives"));
        }
        let numbered = rooms.iter().map(|&room| (state.next_buffer(), room)).collect();
        state.receives.push_back(numbered);
    }

    /// Fails later calls with `cause`, and the transfers that the other end will now never meet.
    pub fn end(&self, entered: &Entered, cause: Error) {
        let mut state = lock(&self.state);
        state.ended.get_or_insert(cause);
        let transfers = state.requests.iter().flat_map(|request| &request.transfers);
        transfers.filter_map(|transfer| transfer.id).for_each(|id| entered.cancel(id));
        if self.name.end == End::Receiving {
            self.name.discard_unreceived(entered);
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let entered = self.communicator.worker.enter();
        let Name { peer, number, end } = self.name;
        self.communicator.forget(self.name);
        self.end(&entered, error!(Cancelled, "the connection is closed"));
        let notice = match end {
            End::Sending => Notice::SenderClosed,
            End::Receiving => Notice::ReceiverClosed,
        };
        // A peer that is gone needs no notice.
        _ = notice.send(&entered, peer, number);
        entered.release(peer, false);
    }
}
