//! UCM's events. UCR has no memory hooks, and hears of unmappings from the kernel where it may. Elsewhere it takes those that
//! Open MPI sends from inside its own.

use std::ffi::c_int;

use ucs::unmappings;

use crate::abi::{Pointer, Status, UCS_OK};

/// `UCM_EVENT_VM_UNMAPPED`.
const UNMAPPED: c_int = 1 << 17;

/// Without events UCR caches nothing, so it always has all that it needs.
#[unsafe(no_mangle)]
extern "C" fn ucm_test_events(_events: c_int) -> Status {
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucm_test_external_events(_events: c_int) -> Status {
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucm_set_external_event(events: c_int) {
    if events & UNMAPPED != 0 {
        unmappings::promise();
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucm_vm_munmap(address: Pointer, length: usize) {
    unmappings::report(address.addr()..address.addr().saturating_add(length));
}
