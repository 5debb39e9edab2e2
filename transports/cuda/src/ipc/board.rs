//! The words that the owner of some buffers shares with one peer.
//!
//! The first says that the owner has withdrawn its buffers. Each of the next decides who makes one fetch's
//! copy. The receiver opens it, and whichever side changes it first has the copy to itself:
//!
//! ```text
//! open --sender--> claimed --sender--> over
//!   '--receiver--> free
//! ```
//!
//! A claim is never taken away, so a sender that is stopped after claiming causes a wait, and never a
//! second or a late write. A word holds its token, so an old request cannot claim its next use.
//!
//! The rest stand for exposed memory. Each holds a serial number until that is revoked, and counts the
//! peer's copies that are under way.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use ucs::Result;
use ucs::os::{Mapping, create_shared};

const WORDS: u64 = 2048;
/// The word after those holds the board's name, and the next the id of a process that has found it.
const EXPOSURES: u64 = 1 << 16;
const SIZE: usize = (WORDS + 2 + EXPOSURES) as usize * size_of::<u64>();
const USER_BITS: u32 = 20;
const USERS: u64 = (1 << USER_BITS) - 1;
const LABEL: &str = "ucr-cuda-board";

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
        let file = create_shared(LABEL, SIZE)?;
        let board = Self::open(&file)?;
        board.at(WORDS).store(ucs::os::random_id()?, SeqCst);
        Ok((board, file))
    }

    pub fn open(file: impl AsFd) -> Result<Self> {
        Mapping::shared(file, 0, SIZE, None).map(Self)
    }

    /// The board with this name, if `process` has it open and lets this one see its descriptors.
    pub fn find(name: u64, process: u32, descriptor: i32) -> Option<Self> {
        let path = format!("/proc/{process}/fd/{descriptor}");
        std::fs::read_link(&path)
            .ok()
            .filter(|it| it.to_string_lossy().starts_with(&format!("/memfd:{LABEL}")))?;
        let file = std::fs::File::options().read(true).write(true).open(path).ok()?;
        let board = Self::open(file).ok().filter(|board| board.name() == name)?;
        board.at(WORDS + 1).store(std::process::id().into(), SeqCst);
        Some(board)
    }

    pub fn finder(&self) -> u32 {
        self.at(WORDS + 1).load(SeqCst) as u32
    }

    pub fn name(&self) -> u64 {
        self.at(WORDS).load(SeqCst)
    }

    fn at(&self, index: u64) -> &AtomicU64 {
        // SAFETY: the callers keep the index inside the mapping, whose words are only used as atomics.
        unsafe { &*self.0.span().address.cast::<AtomicU64>().add(index as usize) }
    }

    fn word(&self, token: u64) -> &AtomicU64 {
        self.at(token % WORDS)
    }

    fn exposure(&self, serial: u64) -> &AtomicU64 {
        self.at(WORDS + 2 + serial % EXPOSURES)
    }

    /// The owner gives an exposure the first serial number after `last` whose word is free.
    pub fn admit(&self, last: u64) -> Option<u64> {
        let take = |&serial: &u64| {
            self.exposure(serial).compare_exchange(0, serial << USER_BITS, SeqCst, SeqCst).is_ok()
        };
        (last + 1..=last + EXPOSURES).find(take)
    }

    /// Whether the peer may start a copy, which it then [ends](Board::leave).
    pub fn enter(&self, serial: u64) -> bool {
        let count = |word: u64| (word >> USER_BITS == serial && serial != 0).then(|| word + 1);
        self.exposure(serial).fetch_update(SeqCst, SeqCst, count).is_ok()
    }

    pub fn leave(&self, serial: u64) {
        self.exposure(serial).fetch_sub(1, SeqCst);
    }

    /// Lets no more copies start, and returns whether none is under way.
    pub fn revoke(&self, serial: u64) -> bool {
        let clear = |word: u64| (word >> USER_BITS == serial).then_some(word & USERS);
        _ = self.exposure(serial).fetch_update(SeqCst, SeqCst, clear);
        !(1..=USERS).contains(&self.exposure(serial).load(SeqCst))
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
