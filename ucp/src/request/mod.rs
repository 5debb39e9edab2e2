//! Every operation of every interface, from its start until its one completion.
//!
//! An operation that is pending has a [`Record`], and if it needs more, a [`Transfer`]. Handlers only say that a
//! transfer has [ended](Requests::end) or can go on. Its connection then takes it through its last two waits, for
//! the channel to let go of its buffer and for a device to stop copying, and tells whoever is concerned. So no
//! handler calls another. Records wait in one queue for the owner to notify them.

mod batch;
mod by_connection;
mod due;
mod group;
mod pool;
mod record;
mod transfer;

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use ucs::slab::{Key, Slab};
use ucs::{Error, ErrorKind, Result, error};
use uct::Channel;

use self::by_connection::ByConnection;
use self::due::Due;
pub use self::pool::{Completion, Pool, Records, Room, RoomHook};
pub use self::record::{Outcome, Queue, Record, RequestId, Selector, Stage};
use self::transfer::Rare;
pub use self::transfer::{
    Ending, Flags, Label, Receiving, Sending, State, Then, Transfer, truncated,
};
use crate::data::{Buffer, Bytes};
use crate::wire::Offer;

/// What starting an operation came to.
#[must_use]
pub enum Started {
    /// It is over, and no completion was made.
    Done(Outcome),
    /// Its completion will run, and has not yet.
    Pending(RequestId),
}

impl From<Result<()>> for Started {
    #[inline(always)]
    fn from(result: Result<()>) -> Self {
        Self::Done(result.into())
    }
}

/// What is left to do for a transfer that has finished.
pub struct Finished {
    pub then: Then,
    pub deadline: Option<Instant>,
    /// The mover that holds an offer of its buffer.
    pub mover: Option<u8>,
    /// Its failure, if the next flush must report that.
    pub for_flush: Option<Error>,
}

pub struct Requests {
    transfers: Slab<Transfer>,
    pool: Arc<Pool>,
    /// The records that only keep a turn. The service thread takes them too, so no hook of the application's sets them up.
    turns: Arc<Pool>,
    due: Due,
    /// The transfer whose starting call has not returned yet.
    starting: Option<Key>,
    /// Transfers that can go on, and those that wait for a device.
    ready: VecDeque<Key>,
    waiting: Vec<Key>,
    /// Each buffer that holds a device's stream has a clone.
    gated: Arc<()>,
    by_connection: ByConnection,
    /// How many sends wait for a mover's fetch, which tells whether this processor is busy sending.
    offers: usize,
    /// Whether the lock is the owner's, and not the service thread's.
    is_owner: bool,
}

impl Index<Key> for Requests {
    type Output = Transfer;

    #[inline]
    fn index(&self, id: Key) -> &Transfer {
        &self.transfers[id]
    }
}

impl IndexMut<Key> for Requests {
    #[inline]
    fn index_mut(&mut self, id: Key) -> &mut Transfer {
        &mut self.transfers[id]
    }
}

impl Requests {
    pub fn new(pool: Arc<Pool>) -> Self {
        let (transfers, due, starting, ready, waiting, by_connection, gated) = Default::default();
        Self {
            transfers,
            pool,
            turns: Pool::new(),
            due,
            starting,
            ready,
            waiting,
            gated,
            by_connection,
            offers: 0,
            is_owner: true,
        }
    }

    /// Whether the application's code may run.
    pub fn is_owner(&self) -> bool {
        self.is_owner
    }

    pub fn set_owner(&mut self, is_owner: bool) {
        self.is_owner = is_owner;
    }

    pub fn get(&self, id: Key) -> Option<&Transfer> {
        self.transfers.get(id)
    }

    pub fn get_mut(&mut self, id: Key) -> Option<&mut Transfer> {
        self.transfers.get_mut(id)
    }

    pub fn state(&self, id: Key) -> Option<State> {
        self.get(id).map(Transfer::state)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Transfer> {
        self.transfers.iter().map(|(_, transfer)| transfer)
    }

    pub fn all_where(&self, test: impl Fn(&Transfer) -> bool) -> Vec<Key> {
        self.transfers.keys_where(test)
    }

    /// Whether any transfer is open, beside those that only watch for a failure.
    pub fn has_open(&self) -> bool {
        !self.transfers.is_empty() && self.transfers.iter().any(|it| it.1.state != State::Watching)
    }

    /// How many transfers `connection` has.
    pub fn count(&self, connection: Key) -> u32 {
        self.by_connection.count(connection)
    }

    /// Those of them that pass `test`, oldest first.
    pub fn of(&self, connection: Key, test: impl Fn(&Transfer) -> bool) -> Vec<Key> {
        let mut all =
            Vec::from_iter(self.by_connection.iter(connection).filter(|&id| test(&self[id])));
        all.reverse();
        all
    }

    /// The transfer that the peer on `connection` named, if it is still open and is that peer's.
    #[inline]
    pub fn named_by(&mut self, connection: Key, id: u64) -> Option<(Key, &mut Transfer)> {
        let id = Key::from_bits(id);
        let transfer = self.get_mut(id).filter(|it| it.connection == Some(connection))?;
        (!transfer.is_over()).then_some((id, transfer))
    }

    #[inline(always)]
    pub fn open(&mut self, mut buffer: Buffer) -> Key {
        buffer.keep_if_gated(&self.gated);
        self.transfers.insert_with(|_| Transfer::new(buffer))
    }

    /// A new transfer that fails if `connection` does.
    pub fn open_on(&mut self, connection: Key, buffer: Buffer) -> Key {
        let id = self.open(buffer);
        self.bind(id, connection, None);
        id
    }

    /// Ties a transfer to a connection, which then stays until it is over.
    pub fn bind(&mut self, id: Key, connection: Key, endpoint: Option<u32>) {
        let transfer = &mut self.transfers[id];
        transfer.endpoint = transfer.endpoint.or(endpoint);
        if transfer.connection.replace(connection).is_none() {
            self.by_connection.add(connection, id);
        }
    }

    /// Notes that the call for the transfer `id` has not returned, so it is told of the outcome itself.
    pub fn begin_call(&mut self, id: Key) {
        self.starting = Some(id);
    }

    pub fn is_starting(&self, id: Key) -> bool {
        self.starting == Some(id)
    }

    /// Ends that call, and takes the transfer out if it has finished.
    pub fn end_call(&mut self, id: Key) -> Option<Transfer> {
        self.starting = None;
        let is_finished = self[id].state == State::Ending(Ending::Finished);
        is_finished.then(|| self.transfers.remove(id)).flatten()
    }

    /// Gives a record to a transfer that is pending.
    pub fn attach(&mut self, id: Key, completion: Option<Completion>) -> Record {
        let (record, transfer) = (self.pool.record_for(completion), &mut self.transfers[id]);
        transfer.record = Some(record);
        if completion.is_none() {
            transfer.mark(Flags::UNWANTED);
        }
        record.set_transfer(Some(id));
        record.set_stage(Stage::Working);
        record
    }

    /// The record of a receive into `buffer` that is about to be posted.
    #[inline(always)]
    pub fn open_receive(
        &mut self,
        (wanted, endpoint): (Selector, Option<u32>),
        buffer: Buffer,
        completion: Option<Completion>,
    ) -> Record {
        let (record, room) = match buffer.plain() {
            Some(room) => (self.pool.record_for(completion), room),
            None => (self.open_posted(buffer, completion), crate::data::Run::EMPTY),
        };
        record.post(wanted, endpoint, room);
        record
    }

    #[inline(never)]
    fn open_posted(&mut self, buffer: Buffer, completion: Option<Completion>) -> Record {
        let id = self.open(buffer);
        self[id].state = State::Posted;
        self.attach(id, completion)
    }

    /// The transfer of the request that the application names, unless it is over.
    pub fn find(&mut self, id: RequestId) -> Option<Key> {
        let record = self.pool.find(id).filter(|record| record.stage() >= Stage::Posted)?;
        Some(self.transfer_of(record)).filter(|&id| !self[id].is_done_with_peer())
    }

    /// The transfer of a pending record, which a posted receive is given if it has none.
    fn transfer_of(&mut self, record: Record) -> Key {
        record.transfer().unwrap_or_else(|| {
            let id = self.open(record.room().into());
            (self[id].state, self[id].record) = (State::Posted, Some(record));
            record.set_transfer(Some(id));
            id
        })
    }

    /// The transfer of a receive that has been taken out of the matcher.
    pub fn unpost(&mut self, record: Record) -> Key {
        let id = self.transfer_of(record);
        record.set_stage(Stage::Working);
        self[id].state = State::Queued;
        id
    }

    /// Has the receive `id` take `offer`, which came on `connection`.
    pub fn match_offer(&mut self, id: Key, connection: Key, offer: Offer) {
        self.bind(id, connection, None);
        self[id].matched(offer);
        self.resume(id);
    }

    /// Readies the receive `id` for `len` bytes that frames on `connection` bring, whether they fit or not.
    pub fn expect(&mut self, id: Key, connection: Key, len: usize) {
        self.bind(id, connection, None);
        self[id].fit(len);
        self[id].receive(Receiving::ByChannel, len);
    }

    /// Stores a piece of a frame for the receive `id`, and ends that if it has all.
    pub fn fill(&mut self, id: Key, piece: (Bytes, usize), channel: &mut dyn Channel) {
        if self.transfers[id].fill(piece, channel, self.is_owner) {
            self.end(id, Ok(()));
        }
    }

    /// Notes that `mover` holds an offer of the send `id`.
    pub fn note_offer(&mut self, id: Key, mover: u8) {
        self[id].mover = Some(mover);
        self.offers += 1;
    }

    /// Whether this processor is busy sending.
    pub fn has_offers(&self) -> bool {
        self.offers > 0
    }

    /// Ends a transfer that no mover can write any more.
    pub fn end(&mut self, id: Key, result: Result<()>) {
        let transfer = &mut self[id];
        result.unwrap_or_else(|error| transfer.set_failure(error));
        transfer.state = State::Ending(Ending::Ended);
        self.resume(id);
    }

    /// Ends a transfer of which nothing has come. A stream receive keeps the bytes that it has, and so succeeds.
    pub fn cancel(&mut self, id: Key) {
        self[id].cut_short();
        let cancelled = || Err(error!(Cancelled, "the request was cancelled"));
        self.end(id, if self[id].len() > 0 { Ok(()) } else { cancelled() });
    }

    /// Ends the request of the transfer `id` with `cause`, and so returns its buffer, which no transport holds. The
    /// transfer goes on without either until its peer has ended it, and tells that of the loss.
    pub fn detach(&mut self, id: Key, cause: Error) {
        let loss = error!(PeerLost, "the transfer was given up: {cause}");
        let gone = Buffer::gone(self[id].buffer.len(), loss);
        let mut ended = Transfer::new(std::mem::replace(&mut self[id].buffer, gone));
        let transfer = &mut self[id];
        ended.take_caller(transfer);
        // A flush need not report what was called off, or changed nothing.
        if cause.kind() == ErrorKind::Cancelled || transfer.has(Flags::READS) {
            transfer.unmark(Flags::FOR_FLUSH);
        }
        transfer.unmark(Flags::MAY_TAKE_OVER);
        transfer.mark(if transfer.has(Flags::FLUSH) { Flags::PASSIVE } else { Flags::empty() });
        let ended = self.transfers.insert(ended);
        self[ended].record.into_iter().for_each(|record| record.set_transfer(Some(ended)));
        self.end(ended, Err(cause));
    }

    /// Has the transfer's connection take it on.
    pub fn resume(&mut self, id: Key) {
        self.ready.push_back(id);
    }

    /// The connection of the next transfer that can go on, if there is one of those.
    #[inline]
    pub fn next_ready_on(&self) -> Option<Option<Key>> {
        self.ready.front().map(|&id| self.get(id).and_then(Transfer::connection))
    }

    /// That transfer, if it is this connection's or nobody's.
    #[inline]
    pub fn take_ready(&mut self, connection: Option<Key>) -> Option<Key> {
        self.next_ready_on().filter(|&on| on.is_none() || on == connection)?;
        self.ready.pop_front()
    }

    /// Has the transfer tried again in the next round.
    pub fn wait(&mut self, id: Key) {
        self.waiting.push(id);
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// Whether any transfer can go on, or waits for a device.
    #[inline]
    pub fn has_unfinished_steps(&self) -> bool {
        !(self.ready.is_empty() && self.waiting.is_empty())
    }

    /// Whether a transfer waits for a device, or has a device's stream wait for it.
    #[inline]
    pub fn awaits_device(&self) -> bool {
        !self.waiting.is_empty() || Arc::strong_count(&self.gated) > 1
    }

    /// Has those that wait tried again, and returns how many they are.
    pub fn resume_waiting(&mut self) -> usize {
        let count = self.waiting.len();
        self.ready.extend(self.waiting.drain(..));
        count
    }

    /// Whether `waker` will be used as soon as a transfer that waits can go on.
    pub fn wake_waiting(&mut self, waker: &Waker) -> bool {
        let mut waiting = self.waiting.iter();
        self.ready.is_empty()
            && waiting.all(|&id| self.transfers.get_mut(id).is_none_or(|it| it.buffer.wake(waker)))
    }

    /// Notes that an ended transfer waits for the channel.
    pub fn await_leaving(&mut self, id: Key) {
        self[id].state = State::Ending(Ending::Leaving);
    }

    /// Finishes an ended transfer, unless it has to wait for a device. It must then be [handed over](Self::hand_over).
    pub fn finish(&mut self, id: Key) -> Option<Finished> {
        let transfer = &mut self.transfers[id];
        if !transfer.drain(self.is_owner) {
            transfer.state = State::Ending(Ending::Draining);
            self.waiting.push(id);
            return None;
        }
        transfer.finish();
        let rest = |rare: &mut Rare| (std::mem::take(&mut rare.then), rare.deadline.take());
        let (then, deadline) = transfer.rare.as_deref_mut().map(rest).unwrap_or_default();
        let is_heard = transfer.records().next().is_some() && !transfer.has(Flags::UNWANTED);
        let is_for_flush = transfer.has(Flags::FOR_FLUSH)
            && !(is_heard && transfer.has(Flags::READS))
            && self.starting != Some(id);
        let failure = transfer.failure().filter(|it| it.kind() != ErrorKind::Cancelled);
        let for_flush = failure.filter(|_| is_for_flush).cloned();
        if let Some(connection) = transfer.connection.take() {
            self.by_connection.remove(connection, id);
        }
        let mover = transfer.mover.take().inspect(|_| self.offers -= 1);
        if let Then::Group(group) = then {
            // The group's completion must find a packer dropped, which only the owner may do.
            let failure = transfer.failure().cloned();
            if transfer.buffer.is_packed() {
                self[group].buffer = std::mem::replace(&mut self[id].buffer, Buffer::empty());
            }
            self.leave(group, failure);
        }
        Some(Finished { then, deadline, mover, for_flush })
    }

    /// Passes a finished transfer to whoever wants its outcome.
    pub fn hand_over(&mut self, id: Key) {
        if self.is_starting(id) {
            return;
        }
        let transfer = &self[id];
        if !transfer.members().is_empty() {
            return self.hand_over_members(id);
        }
        let (record, is_unwanted) = (transfer.record, transfer.has(Flags::UNWANTED));
        if let Some(record) = record.filter(|_| transfer.buffer.is_packed()) {
            record.set_stage(Stage::Unpack);
            return self.due.push(record);
        }
        if let Some((record, transfer)) = record.zip(self.transfers.remove(id)) {
            record.set_outcome(transfer.into_outcome());
            // Such a record only goes back to the pool.
            if is_unwanted { record.notify() } else { self.due.push(record) }
        }
    }

    /// The transfer of a record that is due for unpacking.
    pub fn take_packed(&mut self, record: Record) -> Option<Transfer> {
        self.transfers.remove(record.transfer()?)
    }

    /// Has `completion` told of `outcome` in its turn.
    pub fn defer(&mut self, outcome: Outcome, completion: Completion) -> RequestId {
        let record = self.pool.record_for(Some(completion));
        record.set_outcome(outcome);
        self.due.push(record);
        record.id()
    }

    /// Keeps a turn among the completions for something that waits elsewhere, first if it is `urgent`.
    pub fn reserve_turn(&mut self, stage: Stage, urgent: bool) {
        let record = self.turns.record_for(None);
        record.set_stage(stage);
        if urgent { self.due.push_front(record) } else { self.due.push(record) }
    }

    /// The records that wait for the owner.
    #[inline(always)]
    pub fn due(&mut self) -> &mut Due {
        &mut self.due
    }

    /// A forked child's requests: all that `self` had open, and the `posted` receives, fail with `error`.
    pub fn inherit(&mut self, posted: Vec<Record>, error: &Error) -> Self {
        let mut new = Self::new(self.pool.clone());
        let working = self.transfers.iter().flat_map(|(_, transfer)| transfer.records());
        let is_working =
            |record: &Record| matches!(record.stage(), Stage::Working | Stage::Carried);
        let open = Vec::from_iter(working.filter(is_working).chain(posted));
        for record in std::iter::from_fn(|| self.due.pop()).chain(open) {
            if is_working(&record) || matches!(record.stage(), Stage::Unpack | Stage::Posted) {
                record.set_outcome(Err(error.clone()).into());
            }
            new.due.push(record);
        }
        new
    }
}

/// Notifies the record of a transfer that has been taken out. The engine is not borrowed, as this may unpack.
pub fn notify(transfer: Transfer) {
    if let Some(record) = transfer.record {
        record.set_outcome(transfer.into_outcome());
        record.notify();
    }
}
