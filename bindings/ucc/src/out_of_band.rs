//! The caller's own all-gather.

use ucs::{Result, error};

use crate::abi::*;

/// Every rank's bytes, one after another. Each gives as many. `meanwhile` is called while it waits.
pub fn all_gather(
    oob: &ucc_oob_coll_t,
    own: &[u8],
    mut meanwhile: impl FnMut(),
) -> Result<Vec<u8>> {
    if oob.n_oob_eps == 1 {
        return Ok(own.into());
    }
    let (mut all, mut request) =
        (vec![0; own.len() * oob.n_oob_eps as usize], std::ptr::null_mut());
    // SAFETY: the functions are the caller's, and both buffers outlast the request.
    let status = unsafe {
        let mut status =
            (oob.allgather)(own.as_ptr(), all.as_mut_ptr(), own.len(), oob.coll_info, &mut request);
        if status == UCC_OK {
            while {
                status = (oob.req_test)(request);
                status == UCC_INPROGRESS
            } {
                meanwhile();
            }
            (oob.req_free)(request);
        }
        status
    };
    match status {
        UCC_OK => Ok(all),
        _ => Err(error!(Io, "the caller's out-of-band all-gather failed with status {status}")),
    }
}
