//! Logical endpoints: plain numbers that name a place in a window at one rank, or at all.
//!
//! They are resolved in software, from a table, and a multicast is one operation for each rank. No
//! switch or GPU decodes them, so they are a way to address memory and no faster than channels.

use std::ops::Range;

use ucs::{Result, error};
use zerocopy::FromZeros;

use crate::layout::{ADD_FLOAT, ADD_INTEGER, Command, GET, MULTICAST, NO_LANE, PUT};
use crate::{Communicator, Window};

/// Whether a communicator has logical endpoints. C may pass any number, so it is no enum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromZeros)]
#[repr(transparent)]
pub struct EndpointMode(u32);

impl EndpointMode {
    /// Asking for one fails with [`Unsupported`](crate::ErrorKind::Unsupported).
    pub const OFF: Self = Self(0);
    /// They work by load and store, and fall back on the transports for ranks that cannot be mapped.
    pub const FALL_BACK: Self = Self(1);
    /// They work by load and store. Unless every rank maps every other, no communicator is made.
    pub const REQUIRED: Self = Self(2);

    pub(crate) fn name(self) -> Result<&'static str> {
        let name = ["off", "that fall back", "required"].get(self.0 as usize).copied();
        name.ok_or_else(|| error!(InvalidInput, "{} is not a mode of logical endpoints", self.0))
    }
}

/// A logical endpoint, resolved in software: `ucr_endpoint_t`. It means the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Endpoint {
    /// The same for every rank's endpoint of one place. Add to it to move within the window.
    pub offset: u64,
    /// Another for each rank, and one more for multicast. It is never 0.
    pub id: u32,
}

mod sealed {
    pub trait Sealed {
        const KIND: u64;

        fn bits(self) -> u64;
    }
}

/// What can be added at an endpoint: `u32`, `u64`, `f32` or `f64`.
pub trait Number: sealed::Sealed {}

macro_rules! numbers {
    ($($type:ty: $kind:ident, $bits:expr;)+) => {$(
        impl Number for $type {}

        impl sealed::Sealed for $type {
            const KIND: u64 = $kind;

            fn bits(self) -> u64 {
                $bits(self)
            }
        }
    )+};
}

numbers! {
    u32: ADD_INTEGER, u64::from;
    u64: ADD_INTEGER, std::convert::identity;
    f32: ADD_FLOAT, |value: f32| value.to_bits().into();
    f64: ADD_FLOAT, f64::to_bits;
}

impl Communicator {
    /// The endpoint of a place in a window at `peer`.
    pub fn endpoint(&self, place: (&Window, usize), peer: usize) -> Result<Endpoint> {
        let Endpoint { offset, .. } = self.multicast(place)?;
        self.executor.group.check_peer(peer).map(|()| Endpoint { offset, id: peer as u32 + 1 })
    }

    /// The endpoint of a place in a window at every rank, this one included.
    pub fn multicast(&self, place: (&Window, usize)) -> Result<Endpoint> {
        self.check_endpoints()?;
        self.locate(place, 0).map(|offset| Endpoint { offset, id: MULTICAST })
    }

    /// Starts to copy `size` bytes at `from` on this rank to an endpoint. They have arrived after a
    /// [flush](Communicator::flush).
    pub fn put(&self, to: Endpoint, from: (&Window, usize), size: usize) -> Result<()> {
        self.at_endpoint(PUT, to, self.locate(from, size)?, size)
    }

    /// Copies `size` bytes from one rank's endpoint to `to` on this rank, and waits for them.
    pub fn get(&self, to: (&Window, usize), from: Endpoint, size: usize) -> Result<()> {
        if from.id == MULTICAST {
            return Err(error!(InvalidInput, "a get cannot be from the multicast endpoint"));
        }
        self.at_endpoint(GET, from, self.locate(to, size)?, size)
    }

    /// Adds to the aligned number at an endpoint, atomically. It is done after a flush.
    pub fn add<N: Number>(&self, to: Endpoint, value: N) -> Result<()> {
        let size = size_of::<N>();
        if !to.offset.is_multiple_of(size as u64) {
            return Err(error!(
                InvalidInput,
                "a number of {size} bytes must be at a multiple of that"
            ));
        }
        self.at_endpoint(N::KIND, to, value.bits(), size)
    }

    fn check_endpoints(&self) -> Result<()> {
        match self.requirements.endpoints {
            EndpointMode::OFF => Err(error!(
                Unsupported,
                "logical endpoints are unavailable: the requirements left them off"
            )),
            _ => Ok(()),
        }
    }

    fn ranks_of(&self, endpoint: Endpoint) -> Result<Range<u64>> {
        let (id, size) = (u64::from(endpoint.id), self.executor.group.size() as u64);
        match endpoint.id {
            MULTICAST => Ok(0..size),
            _ if (1..=size).contains(&id) => Ok(id - 1..id),
            _ => Err(error!(InvalidInput, "no endpoint has the id {id}")),
        }
    }

    fn at_endpoint(&self, kind: u64, endpoint: Endpoint, local: u64, size: usize) -> Result<()> {
        let executor = self.check_endpoints().and(self.on_host())?;
        let command = |peer| Command {
            kind,
            peer,
            remote: endpoint.offset,
            local,
            size: size as u64,
            lane: NO_LANE,
            ..Command::default()
        };
        self.ranks_of(endpoint)?.map(command).try_for_each(|command| executor.run(command))
    }
}
