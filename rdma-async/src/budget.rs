//! Makes the futures of single operations spend tokio's cooperative budget.

#![forbid(unsafe_code)]

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::task::coop::poll_proceed;

/// Does what tokio's `cooperative` does, and then passes the output through a function.
///
/// It is always inlined. Requests and completions are large, and behind a call they would be copied
/// once more, which is a tenth of the cost of an operation.
#[repr(C)]
pub(crate) struct Budgeted<F, M>(pub F, pub M);

impl<T, F, M> Future for Budgeted<F, M>
where
    F: Future + Unpin,
    M: Fn(F::Output) -> T + Unpin,
{
    type Output = T;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        let Self(future, map) = self.get_mut();
        Poll::Ready(map(ready!(poll_budgeted(future, cx))))
    }
}

#[inline(always)]
pub(crate) fn poll_budgeted<F: Future + Unpin>(
    future: &mut F,
    cx: &mut Context<'_>,
) -> Poll<F::Output> {
    let budget = ready!(poll_proceed(cx));
    let output = ready!(Pin::new(future).poll(cx));
    budget.made_progress();
    Poll::Ready(output)
}
