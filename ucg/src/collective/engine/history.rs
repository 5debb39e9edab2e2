//! What a rank has called so far, as a number that it can compare with another rank's.

use crate::collective::call::mix;

/// A collective's number, and the signature of all the calls up to it.
pub type Mark = (u64, u64);

/// A rank gets at most a lane's length ahead of one that it shares a board with.
const KEPT: u64 = 512;

pub struct History {
    count: u64,
    signature: u64,
    /// The high bits of the last signatures.
    recent: Box<[u16; KEPT as usize]>,
}

impl Default for History {
    fn default() -> Self {
        Self { count: 0, signature: 0, recent: Box::new([0; KEPT as usize]) }
    }
}

#[inline(always)]
fn digest(signature: u64) -> u16 {
    (signature >> 48) as u16
}

impl History {
    /// Adds a call with this `hash`, and gives its signature. So a difference that nobody has seen
    /// shows in the next call in which the ranks meet.
    #[inline(always)]
    pub fn add(&mut self, hash: u64) -> u64 {
        self.count += 1;
        self.signature = mix(self.signature, hash);
        self.recent[(self.count % KEPT) as usize] = digest(self.signature);
        self.signature
    }

    pub fn mark(&self) -> Mark {
        (self.count, self.signature)
    }

    /// Whether it is known to have gone another way than the rank that has come to this mark.
    pub fn contradicts(&self, (count, signature): Mark) -> bool {
        self.count.checked_sub(count).is_some_and(|ago| ago < KEPT)
            && self.recent[(count % KEPT) as usize] != digest(signature)
    }
}
