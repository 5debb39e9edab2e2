//! `ucp_config_t`, which is UCR's table of settings, and the library's version.

use std::ffi::{c_char, c_uint};
use std::fmt::Write;

use ucs::settings::TABLE;
use ucs::{Settings, error, log};

use crate::abi::*;
use crate::status::{boundary, required};

#[unsafe(no_mangle)]
extern "C" fn ucp_config_read(prefix: Text, file: Text, config: Out<Box<Settings>>) -> Status {
    boundary(|| {
        // As in UCX, a file that does not exist is passed over.
        if let Some(file) = file.get().filter(|file| std::path::Path::new(file).exists()) {
            return Err(error!(Unsupported, "UCR reads settings from the environment, not {file}"));
        }
        config.write(Box::new(match prefix.get().filter(|prefix| !prefix.is_empty()) {
            Some(prefix) => Settings::from_environment_with_prefix(&prefix)?,
            None => Settings::from_environment()?,
        }));
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_release(_config: Option<Box<Settings>>) {}

/// `name` comes without `UCX_`. Libraries tune many of UCX's settings that mean nothing here, and
/// UCX too accepts a name that it does not know. A misspelt `UCR_` name is an error.
#[unsafe(no_mangle)]
extern "C" fn ucp_config_modify(config: &mut Settings, name: Text, value: Text) -> Status {
    boundary(|| {
        let name = required(name.get(), "the setting's name")?.to_uppercase();
        let own = name.starts_with("UCR_");
        let name = if own || name.starts_with("UCX_") { name } else { format!("UCX_{name}") };
        if own || TABLE.iter().any(|setting| setting.name == name) {
            config.set(&name, &value.get().unwrap_or_default())?;
        } else {
            log!(Debug, "{name} means nothing to UCR");
            config.ignored.push(name);
        }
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
