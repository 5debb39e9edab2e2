//! Making sure that writes have landed.
//!
//! An acknowledgement says only that the peer's adapter has the data, which may still be crossing its PCIe bus while
//! a flag that came through another adapter is there already. A read passes no earlier write of its adapter. So a lane
//! that has written reads a byte back, and its writes are over only then. One such read is in flight at a time, and
//! stands for all the writes before it. PCIe keeps that order only on the way to one place, so after writes to a GPU
//! the byte is that GPU's, and writes to another place wait until the read has been posted.

use crate::verbs::Remote;

/// What a lane has written that is not known to have landed.
pub struct Landing<T> {
    /// If writes have been posted since the last read, their [GPU](super::key::GrantKey::gpu) and the byte to read.
    due: Option<(u32, Remote)>,
    /// How many of the lane's requests are ahead of the read in flight.
    ahead: Option<usize>,
    acknowledged: Vec<T>,
}

impl<T> Default for Landing<T> {
    fn default() -> Self {
        Self { due: None, ahead: None, acknowledged: Vec::new() }
    }
}

impl<T> Landing<T> {
    pub fn is_busy(&self) -> bool {
        self.due.is_some() || self.ahead.is_some()
    }

    /// Whether the lane must keep a place in its queue for the next read.
    pub fn needs_room(&self) -> bool {
        self.ahead.is_none()
    }

    /// How many requests may be posted now, of those that have these `gpus` if they write.
    pub fn admitted(&self, gpus: impl Iterator<Item = Option<u32>>) -> usize {
        let mut due = self.due.map(|(gpu, _)| gpu);
        gpus.take_while(|gpu| gpu.is_none_or(|gpu| *due.get_or_insert(gpu) == gpu)).count()
    }

    pub fn note_write(&mut self, gpu: u32, byte: Remote) {
        self.due = Some((gpu, byte));
    }

    /// The byte of a read that must now follow the requests that are `posted`.
    pub fn begin_read(&mut self, posted: usize) -> Option<Remote> {
        let (_, byte) = self.due.take_if(|_| self.ahead.is_none())?;
        self.ahead = Some(posted);
        Some(byte)
    }

    pub fn is_read_next(&self) -> bool {
        self.ahead == Some(0)
    }

    /// Counts a request that has succeeded. If it is the read, this returns the writes that have landed.
    pub fn on_done(&mut self) -> Option<Vec<T>> {
        self.ahead = self.ahead?.checked_sub(1);
        self.ahead.is_none().then(|| std::mem::take(&mut self.acknowledged))
    }

    pub fn keep(&mut self, write: T) {
        self.acknowledged.push(write);
    }

    /// The lane is lost. These were acknowledged.
    pub fn abandon(&mut self) -> Vec<T> {
        std::mem::take(self).acknowledged
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_read_stands_only_for_writes_to_one_place() {
        let (mut landing, queued) = (Landing::<()>::default(), [Some(7), None, Some(7), Some(0)]);
        assert_eq!(landing.admitted(queued.into_iter()), 3);
        landing.note_write(7, Remote { address: 1, key: 2 });
        assert_eq!(landing.admitted(queued[3..].iter().copied()), 0);
        assert_eq!(landing.begin_read(3).map(|byte| byte.address), Some(1));
        assert_eq!(landing.admitted(queued[3..].iter().copied()), 1);
    }
}
