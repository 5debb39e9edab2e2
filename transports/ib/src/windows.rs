//! Opening and closing a rail's memory windows, through a queue pair that is connected to itself.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ucs::{Result, Settings, Span, error, lock};

use crate::verbs::{
    Access, Completion, Completions, PairOptions, Port, QueuePair, Receiving, Region, Window,
};

/// Binding sends no packet, so only a broken adapter takes this long.
const BIND_TIMEOUT: Duration = Duration::from_secs(5);
/// How many closed windows are kept.
const SPARES: usize = 256;

pub struct Windows {
    /// It is made for the first window, and again after a failure.
    pair: Mutex<Option<QueuePair>>,
    spares: Mutex<Vec<Window>>,
    port: Arc<Port>,
}

impl Windows {
    pub fn new(port: &Arc<Port>) -> Self {
        Self { pair: Mutex::default(), spares: Mutex::default(), port: port.clone() }
    }

    /// A window on `span` of `region`, and its key.
    ///
    /// # Safety
    /// As for [`QueuePair::bind`].
    pub unsafe fn open(
        &self,
        region: &Region,
        span: Span,
        access: Access,
        settings: &Settings,
    ) -> Result<(Window, u32)> {
        let spare = lock(&self.spares).pop();
        let window = spare.map_or_else(|| self.port.device.window(), Ok)?;
        // SAFETY: passed on to the caller.
        unsafe { self.bind((&window, region), span, access, settings) }.map(|key| (window, key))
    }

    /// Closes a window that is open on `region`.
    pub fn close(&self, window: Window, region: &Region, settings: &Settings) {
        let nothing = Span::new(std::ptr::null::<u8>(), 0);
        // SAFETY: this gives no access. If it fails, dropping the window closes it.
        let closed = unsafe { self.bind((&window, region), nothing, Access::NONE, settings) };
        let mut spares = lock(&self.spares);
        if closed.is_ok() && spares.len() < SPARES {
            spares.push(window);
        }
    }

    /// Posts the request, and waits for it.
    ///
    /// # Safety
    /// As for [`QueuePair::bind`].
    unsafe fn bind(
        &self,
        (window, region): (&Window, &Region),
        span: Span,
        access: Access,
        settings: &Settings,
    ) -> Result<u32> {
        let mut kept = lock(&self.pair);
        let mut pair = kept.take().map(Ok).unwrap_or_else(|| {
            let receiving = Receiving::Own(1);
            let (completions, token) = (&Completions::new(&self.port.device, None), 0);
            let options = PairOptions {
                sends: 1,
                receiving,
                inline: 0,
                one_sided: false,
                completions,
                token,
            };
            let pair = QueuePair::new(&self.port, options)?;
            pair.connect(pair.endpoint, settings).map(|()| pair)
        })?;
        // SAFETY: passed on to the caller.
        let key = unsafe { pair.bind(window, region, span, access) }?;
        let (deadline, mut completions) = (Instant::now() + BIND_TIMEOUT, Vec::new());
        loop {
            let is_late = Instant::now() > deadline;
            pair.poll(&mut completions);
            match completions.pop() {
                Some(Completion::Failed { cause, .. }) => return Err(cause),
                Some(_) => break *kept = Some(pair),
                None if is_late => return Err(error!(TimedOut, "the adapter does not answer")),
                None => std::thread::yield_now(),
            }
        }
        Ok(key)
    }
}
