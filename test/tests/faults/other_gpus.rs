//! Memory of AMD's and Intel's GPUs, from the mock runtimes in `test/other-gpus`.

use std::ffi::{CStr, CString, c_char, c_void};
use std::process::Command;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use ucp::raw::Data;
use ucp::{ErrorKind, Result, Rights, Span, Worker};

use crate::process::Process;
use crate::rig::*;

crate::cases! {
    device_memory_is_refused_though_its_runtime_came_after_the_worker: SHM;
    long_buffers_are_refused_though_the_host_shows_no_gpu: BOTH;
    memory_that_the_host_can_use_still_travels: BOTH;
    a_host_without_such_a_gpu_checks_no_short_buffer: SHM;
}

/// A runtime's source, a name under which it is met, its maker and the maker's number.
const RUNTIMES: [(&str, &str, &str, &str); 4] = [
    ("libhsa-runtime64", "libhsa-runtime64.so.1", "AMD", "0x1002"),
    ("libhsa-runtime64", "libhsa-runtime64-4e7a91c2.so", "AMD", "0x1002"),
    ("libze_loader", "libze_loader.so.1", "Intel", "0x8086"),
    ("libze_loader", "libze_intel_gpu.so.1", "Intel", "0x8086"),
];

/// The sorts of a maker's memory that must be refused, and those that must not.
fn sorts(maker: &str) -> [&'static [&'static CStr]; 2] {
    match maker {
        "AMD" => {
            [&[c"device", c"device in a large BAR", c"imported"], &[c"pinned", c"locked", c"APU"]]
        }
        _ => [&[c"device"], &[c"pinned", c"shared"]],
    }
}

/// Builds and loads a mock, and returns its allocator.
fn load(source: &str, name: &str) -> impl Fn(&CStr, usize) -> Span + use<> {
    let folder =
        format!("{}/other-gpus-{}", env!("CARGO_TARGET_TMPDIR"), ucs::os::random_id().unwrap());
    let (source, file) = (
        format!("{}/other-gpus/{source}.c", env!("CARGO_MANIFEST_DIR")),
        format!("{folder}/{name}"),
    );
    std::fs::create_dir_all(&folder).unwrap();
    let arguments = ["-Wall", "-Werror", "-shared", "-fPIC", "-o", &file, &source];
    assert!(Command::new("cc").args(arguments).status().unwrap().success());
    // SAFETY: that is the mock's function.
    let allocate = unsafe {
        let library = libc::dlopen(CString::new(file).unwrap().as_ptr(), libc::RTLD_NOW);
        type Allocate = Option<unsafe extern "C" fn(*const c_char, usize) -> *mut u8>;
        std::mem::transmute::<*mut c_void, Allocate>(libc::dlsym(
            library,
            c"mock_allocate".as_ptr(),
        ))
    };
    std::fs::remove_dir_all(folder).unwrap();
    // SAFETY: the sort is a string.
    move |sort, len| Span::new(unsafe { allocate.unwrap()(sort.as_ptr(), len) }, len)
}

/// Shows this process a host whose only display device is from `vendor`.
fn pretend_to_have(vendor: &str) {
    isolate();
    unshare(CloneFlags::CLONE_NEWNS).unwrap();
    for hidden in ["/sys/class", "/dev"] {
        mount(Some("tmpfs"), hidden, Some("tmpfs"), MsFlags::empty(), None::<&str>).unwrap();
    }
    std::fs::create_dir_all("/sys/class/drm/renderD128/device").unwrap();
    std::fs::write("/sys/class/drm/renderD128/device/vendor", format!("{vendor}\n")).unwrap();
}

/// Runs `body` for each runtime, in a process that has loaded none yet.
fn with_each(body: impl Fn(&str, &str, &str, &str)) {
    for (source, name, maker, vendor) in RUNTIMES {
        if let Some(reason) =
            Process::fork(|_| body(source, name, maker, vendor)).verdict().expect(name)
        {
            crate::process::skip(reason);
        }
    }
}

/// Sends one buffer to the other, and returns the receive's result, which a send's failure reaches too.
fn transfer([near, far]: &[Worker; 2], from: Data, to: Data) -> Result<()> {
    let peer = near.enter().endpoint(far.address())?;
    // SAFETY: the callers' memory is never freed.
    unsafe {
        _ = near.enter().send(peer, 1, from, false, || None);
        result_of([far, near], |far, done| far.receive(exactly(1), to, done))
    }
}

fn on_host(bytes: Vec<u8>) -> Span {
    Span::from(Vec::leak(bytes))
}

fn check_refusals(workers: &[Worker; 2], device: Span, maker: &str) {
    let (host, whole) = (on_host(vec![0; device.len]), Data::contiguous);
    let mixed = Data::list([host, device]);
    for result in [
        transfer(workers, whole(device), whole(host)),
        transfer(workers, whole(host), whole(device)),
        transfer(workers, mixed, whole(on_host(vec![0; 2 * device.len]))),
        // SAFETY: the memory is never freed.
        unsafe { workers[0].context().register_span(device.take(8), Rights::all()) }.map(drop),
    ] {
        let error = result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
        assert!(error.to_string().contains(&format!("memory of an {maker} GPU")), "{error}");
    }
    transfer(workers, whole(host), whole(on_host(vec![0; device.len]))).unwrap();
}

fn device_memory_is_refused_though_its_runtime_came_after_the_worker(transport: &'static str) {
    with_each(|source, name, maker, vendor| {
        pretend_to_have(vendor);
        let workers = [(); 2].map(|()| worker(transport));
        let short = || Data::contiguous(on_host(vec![0; 8]));
        transfer(&workers, short(), short()).unwrap();
        let allocate = load(source, name);
        // The runtime has not started yet.
        transfer(&workers, short(), short()).unwrap();
        sorts(maker)[0].iter().for_each(|sort| check_refusals(&workers, allocate(sort, 8), maker));
    });
}

fn long_buffers_are_refused_though_the_host_shows_no_gpu(transport: &'static str) {
    with_each(|source, name, maker, _| {
        let workers = [(); 2].map(|()| worker(transport));
        check_refusals(&workers, load(source, name)(c"device", LONG), maker);
    });
}

fn memory_that_the_host_can_use_still_travels(transport: &'static str) {
    with_each(|source, name, maker, _| {
        let (allocate, workers) = (load(source, name), [(); 2].map(|()| worker(transport)));
        for (sort, len) in sorts(maker)[1].iter().flat_map(|sort| [(sort, 8), (sort, LONG)]) {
            let (first, last) = (on_host(pattern(1, len)), on_host(vec![0; len]));
            let (theirs, untouched) = (allocate(sort, len), allocate(sort, len));
            for (from, to) in [(untouched, last), (first, theirs), (theirs, last)] {
                transfer(&workers, Data::contiguous(from), Data::contiguous(to)).unwrap();
            }
            // SAFETY: it is a vector that nothing writes any more.
            assert!(unsafe { last.to_vec() } == pattern(1, len), "{len} bytes of {sort:?}");
        }
    });
}

fn a_host_without_such_a_gpu_checks_no_short_buffer(transport: &'static str) {
    pretend_to_have("0x10de");
    let _worker = worker(transport);
    assert!(!ucs::other_gpus::survey() && !ucs::other_gpus::is_checked(8192));
}
