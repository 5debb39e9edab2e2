//! A program's own handlers for the log. Mercury sets one as it is loaded.

use std::ffi::{CString, c_char, c_uint};
use std::fmt;
use std::sync::Mutex;

use ucs::lock;
use ucs::log::Level;

use crate::abi::*;

/// Each is a `ucs_log_func_t`, which takes a `va_list`, so only C calls it. The newest is last.
static HANDLERS: Mutex<Vec<Argument>> = Mutex::new(Vec::new());

unsafe extern "C" {
    fn variadic_handle(
        handler: Pointer,
        level: c_uint,
        component: &ucs_log_component_config_t,
        format: *const c_char,
        ...
    ) -> c_uint;
}

/// Offers a line to each handler, from the newest, until one takes it.
fn offer(level: Level, message: fmt::Arguments<'_>) -> bool {
    let log_level = match level {
        Level::Off | Level::Error => UCS_LOG_LEVEL_ERROR,
        Level::Warn => UCS_LOG_LEVEL_WARN,
        Level::Info => UCS_LOG_LEVEL_INFO,
        Level::Debug => UCS_LOG_LEVEL_DEBUG,
    };
    let mut component = ucs_log_component_config_t { log_level, name: [0; _], file_filter: 0 };
    component.name[..3].copy_from_slice(b"UCR");
    let text = CString::new(message.to_string().replace('\0', "")).unwrap_or_default();
    // A handler may log, or set another.
    let handlers = lock(&HANDLERS).clone();
    handlers.iter().rev().any(|handler| {
        // SAFETY: the caller set this handler, and the format takes one string.
        let answer = unsafe {
            variadic_handle(handler.get(), log_level, &component, c"%s".as_ptr(), text.as_ptr())
        };
        answer == UCS_LOG_FUNC_RC_STOP
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucs_log_push_handler(handler: Pointer) {
    ucs::log::intercept(offer);
    lock(&HANDLERS).push(Argument(handler));
}

#[unsafe(no_mangle)]
extern "C" fn ucs_log_pop_handler() {
    lock(&HANDLERS).pop();
}
