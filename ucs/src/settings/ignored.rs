//! The forms of UCP's settings that mean nothing here.
//!
//! A program that changes one learns from the status whether its value is valid, as it does from UCX. No form is
//! stricter than UCX's. The settings of UCX's transports are not listed, as UCX does not check them at that point.

use std::time::Duration;

use super::number::{leading_integer, leading_real};
use super::value::is_any;
use super::{Size, Value};

#[derive(Clone, Copy)]
enum Form {
    Size,
    Integer,
    Real,
    Time,
    Switch,
    /// One or more of these, which are separated by spaces.
    Words(&'static str),
}

/// The names come without `UCX_`.
const FORMS: &[(Form, &str)] = &[
    (
        Form::Size,
        "BCOPY_THRESH MIN_RMA_CHUNK_SIZE MIN_RNDV_CHUNK_SIZE RCACHE_MAX_SIZE RCACHE_MAX_UNRELEASED \
         RKEY_PTR_SEG_SIZE RMA_ZCOPY_MAX_SEG_SIZE RNDV_ALIGN_THRESH RNDV_MEMTYPE_DIRECT_SIZE \
         RNDV_PIPELINE_SEND_THRESH RNDV_SEND_NBR_THRESH RNDV_THRESH_FALLBACK SEG_SIZE TM_FORCE_THRESH \
         TM_MAX_BB_SIZE TM_THRESH ZCOPY_THRESH",
    ),
    (
        Form::Integer,
        "KEEPALIVE_NUM_EPS LISTENER_BACKLOG MAX_COMPONENT_MDS MAX_EAGER_RAILS MAX_HCA_PER_GPU \
         MAX_PRIORITY_EPS MAX_RMA_RAILS MAX_WORKER_ADDRESS_NAME NODE_LOCAL_ID NUM_EPS NUM_PPN \
         RCACHE_MAX_REGIONS RCACHE_MEM_PRIO RECOVERY_RETRIES RKEY_MPOOL_MAX_MD",
    ),
    (Form::Real, "BCOPY_BW MULTI_LANE_MAX_RATIO MULTI_PATH_RATIO RNDV_PERF_DIFF"),
    (
        Form::Time,
        "DYNAMIC_TL_PROGRESS_FACTOR DYNAMIC_TL_SWITCH_INTERVAL KEEPALIVE_INTERVAL RCACHE_OVERHEAD",
    ),
    (
        Form::Switch,
        "ADAPTIVE_PROGRESS ADDRESS_DEBUG_INFO CM_USE_ALL_DEVICES CONNECT_ALL_TO_ALL FLUSH_WORKER_EPS \
         GVA_ENABLE GVA_MLOCK GVA_PREFETCH MEMTYPE_COPY_ENABLE PREFER_OFFLOAD PRINT_TRANSPORT_TABLES \
         PROTO_EMULATION_ENABLE PROTO_ENABLE PROTO_INDIRECT_ID PROTO_REQUEST_RESET RCACHE_ENABLE \
         RCACHE_PURGE_ON_FORK REG_NONBLOCK_FALLBACK RESOLVE_REMOTE_EP_ID RMA_PPLN_ENABLE \
         RNDV_PIPELINE_ERROR_HANDLING RNDV_PIPELINE_SHM_ENABLE RNDV_PUT_FORCE_FLUSH SINGLE_NET_DEVICE \
         TM_SW_RNDV UNIFIED_MODE USE_MT_MUTEX WARN_INVALID_CONFIG WIREUP_VIA_AM_LANE",
    ),
    (Form::Words("v1 v2"), "ADDRESS_VERSION SA_DATA_VERSION"),
    (Form::Words("cpu device guess"), "ATOMIC_MODE"),
    (Form::Words("weak strong ep_based"), "FENCE_MODE"),
    (Form::Words("get_zcopy put_zcopy get_ppln put_ppln am rkey_ptr"), "RNDV_SCHEME"),
    (Form::Words("no_imm_cmpl fast_cmpl force_imm_cmpl multi_send"), "EXTRA_OP_ATTR_FLAGS"),
    (
        Form::Words(
            "host cuda cuda-managed rocm rocm-managed rdma ze-host ze-device ze-managed gaudi unknown",
        ),
        "MEMTYPE_REG_WHOLE_ALLOC_TYPES REG_NONBLOCK_MEM_TYPES RNDV_FRAG_MEM_TYPES",
    ),
];

/// The forms that the setting `name` takes, if `text` is none of them.
pub(super) fn expected(name: &str, text: &str) -> Option<String> {
    fn check<T: Value>(text: &str) -> (bool, String) {
        (T::parse(text).or_else(|| T::parse_as_ucx(text)).is_some(), T::FORMS.into())
    }
    let is_among = |word: &str, words: &str| words.split(' ').any(|it| is_any(word, &[it]));
    let name = name.strip_prefix("UCX_")?;
    let (is_valid, forms) = match FORMS.iter().find(|(_, names)| is_among(name, names))?.0 {
        _ if is_any(text, &["", "auto"]) => return None,
        Form::Size => check::<Option<Size>>(text),
        Form::Integer => {
            (is_any(text, &["inf"]) || leading_integer(text).is_some(), "a whole number".into())
        }
        Form::Real => (leading_real(text).is_some(), "a number".into()),
        Form::Time => check::<Duration>(text),
        Form::Switch => check::<Option<bool>>(text),
        Form::Words(words) => (
            text.split(',').all(|word| word.is_empty() || is_among(word, words)),
            format!("one of {}", words.replace(' ', ", ")),
        ),
    };
    (!is_valid).then_some(forms)
}
