//! A link's channel, which remembers whether it is the one with shortcuts.

use std::any::Any;
use std::ops::{Deref, DerefMut};

use uct::Channel;

use crate::registry::Quickest;

pub struct AnyChannel {
    inner: Box<dyn Channel>,
    /// Asking `Any` each time would be a call through a pointer.
    is_quickest: bool,
}

impl AnyChannel {
    #[inline(always)]
    pub fn shortcuts(&mut self) -> Option<&mut Quickest> {
        // SAFETY: its type was checked when it was wrapped, and it cannot be replaced.
        self.is_quickest.then(|| unsafe { &mut *std::ptr::from_mut(&mut *self.inner).cast() })
    }

    pub fn into_inner(self) -> Box<dyn Channel> {
        self.inner
    }
}

impl From<Box<dyn Channel>> for AnyChannel {
    fn from(inner: Box<dyn Channel>) -> Self {
        Self { is_quickest: <dyn Any>::is::<Quickest>(&*inner), inner }
    }
}

impl Deref for AnyChannel {
    type Target = dyn Channel;

    #[inline(always)]
    fn deref(&self) -> &dyn Channel {
        &*self.inner
    }
}

impl DerefMut for AnyChannel {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut dyn Channel {
        &mut *self.inner
    }
}
