//! An operation's parameters, as a caller gives them or as the arguments of an older call amount to.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use ucp::raw::Data;
use ucs::MemoryKind;

use crate::abi::*;

/// A caller's `ucp_request_param_t`, of which only the fields in its mask may be read.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Params<'a>(*const ucp_request_param_t, PhantomData<&'a ()>);

macro_rules! fields {
    ($($field:ident: $type:ty = $bit:ident;)+) => {$(
        #[inline(always)]
        pub fn $field(self) -> Option<$type> {
            // SAFETY: the mask says that the field exists and is set.
            self.has($bit).then(|| unsafe { (*self.0).$field })
        }
    )+};
}

impl Params<'_> {
    /// # Safety
    /// The pointer is a caller's, and stays valid during the call.
    pub unsafe fn at(params: *const ucp_request_param_t) -> Self {
        Self(params, PhantomData)
    }

    #[inline(always)]
    pub(super) fn has(self, bits: u32) -> bool {
        // SAFETY: every version of the structure starts with its mask.
        unsafe { (*self.0).op_attr_mask & bits != 0 }
    }

    fields! {
        request: Pointer = UCP_OP_ATTR_FIELD_REQUEST;
        cb: Pointer = UCP_OP_ATTR_FIELD_CALLBACK;
        user_data: Pointer = UCP_OP_ATTR_FIELD_USER_DATA;
        datatype: u64 = UCP_OP_ATTR_FIELD_DATATYPE;
        flags: u32 = UCP_OP_ATTR_FIELD_FLAGS;
        reply_buffer: Pointer = UCP_OP_ATTR_FIELD_REPLY_BUFFER;
        memory_type: u32 = UCP_OP_ATTR_FIELD_MEMORY_TYPE;
        recv_info: Pointer = UCP_OP_ATTR_FIELD_RECV_INFO;
        remote_datatype: u64 = UCP_OP_ATTR_FIELD_REMOTE_DATATYPE;
        remote: Pointer = UCP_OP_ATTR_FIELD_REMOTE;
        remote_count: usize = UCP_OP_ATTR_FIELD_REMOTE_COUNT;
    }

    #[inline(always)]
    pub fn has_flag(self, flag: u32) -> bool {
        self.flags().is_some_and(|flags| flags & flag != 0)
    }

    /// Whether an operation that is over at once would have its callback run inside the call.
    #[inline(always)]
    pub fn calls_back_at_once(self) -> bool {
        self.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) && self.cb().is_some()
    }

    /// `data`, with what the caller says of its memory.
    #[inline(always)]
    pub fn with_kind(self, data: Data) -> Data {
        let is_host = self.memory_type() == Some(UCS_MEMORY_TYPE_HOST);
        if is_host { data.with_kind(MemoryKind::Host) } else { data }
    }
}

/// The parameters that the arguments of an older call amount to.
pub struct Older(MaybeUninit<ucp_request_param_t>);

macro_rules! setters {
    ($($field:ident: $type:ty = $bit:ident;)+) => {$(
        #[inline(always)]
        pub fn $field(&mut self, value: $type) -> &mut Self {
            // SAFETY: the field is written, not read.
            unsafe { (&raw mut (*self.0.as_mut_ptr()).$field).write(value) };
            self.set($bit)
        }
    )+};
}

impl Older {
    #[inline(always)]
    pub fn new() -> Self {
        let mut older = Self(MaybeUninit::uninit());
        // SAFETY: the field is written, not read.
        unsafe { (&raw mut (*older.0.as_mut_ptr()).op_attr_mask).write(0) };
        older
    }

    /// Adds bits to the mask.
    #[inline(always)]
    pub fn set(&mut self, bits: u32) -> &mut Self {
        // SAFETY: the mask is initialised.
        unsafe { (*self.0.as_mut_ptr()).op_attr_mask |= bits };
        self
    }

    // An older callback lacks the last argument, which is passed in a register that it ignores.
    setters! {
        request: Pointer = UCP_OP_ATTR_FIELD_REQUEST;
        cb: Pointer = UCP_OP_ATTR_FIELD_CALLBACK;
        datatype: u64 = UCP_OP_ATTR_FIELD_DATATYPE;
        flags: u32 = UCP_OP_ATTR_FIELD_FLAGS;
    }

    #[inline(always)]
    pub fn params(&self) -> Params<'_> {
        Params(self.0.as_ptr(), PhantomData)
    }
}
