//! Which device serves an address.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::address::LinkLayer;
use crate::description::Provider;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::{log, provider};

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

    /// The device for work that no address leads to.
    pub(super) fn preferred(self) -> Result<Device> {
        if let Self::Device(device) = self {
            return device.raw().check_transport().map(|()| device);
        }
        let adapters = adapters();
        let mut passed_over = Vec::new();
        let mut can_work = |adapter: &&Device| {
            adapter.check_connections().map_err(|error| passed_over.push(error)).is_ok()
        };
        let chosen = match adapters.iter().find(&mut can_work) {
            Some(adapter) => adapter.clone(),
            None if self == Self::Automatic => Device::open(Device::SOFT)?,
            // Whoever insists on an adapter may mean to connect its queue pairs by hand.
            None => {
                let by_hand = |adapter: &Device| adapter.raw().check_queue_pairs().is_ok();
                return adapters.into_iter().find(by_hand).ok_or_else(|| no_adapter(&passed_over));
            }
        };
        // A spare adapter without a cable is no surprise while another one works.
        passed_over.retain(|error| {
            chosen.provider() == Provider::Soft || error.kind() == ErrorKind::Unsupported
        });
        if !passed_over.is_empty() {
            warn_once(chosen.name(), &joined(&passed_over));
        }
        Ok(chosen)
    }

    /// Refuses to listen on the wildcard address of a device that no request can reach.
    pub(crate) fn check_wildcard(device: &Device) -> Result<()> {
        // On RoCE a GID of this namespace is enough, since a link-local one takes requests too.
        let is_roce = device.ports()?.iter().any(|port| port.link_layer == LinkLayer::Ethernet);
        match if is_roce { device.raw().check_queue_pairs() } else { device.check_connections() } {
            Err(error) if error.kind() == ErrorKind::Unsupported => Err(error),
            // A port that is down can come up later.
            _ => Ok(()),
        }
    }

    /// The device and port for one of this host's addresses.
    pub(crate) fn serving(&self, local: SocketAddr) -> Result<(Device, u8)> {
        let soft = || Ok((Device::open(Device::SOFT)?, 1));
        let adapter = || {
            let (name, port) = provider::adapter_at(local)?;
            let device = Device::open(&name)?;
            device.raw().check_transport().map(|()| (device, port))
        };
        match self {
            Self::Device(device) if device.provider() == Provider::Soft => soft(),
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
            _ => adapters(),
        };
        let describe = |device: &Device| {
            device.raw().check_transport().ok()?;
            Some(format!("{} on {}", device.addresses().ok()?.first()?, device.name()))
        };
        let usable: Vec<_> = adapters.iter().filter_map(describe).collect();
        if usable.is_empty() {
            let problems = adapters.iter().filter_map(|adapter| adapter.check_connections().err());
            return no_adapter(&problems.collect::<Vec<_>>());
        }
        let message = format!(
            "{problem}; use {}, or the embedded provider ({VARIABLE}={})",
            usable.join(" or "),
            Device::SOFT
        );
        Error::new(ErrorKind::NoDevice, message)
    }
}

fn adapters() -> Vec<Device> {
    Device::list().into_iter().filter(|device| device.provider() == Provider::Verbs).collect()
}

/// `problems` are the reasons why the adapters that there are cannot be used.
fn no_adapter(problems: &[Error]) -> Error {
    let is_unsupported = problems.iter().any(|error| error.kind() == ErrorKind::Unsupported);
    let problem = match problems {
        [] => provider::why_no_adapters().unwrap_or_else(|| "none can be opened".to_owned()),
        _ => joined(problems),
    };
    let message = format!(
        "an RDMA adapter was asked for, but {problem}; without one, use the embedded provider \
         ({VARIABLE}={})",
        Device::SOFT
    );
    Error::new(if is_unsupported { ErrorKind::Unsupported } else { ErrorKind::NoDevice }, message)
}

fn joined(problems: &[Error]) -> String {
    problems.iter().map(Error::to_string).collect::<Vec<_>>().join("; and ")
}

/// On a machine with an adapter the embedded provider is probably a surprise, so say so once.
pub(crate) fn warn_of_fallback(cause: &Error) {
    if provider::kernel_has_adapters() {
        warn_once(Device::SOFT, &cause.to_string());
    }
}

fn warn_once(chosen: &str, cause: &str) {
    static WARNED: AtomicBool = AtomicBool::new(false);
    if WARNED.swap(true, Ordering::Relaxed) {
        return;
    }
    match chosen {
        Device::SOFT => {
            log::warn!(%cause, "this machine has an RDMA adapter, but the embedded provider is used")
        }
        _ => log::warn!(%cause, chosen, "an RDMA adapter cannot be used, so the next one is"),
    }
}
