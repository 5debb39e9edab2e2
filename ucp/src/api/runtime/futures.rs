//! The safe interface's handles as futures, and its byte stream as tokio's traits.
//!
//! Each takes part in tokio's cooperative scheduling, so a loop of operations that all end at once
//! still lets other tasks run.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::runtime::Handle;
use tokio::task::coop;
use ucs::Result;

use crate::api::byte_stream::Waiting;
use crate::raw::Entered;
use crate::{ByteStream, Failed, Next, Operation, Report, Request, Worker};

impl Worker {
    /// What [`Worker::block`] is to a thread.
    fn poll_once<T>(
        &self,
        task: &Context<'_>,
        poll: impl FnOnce(&Entered, Option<&Waker>) -> Option<T>,
    ) -> Option<T> {
        let entered = self.enter();
        let found = poll(&entered, Some(task.waker()));
        if found.is_none() {
            self.ensure_driver(&entered);
        }
        found
    }

    /// Makes a call that does not wait, when the task's budget allows. What it leaves behind is the driver's.
    pub(crate) fn poll_at_once<T>(
        &self,
        task: &mut Context<'_>,
        call: impl FnOnce(&Entered) -> Option<T>,
    ) -> Poll<Option<T>> {
        let (budget, entered) = (ready!(coop::poll_proceed(task)), self.enter());
        if self.waiters(&entered).drivers.is_empty() && Handle::try_current().is_ok() {
            self.ensure_driver(&entered);
        }
        Poll::Ready(call(&entered).inspect(|_| budget.made_progress()))
    }
}

impl<B: Send + 'static, T: Report> Request<B, T> {
    pub(crate) fn poll_settled(&mut self, task: &mut Context<'_>) -> Poll<()> {
        let budget = ready!(coop::poll_proceed(task));
        if !self.settle(|worker, slot| worker.poll_once(task, |it, waker| slot.poll(it, waker))) {
            return Poll::Pending;
        }
        budget.made_progress();
        Poll::Ready(())
    }
}

/// It panics if it has to wait outside a tokio runtime with I/O enabled.
impl<B: Send + 'static, T: Report> Future for Request<B, T> {
    type Output = Result<T::With<B>, Failed<B>>;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_settled(task).map(|()| self.finish())
    }
}

impl<B: Send + 'static, T: Report> IntoFuture for Operation<'_, B, T> {
    type Output = Result<T::With<B>, Failed<B>>;
    type IntoFuture = Request<B, T>;

    #[inline(always)]
    fn into_future(self) -> Request<B, T> {
        self.start()
    }
}

/// It panics if it has to wait outside a tokio runtime with I/O enabled.
impl<T> Future for Next<'_, T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Result<T>> {
        let (budget, worker) = (ready!(coop::poll_proceed(task)), self.watch.worker);
        let found = worker.poll_once(task, |entered, waker| self.take(entered, waker));
        found.inspect(|_| budget.made_progress()).map_or(Poll::Pending, Poll::Ready)
    }
}

impl AsyncRead for ByteStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // SAFETY: a read writes nothing but bytes, and as many as it says.
        unsafe {
            let len = ready!(self.take(buffer.unfilled_mut(), Waiting::Task(task)))?;
            buffer.assume_init(len);
            buffer.advance(len);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ByteStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.give(bytes, Waiting::Task(task))
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.drain(Waiting::Task(task))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.end();
        self.poll_flush(task)
    }
}
