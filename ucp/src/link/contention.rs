//! Long messages are eager only while neither end has them for many peers.
//!
//! The first asks the channel. Those that follow go at once, like short ones, and the channel is asked again
//! after each burst.

use uct::Contention;

use super::Link;
use crate::select::INLINE;

impl Link {
    /// What stands against copying a message of `len` bytes through the channel. It is counted as about to pass.
    pub fn contention(&self, len: usize) -> Contention {
        if len > INLINE { self.channel.note_long_message() } else { Contention::None }
    }

    /// Asks the channel whether they may be eager.
    pub(super) fn may_send_long_frames(&self) -> bool {
        let may = self.channel.note_long_message() != Contention::ManyPeers;
        self.eager_below.set(if may { self.paths.eager_below } else { self.paths.crowded_below });
        may
    }

    #[inline]
    pub(super) fn review_long_messages(&self) {
        if self.eager_below.get() > self.paths.crowded_below {
            self.may_send_long_frames();
        }
    }

    /// Has the next one ask again, so that the channel can tell when they have ceased.
    pub(super) fn forget_long_messages(&self) {
        self.eager_below.set(self.paths.crowded_below);
    }
}
