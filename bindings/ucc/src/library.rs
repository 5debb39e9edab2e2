//! `ucc_lib_h`, the two kinds of configuration, and the version.
//!
//! UCC's settings choose and tune its components, which UCR does not have. So they are accepted and
//! have no effect, and none of these handles has any state.

use std::ffi::{c_char, c_uint};

use ucs::error;

use crate::abi::*;
use crate::arguments::op;
use crate::status::boundary;

const HANDLE: Pointer = std::ptr::dangling_mut();

#[unsafe(no_mangle)]
extern "C" fn ucc_lib_config_read(_prefix: Text, _file: Text, config: Out<Pointer>) -> Status {
    config.write(HANDLE);
    UCC_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucc_context_config_read(
    _library: Pointer,
    file: Text,
    config: Out<Pointer>,
) -> Status {
    ucc_lib_config_read(file, file, config)
}

#[unsafe(no_mangle)]
extern "C" fn ucc_lib_config_modify(_config: Pointer, name: Text, _value: Text) -> Status {
    ucs::log!(Debug, "UCC's setting {:?} has no meaning here", name.get().unwrap_or_default());
    UCC_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucc_context_config_modify(
    config: Pointer,
    _component: Text,
    name: Text,
    value: Text,
) -> Status {
    ucc_lib_config_modify(config, name, value)
}

#[unsafe(no_mangle)]
extern "C" fn ucc_lib_config_print(_config: Pointer, stream: File, _title: Text, _flags: c_uint) {
    stream.print("# UCR has none of UCC's settings. `ucr info` shows its own.\n");
}

#[unsafe(no_mangle)]
extern "C" fn ucc_context_config_print(config: Pointer, stream: File, title: Text, flags: c_uint) {
    ucc_lib_config_print(config, stream, title, flags);
}

#[unsafe(no_mangle)]
extern "C" fn ucc_lib_config_release(_config: Pointer) {}

#[unsafe(no_mangle)]
extern "C" fn ucc_context_config_release(_config: Pointer) {}

/// Any thread may make any call, so the parameters are not read.
#[unsafe(no_mangle)]
extern "C" fn ucc_init_version(
    major: c_uint,
    minor: c_uint,
    _params: Masked<ucc_lib_params_t>,
    _config: Pointer,
    library: Out<Pointer>,
) -> Status {
    library.write(HANDLE);
    boundary(|| match major {
        UCC_API_MAJOR => Ok(()),
        _ => Err(error!(
            InvalidInput,
            "the program wants UCC {major}.{minor}, not {UCC_API_MAJOR}.{UCC_API_MINOR}"
        )),
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucc_finalize(_library: Pointer) -> Status {
    UCC_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucc_lib_get_attr(_library: Pointer, attr: Masked<ucc_lib_attr_t>) -> Status {
    answer!(attr.thread_mode, UCC_LIB_ATTR_FIELD_THREAD_MODE, UCC_THREAD_MULTIPLE);
    answer!(
        attr.coll_types,
        UCC_LIB_ATTR_FIELD_COLL_TYPES,
        2 * u64::from(UCC_COLL_TYPE_SCATTERV) - 1
    );
    answer!(attr.sync_type, UCC_LIB_ATTR_FIELD_SYNC_TYPE, UCC_NO_SYNC_COLLECTIVES);
    answer!(attr.reduction_types, UCC_LIB_ATTR_FIELD_REDUCTION_TYPES, {
        (0..u64::BITS).filter(|&number| op(number).is_ok()).map(|number| 1 << number).sum()
    });
    UCC_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucc_get_version(major: Out<c_uint>, minor: Out<c_uint>, release: Out<c_uint>) {
    _ = [(major, UCC_API_MAJOR), (minor, UCC_API_MINOR), (release, 0)]
        .map(|(to, number)| to.write(number));
}

#[unsafe(no_mangle)]
extern "C" fn ucc_get_version_string() -> *const c_char {
    concat!("1.8.0 (UCR ", env!("CARGO_PKG_VERSION"), ")\0").as_ptr().cast()
}
