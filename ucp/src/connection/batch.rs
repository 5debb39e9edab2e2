//! Puts or gets that are posted together travel together.
//!
//! An operation that finds others under way waits in the outbox for the next progress call, and those that follow
//! it with the same key join it there. The batch then is one list: one frame, one kernel launch. A lone
//! operation never waits, and nor does one that the processor or one frame can do in the call.

use std::time::{Duration, Instant};

use ucs::os::thread::thread_token;
use ucs::slab::Key;
use ucs::{MemoryKind, Span};

use super::{Connection, Job, Parts};
use crate::data::Buffer;
use crate::endpoint::EndpointId;
use crate::memory::{Remote, RemoteKey};
use crate::request::{Completion, RequestId, State};
use crate::rma::{Access, Action, SEGMENTS};
use crate::select::INLINE;

/// A longer operation gains nothing by company: between hosts' memory it may take a mover's single copy.
const LONGEST_ON_HOST: usize = 64 << 10;
const LONGEST: usize = 4 << 20;
/// A batch with this many bytes leaves, so that it travels while the next is posted.
const FULL: usize = 16 << 20;

/// A thread that has posted nothing for this long has no more to post.
pub const LULL: Duration = Duration::from_micros(20);

/// Which thread is adding to a batch. Its own next progress call sends that off. Another thread's, such as NIXL's
/// progress thread makes all the time, must not take the operations one by one.
pub struct Growth {
    poster: usize,
    /// When another thread first found it as it is.
    seen: Option<Instant>,
}

impl Growth {
    /// That of a batch to which this thread has just added.
    fn fresh() -> Self {
        Self { poster: thread_token(), seen: None }
    }

    /// Whether another thread may be about to add more.
    pub fn goes_on(&mut self, now: impl FnOnce() -> Instant) -> bool {
        self.poster != thread_token() && {
            let now = now();
            now < *self.seen.get_or_insert(now) + LULL
        }
    }
}

/// A put or a get of contiguous memory.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub peer: EndpointId,
    pub key: &'a RemoteKey,
    pub action: Action,
    pub local: Span,
    pub address: u64,
}

impl Candidate<'_> {
    /// Whether it can be in a batch of this `kind` of memory. One that will fail does so alone.
    fn suits(&self, kind: MemoryKind) -> bool {
        let (len, is_on_host) = (self.local.len, [kind, self.key.kind()] == [MemoryKind::Host; 2]);
        (1..=if is_on_host { LONGEST_ON_HOST } else { LONGEST }).contains(&len)
            && self.key.grant().check(self.address, len, self.action.rights()).is_ok()
    }

    /// Whether it should begin a batch on `connection`, with this `buffer`.
    pub fn may_begin(&self, connection: &mut Connection, buffer: &mut Buffer) -> bool {
        let is_short_put = matches!(self.action, Action::Put)
            && buffer.kind() == MemoryKind::Host
            && buffer.len() <= INLINE;
        let has_queued = connection.has_queued();
        let has_company =
            connection.open().is_some_and(|it| it.initiator.has_company(&it.link, self.key));
        (has_queued || (has_company && !is_short_put))
            && self.suits(buffer.kind())
            && !matches!(buffer.ready(), std::task::Poll::Ready(Err(_)))
    }

    /// Begins it.
    pub fn begin(
        self,
        (connection, parts): (&mut Connection, &mut Parts),
        buffer: Buffer,
        completion: Option<Completion>,
    ) -> RequestId {
        let id = parts.requests.open(buffer);
        parts.requests.bind(id, connection.key, Some(self.peer.number()));
        parts.requests[id].mark(self.action.flags());
        let member = parts.requests.add_member(id, (self.local, self.address), completion);
        let access = Access::new(self.key, Remote::At(self.address), self.action);
        connection.submit(Job::Batch { id, access: access.into(), growth: Growth::fresh() }, parts);
        member
    }

    /// Joins the batch at the end of the outbox, if it suits that and `append` adds its bytes to the buffer.
    /// The caller then makes it a member.
    pub fn join(
        &self,
        (connection, parts): (&mut Connection, &mut Parts),
        append: impl FnOnce(&mut Buffer, &crate::data::Devices) -> bool,
    ) -> Option<Key> {
        let Some(Job::Batch { id, access, growth }) = connection.outbox.back_mut() else {
            return None;
        };
        let batch = parts.requests.get_mut(*id).filter(|it| it.state() == State::Queued)?;
        let fits = batch.members().len() < SEGMENTS
            && batch.len() < FULL
            && batch.endpoint() == Some(self.peer.number())
            && std::mem::discriminant(&access.action) == std::mem::discriminant(&self.action)
            && access.key.is(self.key)
            && self.suits(batch.buffer().kind());
        (fits && append(batch.buffer(), parts.resources.devices())).then(|| {
            *growth = Growth::fresh();
            *id
        })
    }
}

/// Lets the batch at the end of the outbox go, if there is one, as nothing more will join it.
pub fn close(connection: &mut Connection, parts: &mut Parts) {
    if let Some(Job::Batch { growth, .. }) = connection.outbox.back_mut() {
        *growth = Growth::fresh();
        connection.serve_now(parts);
    }
}
