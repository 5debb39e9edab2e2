//! A link's channel. The calls on a short message's path are compiled in for the quickest kind, since a call
//! through a pointer would be much of their cost.

use std::any::Any;
use std::ops::{Deref, DerefMut};
use std::task::Poll;

use ucs::Result;
use uct::{Channel, Frame, Header, Sent};

use crate::data::{Bytes, Run};
use crate::resources::Quickest;
use crate::wire::Piece;

#[expect(clippy::large_enum_variant, reason = "a box would put a load into each poll")]
pub enum AnyChannel {
    Quickest(Quickest),
    Other(Box<dyn Channel>),
}

impl AnyChannel {
    /// Sends a frame, and also returns whether its flush may wait for a lull.
    #[inline(always)]
    pub fn send(&mut self, header: Header, prefix: &[u8], run: Run) -> (Sent, bool) {
        match self {
            Self::Quickest(it) => (run.send(it, header, prefix), it.may_flush_late()),
            Self::Other(it) => (run.send(&mut **it, header, prefix), it.may_flush_late()),
        }
    }

    /// The next frame or piece. Its bytes are not used after the channel is next asked, armed or closed.
    #[inline(always)]
    pub fn receive<'a>(&mut self) -> Result<Option<Piece<'a>>> {
        match self {
            Self::Quickest(it) => Ok(it.receive()?.map(piece)),
            Self::Other(it) => Ok(it.receive()?.map(piece)),
        }
    }

    /// The same, if it can be told with no call.
    #[inline(always)]
    pub fn glance<'a>(&mut self) -> Poll<Option<Piece<'a>>> {
        let Self::Quickest(it) = self else { return Poll::Pending };
        it.glance().map(|frame| frame.map(piece))
    }
}

#[inline(always)]
fn piece<'a>(Frame { header, payload, more }: Frame) -> Piece<'a> {
    // SAFETY: a payload is readable until its channel is next asked, armed or closed.
    Piece { header, bytes: unsafe { Bytes::new(payload) }, more }
}

impl From<Box<dyn Channel>> for AnyChannel {
    fn from(channel: Box<dyn Channel>) -> Self {
        if !<dyn Any>::is::<Quickest>(&*channel) {
            return Self::Other(channel);
        }
        Self::Quickest(*(channel as Box<dyn Any>).downcast().expect("its type was checked"))
    }
}

impl Deref for AnyChannel {
    type Target = dyn Channel;

    #[inline(always)]
    fn deref(&self) -> &dyn Channel {
        match self {
            Self::Quickest(it) => it,
            Self::Other(it) => &**it,
        }
    }
}

impl DerefMut for AnyChannel {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut dyn Channel {
        match self {
            Self::Quickest(it) => it,
            Self::Other(it) => &mut **it,
        }
    }
}
