//! The words that a sender shares with its receiver.
//!
//! The first says that the sender has withdrawn its buffers. Each of the others decides who makes one
//! copy. The receiver opens it, and whichever side changes it first has the copy to itself:
//!
//! ```text
//! open --sender--> claimed --sender--> over
//!   '--receiver--> free
//! ```
//!
//! A claim is never taken away, so a sender that is stopped after claiming causes a wait, and never a
//! second or a late write. A word holds its token, so an old request cannot claim its next use.

use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use ucs::os::{Mapping, create_shared};
use ucs::{OsContext, Result};

const WORDS: u64 = 2048;
const SIZE: usize = WORDS as usize * size_of::<u64>();

#[derive(Clone, Copy)]
enum State {
    Open = 1,
    Claimed,
    Over,
}

/// Either side's view of a board.
pub struct Board(Mapping);

impl Board {
    /// A new board, and the descriptor for the receiver.
    pub fn create() -> Result<(Self, OwnedFd)> {
        let file = create_shared("ucr-cuda-board", SIZE)?;
        Ok((Self::open(&file)?, file))
    }

    pub fn open(file: impl AsFd) -> Result<Self> {
        Mapping::shared(file, 0, SIZE, None).map(Self)
    }

    fn word(&self, token: u64) -> &AtomicU64 {
        // SAFETY: the word is aligned and inside the mapping, and is only used as an atomic.
        unsafe { &*self.0.span().address.cast::<AtomicU64>().add((token % WORDS) as usize) }
    }

    fn is(&self, token: u64, state: State) -> bool {
        self.word(token).load(SeqCst) == value(token, state)
    }

    fn leave_open(&self, token: u64, next: u64) -> bool {
        self.word(token).compare_exchange(value(token, State::Open), next, SeqCst, SeqCst).is_ok()
    }

    /// The sender is closing: what is read from its buffers after this may not be the message.
    pub fn withdraw(&self) {
        self.word(0).store(1, SeqCst);
    }

    pub fn is_withdrawn(&self) -> bool {
        self.word(0).load(SeqCst) != 0
    }

    /// The receiver invites the sender to make a copy.
    pub fn invite(&self, token: u64) {
        self.word(token).store(value(token, State::Open), SeqCst);
    }

    pub fn is_open(&self, token: u64) -> bool {
        self.is(token, State::Open)
    }

    /// Whether the sender got the copy.
    pub fn claim(&self, token: u64) -> bool {
        self.leave_open(token, value(token, State::Claimed))
    }

    /// The sender's copy can write no more.
    pub fn finish(&self, token: u64) {
        self.word(token).store(value(token, State::Over), SeqCst);
    }

    /// Whether the receiver got the copy back.
    pub fn take_back(&self, token: u64) -> bool {
        self.leave_open(token, 0)
    }

    pub fn is_claimed(&self, token: u64) -> bool {
        self.is(token, State::Claimed)
    }
}

fn value(token: u64, state: State) -> u64 {
    token << 2 | state as u64
}

/// The receiver's supply of tokens. Each names a word and one use of it.
#[derive(Default)]
pub struct Tokens {
    words_used: u64,
    returned: Vec<u64>,
}

impl Tokens {
    pub fn is_empty(&self) -> bool {
        self.returned.is_empty() && self.words_used + 1 == WORDS
    }

    /// The supply is not empty.
    pub fn take(&mut self) -> u64 {
        self.returned.pop().map(|token| token + WORDS).unwrap_or_else(|| {
            self.words_used += 1;
            self.words_used
        })
    }

    pub fn give_back(&mut self, token: u64) {
        self.returned.push(token);
    }
}

/// A pidfd. Unlike a socket's hang-up, it shows the exit only when the driver has stopped the
/// process's copies.
pub struct Process(pub OwnedFd);

impl Process {
    pub fn this() -> Result<Self> {
        // SAFETY: the call takes no pointer, and a descriptor that it returns is ours.
        match unsafe { libc::syscall(libc::SYS_pidfd_open, std::process::id(), 0) } {
            ..0 => Err(std::io::Error::last_os_error()).os("open a pidfd"),
            // SAFETY: as above.
            descriptor => Ok(Self(unsafe { OwnedFd::from_raw_fd(descriptor as i32) })),
        }
    }

    pub fn has_exited(&self) -> bool {
        ucs::os::sleep_on(&[self.0.as_fd()], Some(std::time::Instant::now()))[0]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_side_gets_each_copy_and_an_old_token_gets_none() {
        let (sender, file) = Board::create().unwrap();
        let (receiver, mut tokens) = (Board::open(file).unwrap(), Tokens::default());
        let old = tokens.take();
        receiver.invite(old);
        assert!(receiver.take_back(old) && !sender.claim(old));
        tokens.give_back(old);

        let new = tokens.take();
        receiver.invite(new);
        assert!(!sender.claim(old) && sender.claim(new));
        assert!(!receiver.take_back(new) && receiver.is_claimed(new));
        sender.finish(new);
        assert!(!receiver.take_back(new) && !receiver.is_claimed(new));

        while !tokens.is_empty() {
            receiver.invite(tokens.take());
        }
        assert!(!receiver.is_withdrawn());
    }
}
