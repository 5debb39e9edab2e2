//! Loading a formula's kernel into a context, and launching it.

use std::ffi::CString;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use ucs::{Result, error, lock};

use super::formula::Formula;
use crate::copy::copier::Copier;
use crate::driver::binding::Bound;
use crate::driver::module::{self, Function, compile, launch};
use crate::driver::stream::{self, Stream};

pub const MOST_BUFFERS: usize = 32;

/// One launch, as `kernel.ptx` reads it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Task {
    counts: [u32; 2],
    whole: u64,
    len: u64,
    addresses: [[u64; MOST_BUFFERS]; 2],
}

impl Task {
    /// There are 1 to [`MOST_BUFFERS`] sources, and targets.
    pub fn new(formula: Formula, sides: [&[u64]; 2], len: usize) -> Self {
        let (vector, len) = (formula.vector_len() as u64, len as u64);
        let is_aligned = sides.iter().copied().flatten().all(|address| address % vector == 0);
        Self {
            counts: sides.map(|it| it.len() as u32),
            whole: if is_aligned { len - len % vector } else { 0 },
            len,
            addresses: sides
                .map(|it| std::array::from_fn(|index| it.get(index).copied().unwrap_or(0))),
        }
    }
}

pub struct Kernel {
    formula: Formula,
    function: Function,
    stream: Stream,
}

type Loading = Arc<OnceLock<Result<Arc<Kernel>>>>;

static KERNELS: Mutex<Vec<(Arc<Copier>, Formula, Loading)>> = Mutex::new(Vec::new());

impl Kernel {
    /// Loading is a [blocking call](crate::deferred), so this fails until the context has had an
    /// idle moment.
    pub fn of(copier: &Arc<Copier>, formula: Formula) -> Result<Arc<Self>> {
        let mut kernels = lock(&KERNELS);
        let known = kernels.iter().find(|it| Arc::ptr_eq(&it.0, copier) && it.1 == formula);
        let (is_new, loading) = (known.is_none(), known.map(|it| it.2.clone()).unwrap_or_default());
        if is_new {
            kernels.retain(|it| it.0.context.is_alive());
            kernels.push((copier.clone(), formula, loading.clone()));
        }
        drop(kernels);
        if is_new {
            let code = copier.context.bind().and_then(|bound| compile(&bound, &formula.source()));
            let loading = loading.clone();
            copier.deferred.defer(move |bound| {
                _ = loading.set(code.and_then(|code| Self::load(bound, formula, &code)))
            });
        }
        if loading.get().is_none() {
            copier.deferred.attend(Duration::from_secs(1));
        }
        loading.get().cloned().unwrap_or_else(|| {
            Err(error!(InUse, "the GPU has not been idle for a kernel to be loaded"))
        })
    }

    fn load(bound: &Bound, formula: Formula, code: &[u8]) -> Result<Arc<Self>> {
        let name = CString::new(formula.name()).expect("it has no NUL");
        // SAFETY: the code was made for this context's GPU.
        let function = unsafe { module::load(bound, code) }?(&name)?;
        Ok(Arc::new(Self { formula, function, stream: stream::create(bound)? }))
    }

    /// # Safety
    /// Its context is bound, and reaches the task's memory until it is [idle](Kernel::is_idle).
    pub unsafe fn launch(&self, _bound: &Bound, mut task: Task) -> Result<()> {
        const THREADS: u32 = 256;
        const MOST_BLOCKS: u64 = 1 << 16;
        let blocks = task
            .len
            .div_ceil(self.formula.vector_len() as u64 * u64::from(THREADS))
            .min(MOST_BLOCKS);
        // SAFETY: passed on to the caller.
        unsafe {
            launch(
                &self.function,
                [blocks as u32, 1],
                THREADS,
                self.stream.0,
                (&raw mut task).cast(),
            )
        }
    }

    /// Whether all its launches have ended. Its context is bound.
    pub fn is_idle(&self, _bound: &Bound) -> Result<bool> {
        // SAFETY: the stream lasts as long as the context, and is never captured.
        unsafe { stream::is_idle(self.stream.0) }
    }
}
