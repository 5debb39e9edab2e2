//! The scatter-gather datatype: a put or a get of many buffers, each with its own remote address and key.

use std::slice;

use ucp::raw::{Data, Remote, RemoteKey};
use ucs::{Result, Span, error};

use crate::abi::*;
use crate::call::Params;
use crate::memory::{Key, usable};
use crate::status::required;

/// The `count` entries of one of a list's arrays.
///
/// # Safety
/// An array that is given has so many, for `'a`.
unsafe fn array<'a, T>(start: Option<Pointer>, count: usize, name: &str) -> Result<&'a [T]> {
    let start = required(start.filter(|it| !it.is_null()), name)?;
    // SAFETY: passed on to the caller.
    Ok(unsafe { slice::from_raw_parts(start.cast(), count) })
}

/// Each run of elements with one key, as that key, its place and its data.
///
/// # Safety
/// `local` and the parameters' `remote` are lists of `count` elements, whose keys last for `'a`.
#[inline(never)]
pub unsafe fn describe<'a>(
    local: Pointer,
    count: usize,
    params: Params<'_>,
) -> Result<Vec<(&'a RemoteKey, Remote, Data)>> {
    if params.remote_datatype() != Some(UCP_DATATYPE_SGL) || params.remote_count() != Some(count) {
        return Err(error!(
            InvalidInput,
            "a scatter-gather list needs a remote_datatype of that kind, and a remote_count of {count}"
        ));
    } else if count == 0 {
        return Ok(Vec::new());
    }
    let given = |list: Option<Pointer>, name| required(list.filter(|it| !it.is_null()), name);
    let (local, remote) =
        (given(Some(local), "the local list")?, given(params.remote(), "remote")?);
    // SAFETY: passed on to the caller. A key's handle may be null, as the option is.
    let (buffers, lengths, addresses, remote_lengths, keys) = unsafe {
        let local = Masked::<ucp_dt_local_sgl_t>::new(local.cast());
        let remote = Masked::<ucp_dt_remote_sgl_t>::new(remote.cast());
        if local.with(UCP_DT_LOCAL_SGL_FIELD_COUNTS | UCP_DT_LOCAL_SGL_FIELD_STRIDES).is_some() {
            return Err(error!(
                Unsupported,
                "a list's elements cannot repeat; give each block its own"
            ));
        }
        (
            array::<Pointer>(
                given!(local.buffers, UCP_DT_LOCAL_SGL_FIELD_BUFFERS),
                count,
                "buffers",
            )?,
            array::<usize>(
                given!(local.lengths, UCP_DT_LOCAL_SGL_FIELD_LENGTHS),
                count,
                "lengths",
            )?,
            array::<u64>(
                given!(remote.remote_addrs, UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS),
                count,
                "remote_addrs",
            )?,
            array::<usize>(
                given!(remote.lengths, UCP_DT_REMOTE_SGL_FIELD_LENGTHS),
                count,
                "remote lengths",
            )?,
            array::<Option<&Key>>(
                given!(remote.rkeys, UCP_DT_REMOTE_SGL_FIELD_RKEYS),
                count,
                "rkeys",
            )?,
        )
    };
    if let Some(at) = (0..count).find(|&at| lengths[at] != remote_lengths[at]) {
        let (here, there) = (lengths[at], remote_lengths[at]);
        return Err(error!(
            InvalidInput,
            "element {at} of the list has {here} bytes here and {there} at the peer"
        ));
    }
    // No bytes need no key.
    let elements = Vec::from_iter((0..count).filter(|&at| lengths[at] > 0));
    let handle = |at: usize| keys[at].map(std::ptr::from_ref);
    let run = |run: &[usize]| {
        let place = Remote::List(run.iter().map(|&at| (addresses[at], lengths[at])).collect());
        let data = Data::list(run.iter().map(|&at| Span::new(buffers[at], lengths[at])));
        Ok((usable(keys[run[0]])?, place, params.with_kind(data)))
    };
    elements.chunk_by(|&one, &next| handle(one) == handle(next)).map(run).collect()
}
