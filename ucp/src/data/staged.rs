//! The staged protocol's half at a device buffer: a pipeline of pinned host chunks, so that the
//! device copies one while the channel carries another.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Poll;

use ucs::{Error, Result, Span};
use uct::{Allocation, Device, Pending, Piece};

use super::Shape;
use super::lines::CopyInLines;

/// The most chunks that one transfer holds.
const DEPTH: usize = 4;

struct Chunk {
    memory: Box<dyn Allocation>,
    /// Where its bytes belong in the data, and how many it holds.
    offset: usize,
    len: usize,
    copy: Option<Box<dyn Pending>>,
    /// The channel reads it until the frame with this number has left.
    lent: u64,
}

impl Chunk {
    fn is_before(&self, offset: usize) -> bool {
        self.offset + self.len <= offset
    }

    fn poll(&mut self) -> Poll<Result<()>> {
        let Some(copy) = &mut self.copy else { return Poll::Ready(Ok(())) };
        let result = std::task::ready!(copy.poll());
        self.copy = None;
        Poll::Ready(result)
    }
}

pub struct Staging {
    device: Arc<dyn Device>,
    chunks: VecDeque<Chunk>,
    /// The chunk that a receive is filling.
    filling: Option<Chunk>,
    /// The place of the chunk that a send last read, and how far its copies have been started.
    reading: usize,
    started: usize,
    /// A copy's failure, kept until the others have ended.
    failure: Option<Error>,
}

impl Staging {
    pub fn new(device: Arc<dyn Device>) -> Self {
        Self {
            device,
            chunks: VecDeque::new(),
            filling: None,
            reading: 0,
            started: 0,
            failure: None,
        }
    }

    pub fn device(&self) -> &dyn Device {
        &*self.device
    }

    pub fn is_on(&self, device: &Arc<dyn Device>) -> bool {
        Arc::ptr_eq(&self.device, device)
    }

    fn chunk(&self, shape: &Shape, span: Span, offset: usize) -> Result<Chunk> {
        let memory = self.device.staging(shape.run(span, offset))?;
        Ok(Chunk { memory, offset, len: 0, copy: None, lent: 0 })
    }

    /// Starts the copy between `chunk` and its part of the data, and queues it.
    unsafe fn start(
        &mut self,
        mut chunk: Chunk,
        shape: &Shape,
        span: Span,
        inward: bool,
    ) -> Result<()> {
        let (mut pieces, mut host) = (Vec::new(), chunk.memory.span());
        shape.runs(span, chunk.offset, chunk.len, |run| {
            let (from, to) =
                if inward { (host.take(run.len), run) } else { (run, host.take(run.len)) };
            pieces.push(Piece { from, to });
            host = host.skip(run.len);
        });
        // SAFETY: the chunk is queued until its copy ends, and the callers vouch for the data.
        chunk.copy = Some(unsafe {
            match (shape, &pieces[..]) {
                (Shape::Lines, &[piece]) if inward => {
                    Box::new(CopyInLines::start(&self.device, piece)?)
                }
                _ => self.device.copy(&pieces)?,
            }
        });
        self.chunks.push_back(chunk);
        Ok(())
    }

    /// A host copy of the bytes from `offset` on, once there is one. It keeps copying ahead to `end`.
    ///
    /// # Safety
    /// The data stays readable until it has drained.
    pub unsafe fn read(
        &mut self,
        shape: &Shape,
        span: Span,
        offset: usize,
        end: usize,
        left: u64,
    ) -> Result<Option<Span>> {
        self.shed(offset, left);
        while self.chunks.len() < DEPTH && self.started < end {
            let mut chunk = self.chunk(shape, span, self.started)?;
            chunk.len = chunk.memory.span().len.min(end - self.started);
            self.started += chunk.len;
            // SAFETY: passed on to the caller.
            unsafe { self.start(chunk, shape, span, false) }?;
        }
        self.reading = self.chunks.iter().take_while(|chunk| chunk.is_before(offset)).count();
        let Some(chunk) = self.chunks.get_mut(self.reading) else { return Ok(None) };
        let copied = chunk.poll()?.is_ready();
        Ok(copied.then(|| chunk.memory.span().take(chunk.len).skip(offset - chunk.offset)))
    }

    /// Gives back the chunks before `offset` whose frames are among those up to number `left`.
    pub fn shed(&mut self, offset: usize, left: u64) {
        while self.chunks.pop_front_if(|it| it.is_before(offset) && it.lent <= left).is_some() {}
    }

    pub fn lend(&mut self, held: u64) {
        self.chunks[self.reading].lent = held;
    }

    /// Where the next bytes of a receive will go.
    pub fn room(&self) -> Option<Span> {
        self.filling.as_ref().map(|chunk| chunk.memory.span().skip(chunk.len))
    }

    /// Takes as much of `from` as the pipeline has room for, and returns the rest.
    ///
    /// # Safety
    /// `from` is readable, and the data stays writable until it has drained.
    pub unsafe fn write(
        &mut self,
        shape: &Shape,
        span: Span,
        mut offset: usize,
        mut from: Span,
    ) -> Result<Span> {
        // The next chunk is taken as soon as one is full, so that the channel can land bytes in it.
        while offset < span.len {
            let mut chunk = match self.filling.take() {
                Some(chunk) => chunk,
                None if self.has_room()? => self.chunk(shape, span, offset)?,
                None => break,
            };
            let room = chunk.memory.span().skip(chunk.len).take(from.len);
            // SAFETY: the chunk is ours, and the caller vouches for `from`.
            unsafe { super::sink::place(from, room, 0) };
            (chunk.len, offset, from) =
                (chunk.len + room.len, offset + room.len, from.skip(room.len));
            if chunk.len < chunk.memory.span().len {
                self.filling = Some(chunk);
                break;
            }
            // SAFETY: passed on to the caller.
            unsafe { self.start(chunk, shape, span, true) }?;
        }
        Ok(from)
    }

    /// The copy engine outruns any channel, so a pipeline is full only while the device is held up.
    fn has_room(&mut self) -> Result<bool> {
        while let Some(oldest) = self.chunks.front_mut()
            && oldest.poll()?.is_ready()
        {
            self.chunks.pop_front();
        }
        Ok(self.chunks.len() < DEPTH)
    }

    /// Copies what is left, unless told to `abandon` it, and is ready when no copy runs.
    ///
    /// # Safety
    /// As for [`Staging::write`].
    pub unsafe fn drain(&mut self, shape: &Shape, span: Span, abandon: bool) -> Poll<Result<()>> {
        if let Some(chunk) = self.filling.take().filter(|chunk| chunk.len > 0 && !abandon) {
            // SAFETY: passed on to the caller.
            self.failure =
                self.failure.take().or(unsafe { self.start(chunk, shape, span, true) }.err());
        }
        while let Some(oldest) = self.chunks.front_mut() {
            let copied = std::task::ready!(oldest.poll());
            self.failure = self.failure.take().or(copied.err());
            self.chunks.pop_front();
        }
        Poll::Ready(self.failure.take().map_or(Ok(()), Err))
    }
}
