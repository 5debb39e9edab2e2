//! The scatter-gather datatype: a put or a get of many buffers, each with its own remote address and key.

use std::slice;

use ucp::raw::{Data, Remote, RemoteKey};
use ucs::{Result, Span, error};

use crate::abi::*;
use crate::call::Params;
use crate::memory::{Key, usable};
use crate::status::required;

/// A pointer that must be given, and not be null.
fn pointer(given: Option<Pointer>, name: &str) -> Result<Pointer> {
    required(given.filter(|it| !it.is_null()), name)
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
    let (local, remote) =
        (pointer(Some(local), "the local list")?, pointer(params.remote(), "remote")?);
    // SAFETY: passed on to the caller.
    let (local, remote): (Masked<ucp_dt_local_sgl_t>, Masked<ucp_dt_remote_sgl_t>) =
        unsafe { (Masked::new(local.cast()), Masked::new(remote.cast())) };
    if local.with(UCP_DT_LOCAL_SGL_FIELD_COUNTS | UCP_DT_LOCAL_SGL_FIELD_STRIDES).is_some() {
        return Err(error!(
            Unsupported,
            "a list's elements cannot repeat; give each block its own"
        ));
    }
    macro_rules! array {
        ($list:ident.$field:ident, $bit:ident, $name:literal) => {{
            let start = pointer(given!($list.$field, $bit), $name)?;
            // SAFETY: passed on to the caller. A key's handle may be null, as the option is.
            unsafe { slice::from_raw_parts(start.cast(), count) }
        }};
    }
    let buffers: &[Pointer] = array!(local.buffers, UCP_DT_LOCAL_SGL_FIELD_BUFFERS, "buffers");
    let lengths: &[usize] = array!(local.lengths, UCP_DT_LOCAL_SGL_FIELD_LENGTHS, "lengths");
    let addresses: &[u64] =
        array!(remote.remote_addrs, UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS, "remote_addrs");
    let remote_lengths: &[usize] =
        array!(remote.lengths, UCP_DT_REMOTE_SGL_FIELD_LENGTHS, "remote lengths");
    let keys: &[Option<&Key>] = array!(remote.rkeys, UCP_DT_REMOTE_SGL_FIELD_RKEYS, "rkeys");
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
