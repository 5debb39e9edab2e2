//! The one sequence that numbers contexts, streams, events, chunks, buffers and queued work.

#[derive(Default)]
pub struct Ids {
    last: usize,
}

impl Ids {
    /// A number never given out before, and distinct from the special stream handles.
    pub fn next(&mut self) -> usize {
        self.last += 16;
        self.last
    }
}
