//! GPU memory that peers put to and get from with copies of their own.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ucs::{Result, Span, error, lock};

use super::board::Board;
use super::buffer_table::BufferTable;
use super::process::Process;

/// Its one buffer's id in its table.
pub const ID: u64 = 0;

/// A peer in another process: the board shared with it, the memory's serial number there, and its id
/// unless the board holds that.
type Admission = (Arc<Board>, u64, Option<u32>);

pub struct Exposed {
    /// For peers in this process.
    table: Arc<BufferTable>,
    admitted: Mutex<Vec<Admission>>,
    /// How long a peer that is stopped in mid-copy is waited for in silence.
    patience: Duration,
}

impl Exposed {
    pub fn new(span: Span, patience: Duration) -> Result<Self> {
        let table = BufferTable::new()?;
        table.lock().put(ID, span);
        Ok(Self { table, admitted: Mutex::default(), patience })
    }

    pub fn span(&self) -> Result<Span> {
        self.table.lock().get(ID)
    }

    /// Its serial number on `board`, where `last` was the latest given out.
    pub fn admit(&self, board: &Arc<Board>, last: &mut u64, process: Option<u32>) -> Result<u64> {
        let mut admitted = lock(&self.admitted);
        admitted.retain(|(board, serial, _)| !(board.is_withdrawn() && board.revoke(*serial)));
        if let Some((_, serial, _)) = admitted.iter().find(|it| Arc::ptr_eq(&it.0, board)) {
            return Ok(*serial);
        }
        let full = || error!(OutOfResources, "too many GPU buffers are open to one peer");
        *last = board.admit(*last).ok_or_else(full)?;
        admitted.push((board.clone(), *last, process));
        Ok(*last)
    }
}

impl uct::Exposure for Exposed {
    fn key(&self) -> &[u8] {
        self.table.name()
    }

    fn has_atomics(&self) -> bool {
        false
    }
}

/// A copy that has started cannot be called back, and would land in whatever the memory is used for next.
impl Drop for Exposed {
    fn drop(&mut self) {
        let (mut admitted, mut start) = (lock(&self.admitted), Some(Instant::now()));
        loop {
            admitted.retain(|(board, serial, id)| {
                !board.revoke(*serial) && !Process::is_gone(id.unwrap_or_else(|| board.finder()))
            });
            if self.table.lock().close() && admitted.is_empty() {
                break;
            }
            if start.take_if(|start| start.elapsed() > self.patience).is_some() {
                ucs::log!(
                    Warn,
                    "deregistering GPU memory waits for a peer to end its copy or exit"
                );
            }
            std::thread::sleep(Duration::from_micros(20));
        }
    }
}
