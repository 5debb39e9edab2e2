//! Copies that the application's kernels wait for, made in a context of UCR's own.
//!
//! `cudaFree` and a kernel's first launch wait for the kernels that are running, and hold up every later
//! copy in their context meanwhile. Frameworks do both at any time, so a kernel that waits for a copy in
//! its own context would wait for ever. Copies in another context go on, unless the driver makes them and
//! the memory belongs to the first context, as `cudaMalloc`'s does. UCR's kernel copies that.
//! Other memory goes by the [copy engines](crate::engines), which take no turns with kernels.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint};
use std::sync::{Arc, Mutex};

use cudarc::driver::sys;
use ucs::{Result, Span, error, lock};

use crate::context::Context;
use crate::driver::{Status, check, status};
use crate::pointer::Place;
use crate::stall::Veto;
use crate::{queue, staging};

/// UCR's contexts, one for each device that has needed one. They are kept for good.
static OWN: Mutex<Vec<Arc<Context>>> = Mutex::new(Vec::new());
/// The allocations that are copied in them, by id, each with how many hold it so.
static SERVED: Mutex<BTreeMap<u64, (Arc<Context>, usize)>> = Mutex::new(BTreeMap::new());

/// While it lives, some memory is copied apart from the application's work.
pub struct Apart {
    ids: Vec<u64>,
    _veto: Veto,
}

impl Apart {
    pub fn new(span: Span) -> Result<Self> {
        let place = Place::of(span)?;
        let (context, _veto) = (own_context(place.ordinal)?, Veto::new());
        // Getting to know the application's context could be held up later.
        Context::of(&place)?;
        let end = span.address as u64 + span.len as u64;
        if place.is_owned() {
            if !context.reaches(&place, end)? {
                return Err(error!(Unsupported, "UCR's CUDA context cannot reach the GPU memory"));
            }
            context.kernels.load(&context.bind()?).as_ref().map_err(Clone::clone)?;
        }
        let ids: Vec<_> = place.chunks(end).map(|chunk| chunk.id).collect();
        let mut served = lock(&SERVED);
        ids.iter().for_each(|&id| served.entry(id).or_insert((context.clone(), 0)).1 += 1);
        Ok(Self { ids, _veto })
    }
}

impl Drop for Apart {
    fn drop(&mut self) {
        let mut served = lock(&SERVED);
        for id in &self.ids {
            if let Some((_, holders)) = served.get_mut(id) {
                *holders -= 1;
                if *holders == 0 {
                    served.remove(id);
                }
            }
        }
    }
}

/// The context in which to copy `place`.
pub fn context_for(place: &Place) -> Result<Arc<Context>> {
    let own = lock(&SERVED).get(&place.id).map(|(context, _)| context.clone());
    own.map_or_else(|| Context::of(place), Ok)
}

/// UCR's contexts. It does not wait for one that is being made.
pub fn contexts() -> Vec<Arc<Context>> {
    OWN.try_lock().map(|own| own.clone()).unwrap_or_default()
}

fn own_context(ordinal: i32) -> Result<Arc<Context>> {
    let mut own = lock(&OWN);
    if let Some(context) = own.iter().find(|context| context.ordinal == ordinal) {
        return Ok(context.clone());
    }
    let context = create(ordinal)
        .map_err(|error| error.context("cannot make a CUDA context for UCR's copies"))?;
    own.push(context.clone());
    Ok(context)
}

fn create(ordinal: i32) -> Result<Arc<Context>> {
    type Create = unsafe extern "C" fn(*mut sys::CUcontext, c_uint, c_int) -> Status;
    type SetLimit = unsafe extern "C" fn(sys::CUlimit, usize) -> Status;
    let mut handle = std::ptr::null_mut();
    // SAFETY: these are the calls' signatures. Creating a context pushes it, and it is popped again.
    let context = unsafe {
        // cudarc names this call differently for each version of CUDA.
        let create = sys::culib().get::<Create>("cuCtxCreate_v2");
        let create = create.map_err(|error| error!(Unsupported, "{error}"))?;
        check(create(&mut handle, 0, ordinal), "cuCtxCreate")?;
        // Half of a context's memory is stacks for kernels, and this one runs only copies.
        if let Ok(set_limit) = sys::culib().get::<SetLimit>("cuCtxSetLimit") {
            set_limit(sys::CUlimit::CU_LIMIT_STACK_SIZE, 16);
        }
        status!(cuCtxPopCurrent_v2(&mut std::ptr::null_mut()));
        Context::own(handle)?
    };
    queue::check(&context)?;
    staging::stock(&context, &context.bind()?)?;
    Ok(context)
}
