//! The common cases of the short operations, cut down to what they need. Where one declines, nothing has
//! happened, and the full operation takes over. None of them runs a handler or a packer, or panics.
//!
//! A store to a shared ring waits for its cache line, and later stores queue up behind it. So these
//! calls pass only scalars, and build no value that would be moved through memory.

use std::sync::atomic::{Ordering::Release, fence};

use ucs::Span;

use super::{ActiveFlags, Atomic, Completion, Entered, MAX_HEADER, PeerId, RemoteKey, RequestId};
use crate::rma::Action;
use crate::tag::Receive;
use crate::tag::matcher::Selector;
use crate::wire::Class;

impl Entered<'_> {
    /// Sends a tagged message if it can leave at once, and returns whether it did.
    ///
    /// # Safety
    /// `span` is readable host memory.
    #[inline(always)]
    pub unsafe fn try_send(&self, peer: PeerId, tag: u64, span: Span) -> bool {
        let Some(mut engine) = self.engine_at_once() else { return false };
        // SAFETY: passed on to the caller.
        unsafe { engine.send_by_shortcut(peer, Class::Tag, tag, &[], span) }
    }

    /// As [`Entered::try_send`], for an active message.
    ///
    /// # Safety
    /// `span` is readable host memory.
    #[inline(always)]
    pub unsafe fn try_send_active(
        &self,
        peer: PeerId,
        (id, flags): (u16, ActiveFlags),
        header: &[u8],
        span: Span,
    ) -> bool {
        let Some(mut engine) = self.engine_at_once() else { return false };
        let word = crate::active::word(id, flags);
        header.len() <= MAX_HEADER
            && !flags.contains(ActiveFlags::RENDEZVOUS)
            // SAFETY: passed on to the caller.
            && unsafe { engine.send_by_shortcut(peer, Class::Active, word, header, span) }
    }

    #[inline(always)]
    fn mapped(
        &self,
        peer: PeerId,
        key: &RemoteKey,
        address: u64,
        len: usize,
        action: Action,
    ) -> Option<Span> {
        let mut engine = self.engine_at_once()?;
        // A caller that polls memory between its accesses is not idle, though progress finds nothing.
        engine.pace.note_work();
        engine.mapped_now(peer, key, address, len, action)?.ok()
    }

    /// Does a put if the peer's memory is mapped, and returns whether it did.
    ///
    /// # Safety
    /// `from` is readable host memory.
    #[inline(always)]
    pub unsafe fn try_put(&self, peer: PeerId, key: &RemoteKey, address: u64, from: Span) -> bool {
        let Some(to) = self.mapped(peer, key, address, from.len, Action::Put) else {
            return false;
        };
        fence(Release);
        // SAFETY: passed on to the caller; the key keeps its mapping.
        unsafe { from.store_to(to) };
        true
    }

    /// Does a get if the peer's memory is mapped, and returns whether it did.
    ///
    /// # Safety
    /// `to` is writable host memory.
    #[inline(always)]
    pub unsafe fn try_get(&self, peer: PeerId, key: &RemoteKey, address: u64, to: Span) -> bool {
        let Some(from) = self.mapped(peer, key, address, to.len, Action::Get) else {
            return false;
        };
        // SAFETY: passed on to the caller; the key keeps its mapping.
        unsafe { from.copy_to(to) };
        true
    }

    /// Does an atomic if the peer's memory is mapped, and returns the word's old value.
    #[inline(always)]
    pub fn try_atomic(
        &self,
        peer: PeerId,
        key: &RemoteKey,
        address: u64,
        atomic: Atomic,
    ) -> Option<u64> {
        let mut engine = self.engine_at_once()?;
        engine.pace.note_work();
        engine.atomic_now(peer, key, address, &atomic)?.ok()
    }

    /// Posts a receive from any sender, unless a message waits, a queue must grow, or `completion` gives
    /// none. Those take [`Entered::receive`].
    ///
    /// # Safety
    /// `span` is host memory. See the [module](super#safety).
    #[inline(always)]
    pub unsafe fn try_post(
        &self,
        (tag, mask): (u64, u64),
        span: Span,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Option<RequestId> {
        let engine = &mut *self.engine_at_once()?;
        if !engine.unexpected.is_empty() {
            return None;
        }
        let selector = Selector { tag, mask, source: None };
        let ticket = engine.posted.try_push(
            selector,
            #[inline(always)]
            || Some(Receive::Bare(span, completion()?)),
        );
        ticket.map(RequestId::from)
    }
}
