//! Bytes that nobody may change.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use super::storage::{Locate, Storage};
use crate::buffer::{Location, Span};

/// [`Storage`] for bytes that are shared or read-only, such as a `Bytes` or an `Arc<[u8]>`.
///
/// They are registered in place, and the device gets no right to write them. So they can be sent,
/// written to a peer and opened for reading, by any number of transfers at once, while the rest of
/// the program goes on using them. A call that would change them fails with `InvalidInput`.
///
/// # Examples
///
/// ```
/// use std::sync::Arc;
///
/// use rdma_core::*;
///
/// let domain = ProtectionDomain::new(&Device::open(Device::SOFT)?)?;
/// let weights: Arc<[u8]> = vec![7; 4096].into();
/// let memory = domain.register(ReadOnly(weights.clone()))?;
/// assert_eq!(memory.with_bytes(.., <[u8]>::as_ptr)?, weights.as_ptr());
/// assert!(memory.with_bytes_mut(.., |bytes| bytes.fill(0)).is_err());
/// # Ok::<_, Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ReadOnly<T>(pub T);

impl<T: AsRef<[u8]> + Send + 'static> Storage for ReadOnly<T> {}

impl<T: AsRef<[u8]>> Locate for ReadOnly<T> {
    fn locate(&mut self) -> Location {
        let bytes = NonNull::from(self.0.as_ref());
        // SAFETY: the span continues a shared borrow, which lasts while `self` is left alone. The
        // location is not writable, so nothing writes through the span.
        let span = unsafe { Span::new(bytes.cast(), bytes.len()) };
        Location { is_writable: false, ..Location::host(span) }
    }
}
