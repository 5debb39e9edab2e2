//! Between buffers and bare spans, for a library that builds its own operations out of messages.

use ucs::{Result, Span};
use uct::Pending;

use super::buffer::{Describe, Notes, Sink, Source};
use super::layout::span_of;
use crate::raw::Data;

/// Contiguous memory that something else keeps alive, as a buffer.
pub struct Unowned {
    span: Span,
    is_host: bool,
}

impl Unowned {
    /// # Safety
    /// `span` stays valid until the operation is over, even if its request is dropped. It is
    /// writable if it is used as a [`Sink`], and is host memory if `is_host`.
    #[inline]
    pub unsafe fn new(span: Span, is_host: bool) -> Self {
        Self { span, is_host }
    }

    /// Where a contiguous buffer is. The GPU work that must end before it is read is added to
    /// `queued`.
    pub fn readable<B: Source>(buffer: &mut B, queued: &mut Vec<Box<dyn Pending>>) -> Result<Span> {
        locate(buffer, B::data, queued)
    }

    /// As [`Unowned::readable`], for a buffer that is to be written.
    pub fn writable<B: Sink>(buffer: &mut B, queued: &mut Vec<Box<dyn Pending>>) -> Result<Span> {
        locate(buffer, B::room, queued)
    }

    /// Drops a buffer on whichever thread has seen its operation end. A GPU buffer would bind that
    /// to its own context.
    pub fn release(buffer: Box<dyn Send>) {
        #[cfg(feature = "any-cuda")]
        let _context = super::gpu::KeepContext::if_needed();
        drop(buffer);
    }
}

fn locate<B>(buffer: &mut B, how: Describe<B>, queued: &mut Vec<Box<dyn Pending>>) -> Result<Span> {
    let mut notes = Notes::default();
    let span = span_of(buffer, how, &mut notes)?;
    queued.extend(notes.into_queued());
    Ok(span)
}

impl Source for Unowned {
    #[inline]
    fn data(&mut self, notes: &mut Notes) -> Result<Data> {
        notes.on_device |= !self.is_host;
        Ok(Data::contiguous(self.span))
    }
}

impl Sink for Unowned {
    #[inline]
    fn room(&mut self, notes: &mut Notes) -> Result<Data> {
        self.data(notes)
    }
}
