//! `ucp_config_t`, which is UCR's table of settings, and the library's version.

use std::ffi::{c_char, c_uint};
use std::fmt::Write;
use std::path::Path;

use ucs::Settings;

use crate::abi::*;
use crate::status::{boundary, required};

#[unsafe(no_mangle)]
extern "C" fn ucp_config_read(prefix: Text, file: Text, config: Out<Box<Settings>>) -> Status {
    boundary(|| {
        let (prefix, file) = (prefix.get().filter(|prefix| !prefix.is_empty()), file.get());
        config.write(Box::new(Settings::read(prefix.as_deref(), file.as_ref().map(Path::new))?));
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_release(_config: Option<Box<Settings>>) {}

/// `name` comes without `UCX_`. Libraries tune many of UCX's settings that mean nothing here, and
/// some stop if one is refused, so only what UCX refuses is. A misspelt `UCR_` name is an error.
#[unsafe(no_mangle)]
extern "C" fn ucp_config_modify(config: &mut Settings, name: Text, value: Text) -> Status {
    boundary(|| {
        let name = required(name.get(), "the setting's name")?.to_uppercase();
        let is_whole = name.starts_with("UCR_") || name.starts_with("UCX_");
        let name = if is_whole { name } else { format!("UCX_{name}") };
        config.set_or_ignore(&name, &value.get().unwrap_or_default())?;
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_print(config: &Settings, stream: File, title: Text, flags: c_uint) {
    let mut text = String::new();
    if flags & UCS_CONFIG_PRINT_HEADER != 0 {
        _ = writeln!(text, "#\n# {}\n#", title.get().unwrap_or_default());
    }
    for (setting, value) in config.entries().filter(|_| flags & UCS_CONFIG_PRINT_CONFIG != 0) {
        if flags & UCS_CONFIG_PRINT_DOC != 0 {
            _ = writeln!(text, "\n#{}\n# Accepts {}.", setting.help, setting.forms);
        }
        _ = writeln!(text, "{}={value}", setting.name);
    }
    // ucxx reads back from this text what it has set.
    for name in config.ignored.iter().filter(|_| flags & UCS_CONFIG_PRINT_CONFIG != 0) {
        if flags & UCS_CONFIG_PRINT_DOC != 0 {
            text += "\n# Without meaning here.\n";
        }
        _ = writeln!(text, "{name}={}", config.typed(name).unwrap_or_default());
    }
    stream.print(&text);
}

/// The version of the interface, from which programs decide what they may call.
#[unsafe(no_mangle)]
extern "C" fn ucp_get_version(major: Out<c_uint>, minor: Out<c_uint>, release: Out<c_uint>) {
    major.write(UCP_API_MAJOR);
    minor.write(UCP_API_MINOR);
    release.write(0);
}

#[unsafe(no_mangle)]
extern "C" fn ucp_get_version_string() -> *const c_char {
    concat!("1.22.0 (UCR ", env!("CARGO_PKG_VERSION"), ")\0").as_ptr().cast()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_lib_query(attr: Masked<ucp_lib_attr_t>) -> Status {
    answer!(attr.max_thread_level, UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL, UCS_THREAD_MODE_MULTI);
    UCS_OK
}
