//! What Open MPI's calls leave unsaid or undone, and would give wrong results.
//!
//! - It maps each rank to its number in its own job, whichever that is. So the map of a
//!   communicator with processes of several jobs can look like a good one. The map's argument is
//!   the communicator, so Open MPI is asked.
//! - `UCC_DT_FLOAT128` is `long double` in UCC. Open MPI also gives it for `MPI_REAL16`, which on
//!   x86-64 is another format.
//! - It reports no failure. It takes a failed non-blocking collective as done, and tries a blocking
//!   one again with its own code, on that rank alone and on buffers that are half written.

use std::ffi::{CStr, c_int};
use std::sync::OnceLock;

use ucs::{Error, log};

use crate::abi::Pointer;

const MPI_UNDEFINED: c_int = -32766;

pub struct OpenMpi {
    /// The address of its count of communicators that span jobs.
    spanning: usize,
    from_number: unsafe extern "C" fn(c_int) -> Pointer,
    group_of: unsafe extern "C" fn(Pointer, *mut Pointer) -> c_int,
    translate: unsafe extern "C" fn(Pointer, c_int, *const c_int, Pointer, *mut c_int) -> c_int,
    free: unsafe extern "C" fn(*mut Pointer) -> c_int,
    finalized: unsafe extern "C" fn(&mut c_int) -> c_int,
    abort: unsafe extern "C" fn(Pointer, c_int) -> c_int,
}

impl OpenMpi {
    /// The library that has `callback`, if that is Open MPI. It may have been opened privately.
    pub fn around(callback: usize) -> Option<&'static Self> {
        static FOUND: OnceLock<OpenMpi> = OnceLock::new();
        Self::open(callback).map(|found| FOUND.get_or_init(|| found))
    }

    fn open(callback: usize) -> Option<Self> {
        unsafe fn find<T>(library: Pointer, name: &CStr) -> Option<T> {
            // SAFETY: the library is open, and the caller knows the symbol's type, which is a word.
            unsafe {
                Some(libc::dlsym(library, name.as_ptr()))
                    .filter(|it| !it.is_null())
                    .map(|it| std::mem::transmute_copy(&it))
            }
        }
        // SAFETY: the loader fills in the name. These are MPI's functions, whose handles are
        // pointers in Open MPI.
        unsafe {
            let mut found = std::mem::zeroed();
            (libc::dladdr(callback as Pointer, &mut found) != 0).then_some(())?;
            let file =
                CStr::from_ptr(found.dli_fname).to_bytes().rsplit(|&byte| byte == b'/').next()?;
            (file.starts_with(b"libmpi") || file.starts_with(b"mca_coll_ucc")).then_some(())?;
            let library = libc::dlopen(found.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            Some(Self {
                spanning: find(library, c"ompi_comm_num_dyncomm")?,
                from_number: find(library, c"PMPI_Comm_f2c")?,
                group_of: find(library, c"PMPI_Comm_group")?,
                translate: find(library, c"PMPI_Group_translate_ranks")?,
                free: find(library, c"PMPI_Group_free")?,
                finalized: find(library, c"PMPI_Finalized")?,
                abort: find(library, c"PMPI_Abort")?,
            })
        }
    }

    /// Ends the job, as MPI's default error handler does. It returns if `MPI_Finalize` has begun,
    /// as nobody then reads the failed collective's result.
    #[cold]
    pub fn abort(&self, cause: &Error) {
        let mut is_finalized = 0;
        // SAFETY: any thread may make these calls at any time. Number 0 is `MPI_COMM_WORLD`.
        unsafe {
            (self.finalized)(&mut is_finalized);
            if is_finalized == 0 {
                log!(Error, "a collective failed, which ends the job: {cause}");
                (self.abort)((self.from_number)(0), 1);
            }
        }
    }

    /// Whether a communicator of `size` ranks has processes of another job.
    ///
    /// # Safety
    /// It is the argument of a map that Open MPI has made.
    pub unsafe fn spans_jobs(&self, communicator: Pointer, size: usize) -> bool {
        // SAFETY: the count is an int, which includes this communicator by now. Number 0 is
        // `MPI_COMM_WORLD`.
        unsafe {
            if (self.spanning as *const c_int).read_volatile() == 0 {
                return false;
            }
            let mut groups = [communicator, (self.from_number)(0)];
            groups.iter_mut().for_each(|it| _ = (self.group_of)(*it, it));
            let (ranks, mut in_world) =
                (Vec::from_iter(0..size as c_int), vec![MPI_UNDEFINED; size]);
            (self.translate)(
                groups[0],
                size as c_int,
                ranks.as_ptr(),
                groups[1],
                in_world.as_mut_ptr(),
            );
            groups.iter_mut().for_each(|it| _ = (self.free)(it));
            in_world.contains(&MPI_UNDEFINED)
        }
    }
}
