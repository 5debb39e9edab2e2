//! One started operation, which keeps its buffer alive and holds the library to its completion.
//!
//! The moment that an operation completes, a buffer that it read is overwritten, and one that it wrote
//! is copied. So a completion that comes too early shows as wrong bytes at one end or the other.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use ucp::ErrorKind;
use ucp::raw::{Completion, Data, Outcome, RequestId, Started};

use crate::Buffer;
use crate::buffer::{IS_APPLICATION, PAGE, is_poison};

/// What an operation does with memory.
pub enum Access {
    None,
    Reads(Buffer),
    Writes(Buffer),
}

struct Slot {
    access: Access,
    end: OnceLock<End>,
}

struct End {
    outcome: Outcome,
    /// The pages of the buffer that it wrote, but for those that were all poison.
    pages: Vec<Option<Vec<u8>>>,
    /// The rule that the library broke. It is raised by the test, not inside the library.
    misuse: Option<String>,
}

/// The pending operations by number, so that a second completion is caught and frees nothing twice.
static PENDING: Mutex<BTreeMap<usize, Arc<Slot>>> = Mutex::new(BTreeMap::new());
static NUMBER: AtomicUsize = AtomicUsize::new(0);

impl Slot {
    fn finish(&self, outcome: Outcome) {
        let mut pages = Vec::new();
        match &self.access {
            Access::None => {}
            Access::Reads(buffer) => buffer.memory.write(0, &vec![0xee; buffer.memory.span.len]),
            Access::Writes(buffer) => {
                // SAFETY: an operation that is over leaves its buffer alone.
                let image = unsafe { buffer.memory.view() };
                pages.extend(image.chunks(PAGE).map(|it| (!is_poison(it)).then(|| it.to_vec())));
            }
        }
        let misuse = match &self.access {
            _ if !IS_APPLICATION.get() => Some("it completed on the library's thread".into()),
            Access::None => None,
            Access::Reads(buffer) | Access::Writes(buffer) => buffer.misuse(),
        };
        let end = End { outcome, pages, misuse };
        assert!(self.end.set(end).is_ok(), "an operation was done and also completed");
    }
}

fn notify(number: *mut (), outcome: Outcome) {
    let slot = PENDING.lock().unwrap().remove(&number.addr());
    slot.expect("an operation completed twice").finish(outcome);
}

/// An operation that has been started. Dropping it changes nothing.
pub struct Operation {
    slot: Arc<Slot>,
    pub(crate) id: Option<RequestId>,
}

impl Operation {
    /// The memory behind the `Data` that `start` gets stays valid until the operation is over.
    pub(crate) fn start(
        access: Access,
        start: impl FnOnce(Data, &mut dyn FnMut() -> Option<Completion>) -> Started,
    ) -> Self {
        let data = match &access {
            Access::None => Data::empty(),
            Access::Reads(buffer) | Access::Writes(buffer) => buffer.data(),
        };
        let (slot, mut asked) = (Arc::new(Slot { access, end: OnceLock::new() }), false);
        let started = start(data, &mut || {
            let number = NUMBER.fetch_add(1, Relaxed);
            PENDING.lock().unwrap().insert(number, slot.clone());
            asked = true;
            // SAFETY: `notify` is a safe function.
            Some(unsafe { Completion::new(notify, std::ptr::without_provenance_mut(number)) })
        });
        assert_eq!(asked, matches!(started, Started::Pending(_)), "only pending work completes");
        let id = match started {
            Started::Pending(id) => Some(id),
            Started::Done(outcome) => {
                slot.finish(outcome);
                None
            }
        };
        Self { slot, id }
    }

    /// Whether it has ended.
    pub fn is_over(&self) -> bool {
        self.slot.end.get().is_some()
    }

    #[track_caller]
    fn end(&self) -> &End {
        let end = self.slot.end.get().expect("the operation is over");
        assert_eq!(end.misuse, None);
        end
    }

    /// How it ended.
    #[track_caller]
    pub fn outcome(&self) -> &Outcome {
        &self.end().outcome
    }

    /// The kind of its error, if it failed.
    #[track_caller]
    pub fn failure(&self) -> Option<ErrorKind> {
        self.outcome().result.as_ref().err().map(|error| error.kind())
    }

    /// At most `len` bytes of the buffer that it wrote, which has not changed since it ended, and is poison
    /// beyond them.
    #[track_caller]
    fn first_bytes(&self, len: usize) -> Vec<u8> {
        let Access::Writes(buffer) = &self.slot.access else { panic!("it writes no buffer") };
        // SAFETY: an operation that is over leaves its buffer alone.
        let (pages, image) = (&self.end().pages, unsafe { buffer.memory.view() });
        for (index, (now, then)) in image.chunks(PAGE).zip(pages).enumerate() {
            let is_same = then.as_ref().map_or_else(|| is_poison(now), |then| now == then);
            assert!(is_same, "page {index} of a buffer changed after its completion");
        }
        let mut bytes = Vec::new();
        for run in buffer.runs_in(&image) {
            let (wanted, rest) = run.split_at(run.len().min(len - bytes.len()));
            assert!(is_poison(rest), "a buffer was written beyond its message of {len} bytes");
            bytes.extend_from_slice(wanted);
        }
        bytes
    }

    /// All the data of the buffer that it wrote, which has not changed since it ended.
    #[track_caller]
    pub fn bytes(&self) -> Vec<u8> {
        self.first_bytes(usize::MAX)
    }

    /// The bytes that a receive says it delivered. The rest of its buffer is untouched.
    #[track_caller]
    pub fn received(&self) -> Vec<u8> {
        let bytes = self.first_bytes(self.outcome().len);
        assert_eq!(bytes.len(), self.outcome().len, "it claims more than its buffer holds");
        bytes
    }

    /// The old value that an atomic fetched.
    #[track_caller]
    pub fn fetched(&self) -> u64 {
        self.bytes().iter().rfold(0, |word, &byte| word << 8 | u64::from(byte))
    }
}
