//! A frame on the stream: its length, code and word in little-endian order, then its payload.

use ucs::{Result, error};
use uct::{Header, WHOLE_FRAME};

/// The bytes in front of each payload.
pub const HEAD: usize = 16;

/// The longest payload: a full fragment behind the longest prefix.
pub const MAX_FRAME: usize = (1 << 20) + WHOLE_FRAME;

#[inline]
pub fn encode(header: Header, len: usize) -> [u8; HEAD] {
    debug_assert!(len <= MAX_FRAME);
    (len as u128 | u128::from(header.code) << 32 | u128::from(header.word) << 64).to_le_bytes()
}

/// The header and the payload's length, which is checked.
#[inline]
pub fn decode(head: [u8; HEAD]) -> Result<(Header, usize)> {
    let bits = u128::from_le_bytes(head);
    let len = bits as u32 as usize;
    if len > MAX_FRAME {
        return Err(error!(Protocol, "a TCP frame claims {len} bytes; the limit is {MAX_FRAME}"));
    }
    Ok((Header { code: (bits >> 32) as u32, word: (bits >> 64) as u64 }, len))
}
