//! Lists and outcomes as bytes, for what ranks tell each other.

use ucs::{Error, ErrorKind, Result, error};

/// A list of byte strings, each after its length.
pub fn pack<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for part in parts {
        bytes.extend((part.as_ref().len() as u32).to_le_bytes());
        bytes.extend(part.as_ref());
    }
    bytes
}

pub fn unpack(mut bytes: &[u8]) -> Result<Vec<&[u8]>> {
    let mut parts = Vec::new();
    while let Some((len, rest)) = bytes.split_first_chunk() {
        let part;
        (part, bytes) =
            rest.split_at_checked(u32::from_le_bytes(*len) as usize).ok_or_else(garbled)?;
        parts.push(part);
    }
    Ok(parts)
}

/// A list that must have `N` parts.
pub fn unpack_exactly<const N: usize>(bytes: &[u8]) -> Result<[&[u8]; N]> {
    unpack(bytes)?.try_into().map_err(|_| garbled())
}

pub fn garbled() -> Error {
    error!(Protocol, "a rank sent a malformed message; all must use one release of UCR")
}

/// A value after a zero, or an error's message after its kind.
pub fn encode(outcome: Result<&[u8], &Error>) -> Vec<u8> {
    match outcome {
        Ok(value) => [&[0], value].concat(),
        Err(error) => [&[error.kind() as u8], error.to_string().as_bytes()].concat(),
    }
}

pub fn decode(bytes: &[u8]) -> Result<&[u8]> {
    match bytes.split_first().ok_or_else(garbled)? {
        (0, value) => Ok(value),
        (&kind, text) => Err(Error::new(ErrorKind::from_code(kind), ucs::printable(text))),
    }
}
