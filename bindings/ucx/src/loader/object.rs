//! Reads the dynamic section of a library, from its file or where it is loaded, without allocating.

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::path::Path;
use std::{ptr, slice};

use elf::abi;
use elf::dynamic::DynamicTable;
use elf::endian::NativeEndian;
use elf::file::Class::ELF64;
use elf::hash::{GnuHashTable, SysVHashTable};
use elf::segment::{ProgramHeader, SegmentTable};
use elf::string_table::StringTable;
use elf::symbol::SymbolTable;
use ucs::os::each_library;

use super::path_of;

#[cfg(target_arch = "x86_64")]
pub const MACHINE: u16 = abi::EM_X86_64;
#[cfg(target_arch = "aarch64")]
pub const MACHINE: u16 = abi::EM_AARCH64;

pub struct Object<'a> {
    segments: SegmentTable<'a, NativeEndian>,
    place: Place<'a>,
}

enum Place<'a> {
    File(&'a [u8]),
    Loaded { base: u64 },
}

impl<'a> Object<'a> {
    /// `None` if the loader would pass the file over, as one for another processor.
    pub fn of_file(bytes: &'a [u8]) -> Option<Self> {
        let file = elf::ElfBytes::<NativeEndian>::minimal_parse(bytes).ok()?;
        let fits = file.ehdr.class == ELF64 && file.ehdr.e_machine == MACHINE;
        fits.then_some(Self { segments: file.segments()?, place: Place::File(bytes) })
    }

    /// The strings of this kind, such as `DT_NEEDED`.
    pub fn names(&self, tag: i64) -> impl Iterator<Item = &'a Path> {
        let strings = self.table(abi::DT_STRTAB).unwrap_or_default();
        self.values(tag).filter_map(move |offset| {
            CStr::from_bytes_until_nul(strings.get(offset as usize..)?).ok().map(path_of)
        })
    }

    pub fn defines(&self, name: &str) -> bool {
        let find = || {
            let symbols = SymbolTable::new(NativeEndian, ELF64, self.table(abi::DT_SYMTAB)?);
            let (name, strings) = (name.as_bytes(), StringTable::new(self.table(abi::DT_STRTAB)?));
            let found = match self.table(abi::DT_GNU_HASH) {
                Some(table) => GnuHashTable::new(NativeEndian, ELF64, table)
                    .ok()?
                    .find(name, &symbols, &strings),
                None => SysVHashTable::new(NativeEndian, ELF64, self.table(abi::DT_HASH)?)
                    .ok()?
                    .find(name, &symbols, &strings),
            };
            found.ok()?
        };
        find().is_some_and(|(_, symbol)| !symbol.is_undefined())
    }

    fn values(&self, tag: i64) -> impl Iterator<Item = u64> + use<'a> {
        let dynamic = self.segments.iter().find(|it| it.p_type == abi::PT_DYNAMIC);
        let bytes = dynamic.and_then(|it| self.bytes(&it)).unwrap_or_default();
        let entries = DynamicTable::new(NativeEndian, ELF64, bytes).into_iter();
        let entries = entries.take_while(|it| it.d_tag != abi::DT_NULL);
        entries.filter(move |it| it.d_tag == tag).map(|it| it.d_val())
    }

    /// From the start of a table to the end of its segment.
    fn table(&self, tag: i64) -> Option<&'a [u8]> {
        let mut address = self.values(tag).next()?;
        // The loader has added the base, unless the section is read-only.
        if let Place::Loaded { base } = self.place {
            address = address.checked_sub(base).unwrap_or(address);
        }
        self.segments.iter().filter(|it| it.p_type == abi::PT_LOAD).find_map(|segment| {
            let offset =
                address.checked_sub(segment.p_vaddr).filter(|&it| it < segment.p_filesz)?;
            self.bytes(&segment)?.get(offset as usize..)
        })
    }

    fn bytes(&self, segment: &ProgramHeader) -> Option<&'a [u8]> {
        let len = segment.p_filesz as usize;
        match self.place {
            Place::File(bytes) => bytes.get(segment.p_offset as usize..)?.get(..len),
            Place::Loaded { base } => (segment.p_flags & abi::PF_R != 0).then(|| {
                let start = ptr::with_exposed_provenance(base.wrapping_add(segment.p_vaddr) as _);
                // SAFETY: the segment is mapped while the loader shows the object, and the
                // loader's tables, which are all that is read, do not change.
                unsafe { slice::from_raw_parts(start, len) }
            }),
        }
    }
}

/// Shows each object in this library's namespace, with the loader's name for it. `visit` must not
/// call the loader.
pub fn each_loaded(mut visit: impl FnMut(&Path, &Object<'_>)) {
    each_library(|loaded| {
        // SAFETY: the loader is showing it.
        let (path, object) = unsafe { of_loaded(loaded) };
        visit(path, &object);
        true
    });
}

/// # Safety
/// The record is one that [`each_library`] is showing.
pub unsafe fn of_loaded(loaded: &libc::dl_phdr_info) -> (&Path, Object<'_>) {
    let len = usize::from(loaded.dlpi_phnum) * size_of::<libc::Elf64_Phdr>();
    // SAFETY: the loader gives that many headers, and a name.
    let (headers, name) = unsafe {
        (slice::from_raw_parts(loaded.dlpi_phdr.cast(), len), CStr::from_ptr(loaded.dlpi_name))
    };
    let segments = SegmentTable::new(NativeEndian, ELF64, headers);
    (path_of(name), Object { segments, place: Place::Loaded { base: loaded.dlpi_addr } })
}

/// What `dladdr1` can point to.
pub enum Detail {
    /// The entry in the symbol table.
    Symbol = 1,
    /// The library's handle.
    Library = 2,
}

/// What the loader knows of an address, if it lies in a loaded object.
pub fn describe(address: *const c_void, detail: Detail) -> Option<(libc::Dl_info, *mut c_void)> {
    let (mut found, mut extra) = (MaybeUninit::uninit(), ptr::null_mut());
    // SAFETY: any address may be asked about, and on success both answers are written.
    unsafe {
        (libc::dladdr1(address, found.as_mut_ptr(), &mut extra, detail as c_int) != 0)
            .then(|| (found.assume_init(), extra))
    }
}
