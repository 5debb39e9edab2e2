//! Copies made while a context has gates, and no stream has got to one.
//!
//! They should not wait for the work before a gate, and the driver may be [held](crate::held). A copy
//! that it has been given cannot be taken back, but a servant without orders does no harm. So another
//! thread launches one on a stream of UCR's, and it gets the orders only once that has worked.

use std::sync::{Arc, Mutex};

use cudarc::driver::sys;
use ucs::{Result, lock};

use crate::context::{Bound, Context};
use crate::driver::Handle;
use crate::held::Errands;
use crate::kernel::Order;
use crate::queue;
use crate::servant::{Mailbox, Posted};

pub struct Escort {
    stream: Handle<sys::CUstream_st>,
    mailbox: usize,
    /// Held from a launch to its orders, so that servants get their numbers in turn.
    errands: Mutex<Errands>,
}

impl Escort {
    pub fn new(context: &Context, bound: &Bound) -> Result<Self> {
        let (stream, mailbox) = (queue::first_stream(context, bound)?, Mailbox::new(bound)?);
        let mailbox = lock(&context.mailboxes).set_aside(mailbox);
        Ok(Self { stream, mailbox, errands: Mutex::default() })
    }

    /// Has a servant make `orders`, unless the driver is held. `context` is the escort's, and is alive.
    pub fn post(
        &self,
        context: &Arc<Context>,
        orders: impl Iterator<Item = Order>,
    ) -> Option<Posted> {
        let mut errands = lock(&self.errands);
        let (address, number) = lock(&context.mailboxes).0[self.mailbox].next_servant();
        let (theirs, stream) = (context.clone(), self.stream);
        let launched = errands.run(move || {
            let (kernels, _bound) = (theirs.kernels.loaded()?, theirs.bind().ok()?);
            let stream = stream;
            // SAFETY: the stream and the mailbox last as long as the context, which is current.
            unsafe { kernels.serve(stream.0, address, number) }.ok()
        });
        let launched = launched.flatten().is_some();
        let count = lock(&context.mailboxes).0[self.mailbox].pass(orders.filter(|_| launched));
        launched.then_some(Posted { mailbox: self.mailbox, count })
    }
}
