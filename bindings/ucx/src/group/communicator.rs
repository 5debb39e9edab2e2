//! Communicators, channels and logical endpoints.

use std::ffi::{c_int, c_uint};

use ucg::{Communicator, DeviceCommunicator, Endpoint, Group, Requirements, Window};
use ucs::{Result, error};

use super::{Code, answer, call, create_in, destroy, given};
use crate::abi::{Out, Pointer};

/// `ucr_channel_t`.
#[repr(C)]
struct Channel<'a> {
    communicator: Option<&'a Communicator>,
    peer: c_int,
    index: c_uint,
}

impl<'a> Channel<'a> {
    fn open(self) -> Result<ucg::Channel<'a>> {
        given(self.communicator)?.channel(self.peer as usize, self.index as usize)
    }
}

/// A structure of another size may be shorter, so only its size is read. That has it refused on every rank.
///
/// # Safety
/// It is null, or as long as it says.
unsafe fn read(requirements: *const Requirements) -> Requirements {
    // SAFETY: passed on to the caller. The size comes first, and any bits are valid in each field.
    unsafe {
        match requirements.cast::<usize>().as_ref().copied().unwrap_or(0) {
            size if size == size_of::<Requirements>() => requirements.read(),
            size => Requirements { size, version: 0, ..Requirements::default() },
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucr_communicator_create(
    group: Option<&Group>,
    requirements: *const Requirements,
    communicator: Option<Out<Option<Box<Communicator>>>>,
) -> Code {
    // SAFETY: the caller passes requirements.
    let requirements = unsafe { read(requirements) };
    create_in(group, communicator, |group| group.communicator(&requirements))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucr_device_communicator_create(
    group: Option<&Group>,
    requirements: *const Requirements,
    communicator: Option<Out<Option<Box<Communicator>>>>,
) -> Code {
    // SAFETY: the caller passes requirements.
    let requirements = unsafe { read(requirements) };
    create_in(group, communicator, |group| group.device_communicator(&requirements))
}

#[unsafe(no_mangle)]
extern "C" fn ucr_communicator_destroy(communicator: Option<Box<Communicator>>) {
    destroy(communicator);
}

#[unsafe(no_mangle)]
extern "C" fn ucr_communicator_on_device(
    communicator: Option<&Communicator>,
    handle: Option<Out<DeviceCommunicator>>,
) -> Code {
    answer(handle, || given(communicator)?.on_device())
}

#[unsafe(no_mangle)]
extern "C" fn ucr_communicator_check(communicator: Option<&Communicator>) -> Code {
    call(|| given(communicator)?.check())
}

#[unsafe(no_mangle)]
extern "C" fn ucr_communicator_barrier(communicator: Option<&Communicator>, index: c_uint) -> Code {
    call(|| given(communicator)?.barrier(index as usize))
}

#[unsafe(no_mangle)]
extern "C" fn ucr_communicator_flush(communicator: Option<&Communicator>) -> Code {
    call(|| given(communicator)?.flush())
}

#[unsafe(no_mangle)]
extern "C" fn ucr_channel_put(
    channel: Channel,
    to: Option<&Window>,
    to_offset: usize,
    from: Option<&Window>,
    from_offset: usize,
    size: usize,
) -> Code {
    call(|| channel.open()?.put((given(to)?, to_offset), (given(from)?, from_offset), size))
}

#[unsafe(no_mangle)]
extern "C" fn ucr_channel_put_with_signal(
    channel: Channel,
    to: Option<&Window>,
    to_offset: usize,
    from: Option<&Window>,
    from_offset: usize,
    size: usize,
) -> Code {
    call(|| {
        channel.open()?.put_with_signal((given(to)?, to_offset), (given(from)?, from_offset), size)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucr_channel_signal(channel: Channel) -> Code {
    call(|| channel.open()?.signal())
}

#[unsafe(no_mangle)]
extern "C" fn ucr_channel_wait(channel: Channel) -> Code {
    call(|| channel.open()?.wait())
}

#[unsafe(no_mangle)]
extern "C" fn ucr_channel_flush(channel: Channel) -> Code {
    call(|| channel.open()?.flush())
}

#[unsafe(no_mangle)]
extern "C" fn ucr_endpoint_unicast(
    communicator: Option<&Communicator>,
    window: Option<&Window>,
    offset: usize,
    peer: c_int,
    endpoint: Option<Out<Endpoint>>,
) -> Code {
    answer(endpoint, || given(communicator)?.endpoint((given(window)?, offset), peer as usize))
}

#[unsafe(no_mangle)]
extern "C" fn ucr_endpoint_multicast(
    communicator: Option<&Communicator>,
    window: Option<&Window>,
    offset: usize,
    endpoint: Option<Out<Endpoint>>,
) -> Code {
    answer(endpoint, || given(communicator)?.multicast((given(window)?, offset)))
}

#[unsafe(no_mangle)]
extern "C" fn ucr_endpoint_put(
    communicator: Option<&Communicator>,
    to: Endpoint,
    from: Option<&Window>,
    offset: usize,
    size: usize,
) -> Code {
    call(|| given(communicator)?.put(to, (given(from)?, offset), size))
}

#[unsafe(no_mangle)]
extern "C" fn ucr_endpoint_get(
    communicator: Option<&Communicator>,
    to: Option<&Window>,
    offset: usize,
    from: Endpoint,
    size: usize,
) -> Code {
    call(|| given(communicator)?.get((given(to)?, offset), from, size))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucr_endpoint_add(
    communicator: Option<&Communicator>,
    to: Endpoint,
    kind: c_uint,
    value: Pointer,
) -> Code {
    call(|| {
        let (communicator, value) = (given(communicator)?, given(std::ptr::NonNull::new(value))?);
        // SAFETY: the caller passes a number of this type.
        unsafe {
            match kind {
                0 => communicator.add(to, value.cast::<u32>().read()),
                1 => communicator.add(to, value.cast::<u64>().read()),
                2 => communicator.add(to, value.cast::<f32>().read()),
                3 => communicator.add(to, value.cast::<f64>().read()),
                _ => Err(error!(InvalidInput, "{kind} is not a ucr_number_t")),
            }
        }
    })
}
