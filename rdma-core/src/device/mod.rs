//! Devices: finding, opening and describing them.

#![forbid(unsafe_code)]

mod choice;
mod clock;
mod events;
mod stats;

use std::fmt;
use std::net::IpAddr;
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};

pub use choice::DeviceChoice;
pub(crate) use choice::warn_of_fallback;
pub use clock::Clock;
pub use events::DeviceEvents;
pub(crate) use stats::{SlotUsage, Stats, StatsRegistry};

use crate::address::Guid;
use crate::description::{Capabilities, Counters, DeviceInfo, Limits, Port, Provider};
use crate::error::{Error, ErrorKind, Result};
use crate::sync::lock;
use crate::{log, provider};

/// An open adapter, or the embedded provider. A process has one handle for each, which clones
/// share.
///
/// # Examples
///
/// ```
/// for device in rdma_core::Device::list() {
///     for port in device.ports()? {
///         println!("{} port {}: {}", device.name(), port.number(), port.link_layer());
///     }
/// }
/// # Ok::<_, rdma_core::Error>(())
/// ```
#[doc(alias("ibv_context", "ibv_device", "HCA"))]
#[derive(Clone)]
pub struct Device(Arc<DeviceShared>);

struct DeviceShared {
    info: DeviceInfo,
    provider: provider::Device,
    stats: Arc<StatsRegistry>,
    numa_node: Option<u32>,
}

/// Reads a device's NUMA node from its class's folder in sysfs, which gives -1 if it has none.
pub(crate) fn numa_node_in(class: &Path, name: &str) -> Option<u32> {
    std::fs::read_to_string(class.join(name).join("device/numa_node")).ok()?.trim().parse().ok()
}

impl Device {
    /// The name of the embedded provider's device.
    pub const SOFT: &str = provider::Device::SOFT_NAME;

    /// Every device: the adapters, then the embedded one. Without libibverbs or kernel support
    /// there are no adapters. One that cannot be opened is left out with a warning, and
    /// [`open`](Self::open) says why.
    #[doc(alias("ibv_get_device_list"))]
    pub fn list() -> Vec<Self> {
        let open = |name: String| {
            Self::open(&name).inspect_err(|error| log::warn!(%error, "device skipped")).ok()
        };
        Self::names().filter_map(open).collect()
    }

    /// The device called `name`, such as `mlx5_0`, `rxe0` or `soft`.
    ///
    /// # Errors
    ///
    /// `NoDevice` if there is none of that name; the text lists those that there are.
    /// `PermissionDenied` without access to `/dev/infiniband`.
    #[doc(alias("ibv_open_device"))]
    pub fn open(name: &str) -> Result<Self> {
        static OPEN: Mutex<Vec<(String, Weak<DeviceShared>)>> = Mutex::new(Vec::new());
        let mut open = lock(&OPEN);
        open.retain(|(_, device)| device.strong_count() > 0);
        if let Some(device) =
            open.iter().find(|open| open.0 == name).and_then(|open| open.1.upgrade())
        {
            return Ok(Self(device));
        }
        let provider = provider::Device::open(name)?.ok_or_else(|| {
            let names = Self::names().collect::<Vec<_>>().join(", ");
            let hint = provider::why_no_adapters().map(|why| format!(" ({why})"));
            let hint = hint.unwrap_or_default();
            let message = format!("no RDMA device is called {name:?}; choose from: {names}{hint}");
            Error::new(ErrorKind::NoDevice, message)
        })?;
        log::debug!(name, "device opened");
        let numa_node = numa_node_in(Path::new("/sys/class/infiniband"), name);
        let (name, info, stats) = (name.to_owned(), provider.info(), Arc::default());
        let device = Arc::new(DeviceShared { info, provider, stats, numa_node });
        open.push((name, Arc::downgrade(&device)));
        Ok(Self(device))
    }

    /// The device that `RDMA_DEVICE` names; else the first adapter that
    /// [can carry connections](Self::check_connections); else the embedded one. Passing over an
    /// adapter that cannot work logs one warning.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unsupported`] if the variable names a device that is neither InfiniBand nor
    /// RoCE. With `RDMA_DEVICE=verbs`, an error if no adapter can connect queue pairs even by hand.
    pub fn preferred() -> Result<Self> {
        DeviceChoice::Automatic.or_environment()?.preferred()
    }

    /// Checks that the device can listen and connect in this network namespace. Nothing is sent.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unsupported`] with the reason: the device is iWARP or EFA, or has no GID or no
    /// IP address here. Without an IP address, queue pairs can still be connected by hand.
    /// [`ErrorKind::NoDevice`] if no port is active, or librdmacm cannot be loaded.
    pub fn check_connections(&self) -> Result<()> {
        self.raw().check_queue_pairs()?;
        self.provider().load()?;
        if self.addresses()?.is_empty() {
            let message = format!(
                "{} has no IP address in this network namespace, which connections need; give its \
                 network interface one (on InfiniBand, load ib_ipoib first)",
                self.name()
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(())
    }

    fn names() -> impl Iterator<Item = String> {
        provider::adapter_names().into_iter().chain([Self::SOFT.to_owned()])
    }

    /// The name that [`open`](Self::open) and `RDMA_DEVICE` take.
    pub fn name(&self) -> &str {
        &self.0.info.name
    }

    /// What implements the device.
    pub fn provider(&self) -> Provider {
        self.0.info.provider
    }

    /// The node GUID. The embedded device draws a new one in each process.
    pub fn guid(&self) -> Guid {
        self.0.info.guid
    }

    /// The maker's id as the driver reports it, such as 0x8086 for Intel. The embedded device has
    /// none.
    pub fn vendor_id(&self) -> Option<u32> {
        self.0.info.vendor_id
    }

    /// The NUMA node that the adapter is attached to, if the kernel knows of one.
    pub fn numa_node(&self) -> Option<u32> {
        self.0.numa_node
    }

    /// The largest queues and requests that the device takes.
    pub fn limits(&self) -> Limits {
        self.0.info.limits
    }

    /// The optional features that the device has.
    pub fn capabilities(&self) -> Capabilities {
        self.0.info.capabilities
    }

    /// The clock that stamps completions, if the device has one.
    pub fn clock(&self) -> Option<Clock> {
        Clock::new(self, self.0.info.clock)
    }

    /// What this process's queue pairs have done since the device was opened, dropped ones
    /// included. An adapter's retransmissions and receiver-not-ready waits are its driver's, for
    /// all processes; only Soft-RoCE's are known.
    pub fn counters(&self) -> Counters {
        let mut counters = self.0.stats.sum();
        self.0.provider.add_counters(&mut counters);
        counters
    }

    /// The ports, as they are now.
    ///
    /// # Errors
    ///
    /// Fails if the device has been removed.
    #[doc(alias("ibv_query_port"))]
    pub fn ports(&self) -> Result<Vec<Port>> {
        self.0.provider.ports()
    }

    /// The IP addresses at which the device can listen, best first: for an adapter IPv4, and for
    /// the embedded device loopback. Link-local addresses are left out.
    ///
    /// # Errors
    ///
    /// Fails if the host's network interfaces cannot be listed.
    pub fn addresses(&self) -> Result<Vec<IpAddr>> {
        let interfaces = crate::host::interfaces()?.into_iter();
        let mut addresses: Vec<_> = interfaces
            .filter(|interface| !interface.is_link_local())
            .map(|interface| interface.ip())
            .filter(|&address| self.raw().has_address(address))
            .collect();
        addresses.sort_by_key(|address| (!address.is_loopback(), address.is_ipv6()));
        Ok(addresses)
    }

    pub(crate) fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    pub(crate) fn raw(&self) -> &provider::Device {
        &self.0.provider
    }

    pub(crate) fn stats(&self) -> &Arc<StatsRegistry> {
        &self.0.stats
    }
}

impl Provider {
    /// Loads the libraries that the provider needs, or says which is missing. Using a device does
    /// this by itself.
    ///
    /// # Errors
    ///
    /// `NoDevice` if libibverbs or librdmacm is missing or too old.
    pub fn load(self) -> Result<()> {
        match self {
            Self::Verbs => provider::load_libraries(),
            Self::Soft => Ok(()),
        }
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}
