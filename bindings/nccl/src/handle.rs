//! What NCCL carries from a listener to whoever connects: the listener's number and its worker's
//! address. The address checks itself, and the number is followed by its complement.

use ucp::Address;
use ucs::{Result, error};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::abi::HANDLE_LEN;

const ROOM: usize = HANDLE_LEN - 2 * size_of::<u32>();

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Handle {
    listener: u32,
    complement: u32,
    address: [u8; ROOM],
}

impl Handle {
    pub fn new(worker: &Address, listener: u32) -> Self {
        let (bytes, mut address) = (worker.shortened(ROOM).to_bytes(), [0; ROOM]);
        address[..bytes.len()].copy_from_slice(&bytes);
        Self { listener, complement: !listener, address }
    }

    pub fn read(&self) -> Result<(Address, u32)> {
        let address = Address::from_bytes(&self.address)?;
        if self.listener != !self.complement {
            return Err(error!(InvalidAddress, "the listener's number in the handle is garbled"));
        }
        Ok((address, self.listener))
    }
}
