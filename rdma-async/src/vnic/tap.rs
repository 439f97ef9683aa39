//! A port as a network interface of this host.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, fs, io};

use futures::FutureExt;
use rdma_core::{Error, ErrorKind, Mac, Result};
use rustix::io::Errno;
use tun_rs::{AsyncDevice, DeviceBuilder, Layer, SyncDevice};

use super::{Carrier, DatagramCarrier, Fault, Frame, VnicPort};
use crate::log;
use crate::task::run_blocking;

/// The most frames that are read before they are sent together.
const BATCH_LEN: usize = 64;
/// How often the interface's state and multicast groups are read, for an Ethernet Manager's use.
const REPORT_PERIOD: Duration = Duration::from_secs(1);

/// A TAP interface that connects the host's network stack to a [`VnicPort`]. Dropping it removes
/// the interface, unless that was made persistent beforehand.
///
/// # Examples
///
/// ```no_run
/// use rdma_async::vnic::{Tap, VnicPort};
///
/// # async fn run(port: VnicPort) -> rdma_async::Result<()> {
/// let tap = Tap::open("vnic0", port).await?;
/// let Err(cause) = tap.run().await;
/// eprintln!("the interface has stopped: {cause}");
/// # Ok(()) }
/// ```
pub struct Tap<C = DatagramCarrier> {
    device: Arc<AsyncDevice>,
    name: String,
    port: VnicPort<C>,
    /// The settings that were applied when the interface was opened.
    settings: Settings,
}

#[derive(Clone, Copy)]
struct Settings {
    mtu: u16,
    mac: Mac,
}

impl<C: Carrier> Tap<C> {
    /// Creates the interface `name`, or attaches to it if it exists, and brings it up with the
    /// port's MAC address and MTU.
    ///
    /// # Errors
    ///
    /// - [`PermissionDenied`](ErrorKind::PermissionDenied) without `CAP_NET_ADMIN`.
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if the name is not valid, or belongs to an
    ///   interface of another kind.
    /// - [`AddressInUse`](ErrorKind::AddressInUse) if another process has the interface open.
    /// - [`NoDevice`](ErrorKind::NoDevice) if `/dev/net/tun` is missing.
    ///
    /// # Cancel safety
    ///
    /// Cancelling removes the interface again.
    pub async fn open(name: &str, port: VnicPort<C>) -> Result<Self> {
        let is_forbidden = |c: char| c.is_control() || c.is_whitespace() || "/:".contains(c);
        if !(1..16).contains(&name.len()) || name.contains(is_forbidden) {
            let rule = "an interface's name has 1 to 15 bytes, and no space, slash or colon";
            return Err(Error::new(ErrorKind::InvalidInput, format!("{name:?}: {rule}")));
        }
        let (wanted, settings) = (name.to_owned(), Settings::of(&port));
        let (device, name) =
            run_blocking(move || create(&wanted, settings).map_err(|e| open_error(&wanted, e)))
                .await?;
        let device = AsyncDevice::new(device).map_err(|error| open_error(&name, error))?.into();
        Ok(Self { device, name, port, settings })
    }

    /// The interface's name when it was opened.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Forwards frames in both directions, and applies changes of the port's MAC address and MTU to
    /// the interface.
    ///
    /// # Errors
    ///
    /// This returns only with an error: [`DeviceLost`](ErrorKind::DeviceLost) if the interface was
    /// deleted, or the cause if the carrier has stopped.
    ///
    /// # Cancel safety
    ///
    /// Cancelling drops the interface, and loses the frames that were being forwarded, at most 65.
    pub async fn run(self) -> Result<Infallible> {
        futures::try_join!(
            self.forward_to_fabric(),
            self.forward_to_host(),
            self.apply_config_changes(),
            self.report()
        )
        .map(|ends| ends.0)
    }

    async fn forward_to_fabric(&self) -> Result<Infallible> {
        let mut frames = Vec::with_capacity(BATCH_LEN);
        loop {
            self.device.readable().await.map_err(|error| self.failed("wait for", error))?;
            // Wait only for the first buffer of a batch. Waiting while holding others could
            // deadlock all ports of the carrier, since they share one pool.
            let mut spare = Some(self.port.frame().await?);
            while let Some(frame) = spare.take().and_then(|frame| self.read(frame).transpose()) {
                frames.push(frame?);
                if frames.len() < BATCH_LEN {
                    spare = self.port.frame().now_or_never().transpose()?;
                }
            }
            let is_full_batch = frames.len() == BATCH_LEN;
            self.port.send_all(frames.drain(..)).await?;
            // A whole batch spends little of the task's cooperative budget. Without this yield, a
            // flood of outgoing frames would starve the incoming ones.
            if is_full_batch {
                tokio::task::yield_now().await;
            }
        }
    }

    fn read(&self, mut frame: Frame) -> Result<Option<Frame>> {
        match frame.fill(|space| self.device.try_recv(space)) {
            Ok(()) => Ok(Some(frame)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(self.failed("read from", error)),
        }
    }

    async fn forward_to_host(&self) -> Result<Infallible> {
        loop {
            let frame = self.port.recv_uncounted().await?;
            let Err(error) = self.device.send(&frame).await else {
                self.port.count_received(&frame);
                continue;
            };
            let fault = match Errno::from_io_error(&error) {
                Some(Errno::IO) => Fault::RxDropState,
                Some(Errno::NOMEM | Errno::NOBUFS) => Fault::RxNoBuffer,
                _ => return Err(self.failed("write to", error)),
            };
            self.port.count_dropped(fault, 1);
        }
    }

    async fn apply_config_changes(&self) -> Result<Infallible> {
        let (mut applied, mut seen) = (self.settings, self.port.config());
        loop {
            let (device, old, new) = (self.device.clone(), applied, Settings::of(&self.port));
            if let Err(error) = run_blocking(move || Ok(new.apply(old, &device))).await? {
                log::warn!(name = self.name, %error, "cannot change the interface");
            }
            applied = new;
            seen = self.port.reconfigured(&seen).await;
        }
    }

    async fn report(&self) -> Result<Infallible> {
        loop {
            let device = self.device.clone();
            let look = move || io::Result::Ok((device.is_running()?, groups(&device.name()?)?));
            // Ignore errors: an interface that was moved to another namespace cannot be inspected,
            // but still carries frames.
            if let Ok((is_up, groups)) = run_blocking(move || Ok(look())).await? {
                self.port.report_interface(is_up, &groups);
            }
            crate::time::sleep(REPORT_PERIOD).await;
        }
    }

    fn failed(&self, action: &str, error: io::Error) -> Error {
        match Errno::from_io_error(&error) {
            // A read gives `EFAULT` while the kernel is removing the interface, and `EBADFD`
            // afterwards.
            Some(Errno::BADFD | Errno::FAULT) => Error::new(
                ErrorKind::DeviceLost,
                format!("the interface {} was deleted", self.name),
            ),
            _ => Error::os(format_args!("{action} the interface {}", self.name), error),
        }
    }
}

impl Settings {
    fn of<C>(port: &VnicPort<C>) -> Self {
        Self { mtu: port.mtu() as u16, mac: port.config().mac() }
    }

    /// Sets only what differs from `old`, so that an administrator's other changes are kept.
    fn apply(self, old: Self, device: &tun_rs::DeviceImpl) -> io::Result<()> {
        if self.mtu != old.mtu {
            device.set_mtu(self.mtu)?;
        }
        if self.mac != old.mac && self.mac != Mac::default() {
            device.set_mac_address(self.mac.octets())?;
        }
        Ok(())
    }
}

fn create(name: &str, settings: Settings) -> io::Result<(SyncDevice, String)> {
    let device =
        DeviceBuilder::new().name(name).layer(Layer::L2).inherit_enable_state().build_sync()?;
    settings
        .apply(Settings { mtu: device.mtu()?, mac: Mac::new(device.mac_address()?) }, &device)?;
    device.enabled(true)?;
    device.name().map(|name| (device, name))
}

fn open_error(name: &str, error: io::Error) -> Error {
    let (kind, remedy) = match Errno::from_io_error(&error) {
        Some(Errno::PERM | Errno::ACCESS) => {
            (ErrorKind::PermissionDenied, "it needs root or CAP_NET_ADMIN")
        }
        Some(Errno::BUSY) => (ErrorKind::AddressInUse, "another process has it open"),
        Some(Errno::INVAL) => {
            (ErrorKind::InvalidInput, "an interface of another kind may have the name")
        }
        Some(Errno::NOENT | Errno::NODEV) => {
            (ErrorKind::NoDevice, "load the module tun, or give the container /dev/net/tun")
        }
        _ => return Error::os(format_args!("open the TAP interface {name}"), error),
    };
    Error::new(kind, format!("cannot open the TAP interface {name}: {error}; {remedy}"))
}

/// The multicast addresses that an interface listens to.
fn groups(name: &str) -> io::Result<Vec<Mac>> {
    let table = fs::read("/proc/thread-self/net/dev_mcast")?;
    let group = |line: &str| {
        let mut columns = line.split_whitespace();
        columns.nth(1).filter(|&interface| interface == name)?;
        columns.last()?.parse().ok()
    };
    Ok(String::from_utf8_lossy(&table).lines().filter_map(group).collect())
}

impl<C> fmt::Debug for Tap<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tap").field("name", &self.name).field("port", &*self.port).finish()
    }
}
