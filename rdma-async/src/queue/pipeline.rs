//! rdma-core's pipeline, on tokio's cooperative budget.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::Stream;
use rdma_core::{Completion, Failure, Work};
use tokio::task::coop::poll_proceed;

/// A chain of this many requests costs about as much as one awaited operation, and so spends as
/// much of the task's budget.
const RESULTS_PER_UNIT: u8 = 8;

/// Operations that are posted in the order in which they were pushed, and a `Stream` of their
/// results in that order. [`QueuePair::pipeline`](crate::QueuePair::pipeline) makes one, and has an
/// example.
///
/// It dereferences to [`rdma_core::Pipeline`] for [`push`](rdma_core::Pipeline::push) and the rest.
/// That type describes the chains in which requests are posted, failures, and cancel safety.
#[derive(Debug)]
#[must_use = "a pipeline posts its last requests only when polled"]
pub struct Pipeline<'a> {
    pipeline: rdma_core::Pipeline<'a>,
    /// How many more polls the last unit of the budget pays for.
    prepaid: u8,
}

impl<'a> Pipeline<'a> {
    pub(super) fn new(pipeline: rdma_core::Pipeline<'a>) -> Self {
        Self { pipeline, prepaid: 0 }
    }

    /// Waits for the next result, and returns `None` if the pipeline is empty. It does what
    /// `StreamExt::next` does, but copies the result less often.
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses nothing.
    #[allow(clippy::should_implement_trait, reason = "this is a stream's `next`")]
    #[inline(always)]
    pub fn next(
        &mut self,
    ) -> impl Future<Output = Option<Result<Completion, Failure<Work>>>> + Send + Unpin {
        Next(self)
    }
}

struct Next<'p, 'a>(&'p mut Pipeline<'a>);

impl Future for Next<'_, '_> {
    type Output = Option<Result<Completion, Failure<Work>>>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut *self.get_mut().0).poll_next(cx)
    }
}

impl<'a> std::ops::Deref for Pipeline<'a> {
    type Target = rdma_core::Pipeline<'a>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.pipeline
    }
}

impl std::ops::DerefMut for Pipeline<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.pipeline
    }
}

impl Stream for Pipeline<'_> {
    type Item = Result<Completion, Failure<Work>>;

    #[inline(always)]
    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.prepaid == 0 {
            ready!(poll_proceed(cx)).made_progress();
            self.prepaid = RESULTS_PER_UNIT;
        }
        self.prepaid -= 1;
        Pin::new(&mut self.pipeline).poll_next(cx)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.pipeline.size_hint()
    }
}
