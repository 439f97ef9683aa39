//! What the wrappers around rdma-core's queue pairs have in common.
//!
//! Each wrapper holds rdma-core's type and dereferences to it. It also holds its
//! [`CompletionQueue`](super::CompletionQueue), which keeps that queue's driver task running, and
//! makes each operation spend tokio's cooperative budget.

use rdma_core::{Buffer, Completion, Failure, Operation, Result, Work};

use crate::budget::Budgeted;

/// Implements `Deref` from a wrapper to one of its fields.
macro_rules! impl_deref {
    ($wrapper:ty, $field:ident: $target:ty) => {
        impl std::ops::Deref for $wrapper {
            type Target = $target;

            #[inline]
            fn deref(&self) -> &$target {
                &self.$field
            }
        }
    };
}

/// Defines `execute` for a wrapper whose field `pair` is rdma-core's queue pair.
macro_rules! fn_execute {
    ($(#[$doc:meta])*) => {
        $(#[$doc])*
        ///
        /// # Errors
        ///
        /// Fails if a request is invalid for this queue pair, if the device reports an error for
        /// it, or if the queue pair has already failed. The [`Failure`] has the cause, and hands
        /// the work back.
        ///
        /// # Cancel safety
        ///
        /// If cancelled, the work either was never posted or runs to its end. Its buffers are
        /// dropped once the device has finished with them.
        #[doc(alias = "ibv_post_send")]
        #[inline]
        pub fn execute<W: Into<Work>>(
            &self,
            work: W,
        ) -> impl Future<Output = Result<rdma_core::Completion, Failure<Work>>> + Send + use<'_, W> {
            $crate::budget::Budgeted(self.pair.execute(work), std::convert::identity)
        }
    };
}

pub(super) use {fn_execute, impl_deref};

/// The result of an operation on one buffer, which is handed back in either case.
pub(crate) type Returned = Result<Buffer, Failure<Buffer>>;

/// Awaits an operation whose work is one request with one buffer, and returns that buffer.
#[inline]
pub(crate) fn returning_buffer(operation: Operation<'_>) -> impl Future<Output = Returned> + Send {
    Budgeted(
        operation,
        #[inline(always)]
        |result: Result<Completion, Failure<Work>>| match result {
            Ok(completion) => Ok(completion.into_buffer().expect("the request had a buffer")),
            Err(failure) => Err(failure.and_then(Work::into_buffer)),
        },
    )
}
