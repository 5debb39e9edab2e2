//! What can be asked about a request beside its status.

use std::ffi::CStr;

use ucs::MemoryKind;

use super::Handle;
use crate::abi::*;
use crate::datatype::memory_type;
use crate::status::{boundary, ucs_status_string};

impl Handle {
    /// The length and the kind of the operation's data, if it has any.
    fn data(self) -> Option<(usize, MemoryKind)> {
        // Of the caller's own request, a call that is over at once writes no more than this.
        if self.peek() == UCS_OK && self.info(UCS_OK).is_some_and(|info| info.length == 0) {
            return None;
        }
        // SAFETY: the flag is set with it.
        let data = self.get().has_data.then(|| unsafe { self.get().data.assume_init() })?;
        let kind = self.worker().inner.context().kind_of(data.take(1)).ok();
        Some((data.len, kind.unwrap_or_default()))
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_query(request: Handle, attr: Masked<ucp_request_attr_t>) -> Status {
    boundary(|| {
        answer!(attr.status, UCP_REQUEST_ATTR_FIELD_STATUS, request.status());
        answer!(attr.mem_type, UCP_REQUEST_ATTR_FIELD_MEM_TYPE, {
            request.data().map_or(UCS_MEMORY_TYPE_UNKNOWN, |(_, kind)| memory_type(kind))
        });
        let Some(to) = given!(attr.debug_string, UCP_REQUEST_ATTR_FIELD_INFO_STRING) else {
            return Ok(UCS_OK);
        };
        let Some(room) = given!(attr.debug_string_size, UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE)
        else {
            return Ok(UCS_ERR_INVALID_PARAM);
        };
        // SAFETY: a status's text is a C string.
        let status = unsafe { CStr::from_ptr(ucs_status_string(request.peek())) }.to_string_lossy();
        // ucxx's tests look for these words.
        let text = match request.data() {
            Some((len, kind)) => format!("{status}, length {len}, {kind} memory"),
            None => format!("{status}, no debug info"),
        };
        // SAFETY: the caller passes `room` bytes.
        unsafe { store_text(text.as_bytes(), to, room) };
        Ok(UCS_OK)
    })
}
