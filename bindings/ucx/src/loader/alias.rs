//! An alias is a library in memory that has nothing but a name and a dependency on this library.
//! Whoever asks the loader for that name gets it, and finds UCR's symbols through it.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use elf::abi;
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::next::DLMOPEN;
use super::object::MACHINE;
use super::own_path;

/// Loads an alias for good. If `namespace` asks for a new one, it is set to that.
pub fn load(name: &Path, namespace: &mut libc::Lmid_t) -> io::Result<()> {
    type Open = unsafe extern "C" fn(libc::Lmid_t, *const c_char, c_int) -> *mut c_void;
    let path = CString::new(create(name, MFdFlags::MFD_CLOEXEC)?)?;
    // SAFETY: that is `dlmopen`'s type, an alias has no code, and a failure leaves a message.
    unsafe {
        let open = std::mem::transmute::<*mut c_void, Open>(DLMOPEN.address());
        let handle = open(*namespace, path.as_ptr(), libc::RTLD_LAZY);
        if handle.is_null() {
            return Err(io::Error::other(CStr::from_ptr(libc::dlerror()).to_string_lossy()));
        }
        libc::dlinfo(handle, libc::RTLD_DI_LMID, std::ptr::from_mut(namespace).cast());
    }
    Ok(())
}

/// Returns the path of a new alias, which is [`folder`] and a descriptor. That stays open: the loader
/// would take another file with the same number for this one.
pub fn create(name: &Path, flags: MFdFlags) -> io::Result<String> {
    let mut file = File::from(memfd_create(c"ucr-alias", flags)?);
    file.write_all(&image(name))?;
    let path = format!("{}{}", folder()?, file.as_raw_fd());
    _ = file.into_raw_fd();
    Ok(path)
}

/// Not `/proc/self`, under which a debugger would read its own descriptors.
pub fn folder() -> io::Result<String> {
    Ok(format!("/proc/{}/fd/", fs::read_link("/proc/self")?.display()))
}

/// The header, three program headers, the dynamic section, the null symbol and the strings.
fn image(name: &Path) -> Vec<u8> {
    const HEADER: u64 = 64;
    const SEGMENT: u64 = 56;
    const SYMBOL: u64 = 24;
    const DYNAMIC: u64 = HEADER + 3 * SEGMENT;
    const SYMBOLS: u64 = DYNAMIC + 7 * 16;
    const STRINGS: u64 = SYMBOLS + SYMBOL;
    let [name, ours] = [name, own_path()].map(|it| it.as_os_str().as_bytes());
    let strings = [&[][..], name, ours, &[]].join(&0);
    let end = STRINGS + strings.len() as u64;

    let mut image =
        [abi::ELFMAGIC, [abi::ELFCLASS64, abi::ELFDATA2LSB, abi::EV_CURRENT, 0]].concat();
    let mut put = |fields: &[(u64, usize)]| {
        fields.iter().for_each(|&(value, len)| image.extend(&value.to_le_bytes()[..len]));
    };
    put(&[(0, 8), (abi::ET_DYN.into(), 2), (MACHINE.into(), 2), (abi::EV_CURRENT.into(), 4)]);
    // No entry point, sections or flags.
    put(&[(0, 8), (HEADER, 8), (0, 8), (0, 4), (HEADER, 2), (SEGMENT, 2), (3, 2), (0, 6)]);
    // Without the last the loader would make the stacks executable.
    for (kind, start, len, alignment) in [
        (abi::PT_LOAD, 0, end, ucs::os::page_size() as u64),
        (abi::PT_DYNAMIC, DYNAMIC, SYMBOLS - DYNAMIC, 8),
        (abi::PT_GNU_STACK, 0, 0, 16),
    ] {
        put(&[(kind.into(), 4), ((abi::PF_R | abi::PF_W).into(), 4)]);
        put(&[start, start, start, len, len, alignment].map(|it| (it, 8)));
    }
    for (tag, value) in [
        (abi::DT_SONAME, 1),
        (abi::DT_NEEDED, name.len() as u64 + 2),
        (abi::DT_STRTAB, STRINGS),
        (abi::DT_STRSZ, end - STRINGS),
        (abi::DT_SYMTAB, SYMBOLS),
        (abi::DT_SYMENT, SYMBOL),
        (abi::DT_NULL, 0),
    ] {
        put(&[(tag as u64, 8), (value, 8)]);
    }
    image.resize(STRINGS as usize, 0);
    image.extend(strings);
    image
}
