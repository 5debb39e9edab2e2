//! The memory that a trial moves, and the data that it must hold afterwards.
//!
//! Each round and direction has data of its own, so bytes that are lost, stale, misplaced or
//! reflected all fail the check.

use std::sync::Arc;

use ucp::Context;
use ucp::raw::{Registration, Rights};
use ucs::os::Mapping;
use ucs::{MemoryKind, Result, Span, error};
use uct::{Device, Piece};

/// How many different starting points the pattern has. It is prime.
const SHIFTS: usize = 65521;

/// Random bytes that both ends derive from one seed.
pub struct Pattern(Vec<u8>);

impl Pattern {
    pub fn new(seed: u64, len: usize) -> Result<Self> {
        let (mut bytes, mut state) = (vector(len + SHIFTS + 8)?, seed | 1);
        for word in bytes.as_chunks_mut().0 {
            state ^= state << 13;
            state ^= state >> 7;
            state ^= state << 17;
            *word = state.to_le_bytes();
        }
        Ok(Self(bytes))
    }

    /// The `len` bytes that one end offers in `round`.
    pub fn of(&self, round: usize, from_leader: bool, len: usize) -> &[u8] {
        &self.0[(round * 2 + usize::from(from_leader)) % SHIFTS..][..len]
    }
}

fn vector(len: usize) -> Result<Vec<u8>> {
    let mut vector = Vec::new();
    vector
        .try_reserve_exact(len)
        .map_err(|_| error!(OutOfResources, "cannot allocate {len} bytes"))?;
    vector.resize(len, 0);
    Ok(vector)
}

pub struct Buffer {
    pub span: Span,
    device: Option<Arc<dyn Device>>,
    owner: Owner,
}

enum Owner {
    Application { _memory: Mapping },
    Library(Registration),
}

impl Buffer {
    /// Memory such as an application has. What `is_target` of one-sided operations comes from UCR.
    pub fn new(context: &Context, kind: MemoryKind, len: usize, is_target: bool) -> Result<Self> {
        let device = (kind != MemoryKind::Host).then(|| context.device().cloned()).transpose()?;
        let (span, owner) = if is_target || device.is_some() {
            let memory = context.allocate_span(len, kind, None, Rights::all())?;
            (memory.span(), Owner::Library(memory))
        } else {
            let memory = Mapping::private(len.max(1))?;
            (memory.span().take(len), Owner::Application { _memory: memory })
        };
        Ok(Self { span, device, owner })
    }

    /// The packed key of a target.
    pub fn key(&self) -> Option<Vec<u8>> {
        match &self.owner {
            Owner::Library(registration) => Some(registration.key()),
            Owner::Application { .. } => None,
        }
    }

    /// Writes `bytes` at the start.
    ///
    /// # Safety
    /// No operation is using the buffer.
    pub unsafe fn fill(&self, bytes: &[u8]) -> Result<()> {
        let to = self.span.take(bytes.len());
        // SAFETY: the caller vouches that the memory is idle, and both spans have one length.
        unsafe {
            match &self.device {
                Some(device) => copy(&**device, Span::from(bytes).take(to.len), to),
                None => {
                    Span::from(bytes).copy_to(to);
                    Ok(())
                }
            }
        }
    }

    /// Fails unless the buffer starts with `expected`, which is messages of `size` bytes.
    ///
    /// # Safety
    /// No operation is using the buffer.
    pub unsafe fn check(&self, expected: &[u8], size: usize) -> Result<()> {
        let (mut span, mut copied) = (self.span.take(expected.len()), Vec::new());
        if let Some(device) = &self.device {
            copied = vector(span.len)?;
            // SAFETY: the caller vouches that the memory is idle, and both spans have one length.
            unsafe { copy(&**device, span, copied.as_mut_slice().into()) }?;
            span = copied.as_slice().into();
        }
        // SAFETY: it is mapped host memory that nothing writes now.
        let found = unsafe { std::slice::from_raw_parts(span.address, span.len) };
        if found == expected {
            return Ok(());
        }
        let at = found.iter().zip(expected).take_while(|(found, wanted)| found == wanted).count();
        let (byte, message, found, expected) = (at % size, at / size, found[at], expected[at]);
        drop(copied);
        Err(error!(
            Protocol,
            "wrong data: byte {byte} of message {message} is {found:#04x}, not {expected:#04x}"
        ))
    }
}

unsafe fn copy(device: &dyn Device, from: Span, to: Span) -> Result<()> {
    // SAFETY: the callers' spans outlive this call, which waits for the copy.
    unsafe { device.copy(&[Piece { from, to }]) }?.wait()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flipped_bit_stale_data_and_an_echo_all_fail_the_check() {
        let pattern = Pattern::new(7, 64).unwrap();
        let buffer = Buffer::new(&Context::new().unwrap(), MemoryKind::Host, 64, false).unwrap();
        let expected = pattern.of(5, true, 64);
        // SAFETY: the buffer is in no operation.
        let check = |bytes: &[u8]| unsafe { buffer.fill(bytes).and(buffer.check(expected, 16)) };
        assert_eq!(check(expected), Ok(()));
        let mut flipped = expected.to_vec();
        flipped[63] ^= 1;
        assert!(check(&flipped).unwrap_err().to_string().contains("byte 15 of message 3"));
        assert!(check(pattern.of(4, true, 64)).is_err());
        assert!(check(pattern.of(5, false, 64)).is_err());
    }
}
