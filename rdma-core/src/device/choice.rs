//! Which device serves an address.

use std::net::SocketAddr;
use std::sync::Once;

use crate::{Device, Error, ErrorKind, Result, provider};

const VARIABLE: &str = "RDMA_DEVICE";

/// Which device a connection or a listener uses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// What `RDMA_DEVICE` says: a device's name, `verbs` or `soft`. Without it, the adapter that
    /// serves the address, else the embedded provider. A wildcard listener uses both.
    #[default]
    Automatic,
    /// The adapter that serves the address, and an error rather than the embedded provider.
    Adapter,
    /// This device.
    Device(Device),
}

impl From<Device> for DeviceChoice {
    fn from(device: Device) -> Self {
        Self::Device(device)
    }
}

impl DeviceChoice {
    /// Replaces `Automatic` with what the environment asks for, if anything.
    pub(crate) fn or_environment(&self) -> Result<Self> {
        let Self::Automatic = self else { return Ok(self.clone()) };
        let value = std::env::var_os(VARIABLE).unwrap_or_default();
        let name = match value.to_string_lossy().trim() {
            "" => return Ok(Self::Automatic),
            name if name.eq_ignore_ascii_case("verbs") => return Ok(Self::Adapter),
            name if name.eq_ignore_ascii_case(Device::SOFT) => Device::SOFT.to_owned(),
            name => name.to_owned(),
        };
        let blame = |error: Error| Error::new(error.kind(), format!("{VARIABLE}: {error}"));
        Device::open(&name).map(Self::Device).map_err(blame)
    }

    /// The device and port for one of this host's addresses.
    pub(crate) fn serving(&self, local: SocketAddr) -> Result<(Device, u8)> {
        let soft = || Ok((Device::open(Device::SOFT)?, 1));
        let adapter = || {
            let (name, port) = provider::adapter_at(local)?;
            Ok((Device::open(&name)?, port))
        };
        match self {
            Self::Device(device) if !device.is_adapter() => soft(),
            Self::Automatic if local.ip().is_loopback() => soft(),
            Self::Automatic => adapter().or_else(|error: Error| {
                warn_of_fallback(&error);
                soft()
            }),
            _ if local.ip().is_loopback() => Err(self.unserved("adapters do not serve loopback")),
            Self::Adapter => adapter().map_err(|error| self.unserved(&error.to_string())),
            Self::Device(wanted) => match adapter() {
                Ok((device, port)) if device == *wanted => Ok((device, port)),
                Ok(_) => Err(self.unserved(&format!("{} is on another adapter", local.ip()))),
                Err(error) => Err(self.unserved(&error.to_string())),
            },
        }
    }

    /// An error that says which addresses would have worked.
    fn unserved(&self, problem: &str) -> Error {
        let adapters = match self {
            Self::Device(device) => vec![device.clone()],
            _ => Device::list().into_iter().filter(Device::is_adapter).collect(),
        };
        let describe = |device: &Device| {
            Some(format!("{} on {}", device.addresses().ok()?.first()?, device.name()))
        };
        let usable: Vec<_> = adapters.iter().filter_map(describe).collect();
        if usable.is_empty() {
            return no_adapter("has an IP address");
        }
        let message = format!(
            "{problem}; use {}, or the embedded provider ({VARIABLE}={})",
            usable.join(" or "),
            Device::SOFT
        );
        Error::new(ErrorKind::NoDevice, message)
    }
}

pub(super) fn no_adapter(that: &str) -> Error {
    let problem = provider::why_no_adapters().unwrap_or_else(|| format!("none {that}"));
    let message = format!(
        "an RDMA adapter was asked for, but {problem}; without one, use the embedded provider \
         ({VARIABLE}={})",
        Device::SOFT
    );
    Error::new(ErrorKind::NoDevice, message)
}

/// On a machine with an adapter the embedded provider is probably a surprise, so say so once.
pub(crate) fn warn_of_fallback(cause: &Error) {
    static WARNED: Once = Once::new();
    if provider::kernel_has_adapters() {
        WARNED.call_once(|| {
            tracing::warn!(%cause, "this machine has an RDMA adapter, but the embedded provider is used");
        });
    }
}
