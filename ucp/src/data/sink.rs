//! Writing a buffer that is received into. That never has to wait: bytes that cannot go in yet are kept
//! in a backlog.

use std::task::Poll;

use ucs::{Result, Span, make_room};
use uct::Channel;

use super::{Buffer, Bytes, Extra, LONG_RUN, Run, Shape};

/// What a message has beyond this many bytes would only push the rest of it out of a core's caches.
const CACHEABLE: usize = 4 << 20;

impl Buffer {
    /// Lets `channel` put up to `len` bytes for `offset` in their place, ahead of [`Buffer::write`].
    pub fn land(&mut self, offset: usize, len: usize, channel: &mut dyn Channel) {
        if let Some(place) = self.landing(offset, len) {
            Run(place).land(channel);
        }
    }

    fn landing(&mut self, offset: usize, len: usize) -> Option<Span> {
        let span = self.0.span;
        let Some(extra) = self.0.extra.as_deref_mut() else {
            return Some(span.skip(offset).take(len));
        };
        if !extra.backlog.is_empty() || !matches!(extra.ready(), Poll::Ready(Ok(()))) {
            return None;
        }
        match (&mut extra.stage, &extra.shape) {
            (Some(stage), _) => stage.room().map(|room| room.take(len)),
            (None, Shape::Packed(_) | Shape::Lines) => None,
            (None, shape) => {
                Some(shape.run(span, offset).take(len)).filter(|it| it.len >= LONG_RUN)
            }
        }
    }

    /// Stores the next bytes, which belong at `offset` and fit. A failure shows when it is drained.
    #[inline(always)]
    pub fn write(&mut self, offset: usize, from: Bytes, owner: bool) {
        // SAFETY: the memory is valid until it has drained.
        unsafe {
            match &mut self.0.extra {
                None => place(from.span(), self.0.span, offset),
                Some(extra) => extra.write(self.0.span, from.span(), owner),
            }
        }
    }

    /// Finishes every write, or with `abandon` drops those not yet begun. Once this is ready no device
    /// touches the memory. Unpacking may be left for a call by the `owner`.
    #[inline]
    pub fn drain(&mut self, abandon: bool, owner: bool) -> Poll<Result<()>> {
        match &mut self.0.extra {
            None => Poll::Ready(Ok(())),
            // SAFETY: the memory is valid until this is ready.
            Some(extra) => unsafe { extra.drain(self.0.span, abandon, owner) },
        }
    }
}

/// Copies `from` into `buffer` at `offset`, unless a channel has landed it there.
///
/// # Safety
/// `from` is readable host memory, and `buffer` is writable host memory.
#[inline(always)]
pub(super) unsafe fn place(from: Span, buffer: Span, offset: usize) {
    let to = buffer.skip(offset);
    if from.address != to.address {
        // SAFETY: passed on to the caller.
        unsafe { if offset < CACHEABLE { from.relay_to(to) } else { from.stream_to(to) } };
    }
}

impl Extra {
    unsafe fn write(&mut self, span: Span, mut from: Span, owner: bool) {
        let is_ready = self.ready().is_ready();
        let may_store = is_ready && (owner || !matches!(self.shape, Shape::Packed(_)));
        let is_behind = !self.backlog.is_empty();
        // SAFETY: the caller vouches for `from` and for the buffer; the backlog is ours.
        unsafe {
            if may_store && !is_behind {
                from = self.store(span, from);
            }
            if self.fault.is_none() {
                match make_room(&mut self.backlog, from.len) {
                    Ok(()) => from.append_to(&mut self.backlog),
                    Err(error) => self.fault = Some(error),
                }
            }
            if may_store && is_behind {
                let rest = self.store(span, self.backlog[self.stored..].into());
                self.stored = self.backlog.len() - rest.len;
            }
        }
        if self.fault.is_some() || self.stored == self.backlog.len() {
            (self.backlog, self.stored) = (Vec::new(), 0);
        }
    }

    /// Returns what a device has no room for yet.
    unsafe fn store(&mut self, span: Span, from: Span) -> Span {
        if from.len == 0 || self.fault.is_some() {
            return Span::EMPTY;
        }
        // SAFETY: as for `write`.
        let stored = unsafe {
            match &mut self.stage {
                Some(stage) => stage.write(&self.shape, span, self.written, from),
                None => self.shape.scatter(span, self.written, from).map(|()| Span::EMPTY),
            }
        };
        let rest = stored.map_err(|error| self.fault = Some(error)).unwrap_or(Span::EMPTY);
        self.written += from.len - rest.len;
        rest
    }

    unsafe fn drain(&mut self, span: Span, abandon: bool, owner: bool) -> Poll<Result<()>> {
        if let Some(work) = &mut self.filling {
            (self.fault, self.filling) = (std::task::ready!(work.poll()).err(), None);
        }
        if abandon {
            (self.backlog, self.stored) = (Vec::new(), 0);
        } else if !self.backlog.is_empty() && std::task::ready!(self.ready()).is_ok() {
            // SAFETY: passed on to the caller.
            unsafe { self.write(span, Span::EMPTY, owner) };
            if self.stage.is_some() && !self.backlog.is_empty() {
                return Poll::Pending;
            }
        }
        if let Some(stage) = &mut self.stage {
            let abandon = abandon || self.fault.is_some();
            // SAFETY: passed on to the caller.
            let drained = unsafe { stage.drain(&self.shape, span, abandon) };
            if let Err(error) = std::task::ready!(drained) {
                self.fault.get_or_insert(error);
            }
        }
        Poll::Ready(self.fault.clone().map_or(Ok(()), Err))
    }
}
