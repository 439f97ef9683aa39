//! Protection domains.

use std::fmt;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::{BufferPool, ExposedMemory, LocalMemory, Storage};
use crate::buffer::{Access, Buffer};
use crate::device::Device;
use crate::error::Result;
use crate::provider;
use crate::sync::lock;
use crate::work::Failure;

/// A set of memory and queue pairs that may be used together. Clones are the same domain.
///
/// A buffer can be posted on any queue pair of its domain, and the key of exposed memory works
/// from every connection in it. Give peers that must not reach each other's memory their own.
///
/// # Examples
///
/// ```
/// use rdma_core::*;
///
/// let domain = ProtectionDomain::new(&Device::open(Device::SOFT)?)?;
/// let buffer = domain.allocate(4096)?; // for messages
/// let local = domain.register(vec![0; 1 << 16])?; // for this end's transfers
/// let exposed = domain.expose(vec![0; 1 << 16], Access::READ)?; // for peers
/// assert_eq!((buffer.len(), local.len(), exposed.remote().len()), (4096, 1 << 16, 1 << 16));
/// # Ok::<_, rdma_core::Error>(())
/// ```
#[doc(alias("ibv_pd", "PD"))]
#[derive(Clone)]
pub struct ProtectionDomain(Arc<DomainShared>);

struct DomainShared {
    id: u32,
    uid: u64,
    provider: provider::Domain,
    device: Device,
}

impl ProtectionDomain {
    /// A new domain, apart from all others.
    ///
    /// # Errors
    ///
    /// Fails if the device has no more domains to give.
    #[doc(alias("ibv_alloc_pd"))]
    pub fn new(device: &Device) -> Result<Self> {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        Ok(Self(Arc::new(DomainShared {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            uid: crate::host::random()?.max(1),
            provider: device.raw().create_domain()?,
            device: device.clone(),
        })))
    }

    /// The domain that this process's connections on `device` share unless given another.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new), on the first call.
    pub fn shared(device: &Device) -> Result<Self> {
        static SHARED: Mutex<Vec<Weak<DomainShared>>> = Mutex::new(Vec::new());
        let mut shared = lock(&SHARED);
        shared.retain(|domain| domain.strong_count() > 0);
        if let Some(domain) =
            shared.iter().filter_map(Weak::upgrade).find(|it| it.device == *device)
        {
            return Ok(Self(domain));
        }
        let domain = Self::new(device)?;
        shared.push(Arc::downgrade(&domain.0));
        Ok(domain)
    }

    /// The device that the domain is on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// A random number that tells this domain from all others, in any process. It is the scope of
    /// the domain's key in a [`RemoteMemory`](crate::RemoteMemory).
    pub fn uid(&self) -> u64 {
        self.0.uid
    }

    /// Registers a buffer of `len` zeros, at most 2 GiB. Registering is slow and locks whole
    /// pages: take buffers for single messages from a [`BufferPool`].
    ///
    /// # Errors
    ///
    /// `InvalidInput` past 2 GiB, and `ResourcesExhausted` if the process may lock no more memory.
    pub fn allocate(&self, len: usize) -> Result<Buffer> {
        let mut buffer = BufferPool::new(self, len, 1)?.try_take()?;
        buffer.set_len(len)?;
        Ok(buffer)
    }

    /// Registers `storage`, of one byte or more, for this end's [transfers](crate::Transfer).
    /// An adapter locks every page, which takes time and counts towards `ulimit -l`.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if the storage is empty, `ResourcesExhausted` if the process may lock no more
    /// memory, and `Unsupported` if the device cannot reach this kind of memory. The [`Failure`]
    /// hands the storage back.
    #[doc(alias("ibv_reg_mr", "ibv_reg_dmabuf_mr"))]
    pub fn register<T: Storage>(&self, storage: T) -> Result<LocalMemory<T>, Failure<T>> {
        LocalMemory::new(self, storage)
    }

    /// Lets peers in this domain access the contents of `storage`, and nothing around them. It
    /// costs as much as to [`register`](Self::register).
    ///
    /// # Errors
    ///
    /// As for `register`, and `InvalidInput` if `access` allows no operation.
    #[doc(alias("ibv_reg_mr"))]
    pub fn expose<T: Storage>(
        &self,
        storage: T,
        access: Access,
    ) -> Result<ExposedMemory<T>, Failure<T>> {
        ExposedMemory::new(self, storage, access)
    }

    pub(crate) fn id(&self) -> u32 {
        self.0.id
    }

    pub(crate) fn raw(&self) -> &provider::Domain {
        &self.0.provider
    }
}

impl PartialEq for ProtectionDomain {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for ProtectionDomain {}

impl fmt::Debug for ProtectionDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProtectionDomain")
            .field("device", &self.device().name())
            .field("id", &self.id())
            .finish()
    }
}
