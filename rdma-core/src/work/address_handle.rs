//! Destinations that a device has prepared.

use std::any::Any;
use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use crate::address::DatagramAddress;

/// What a provider has prepared for one destination. Only that provider knows the type.
pub(crate) type RawAddressHandle = Box<dyn Any + Send + Sync>;

/// A [`DatagramAddress`] that is ready to be sent [to](crate::Request::to). Clones are the same
/// handle.
#[derive(Clone)]
#[doc(alias("ibv_ah", "AH"))]
pub struct AddressHandle(Arc<Prepared>);

struct Prepared {
    raw: AssertUnwindSafe<RawAddressHandle>,
    address: DatagramAddress,
    domain_id: u32,
}

impl AddressHandle {
    pub(crate) fn new(raw: RawAddressHandle, address: DatagramAddress, domain_id: u32) -> Self {
        Self(Arc::new(Prepared { raw: AssertUnwindSafe(raw), address, domain_id }))
    }

    /// Where it leads.
    pub fn address(&self) -> &DatagramAddress {
        &self.0.address
    }

    /// Returns the provider's own handle. Requests are checked to have a handle of their queue
    /// pair's domain, so the provider that posts one always finds its own type.
    pub(crate) fn raw<T: 'static>(&self) -> &T {
        self.0.raw.0.downcast_ref().expect("the handle was checked to be of this domain")
    }

    pub(crate) fn domain_id(&self) -> u32 {
        self.0.domain_id
    }
}

impl fmt::Debug for AddressHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AddressHandle({})", self.address())
    }
}
