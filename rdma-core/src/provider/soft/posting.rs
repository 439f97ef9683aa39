//! Turns posted requests into the spans of memory that the transport copies from and to.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use crate::buffer::Span;
use crate::work::{Request, RequestKind, WorkId};

/// # Safety
///
/// The request's buffers must be lent as [`crate::provider::api::QueuePair::post_send`] says. The spans
/// must be used under one lock, and forgotten before the request completes or its queue is gone.
#[inline]
pub(super) unsafe fn spans_of(request: &Request) -> impl Iterator<Item = Span> {
    let whole = request.kind == RequestKind::Receive;
    // SAFETY: the caller's promise.
    request.buffers.iter().map(move |buffer| unsafe { buffer.span(whole) })
}

/// Each request of a batch with its id, whether it is signalled, and its spans.
///
/// # Safety
///
/// As for [`spans_of`]. Nothing that this yields may be used once the last request has completed.
#[inline]
pub(super) unsafe fn each_of<'a>(
    requests: NonNull<[Request]>,
    id: WorkId,
) -> impl Iterator<Item = (&'a Request, WorkId, bool, impl Iterator<Item = Span>)> {
    (0..requests.len()).map(move |index| {
        let followers = requests.len() - 1 - index;
        // SAFETY: the index is within the batch, and the rest is the caller's promise.
        unsafe {
            let request = requests.cast::<Request>().add(index).as_ref();
            (request, id.followed_by(followers), followers == 0, spans_of(request))
        }
    })
}
