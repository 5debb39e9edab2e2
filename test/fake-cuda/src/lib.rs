//! A stand-in for NVIDIA's `libcuda.so.1`, so that GPU code is tested on machines without a GPU.
//!
//! It is stricter than the driver where a mistake would otherwise pass by luck: device memory
//! faults when the host touches it, work completes late, and using a stream or event that has been
//! destroyed aborts. `test/gpu/driver.c` holds it to the real driver's behaviour.
//!
//! | Variable | Meaning | Default |
//! |---|---|---|
//! | `CUDA_VISIBLE_DEVICES` | which of the devices are seen, by index or UUID | all |
//! | `FAKE_CUDA_DEVICES` | how many there are, up to 8 | 2 |
//! | `CUDA_DEVICE_MAX_CONNECTIONS` | 1 makes all streams of a context wait for each other | 8 |
//! | `FAKE_CUDA_PEER_ACCESS` | 0 if the devices cannot reach each other | 1 |
//! | `FAKE_CUDA_HOST_KERNELS` | 1 lets the host touch `cuMemMap` memory, so that threads can play kernels | 0 |
//! | `FAKE_CUDA_DMA_BUFS` | 1 exports pages as a file that stands at their offset, for `test/rdma/quirks.c`; each allocation then starts a page | 0 |
//! | `FAKE_CUDA_MEMORY_MIB` | what each process may allocate on each device; it costs nothing until touched | 2048 |
//! | `FAKE_CUDA_DELAY_US` | how late asynchronous work runs; 50 times that for the synchronous calls that return early | 100 |
//!
//! It runs no kernels but UCR's own, records no graphs, and treats the per-thread stream as the legacy one.
//! A call that frees memory, loads a module, makes a context synchronous or makes a fortieth stream waits for the
//! work on every stream, and holds up the same calls of other threads as the driver's does. Its devices are
//! small: each runs 10,240 threads at once.
//!
//! Tests can read how often the call `NAME` was made in the exported word `NAME_calls`, and on how many streams
//! GPU buffers were copied to each other in `copying_streams`.

/// Exports driver calls. Each body returns a [`status::Outcome`]; `| other` adds a second name.
macro_rules! export {
    ($(fn $name:ident $(| $alias:ident)? ($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {
        $(export!(@named [$name $($alias)?] ($($argument: $type),*) $body);)*
    };
    (@named [$($name:ident)*] $arguments:tt $body:block) => {
        $(export!(@one $name $arguments $body);)*
    };
    (@one $name:ident ($($argument:ident: $type:ty),*) $body:block) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            #[unsafe(export_name = concat!(stringify!($name), "_calls"))]
            static CALLS: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);
            CALLS.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
            let call = || -> crate::status::Outcome { $body };
            call().map_or_else(|error| error as u32, |()| 0)
        }
    };
}

mod address_space;
mod allocate;
mod capture;
mod context;
mod copy;
mod device;
mod driver;
mod engine;
mod event;
mod id;
mod ipc;
mod kernel;
mod pointer;
mod reduce;
mod status;
mod storage;
mod stream;
mod virtual_memory;
