//! The structures that cross the C interface, and the callbacks in them.

use std::ffi::{c_char, c_int, c_uint, c_void};

use libc::{sockaddr, sockaddr_storage, socklen_t};

use super::{Text, UCP_ENTITY_NAME_MAX};

/// `ucs_status_t`, a packed enumeration.
pub type Status = i8;
/// `void *`, and any handle inside a structure.
pub type Pointer = *mut c_void;
pub type EntityName = [c_char; UCP_ENTITY_NAME_MAX];

pub type ErrorHandler = unsafe extern "C" fn(arg: Pointer, ep: Pointer, status: Status);
/// Takes a new endpoint, or a connection request.
pub type ListenerHandler = unsafe extern "C" fn(subject: Pointer, arg: Pointer);
pub type AmHandler = unsafe extern "C" fn(
    arg: Pointer,
    header: *const u8,
    header_length: usize,
    data: Pointer,
    length: usize,
    param: *const ucp_am_recv_param_t,
) -> Status;
pub type OldAmHandler = unsafe extern "C" fn(
    arg: Pointer,
    data: Pointer,
    length: usize,
    reply_ep: Pointer,
    flags: c_uint,
) -> Status;
type Start = unsafe extern "C" fn(context: Pointer, buffer: Pointer, count: usize) -> Pointer;

c_abi::structures! {
    ucp_params_t {
        field_mask: u64,
        features: u64,
        request_size: usize,
        request_init: Option<ucp::raw::RoomHook>,
        request_cleanup: Option<ucp::raw::RoomHook>,
        tag_sender_mask: u64,
        mt_workers_shared: c_int,
        estimated_num_eps: usize,
        estimated_num_ppn: usize,
        name: Text,
        node_local_id: usize,
    }
    ucp_lib_attr_t { field_mask: u64, max_thread_level: c_uint }
    ucp_context_attr_t {
        field_mask: u64,
        request_size: usize,
        thread_mode: c_uint,
        memory_types: u64,
        name: EntityName,
        device_counter_size: usize,
    }

    ucp_worker_params_t {
        field_mask: u64,
        thread_mode: c_uint,
        cpu_mask: [u64; 16],
        events: c_uint,
        user_data: Pointer,
        event_fd: c_int,
        flags: u64,
        name: Text,
        am_alignment: usize,
        client_id: u64,
    }
    ucp_worker_attr_t {
        field_mask: u64,
        thread_mode: c_uint,
        address_flags: u32,
        address: Pointer,
        address_length: usize,
        max_am_header: usize,
        name: EntityName,
        max_debug_string: usize,
    }
    ucp_worker_address_attr_t { field_mask: u64, worker_uid: u64 }

    ucs_sock_addr_t { addr: *const sockaddr, addrlen: socklen_t }
    ucp_err_handler_t { cb: Option<ErrorHandler>, arg: Pointer }
    ucp_ep_params_t {
        field_mask: u64,
        address: *const u8,
        err_mode: c_uint,
        err_handler: ucp_err_handler_t,
        user_data: Pointer,
        flags: c_uint,
        sockaddr: ucs_sock_addr_t,
        conn_request: Pointer,
        name: Text,
        local_sockaddr: ucs_sock_addr_t,
    }
    ucp_transport_entry_t { transport_name: *const c_char, device_name: *const c_char }
    ucp_transports_t { entries: *mut ucp_transport_entry_t, num_entries: c_uint, entry_size: usize }
    ucp_ep_attr_t {
        field_mask: u64,
        name: EntityName,
        local_sockaddr: sockaddr_storage,
        remote_sockaddr: sockaddr_storage,
        transports: ucp_transports_t,
        user_data: Pointer,
    }
    ucp_ep_evaluate_perf_param_t { field_mask: u64, message_size: usize }
    ucp_ep_evaluate_perf_attr_t { field_mask: u64, estimated_time: f64 }

    ucp_listener_accept_handler_t { cb: Option<ListenerHandler>, arg: Pointer }
    ucp_listener_conn_handler_t { cb: Option<ListenerHandler>, arg: Pointer }
    ucp_listener_params_t {
        field_mask: u64,
        sockaddr: ucs_sock_addr_t,
        accept_handler: ucp_listener_accept_handler_t,
        conn_handler: ucp_listener_conn_handler_t,
    }
    ucp_listener_attr_t { field_mask: u64, sockaddr: sockaddr_storage }
    ucp_conn_request_attr_t { field_mask: u64, client_address: sockaddr_storage, client_id: u64 }

    ucp_mem_map_params_t {
        field_mask: u64,
        address: Pointer,
        length: usize,
        flags: c_uint,
        prot: c_uint,
        memory_type: c_uint,
        exported_memh_buffer: Pointer,
    }
    ucp_mem_attr_t { field_mask: u64, address: Pointer, length: usize, mem_type: c_uint }
    ucp_mem_advise_params_t { field_mask: u64, address: Pointer, length: usize, advice: c_uint }
    ucp_memh_pack_params_t { field_mask: u64, flags: u64 }

    ucp_dt_iov_t { buffer: Pointer, length: usize }
    ucp_generic_dt_ops_t {
        start_pack: Option<Start>,
        start_unpack: Option<Start>,
        packed_size: Option<unsafe extern "C" fn(state: Pointer) -> usize>,
        pack: Option<unsafe extern "C" fn(Pointer, usize, *mut u8, usize) -> usize>,
        unpack: Option<unsafe extern "C" fn(Pointer, usize, *const u8, usize) -> Status>,
        finish: Option<unsafe extern "C" fn(state: Pointer)>,
    }
    ucp_datatype_attr_t { field_mask: u64, packed_size: usize, buffer: Pointer, count: usize }

    ucp_tag_recv_info_t { sender_tag: u64, length: usize }
    ucp_request_param_t {
        op_attr_mask: u32,
        flags: u32,
        request: Pointer,
        cb: Pointer,
        datatype: u64,
        user_data: Pointer,
        reply_buffer: Pointer,
        memory_type: c_uint,
        recv_info: Pointer,
        memh: Pointer,
        remote_datatype: u64,
        remote: Pointer,
        remote_count: usize,
    }
    ucp_dt_local_sgl_t {
        field_mask: u64,
        buffers: Pointer,
        lengths: Pointer,
        memhs: Pointer,
        counts: Pointer,
        strides: Pointer,
    }
    ucp_dt_remote_sgl_t { field_mask: u64, remote_addrs: Pointer, lengths: Pointer, rkeys: Pointer }
    ucp_request_attr_t {
        field_mask: u64,
        debug_string: *mut c_char,
        debug_string_size: usize,
        status: Status,
        mem_type: c_uint,
    }

    ucp_am_handler_param_t {
        field_mask: u64,
        id: c_uint,
        flags: u32,
        cb: Option<AmHandler>,
        arg: Pointer,
    }
    ucp_am_recv_param_t { recv_attr: u64, reply_ep: Pointer }
    ucp_stream_poll_ep_t { ep: Pointer, user_data: Pointer, flags: c_uint, reserved: [u8; 16] }

    ucs_log_component_config_t { log_level: c_uint, name: [u8; 16], file_filter: usize }

    ucr_transfer_t {
        ep: Pointer,
        buffer: Pointer,
        count: usize,
        tag: u64,
        tag_mask: u64,
        param: *const ucp_request_param_t,
        request: Pointer,
    }
    ucr_signal_t { op: c_uint, value: u64, remote_addr: u64, rkey: Pointer }
    ucr_path_t { protocol: EntityName, transport: EntityName, estimated_time: f64, connected: c_int }
}
