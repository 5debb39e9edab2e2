//! Where in a peer's memory an operation goes, and how that travels in a frame's prefix.

use ucs::{Result, Span};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::data::{Bytes, Data, malformed};

/// A place in a peer's registered memory, by that peer's addresses. Its length is the local buffer's.
#[derive(Clone, Debug)]
pub enum Remote {
    /// Contiguous bytes from this address.
    At(u64),
    /// Blocks of `block` bytes, with `stride` bytes from each start to the next.
    Strided {
        /// The first block's address.
        address: u64,
        /// The length of a block, which divides the whole length.
        block: usize,
        /// The distance between starts.
        stride: usize,
    },
    /// Segments, each an address and a length.
    List(Vec<(u64, usize)>),
}

/// Names a registration, and proves that the sender was given its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Pass {
    pub region: u64,
    pub token: u64,
}

const STRIDED: u8 = 0;
const LIST: u8 = 1;

impl Remote {
    /// The place that these segments make up, in as few as it takes.
    pub(crate) fn of(segments: impl IntoIterator<Item = (u64, usize)>) -> Self {
        let mut list: Vec<(u64, usize)> = Vec::new();
        for (address, len) in segments.into_iter().filter(|&(_, len)| len > 0) {
            match list.last_mut() {
                Some(last) if last.0.wrapping_add(last.1 as u64) == address => last.1 += len,
                _ => list.push((address, len)),
            }
        }
        if let [(address, _)] = list[..] { Self::At(address) } else { Self::List(list) }
    }

    /// The same place of `len` bytes, which has been checked, as [`Remote::At`] if it is contiguous.
    pub(crate) fn simplify(&mut self, len: usize) {
        match *self {
            Self::Strided { address, block, stride } if block == stride || block == len => {
                *self = Self::At(address)
            }
            Self::List(ref list) => *self = Self::of(list.iter().copied()),
            _ => {}
        }
    }

    /// The address and the length of each segment of such a place.
    pub(crate) fn segments(&self, len: usize) -> impl ExactSizeIterator<Item = (u64, usize)> {
        let count = match *self {
            Self::At(_) => 1,
            Self::Strided { block, .. } => len / block,
            Self::List(ref list) => list.len(),
        };
        (0..count).map(move |index| match *self {
            Self::At(address) => (address, len),
            Self::Strided { address, block, stride } => (address + (index * stride) as u64, block),
            Self::List(ref list) => list[index],
        })
    }

    /// A prefix is the pass, and then one address, or a byte for the shape and its numbers.
    pub(crate) fn encode(&self, pass: Pass) -> Vec<u8> {
        let (shape, numbers): (&[u8], Vec<u64>) = match *self {
            Self::At(address) => (&[], vec![address]),
            Self::Strided { address, block, stride } => {
                (&[STRIDED], vec![address, block as u64, stride as u64])
            }
            Self::List(ref list) => {
                (&[LIST], list.iter().flat_map(|&(address, len)| [address, len as u64]).collect())
            }
        };
        [pass.as_bytes(), shape, numbers.as_bytes()].concat()
    }

    /// What [`Remote::encode`] gives for one address, with no allocation.
    #[inline]
    pub(crate) fn encode_at(pass: Pass, address: u64) -> [u64; 3] {
        [pass.region, pass.token, address]
    }

    pub(crate) fn decode(mut prefix: Bytes) -> Result<(Pass, Self)> {
        let pass = prefix.read()?;
        if prefix.len() == size_of::<u64>() {
            return Ok((pass, Self::At(prefix.read()?)));
        }
        let remote = match prefix.read()? {
            STRIDED => {
                let [address, block, stride]: [u64; 3] = prefix.read()?;
                Self::Strided { address, block: block as usize, stride: stride as usize }
            }
            LIST => {
                let segments = std::iter::from_fn(|| prefix.read::<[u64; 2]>().ok());
                Self::List(segments.map(|[address, len]| (address, len as usize)).collect())
            }
            _ => return Err(malformed()),
        };
        Ok((pass, remote))
    }

    /// The `len` bytes as a buffer. `locate` checks each extent, and says where it is in this process.
    pub(crate) fn data(
        &self,
        len: usize,
        locate: impl Fn(u64, usize) -> Result<Span>,
    ) -> Result<Data> {
        let mismatch = || {
            ucs::error!(InvalidInput, "the remote layout does not hold the buffer's {len} bytes")
        };
        let data = match *self {
            Self::At(address) => Data::contiguous(locate(address, len)?),
            Self::Strided { .. } if len == 0 => Data::empty(),
            Self::Strided { address, block, stride } => {
                let count =
                    len.checked_div(block).filter(|&count| count > 0).ok_or_else(mismatch)?;
                let extent =
                    (count - 1).checked_mul(stride).and_then(|gaps| gaps.checked_add(block));
                Data::strided(
                    locate(address, extent.ok_or_else(mismatch)?)?.take(block),
                    stride,
                    count,
                )
            }
            Self::List(ref list) => Data::list(
                list.iter()
                    .map(|&(address, len)| locate(address, len))
                    .collect::<Result<Vec<_>>>()?,
            ),
        };
        if data.len() == len { Ok(data) } else { Err(mismatch()) }
    }
}
