//! Destinations that a device has prepared.

use std::fmt;
use std::sync::Arc;

use crate::{DatagramAddress, ProtectionDomain, provider};

/// A [`DatagramAddress`] that is ready to be sent [to](crate::Request::to). Clones are the same
/// handle.
#[derive(Clone)]
pub struct AddressHandle(Arc<(provider::AddressHandle, DatagramAddress, ProtectionDomain)>);

impl AddressHandle {
    pub(super) fn new(
        handle: provider::AddressHandle,
        address: DatagramAddress,
        domain: ProtectionDomain,
    ) -> Self {
        Self(Arc::new((handle, address, domain)))
    }

    /// Where it leads.
    pub fn address(&self) -> &DatagramAddress {
        &self.0.1
    }

    pub(crate) fn raw(&self) -> &provider::AddressHandle {
        &self.0.0
    }

    pub(crate) fn domain(&self) -> &ProtectionDomain {
        &self.0.2
    }
}

impl fmt::Debug for AddressHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AddressHandle({})", self.address())
    }
}
