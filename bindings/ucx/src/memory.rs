//! `ucp_mem_h` and `ucp_rkey_h`.

use std::ffi::c_int;
use std::{ptr, slice};

use ucp::raw::{EndpointId, Registration, RemoteKey, Rights};
use ucs::os::Place;
use ucs::{MemoryKind, Result, Span, error};

use crate::abi::*;
use crate::call::{Plain, block, start};
use crate::context::Context;
use crate::datatype::{memory_kind, memory_type};
use crate::endpoint::Endpoint;
use crate::status::{boundary, report, required};
use crate::worker::{Owner, copy_out};

/// A remote key, and whom to ask for a mapping of its memory.
pub struct Key {
    /// Bytes that are no key fail when they are used. Open MPI 4.1 unpacks stray bytes, and then
    /// discards the result, in each `MPI_Rget` and `MPI_Rput` on a dynamic window.
    inner: Result<RemoteKey>,
    owner: Owner,
    peer: EndpointId,
}

/// The key behind a caller's handle.
#[inline(always)]
pub fn usable(key: Option<&Key>) -> Result<&RemoteKey> {
    key.and_then(Key::usable).ok_or_else(|| unusable(key))
}

impl Key {
    #[inline(always)]
    pub fn usable(&self) -> Option<&RemoteKey> {
        self.inner.as_ref().ok()
    }
}

#[cold]
fn unusable(key: Option<&Key>) -> ucs::Error {
    let garbled = key.and_then(|key| key.inner.clone().err());
    garbled.unwrap_or_else(|| error!(InvalidInput, "the remote key is null"))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_mem_map(
    context: &Context,
    params: Masked<ucp_mem_map_params_t>,
    handle: Out<Box<Registration>>,
) -> Status {
    boundary(|| {
        if params.with(UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER).is_some() {
            return Err(no_export());
        }
        let len = required(given!(params.length, UCP_MEM_MAP_PARAM_FIELD_LENGTH), "length")?;
        let address = given!(params.address, UCP_MEM_MAP_PARAM_FIELD_ADDRESS).unwrap_or_default();
        let flags = given!(params.flags, UCP_MEM_MAP_PARAM_FIELD_FLAGS).unwrap_or(0);
        let protection = given!(params.prot, UCP_MEM_MAP_PARAM_FIELD_PROT).unwrap_or(!0);
        let mut rights = Rights::empty();
        rights.set(Rights::READ, protection & UCP_MEM_MAP_PROT_REMOTE_READ != 0);
        rights.set(Rights::WRITE, protection & UCP_MEM_MAP_PROT_REMOTE_WRITE != 0);
        let kind = given!(params.memory_type, UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE);
        let kind = kind.filter(|&kind| kind != UCS_MEMORY_TYPE_UNKNOWN);
        let kind = kind.map_or(Ok(MemoryKind::Host), memory_kind)?;

        let (allocate, fixed) = (flags & UCP_MEM_MAP_ALLOCATE != 0, flags & UCP_MEM_MAP_FIXED != 0);
        let (context, span) = (&context.inner, Span::new(address, len));
        if fixed && (!allocate || address.is_null() || kind != MemoryKind::Host) {
            return Err(error!(
                InvalidInput,
                "UCP_MEM_MAP_FIXED needs ALLOCATE, and a host address"
            ));
        } else if !allocate && address.is_null() && len > 0 {
            return Err(error!(InvalidInput, "give an address to map, or UCP_MEM_MAP_ALLOCATE"));
        } else if (fixed || !allocate) && address.addr().checked_add(len).is_none() {
            return Err(error!(
                InvalidInput,
                "{len} bytes at {address:p} pass the end of the address space"
            ));
        }
        // SAFETY: the caller lends its memory until it unmaps it, or gives up what is at a fixed
        // address, which OpenSHMEM has reserved.
        let registration = unsafe {
            match (allocate, fixed) {
                (false, _) => context.register_span(span, rights),
                // Open MPI adds this address to every displacement in a dynamic window.
                _ if len == 0 => context.register_span(Span::new::<u8>(ptr::null(), 0), rights),
                (true, true) => {
                    context.allocate_span(len, kind, Some(Place::new(address.addr())?), rights)
                }
                (true, false) => context.allocate_span(len, kind, None, rights),
            }
        }?;
        handle.write(Box::new(registration));
        Ok(UCS_OK)
    })
}

fn no_export() -> ucs::Error {
    error!(Unsupported, "a memory handle cannot be exported to another process; use a remote key")
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_unmap(_context: Pointer, registration: Option<Box<Registration>>) -> Status {
    boundary(|| {
        drop(registration);
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_query(registration: &Registration, attr: Masked<ucp_mem_attr_t>) -> Status {
    answer!(attr.address, UCP_MEM_ATTR_FIELD_ADDRESS, registration.span().address.cast());
    answer!(attr.length, UCP_MEM_ATTR_FIELD_LENGTH, registration.span().len);
    answer!(attr.mem_type, UCP_MEM_ATTR_FIELD_MEM_TYPE, memory_type(registration.kind()));
    UCS_OK
}

/// The advice is for a network card that pages on demand, so only its range is checked.
#[unsafe(no_mangle)]
extern "C" fn ucp_mem_advise(
    _context: Pointer,
    registration: &Registration,
    params: Masked<ucp_mem_advise_params_t>,
) -> Status {
    boundary(|| {
        let address =
            required(given!(params.address, UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS), "address")?;
        let len = required(given!(params.length, UCP_MEM_ADVISE_PARAM_FIELD_LENGTH), "length")?;
        let span = registration.span();
        let offset = address.addr().wrapping_sub(span.address.addr());
        match span.len.checked_sub(offset) {
            Some(room) if len <= room => Ok(UCS_OK),
            _ => Err(error!(InvalidInput, "the advice is for memory outside the mapping")),
        }
    })
}

fn pack(registration: &Registration, to: Out<Pointer>, len: Out<usize>) -> Result<Status> {
    let key = registration.key();
    to.write(copy_out(&key)?);
    len.write(key.len());
    Ok(UCS_OK)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_pack(
    _context: Pointer,
    registration: &Registration,
    to: Out<Pointer>,
    len: Out<usize>,
) -> Status {
    boundary(|| pack(registration, to, len))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_memh_pack(
    registration: &Registration,
    params: Masked<ucp_memh_pack_params_t>,
    to: Out<Pointer>,
    len: Out<usize>,
) -> Status {
    let flags = given!(params.flags, UCP_MEMH_PACK_PARAM_FIELD_FLAGS).unwrap_or(0);
    boundary(|| match flags & UCP_MEMH_PACK_FLAG_EXPORT {
        0 => pack(registration, to, len),
        _ => Err(no_export()),
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_rkey_buffer_release(packed: Pointer) {
    // SAFETY: it came from `copy_out`.
    unsafe { libc::free(packed) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_memh_buffer_release(packed: Pointer, _params: Pointer) {
    // SAFETY: the contracts are the same.
    unsafe { ucp_rkey_buffer_release(packed) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_rkey_unpack(
    endpoint: &Endpoint,
    packed: *const u8,
    key: Out<Box<Key>>,
) -> Status {
    boundary(|| {
        // SAFETY: what starts as a key does has as many bytes as its start says.
        let inner = unsafe {
            let prefix = packed.cast::<[u8; RemoteKey::PREFIX]>().as_ref();
            let prefix = prefix.ok_or_else(|| error!(InvalidAddress, "the packed key is null"))?;
            RemoteKey::length(prefix)
                .and_then(|len| RemoteKey::from_bytes(slice::from_raw_parts(packed, len)))
        };
        key.write(Box::new(Key {
            inner,
            owner: Owner::new(endpoint.worker()),
            peer: endpoint.peer,
        }));
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_destroy(_key: Option<Box<Key>>) {}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_compare(
    _worker: Pointer,
    first: &Key,
    second: &Key,
    _params: Pointer,
    order: Out<c_int>,
) -> Status {
    boundary(|| {
        let (first, second) = (usable(Some(first))?, usable(Some(second))?);
        order.write(first.to_bytes().cmp(&second.to_bytes()) as c_int);
        Ok(UCS_OK)
    })
}

/// The first call on a key asks its owner's process, which answers without the application's help.
#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_ptr(key: &Key, address: u64, pointer: Out<Pointer>) -> Status {
    let Key { inner: Ok(inner), owner, peer } = key else { return report(unusable(Some(key))) };
    let mapping = inner.mapping().or_else(|| {
        let worker = owner.get();
        block(worker, |params| {
            start::<Plain>(worker, params, |entered, call| {
                Ok(entered.map(*peer, inner, call.if_pending()))
            })
        });
        inner.mapping().or_else(|| worker.enter().map_on_device(*peer, inner))
    });
    // OpenSHMEM asks about every peer, so having no mapping is an answer and not an error to log.
    let Some(mapping) = mapping else { return UCS_ERR_UNREACHABLE };
    let rest = mapping.skip(address.wrapping_sub(inner.address()) as usize);
    if rest.len == 0 {
        return UCS_ERR_INVALID_ADDR;
    }
    pointer.write(rest.address.cast());
    UCS_OK
}
