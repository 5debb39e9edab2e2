//! UCC 1.8's C types and constants, under their C names.
#![allow(non_camel_case_types)]

use std::ffi::{c_uint, c_void};

pub use c_abi::{File, Masked, Out, Text, answer, given};

pub type Status = i32;
pub type Pointer = *mut c_void;

c_abi::structures! {
    ucc_lib_params_t {
        mask: u64,
        thread_mode: c_uint,
        coll_types: u64,
        reduction_types: u64,
        sync_type: c_uint,
    }
    ucc_lib_attr_t {
        mask: u64,
        thread_mode: c_uint,
        coll_types: u64,
        reduction_types: u64,
        sync_type: c_uint,
    }
    ucc_oob_coll_t {
        allgather: unsafe extern "C" fn(*const u8, *mut u8, usize, Pointer, *mut Pointer) -> Status,
        req_test: unsafe extern "C" fn(Pointer) -> Status,
        req_free: unsafe extern "C" fn(Pointer) -> Status,
        coll_info: Pointer,
        n_oob_eps: u32,
        oob_ep: u32,
    }
    ucc_context_params_t {
        mask: u64,
        r#type: c_uint,
        sync_type: c_uint,
        oob: ucc_oob_coll_t,
        ctx_id: u64,
        mem_params: [u64; 2],
    }
    ucc_context_attr_t {
        mask: u64,
        r#type: c_uint,
        sync_type: c_uint,
        ctx_addr: *const u8,
        ctx_addr_len: usize,
        global_work_buffer_size: u64,
    }
    ucc_ep_map_t {
        r#type: c_uint,
        ep_num: u64,
        strided: [usize; 2],
    }
    ucc_team_params_t {
        mask: u64,
        flags: u64,
        ordering: c_uint,
        outstanding_colls: u64,
        ep: u64,
        ep_list: Pointer,
        ep_range: c_uint,
        team_size: u64,
        sync_type: c_uint,
        oob: ucc_oob_coll_t,
        p2p_conn: [u64; 5],
        mem_params: [u64; 2],
        ep_map: ucc_ep_map_t,
        id: u64,
    }
    ucc_team_attr_t {
        mask: u64,
        ordering: c_uint,
        outstanding_colls: u64,
        ep: u64,
        ep_range: c_uint,
        sync_type: c_uint,
        mem_params: [u64; 2],
        size: u32,
        eps: Pointer,
    }
    ucc_coll_buffer_info_t {
        buffer: *mut u8,
        count: u64,
        datatype: u64,
        mem_type: c_uint,
    }
    ucc_coll_buffer_info_v_t {
        buffer: *mut u8,
        counts: Pointer,
        displacements: Pointer,
        datatype: u64,
        mem_type: c_uint,
    }
    ucc_coll_callback_t {
        cb: Option<unsafe extern "C" fn(Pointer, Status)>,
        data: Pointer,
    }
    ucc_coll_args_t {
        mask: u64,
        coll_type: c_uint,
        src: ucc_coll_buffer_info_v_t,
        dst: ucc_coll_buffer_info_v_t,
        op: c_uint,
        flags: u64,
        root: u64,
        error_type: c_uint,
        tag: u16,
        global_work_buffer: Pointer,
        cb: ucc_coll_callback_t,
        timeout: f64,
        active_set: [u64; 3],
        src_memh: Pointer,
        dst_memh: Pointer,
    }
}

c_abi::constants! {
    Status {
        UCC_OK = 0,
        UCC_INPROGRESS = 1,
        UCC_OPERATION_INITIALIZED = 2,
        UCC_ERR_NOT_SUPPORTED = -1,
        UCC_ERR_NOT_IMPLEMENTED = -2,
        UCC_ERR_INVALID_PARAM = -3,
        UCC_ERR_NO_MEMORY = -4,
        UCC_ERR_NO_RESOURCE = -5,
        UCC_ERR_NO_MESSAGE = -6,
        UCC_ERR_NOT_FOUND = -7,
        UCC_ERR_TIMED_OUT = -8,
        UCC_ERR_IO_ERROR = -9,
    }
    c_uint {
        UCC_API_MAJOR = 1,
        UCC_API_MINOR = 8,
        UCC_THREAD_MULTIPLE = 2,
        UCC_NO_SYNC_COLLECTIVES = 0,
        UCC_CONTEXT_SHARED = 1,
        UCC_EP_MAP_FULL = 1,
        UCC_EP_MAP_STRIDED = 2,
        UCC_EP_MAP_ARRAY = 3,
        UCC_EP_MAP_CB = 4,
        UCC_COLL_TYPE_ALLGATHER = 1,
        UCC_COLL_TYPE_ALLGATHERV = 1 << 1,
        UCC_COLL_TYPE_ALLREDUCE = 1 << 2,
        UCC_COLL_TYPE_ALLTOALL = 1 << 3,
        UCC_COLL_TYPE_ALLTOALLV = 1 << 4,
        UCC_COLL_TYPE_BARRIER = 1 << 5,
        UCC_COLL_TYPE_BCAST = 1 << 6,
        UCC_COLL_TYPE_FANIN = 1 << 7,
        UCC_COLL_TYPE_FANOUT = 1 << 8,
        UCC_COLL_TYPE_GATHER = 1 << 9,
        UCC_COLL_TYPE_GATHERV = 1 << 10,
        UCC_COLL_TYPE_REDUCE = 1 << 11,
        UCC_COLL_TYPE_REDUCE_SCATTER = 1 << 12,
        UCC_COLL_TYPE_REDUCE_SCATTERV = 1 << 13,
        UCC_COLL_TYPE_SCATTER = 1 << 14,
        UCC_COLL_TYPE_SCATTERV = 1 << 15,
    }
    u64 {
        UCC_DATATYPE_SHIFT = 3,
        UCC_LIB_ATTR_FIELD_THREAD_MODE = 1,
        UCC_LIB_ATTR_FIELD_COLL_TYPES = 1 << 1,
        UCC_LIB_ATTR_FIELD_REDUCTION_TYPES = 1 << 2,
        UCC_LIB_ATTR_FIELD_SYNC_TYPE = 1 << 3,
        UCC_CONTEXT_PARAM_FIELD_OOB = 1 << 2,
        UCC_CONTEXT_ATTR_FIELD_TYPE = 1,
        UCC_CONTEXT_ATTR_FIELD_SYNC_TYPE = 1 << 1,
        UCC_CONTEXT_ATTR_FIELD_CTX_ADDR = 1 << 2,
        UCC_CONTEXT_ATTR_FIELD_CTX_ADDR_LEN = 1 << 3,
        UCC_CONTEXT_ATTR_FIELD_WORK_BUFFER_SIZE = 1 << 4,
        UCC_TEAM_PARAM_FIELD_OOB = 1 << 7,
        UCC_TEAM_PARAM_FIELD_EP_MAP = 1 << 10,
        UCC_TEAM_PARAM_FIELD_ID = 1 << 11,
        UCC_TEAM_ATTR_FIELD_EP = 1 << 2,
        UCC_TEAM_ATTR_FIELD_SIZE = 1 << 6,
        UCC_COLL_ARGS_FIELD_FLAGS = 1,
        UCC_COLL_ARGS_FIELD_CB = 1 << 2,
        UCC_COLL_ARGS_FIELD_ACTIVE_SET = 1 << 4,
        UCC_COLL_ARGS_FLAG_IN_PLACE = 1,
        UCC_COLL_ARGS_FLAG_COUNT_64BIT = 1 << 2,
        UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT = 1 << 3,
        UCC_COLL_ARGS_HINT_OPTIMIZE_LATENCY = 1 << 26,
    }
}

#[cfg(test)]
mod headers {
    use ucg::collective::{Datatype, Op};

    use super::*;
    use crate::arguments::{datatype, op};

    #[test]
    #[ignore = "needs UCC 1.8's headers: eval \"$(./configure-env openmpi)\""]
    fn every_size_offset_and_constant_is_that_of_ucc() {
        let prefix = std::env::var("DEP_OPENMPI").expect("DEP_OPENMPI is set by configure-env");
        let objections = |facts: &[_]| {
            c_abi::objections(&["ucc/api/ucc.h"], &[&format!("-isystem{prefix}/include")], facts)
        };
        let mut facts: Vec<_> =
            layouts().into_iter().map(|(it, value)| (it.replace("r#", ""), value)).collect();
        for wanted in Datatype::ALL {
            let name = format!("{wanted:?}")
                .replace("LongDouble", "F128")
                .replace('I', "INT")
                .replace('U', "UINT");
            let name = name.replace('F', "FLOAT").replace("Bf", "BFLOAT");
            let name =
                name.strip_prefix("Complex").map_or(name.clone(), |part| format!("{part}_COMPLEX"));
            facts.push((
                format!("UCC_DT_{name}"),
                (0..999).find(|&it| datatype(it) == Ok(wanted)).unwrap().into(),
            ));
        }
        for (wanted, name) in
            Op::ALL.into_iter().zip("SUM PROD MAX MIN LAND LOR LXOR BAND BOR BXOR AVG".split(' '))
        {
            facts.push((
                format!("UCC_OP_{name}"),
                (0..99).find(|&it| op(it) == Ok(wanted)).unwrap().into(),
            ));
        }
        // The other members of the map's union are read as those two words.
        for (field, offset) in
            [("strided.stride", 24), ("array.elem_size", 24), ("cb.cb", 16), ("cb.cb_ctx", 24)]
        {
            facts.push((format!("offsetof(ucc_ep_map_t, {field})"), offset));
        }
        facts.push((
            "offsetof(ucc_coll_req_t, status) + sizeof(ucc_status_t)".into(),
            size_of::<Status>() as i128,
        ));
        assert_eq!(objections(&[facts, values()].concat()), "");
        assert!(objections(&[("UCC_OK".into(), 1)]).contains("UCC_OK"), "the check cannot fail");
    }
}
