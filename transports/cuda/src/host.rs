//! What can be told of a host address without asking the driver.

use std::sync::LazyLock;

use ucs::{Result, error};

/// Whether `address` lies below the program break, where the driver can map nothing.
pub fn is_in_heap(address: usize) -> bool {
    const START_BRK_AFTER_NAME: usize = 44;
    static START: LazyLock<Option<usize>> = LazyLock::new(|| {
        let status = std::fs::read_to_string("/proc/self/stat").ok()?;
        let start = status.rsplit_once(") ")?.1.split(' ').nth(START_BRK_AFTER_NAME)?;
        start.parse().ok().filter(|start| *start != 0)
    });
    // SAFETY: an increment of zero only reads the break.
    let end = unsafe { libc::sbrk(0) } as isize;
    START.is_some_and(|start| start <= address && (0..end).contains(&(address as isize)))
}

/// Fails if the processor cannot read `address`.
pub fn check_readable(address: *mut u8) -> Result<()> {
    // An invalid `how` fails with EINVAL once the kernel has read the set, and changes nothing. Unlike
    // `process_vm_readv` this works in every sandbox, and on device files' mappings.
    // SAFETY: the kernel checks the pointer. The aligned word lies in the page of `address`.
    let error = unsafe {
        libc::syscall(libc::SYS_rt_sigprocmask, -1, (address as usize & !7).max(8), 0usize, 8usize);
        std::io::Error::last_os_error()
    };
    match error.raw_os_error() {
        Some(libc::EFAULT) => Err(error!(
            InvalidInput,
            "{address:p} is neither GPU memory nor readable host memory; has it been freed?"
        )),
        _ => Ok(()),
    }
}
