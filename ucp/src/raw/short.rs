//! The common cases of a tagged send and receive, cut down to what they need.
//!
//! A store to a shared ring waits for its cache line, and later stores queue up behind it. So these
//! calls pass only scalars, and build no value that would be moved through memory.

use ucs::{MemoryKind, Span};
use uct::Sent;

use super::{Completion, Data, Entered, PeerId, RequestId, Started};
use crate::tag::matcher::Selector;
use crate::wire::Class;

impl Entered<'_> {
    /// Whether `span` is host memory.
    #[inline(always)]
    pub fn is_host(&self, span: Span) -> bool {
        let device = &self.inspect().device;
        device.as_ref().is_none_or(|device| matches!(device.locate(span), Ok(MemoryKind::Host)))
    }

    /// Sends a tagged message if that takes no request. After `Held`, call [`Entered::when_left`]. After
    /// `Full` nothing has happened, and the message needs [`Entered::send`].
    ///
    /// # Safety
    /// `span` is host memory. See the [module](super#safety).
    #[inline(always)]
    pub unsafe fn try_send(&self, peer: PeerId, tag: u64, span: Span) -> Sent {
        // SAFETY: passed on to the caller.
        unsafe { self.engine().send_inline(peer, Class::Tag, tag, &[], span) }
    }

    /// Completes once the messages that `peer`'s channel holds have left.
    pub fn when_left(
        &self,
        peer: PeerId,
        completion: impl FnOnce() -> Option<Completion>,
    ) -> Started {
        self.engine().start_held(peer, completion)
    }

    /// Posts a receive from any sender, unless a message waits, which takes [`Entered::receive`].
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
        let engine = &mut *self.engine();
        if !engine.unexpected.is_empty() {
            return None;
        }
        let selector = Selector { tag, mask, source: None };
        Some(RequestId(engine.post(selector, Data::host(span), completion())))
    }
}
