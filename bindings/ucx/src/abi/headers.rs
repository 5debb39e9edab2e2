//! Has a C compiler compare every size, offset and constant with UCX's headers and `ucr.h`.

use super::*;
use crate::services::{GlobalOptions, MEMORY_TYPES};
use crate::{call::Params, endpoint::Endpoint, memory::Key};
use crate::{request::Handle, status::StatusPtr, worker::Worker};

/// What the compiler says against the facts; nothing if all are true.
fn objections(prefix: &str, facts: &[(String, i128)]) -> String {
    let headers = [
        "ucr.h",
        "ucs/config/global_opts.h",
        "ucs/datastruct/string_buffer.h",
        "ucs/debug/log_def.h",
    ];
    let options = [
        &format!("-isystem{prefix}/include"),
        concat!("-I", env!("CARGO_MANIFEST_DIR"), "/include"),
        concat!("-I", env!("CARGO_MANIFEST_DIR"), "/../../ucg/include"),
    ];
    c_abi::objections(&headers, &options, facts)
}

/// How C spells a type that one of UCR's own functions takes or returns.
trait Spelled {
    const IN_C: &'static str;
}

macro_rules! spelled {
    ($($type:ty => $in_c:literal,)+) => {
        $(impl Spelled for $type {
            const IN_C: &'static str = $in_c;
        })+
    };
}

spelled! {
    &Endpoint => "ucp_ep_h",
    &Worker => "ucp_worker_h",
    Option<&Key> => "ucp_rkey_h",
    Params<'_> => "const ucp_request_param_t *",
    &ucr_signal_t => "const ucr_signal_t *",
    *mut ucr_transfer_t => "ucr_transfer_t *",
    Out<'_, ucr_path_t> => "ucr_path_t *",
    *const u8 => "const void *",
    Pointer => "void *",
    Handle => "void *",
    StatusPtr => "ucs_status_ptr_t",
    Status => "ucs_status_t",
    u32 => "unsigned",
    u64 => "uint64_t",
    usize => "size_t",
    f64 => "double",
}

/// That each function in `ucr.h` has the type of its definition.
fn prototypes() -> Vec<(String, i128)> {
    macro_rules! prototype {
        ($name:ident($($argument:ident)+)) => {{
            fn spell<R: Spelled, $($argument: Spelled),+>(
                _: unsafe extern "C" fn($($argument),+) -> R,
            ) -> String {
                format!("{}({})", R::IN_C, [$($argument::IN_C),+].join(", "))
            }
            let (name, spelled) = (stringify!($name), spell(crate::extensions::$name));
            (format!("__builtin_types_compatible_p(__typeof__({name}), {spelled})"), 1)
        }};
    }
    vec![
        prototype!(ucr_tag_send_on_stream(A B C D E F)),
        prototype!(ucr_tag_recv_on_stream(A B C D E F G)),
        prototype!(ucr_tag_exchange_on_stream(A B C D)),
        prototype!(ucr_put_signal_nbx(A B C D E F G)),
        prototype!(ucr_request_set_timeout(A B)),
        prototype!(ucr_ep_query_path(A B C D E)),
    ]
}

#[test]
#[ignore = "needs UCX 1.22's headers: eval \"$(./configure-env openmpi)\""]
fn every_size_offset_and_constant_is_that_of_ucx() {
    let prefix = std::env::var("DEP_OPENMPI").expect("DEP_OPENMPI is set by configure-env");
    let others = [
        ("sizeof(ucs_status_t)", size_of::<Status>()),
        ("sizeof(ucs_global_opts_t)", size_of::<GlobalOptions>()),
        ("offsetof(ucs_global_opts_t, log_component)", 0),
        ("UCS_MEMORY_TYPE_LAST + 1", MEMORY_TYPES),
    ];
    let others = others.map(|(expression, value)| (expression.to_owned(), value as i128));
    assert_eq!(objections(&prefix, &[layouts(), values(), others.into()].concat()), "");

    assert_eq!(objections(&prefix, &prototypes()), "");

    let wrong = [("sizeof(ucp_dt_iov_t)".to_owned(), 15)];
    assert!(objections(&prefix, &wrong).contains("ucp_dt_iov_t"), "the check cannot fail");
}
