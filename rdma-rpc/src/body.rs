//! The bytes that a call or a reply carries.

use std::fmt;
use std::ops::{Bound, Deref, Range, RangeBounds};
use std::sync::Arc;

use bytes::Bytes;
use futures::future::BoxFuture;
use rdma_async::{Access, Grant, LocalMemory, QueuePair, Storage};

use crate::error::{Error, Result};

/// The body of a call or a reply that is to be sent. Cloning it copies no bytes.
///
/// A body that fits in a message is copied into one. A larger one is never copied: the peer reads
/// it where it is. `Bytes`, and the other types that convert into a body, are registered in place
/// for that. On an adapter this takes time for each call, which [`registered`](Self::registered)
/// memory avoids.
#[derive(Clone)]
pub struct Body(pub(crate) Content);

#[derive(Clone)]
pub(crate) enum Content {
    Bytes(Bytes),
    Registered(Arc<dyn Source>),
}

/// A range of registered memory, whatever its storage is.
pub(crate) trait Source: Send + Sync {
    fn len(&self) -> usize;

    /// Returns `None` if the CPU cannot read the range, as it cannot a GPU's memory.
    fn copy(&self) -> Option<Bytes>;

    fn grant<'a>(&'a self, pair: &'a QueuePair) -> BoxFuture<'a, rdma_async::Result<Grant>>;
}

pub(crate) struct MemoryRange<M>(pub M, pub Range<usize>);

impl<M: Deref<Target = LocalMemory<T>> + Send + Sync, T: Storage> Source for MemoryRange<M> {
    fn len(&self) -> usize {
        self.1.len()
    }

    fn copy(&self) -> Option<Bytes> {
        self.0.with_bytes(self.1.clone(), Bytes::copy_from_slice).ok()
    }

    fn grant<'a>(&'a self, pair: &'a QueuePair) -> BoxFuture<'a, rdma_async::Result<Grant>> {
        Box::pin(async move { self.0.grant(self.1.clone(), Access::READ, pair).await })
    }
}

impl Body {
    /// A range of memory that is already registered in the connection's protection domain.
    ///
    /// `memory` is an `Arc<LocalMemory<T>>`, or a guard of your own that dereferences to the
    /// memory. It is dropped once the peer can no longer read the range, which after a cancellation
    /// is later than the call. So a guard's destructor is the place to reuse the range.
    ///
    /// # Errors
    ///
    /// [`Memory`](crate::ErrorKind::Memory) if the range is not within the memory.
    ///
    /// # Examples
    ///
    /// ```
    /// use std::sync::Arc;
    ///
    /// use rdma_async::{Device, ProtectionDomain};
    /// use rdma_rpc::Body;
    ///
    /// // Connections use their device's shared domain, unless their options name another.
    /// let domain = ProtectionDomain::shared(&Device::preferred()?)?;
    /// let pages = Arc::new(domain.register(vec![0; 1 << 20])?);
    /// let second_page = Body::registered(pages.clone(), 65_536..131_072)?;
    /// assert_eq!(second_page.len(), 65_536);
    /// # Ok::<_, Box<dyn std::error::Error>>(())
    /// ```
    pub fn registered<T: Storage>(
        memory: impl Deref<Target = LocalMemory<T>> + Send + Sync + 'static,
        range: impl RangeBounds<usize>,
    ) -> Result<Self> {
        let range = within(range, memory.len()).map_err(Error::never_sent)?;
        Ok(match range.is_empty() {
            true => Self::default(),
            false => Self(Content::Registered(Arc::new(MemoryRange(memory, range)))),
        })
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        match &self.0 {
            Content::Bytes(bytes) => bytes.len(),
            Content::Registered(source) => source.len(),
        }
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns the bytes if they can travel in a message that has `room` for them, and otherwise
    /// hands the body back.
    pub(crate) fn into_inline(self, room: usize) -> Result<Bytes, Self> {
        match self.0 {
            _ if self.len() > room => Err(self),
            Content::Bytes(bytes) => Ok(bytes),
            Content::Registered(ref source) => source.copy().ok_or(self),
        }
    }
}

/// Resolves `range` in a memory of `len` bytes.
pub(crate) fn within(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    if start > end || end > len {
        let text = format!("the range {start}..{end} is not within a memory of {len} bytes");
        return Err(Error::new(crate::error::ErrorKind::Memory, text));
    }
    Ok(start..end)
}

/// The empty body.
impl Default for Body {
    fn default() -> Self {
        Bytes::new().into()
    }
}

/// The empty body.
impl From<()> for Body {
    fn from((): ()) -> Self {
        Self::default()
    }
}

impl From<Arc<[u8]>> for Body {
    fn from(bytes: Arc<[u8]>) -> Self {
        Bytes::from_owner(bytes).into()
    }
}

impl<const N: usize> From<&'static [u8; N]> for Body {
    fn from(bytes: &'static [u8; N]) -> Self {
        Bytes::from_static(bytes).into()
    }
}

macro_rules! impl_from {
    ($($source:ty),*) => {$(
        impl From<$source> for Body {
            fn from(bytes: $source) -> Self {
                Self(Content::Bytes(bytes.into()))
            }
        }
    )*};
}

impl_from!(Bytes, bytes::BytesMut, Vec<u8>, Box<[u8]>, String, &'static [u8], &'static str);

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Body").field("len", &self.len()).finish()
    }
}
