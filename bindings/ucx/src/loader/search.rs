//! Finds the copies of UCX that opening a library would load, by searching as `ld.so(8)` describes.
//!
//! The result only decides which names get an alias. The loader still makes its own search, so a
//! mistake here can leave a copy in, which is reported, but loads nothing else.

use std::collections::{BTreeSet, VecDeque};
use std::ffi::{CStr, OsStr, c_char, c_uint, c_void};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{env, iter, ptr};

use elf::abi::{DT_NEEDED, DT_RPATH, DT_RUNPATH, DT_SONAME};
use memmap2::Mmap;

use super::object::{self, Detail, Object};
use super::survey::Survey;
use super::{file_of, is_replaceable, path_of};

type Names = BTreeSet<Box<OsStr>>;

/// A library to find, and where the libraries that led to it say to look.
struct Wanted {
    name: PathBuf,
    /// Their `DT_RPATH`s, which their own dependencies inherit.
    inherited: Vec<PathBuf>,
    /// What takes the place of those if the last has a `DT_RUNPATH`.
    instead: Option<Vec<PathBuf>>,
}

/// The names under which copies would be asked for, if the code at `caller` opened `name` in this
/// library's namespace (`here`) or in an empty one.
pub fn copies(name: &Path, caller: *const c_void, here: bool) -> Vec<PathBuf> {
    static LOADED: Survey<Names> = Survey::new(|names, path, object| {
        names.extend(object.names(DT_SONAME).chain([path]).map(|it| it.as_os_str().into()));
    });
    match here {
        true => LOADED.with(|loaded| copies_beside(loaded, name, caller)),
        false => copies_beside(&Names::new(), name, caller),
    }
}

fn copies_beside(loaded: &Names, name: &Path, caller: *const c_void) -> Vec<PathBuf> {
    let mut asked = Names::new();
    let caller = LazyLock::new(|| Caller::at(caller));
    let cache = LazyLock::new(|| map(Path::new("/etc/ld.so.cache")));
    let mut queue =
        VecDeque::from([Wanted { name: name.into(), inherited: vec![], instead: None }]);
    let mut copies = Vec::new();
    while let Some(Wanted { name, inherited, instead }) = queue.pop_front() {
        if loaded.contains(name.as_os_str()) || !asked.insert(name.as_os_str().into()) {
            continue;
        }
        let found = if bytes(&name).contains(&b'/') {
            open(if bytes(&name).contains(&b'$') {
                expand(&name, &caller.file)
            } else {
                name.clone()
            })
        } else {
            let in_folders = |list: &[PathBuf]| list.iter().find_map(|it| open(it.join(&name)));
            in_folders(instead.as_ref().unwrap_or(&inherited))
                .or_else(|| in_folders(&caller.folders))
                .or_else(|| cached(cache.as_ref()?, &name).find_map(open))
        };
        let Some((path, file)) = found else { continue };
        let Some(object) = Object::of_file(&file) else { continue };
        if is_replaceable(&object) {
            copies.push(name);
            continue;
        }
        let folders =
            |tag| object.names(tag).flat_map(env::split_paths).map(|it| expand(&it, &path));
        let instead = folders(DT_RUNPATH).next().map(|_| {
            let from_user = env::var_os("LD_LIBRARY_PATH");
            from_user.iter().flat_map(env::split_paths).chain(folders(DT_RUNPATH)).collect()
        });
        let inherited: Vec<_> = folders(DT_RPATH).chain(inherited).collect();
        queue.extend(object.names(DT_NEEDED).map(|name| Wanted {
            name: expand(name, &path),
            inherited: inherited.clone(),
            instead: instead.clone(),
        }));
    }
    copies
}

/// The library that calls `dlopen`.
#[derive(Default)]
struct Caller {
    file: PathBuf,
    /// Where the loader looks on its behalf, apart from the cache.
    folders: Vec<PathBuf>,
}

impl Caller {
    fn at(address: *const c_void) -> Self {
        /// The start of glibc's `link_map`.
        #[repr(C)]
        struct Library {
            base: usize,
            name: *const c_char,
        }
        /// glibc's `Dl_serinfo`, and also the `Dl_serpath`s that follow it: an address or a size,
        /// then flags or a count.
        #[repr(C)]
        #[derive(Clone, Copy)]
        struct Record(usize, c_uint);

        // The loader takes code that is in no library for the program's.
        // SAFETY: it only reads a number.
        let program = ptr::without_provenance(unsafe { libc::getauxval(libc::AT_ENTRY) } as usize);
        let found =
            [address, program].into_iter().find_map(|it| object::describe(it, Detail::Library));
        let Some((_, library)) = found else { return Self::default() };
        let mut head = Record(0, 0);
        // SAFETY: the library is running, so it stays loaded. The list has the size that the loader
        // asks for, and holds its strings too.
        unsafe {
            libc::dlinfo(library, libc::RTLD_DI_SERINFOSIZE, (&raw mut head).cast());
            let mut list = vec![head; head.0.div_ceil(size_of::<Record>()) + 1];
            libc::dlinfo(library, libc::RTLD_DI_SERINFO, list.as_mut_ptr().cast());
            let folder =
                |it: &Record| path_of(CStr::from_ptr(ptr::with_exposed_provenance(it.0))).into();
            Self {
                file: file_of(path_of(CStr::from_ptr((*library.cast::<Library>()).name))),
                folders: list[1..=head.1 as usize].iter().map(folder).collect(),
            }
        }
    }
}

/// The paths in the loader's cache that end in this name.
fn cached<'a>(cache: &'a [u8], name: &'a Path) -> impl Iterator<Item = PathBuf> {
    let paths = cache.split(|&byte| byte == 0).map(|it| Path::new(OsStr::from_bytes(it)));
    paths.filter(move |it| bytes(it).starts_with(b"/") && it.ends_with(name)).map(Into::into)
}

/// Puts the folder of `file` in place of `$ORIGIN`.
fn expand(path: &Path, file: &Path) -> PathBuf {
    let mut forms = [&b"$ORIGIN"[..], b"${ORIGIN}"].into_iter();
    let Some(rest) = forms.find_map(|it| bytes(path).strip_prefix(it)) else { return path.into() };
    let file = if file.is_absolute() {
        file.into()
    } else {
        env::current_dir().unwrap_or_default().join(file)
    };
    let folder = bytes(&file).rsplitn(2, |&byte| byte == b'/').last();
    OsStr::from_bytes(&iter::chain(folder, [rest]).collect::<Vec<_>>().concat()).into()
}

fn open(path: PathBuf) -> Option<(PathBuf, Mmap)> {
    map(&path).filter(|file| Object::of_file(file).is_some()).map(|file| (path, file))
}

fn map(path: &Path) -> Option<Mmap> {
    // SAFETY: the loader is about to map the same file, and relies as much on its staying as it is.
    unsafe { Mmap::map(&File::open(path).ok()?) }.ok()
}

fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}
