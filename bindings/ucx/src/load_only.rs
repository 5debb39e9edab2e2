//! Names that programs bind at load, and that UCR does not implement.
//!
//! They exist so that the program starts, and so that no call finds a second UCX in the process.
//! A call logs the name and fails in the way that its return type allows.

use ucs::error;

use crate::abi::UCS_ERR_UNSUPPORTED;
use crate::status::report;

#[cold]
fn refuse(name: &str) {
    report(error!(
        Unsupported,
        "{name} is not implemented by UCR; docs/c-interface.md lists what is"
    ));
}

macro_rules! load_only {
    ($(returning $value:expr => { $($name:ident)+ })+ data { $($object:ident: $size:literal)+ }) => {
        $($(#[unsafe(no_mangle)]
        extern "C" fn $name() -> isize {
            refuse(stringify!($name));
            $value
        })+)+

        $(#[unsafe(no_mangle)]
        static mut $object: [u64; $size / 8] = [0; _];)+
    };
}

load_only! {
    // A status.
    returning UCS_ERR_UNSUPPORTED.into() => {
        ucp_device_counter_init ucp_device_local_mem_list_create ucp_device_remote_mem_list_create
        ucp_ep_modify_nb

        ucs_async_context_create ucs_async_context_init ucs_empty_function_do_assert
        ucs_sock_ipportstr_to_sockaddr ucs_sock_ipstr_to_sockaddr ucs_sockaddr_get_port
        ucs_sockaddr_set_inaddr_any ucs_sockaddr_set_port ucs_sockaddr_sizeof ucs_string_set_add
        ucs_string_set_print_sorted ucs_topo_get_distance

        uct_cm_config_read uct_cm_open uct_cm_query uct_component_query uct_ep_connect_to_ep
        uct_ep_create uct_ep_get_address uct_iface_get_address uct_iface_get_device_address
        uct_iface_mem_alloc uct_iface_open uct_iface_query uct_iface_set_am_handler
        uct_md_config_read uct_md_iface_config_read uct_md_mem_dereg uct_md_mem_reg uct_md_mkey_pack
        uct_md_mkey_pack_v2 uct_md_open uct_md_query uct_md_query_tl_resources uct_md_query_v2
        uct_rkey_release uct_rkey_unpack uct_worker_create
    }

    // A string, which the caller prints unchecked.
    returning c"unsupported".as_ptr().expose_provenance() as isize => {
        ucs_cpu_model_name ucs_cpu_vendor_name ucs_flags_str ucs_memunits_to_str
        ucs_sys_dmi_product_name ucs_topo_sys_device_get_name
    }

    // Null, false, a count or nothing.
    returning 0 => {
        ucp_device_counter_read ucp_device_get_mem_list_length ucp_device_mem_list_release
        ucp_mem_print_info ucp_request_alloc

        ucs_arch_print_memcpy_limits ucs_async_context_cleanup ucs_async_context_destroy
        ucs_config_parser_print_all_opts ucs_stats_get_root ucs_string_buffer_rtrim
        ucs_string_set_cleanup ucs_string_set_init ucs_table_add_row ucs_table_add_separator
        ucs_table_cleanup ucs_table_init ucs_table_print ucs_table_row_add_cell_empty
        ucs_table_row_add_cell_fmt ucs_topo_get_memory_distance ucs_topo_num_devices
        ucs_x86_init_tsc_freq

        uct_cm_close uct_config_release uct_ep_destroy uct_iface_close uct_iface_is_reachable
        uct_iface_mem_free uct_md_close uct_release_tl_resource_list uct_worker_destroy
    }

    // Zeros, as many bytes as UCX has: a program may hold a copy of that size.
    data {
        ucs_config_global_list: 16
        uct_device_type_names: 32
    }
}
