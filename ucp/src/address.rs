//! A worker's address: who it is, the secret that admits a peer, and where it listens.
//!
//! The bytes are self-delimiting, carry a version and end in a checksum, so a garbled or foreign
//! address is refused before anything is dialled.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use ucs::{Identity, Result, error};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::wire::VERSION;

const MAGIC: [u8; 3] = *b"UCR";
const CHECKSUM: usize = 4;

/// The most network addresses that one worker advertises.
pub(crate) const MAX_SOCKETS: usize = 16;

pub(crate) type Secret = [u8; 16];

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct Fixed {
    magic: [u8; 3],
    version: u8,
    len: u16,
    id: u64,
    secret: Secret,
    kernel: u64,
    network: u64,
    /// Whether it listens on a Unix socket, and above that bit the length of the identity that follows.
    local: u8,
}

/// What a peer needs to reach a worker. It holds a secret: whoever has it can connect.
#[derive(Clone, PartialEq, Eq)]
pub struct Address {
    pub(crate) id: u64,
    pub(crate) secret: Secret,
    pub(crate) kernel: u64,
    pub(crate) network: u64,
    /// Whether it listens on a Unix socket.
    pub(crate) local: bool,
    pub(crate) identity: Identity,
    pub(crate) sockets: Vec<SocketAddr>,
}

impl Address {
    /// How many bytes [`Address::length`] needs.
    pub const PREFIX: usize = 6;
    /// No address is longer.
    pub const MAX_LEN: usize =
        size_of::<Fixed>() + size_of::<Identity>() + MAX_SOCKETS * 19 + CHECKSUM;

    /// The worker's incarnation id: random, and never used again.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The worker's process, as logs and errors name it.
    pub fn identity(&self) -> Identity {
        self.identity
    }

    /// The address as bytes, to hand to peers.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut sockets = Vec::new();
        for socket in &self.sockets {
            let ip = match socket.ip() {
                IpAddr::V4(ip) => ip.octets().to_vec(),
                IpAddr::V6(ip) => ip.octets().to_vec(),
            };
            sockets.extend([&[ip.len() as u8][..], &socket.port().to_le_bytes(), &ip].concat());
        }
        let Self { id, secret, kernel, network, local, .. } = *self;
        let identity = self.identity.trimmed();
        let len = (size_of::<Fixed>() + identity.len() + sockets.len() + CHECKSUM) as u16;
        let local = u8::from(local) | (identity.len() as u8) << 1;
        let fixed =
            Fixed { magic: MAGIC, version: VERSION, len, id, secret, kernel, network, local };
        let mut bytes = [fixed.as_bytes(), identity, &sockets].concat();
        bytes.extend_from_slice(&blake3::hash(&bytes).as_bytes()[..CHECKSUM]);
        bytes
    }

    /// The address with only as many of its network addresses, the preferred first, as fit in `len`
    /// bytes. 77 hold loopback and one other. Its identity goes first, which the handshake tells again.
    #[must_use]
    pub fn shortened(&self, len: usize) -> Self {
        let mut short = self.clone();
        if short.to_bytes().len() > len {
            short.identity = Identity::default();
        }
        while short.to_bytes().len() > len && short.sockets.pop().is_some() {}
        short
    }

    /// The length of the address that starts with these bytes.
    pub fn length(prefix: &[u8; Self::PREFIX]) -> Result<usize> {
        let [magic @ .., version, low, high] = *prefix;
        if magic != MAGIC {
            let remedy = "every process of a job must use UCR";
            return Err(error!(InvalidAddress, "this is not a UCR worker address; {remedy}"));
        }
        if version != VERSION {
            let remedy = "every process of a job must use the same release";
            return Err(error!(
                InvalidAddress,
                "the worker address has version {version}, and this UCR reads {VERSION}; {remedy}"
            ));
        }
        let len = usize::from(u16::from_le_bytes([low, high]));
        let possible = size_of::<Fixed>() + CHECKSUM..=Self::MAX_LEN;
        possible.contains(&len).then_some(len).ok_or_else(|| garbled("its length is impossible"))
    }

    /// Reads an address. Padding after it is ignored.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let short = || garbled("it is cut short");
        let len = Self::length(bytes.first_chunk().ok_or_else(short)?)?;
        let (bytes, checksum) = bytes.get(..len).ok_or_else(short)?.split_at(len - CHECKSUM);
        if blake3::hash(bytes).as_bytes()[..CHECKSUM] != *checksum {
            return Err(garbled("its checksum is wrong"));
        }
        let (fixed, rest) = Fixed::read_from_prefix(bytes).map_err(|_| short())?;
        let (identity, mut rest) =
            rest.split_at_checked((fixed.local >> 1).into()).ok_or_else(short)?;
        let identity =
            Identity::from_trimmed(identity).ok_or_else(|| garbled("its name is too long"))?;
        let mut sockets = Vec::new();
        while let Some((&[len, low, high], tail)) = rest.split_first_chunk() {
            let (ip, tail) = tail.split_at_checked(len.into()).ok_or_else(short)?;
            let v4 = <[u8; 4]>::try_from(ip).map(IpAddr::from);
            let ip = v4.or(<[u8; 16]>::try_from(ip).map(IpAddr::from)).map_err(|_| short())?;
            sockets.push(SocketAddr::new(ip, u16::from_le_bytes([low, high])));
            rest = tail;
        }
        let Fixed { id, secret, kernel, network, local, .. } = fixed;
        if id == 0 {
            return Err(garbled("it names no worker"));
        }
        Ok(Self { id, secret, kernel, network, local: local & 1 != 0, identity, sockets })
    }
}

fn garbled(why: &str) -> ucs::Error {
    error!(InvalidAddress, "the worker address is garbled: {why}")
}

/// It leaves the secret out.
impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "worker {:016x} of {} at {:?}", self.id, self.identity, self.sockets)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Address {
        let sockets = vec!["127.0.0.1:80".parse().unwrap(), "[::1]:65535".parse().unwrap()];
        let identity = Identity::new("node", 12, Some(3));
        Address { id: 7, secret: [9; 16], kernel: 1, network: 2, local: true, identity, sockets }
    }

    #[test]
    fn an_address_survives_padding() {
        let padded = [sample().to_bytes(), vec![0xff; 100]].concat();
        assert_eq!(Address::from_bytes(&padded).unwrap(), sample());
    }

    #[test]
    fn a_shortened_address_keeps_the_preferred_sockets() {
        assert_eq!(sample().shortened(89), sample());
        assert_eq!(sample().shortened(77), Address { identity: Identity::default(), ..sample() });
        assert_eq!(sample().shortened(76).sockets, sample().sockets[..1]);
    }

    #[test]
    fn any_flipped_bit_or_missing_byte_is_refused() {
        let bytes = sample().to_bytes();
        for bit in 0..bytes.len() * 8 {
            let mut bytes = bytes.clone();
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert!(Address::from_bytes(&bytes).is_err(), "bit {bit}");
        }
        assert!((0..bytes.len()).all(|len| Address::from_bytes(&bytes[..len]).is_err()));
    }
}
