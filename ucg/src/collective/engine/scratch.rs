//! Working memory. A team keeps a little, and borrows anything larger from the process for one
//! call.

use std::sync::Mutex;

use ucs::{Result, Span, lock};

/// The most that a team keeps.
const SMALL: usize = 16 << 10;
/// How many larger ones the process keeps, and the largest of those.
const SPARES: usize = 6;
const LARGE: usize = 32 << 20;

static SPARE: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

/// Bytes with no particular values: a vector's spare capacity.
#[derive(Default)]
pub struct Scratch(Vec<u8>);

impl Scratch {
    /// Makes it at least `len` bytes long, and forgets what it held.
    #[inline(always)]
    pub fn reserve(&mut self, len: usize) -> Result<()> {
        if len <= self.0.capacity() { Ok(()) } else { self.grow(len) }
    }

    #[cold]
    fn grow(&mut self, len: usize) -> Result<()> {
        self.0 = if len > SMALL { lock(&SPARE).pop().unwrap_or_default() } else { Vec::new() };
        ucs::make_room(&mut self.0, len)
    }

    #[inline(always)]
    pub fn span(&mut self) -> Span {
        Span::new(self.0.as_mut_ptr(), self.0.capacity())
    }

    /// Gives back what a team may not keep.
    #[inline(always)]
    pub fn trim(&mut self) {
        if self.0.capacity() > SMALL {
            drop(std::mem::take(self));
        }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if (SMALL + 1..=LARGE).contains(&self.0.capacity()) {
            let mut spare = lock(&SPARE);
            (spare.len() < SPARES).then(|| spare.push(std::mem::take(&mut self.0)));
        }
    }
}
