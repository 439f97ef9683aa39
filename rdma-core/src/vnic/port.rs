//! A running port: its configuration, its counters, and the checks on each frame.

use std::fmt;
use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use arc_swap::ArcSwap;

use super::encapsulation::frame_in;
use super::ethernet::{ETHERNET_HEADER_LEN, FRAME_OVERHEAD};
use super::statistics::Counters;
use super::{Cast, ExtendedLid, Fault, Metadata, PortConfig, Statistics};
use crate::address::Mac;
use crate::error::{Error, Result};
use crate::sync::{Notify, lock};
use crate::wire::vnic::{Header, MIN_FRAME_LEN, packet_len};

/// A port on a virtual switch, with its configuration and counters. The configuration can change
/// while frames pass. Clones refer to the same port.
///
/// # Examples
///
/// ```
/// use rdma_core::vnic::{PortConfig, Switchboard};
///
/// let switchboard = Switchboard::new([PortConfig::new("1".parse()?, 7)], 4096)?;
/// let port = &switchboard.ports()[0];
/// port.configure(|config| Ok(config.with_mtu(1400)))?;
/// assert_eq!(port.mtu(), 1400);
/// # Ok::<_, rdma_core::Error>(())
/// ```
#[derive(Clone)]
pub struct VirtualPort {
    group: Arc<Group>,
    index: usize,
}

/// The ports of one carrier.
struct Group {
    ports: Vec<State>,
    max_mtu: usize,
    /// Held while any port is configured, so that two cannot take the same switch.
    configuring: Mutex<()>,
}

struct State {
    config: ArcSwap<PortConfig>,
    changed: Notify,
    counters: Counters,
    interface: Mutex<Interface>,
}

/// The state of the network interface above a port, as last
/// [reported](VirtualPort::report_interface). An Ethernet Manager can read it.
#[derive(Clone, Debug)]
pub struct Interface {
    is_up: bool,
    lists: [(Vec<Mac>, u16); 2],
}

impl Interface {
    /// Whether the link is up. It counts as up until a report says otherwise.
    pub fn is_up(&self) -> bool {
        self.is_up
    }

    /// The unicast or multicast addresses that the interface accepts, besides its own.
    pub fn addresses(&self, cast: Cast) -> &[Mac] {
        &self.lists[cast as usize].0
    }

    /// How many times that list of addresses has changed. The count wraps around.
    pub fn generation(&self, cast: Cast) -> u16 {
        self.lists[cast as usize].1
    }
}

impl VirtualPort {
    pub(super) fn group(configs: Vec<PortConfig>, max_mtu: usize) -> Result<Vec<Self>> {
        let state = |_| State {
            config: ArcSwap::default(),
            changed: Notify::default(),
            counters: Counters::default(),
            interface: Interface { is_up: true, lists: Default::default() }.into(),
        };
        let ports = (0..configs.len()).map(state).collect();
        let group = Arc::new(Group { ports, max_mtu, configuring: Mutex::default() });
        let port = |(index, config)| {
            let port = Self { group: group.clone(), index };
            port.configure(|_| Ok(config)).map(|()| port)
        };
        configs.into_iter().enumerate().map(port).collect()
    }

    #[inline]
    fn state(&self) -> &State {
        &self.group.ports[self.index]
    }

    /// The configuration in force.
    pub fn config(&self) -> Arc<PortConfig> {
        self.state().config.load_full()
    }

    /// Replaces the configuration with what `change` returns for the current one. `change` must not
    /// configure any port of the same carrier, because that would deadlock.
    ///
    /// # Errors
    ///
    /// Returns the error of `change`, or [`InvalidInput`](crate::ErrorKind::InvalidInput) if the
    /// new configuration is out of range or forwards on the same switch as another port. The
    /// configuration then stays as it was.
    pub fn configure(&self, change: impl FnOnce(PortConfig) -> Result<PortConfig>) -> Result<()> {
        let configuring = lock(&self.group.configuring);
        let config = change(PortConfig::clone(&self.config()))?;
        config.check()?;
        let id = config.switch_id();
        let clashes = |(index, other): &(usize, &State)| {
            let other = other.config.load();
            *index != self.index && other.is_forwarding() && other.switch_id() == id
        };
        let clash = self.group.ports.iter().enumerate().find(clashes);
        if let Some((index, _)) = clash.filter(|_| config.is_forwarding()) {
            return Err(Error::invalid(format!("port {index} is already on switch {id}")));
        }
        self.state().config.store(config.into());
        drop(configuring);
        self.state().changed.notify_all();
        Ok(())
    }

    /// Waits until the configuration is no longer `seen`, and returns the new one.
    ///
    /// # Cancel safety
    ///
    /// Cancelling misses no change, because the next call compares with `seen` again.
    pub async fn reconfigured(&self, seen: &Arc<PortConfig>) -> Arc<PortConfig> {
        let mut watcher = self.state().changed.notified();
        poll_fn(|cx| {
            watcher.register(cx.waker());
            let config = self.config();
            if Arc::ptr_eq(&config, seen) { Poll::Pending } else { Poll::Ready(config) }
        })
        .await
    }

    /// The interface's MTU: the configured one, or less if a full frame with a VLAN tag would not
    /// fit the carrier's packets.
    pub fn mtu(&self) -> usize {
        self.mtu_with(&self.state().config.load())
    }

    #[inline]
    fn mtu_with(&self, config: &PortConfig) -> usize {
        self.group.max_mtu.min(config.mtu().into())
    }

    /// A snapshot of the counters.
    pub fn statistics(&self) -> Statistics {
        self.state().counters.read()
    }

    /// What [`report_interface`](Self::report_interface) last recorded.
    pub fn interface(&self) -> Interface {
        lock(&self.state().interface).clone()
    }

    /// Records the state of the interface above this port, and the addresses that it accepts. They
    /// are only for an Ethernet Manager to read: the port does not filter frames by them.
    pub fn report_interface(&self, is_up: bool, addresses: &[Mac]) {
        let own = self.config().mac();
        let mut interface = lock(&self.state().interface);
        interface.is_up = is_up;
        for ((list, generation), multicast) in interface.lists.iter_mut().zip([false, true]) {
            let fits = |mac: &Mac| mac.is_multicast() == multicast && *mac != own;
            let new: Vec<_> = addresses.iter().copied().filter(fits).collect();
            if new != *list {
                (*list, *generation) = (new, generation.wrapping_add(1));
            }
        }
    }

    /// Checks and counts a frame, and [encapsulates](PortConfig::encapsulate) it in `buffer`.
    /// `reaches` must say whether the carrier can send to a DLID.
    ///
    /// # Errors
    ///
    /// Returns the reason for which the frame must be dropped. The drop has been counted.
    #[inline]
    pub fn encapsulate(
        &self,
        buffer: &mut [u8],
        frame_len: usize,
        reaches: impl FnOnce(ExtendedLid) -> bool,
    ) -> Result<Metadata, Fault> {
        let State { config, counters, .. } = self.state();
        let config = config.load();
        counters.tx.count_length(frame_len.max(MIN_FRAME_LEN));
        let fault = if !config.is_forwarding() {
            Fault::TxDropState
        } else if frame_len < ETHERNET_HEADER_LEN {
            Fault::TxRunt
        } else if frame_len > self.mtu_with(&config) + FRAME_OVERHEAD
            || packet_len(frame_len) > buffer.len()
        {
            Fault::TxOversize
        } else {
            match config.encapsulate(buffer, frame_len) {
                metadata if !metadata.flags().is_empty() => Fault::TxDlidZero,
                metadata if !reaches(metadata.dlid()) => Fault::TxDlidUnknown,
                metadata => {
                    counters.tx.count_good(frame_in(buffer, frame_len));
                    return Ok(metadata);
                }
            }
        };
        counters.count(fault, 1);
        Err(fault)
    }

    /// Counts a frame that was [decapsulated](super::Switchboard::decapsulate) and has been
    /// delivered.
    #[inline]
    pub fn count_received(&self, frame: &[u8]) {
        self.state().counters.rx.count_length(frame.len());
        self.state().counters.rx.count_good(frame);
    }

    /// Counts `count` drops that happened outside the port, in its carrier or its user.
    pub fn count_dropped(&self, fault: Fault, count: usize) {
        self.state().counters.count(fault, count as u64);
    }

    /// Whether this port accepts a packet, or `None` if the packet is for another switch. This
    /// counts nothing.
    #[inline]
    pub(super) fn check_received(
        &self,
        header: &Header,
        frame_len: usize,
    ) -> Option<Result<(), Fault>> {
        let config = self.state().config.load();
        let (ours, theirs) = (config.p_key(), header.p_key);
        Some(Err(if config.switch_id() != header.switch_id {
            return None;
        } else if !config.is_forwarding() {
            Fault::RxDropState
        } else if (ours ^ theirs) & 0x7fff != 0 || (ours | theirs) & 0x8000 == 0 {
            Fault::RxBadPKey
        } else if frame_len < MIN_FRAME_LEN {
            Fault::RxRunt
        } else if frame_len > self.mtu_with(&config) + FRAME_OVERHEAD {
            Fault::RxOversize
        } else {
            return Some(Ok(()));
        }))
    }

    pub(super) fn count_refused(&self, fault: Fault, frame_len: usize) {
        if matches!(fault, Fault::RxRunt | Fault::RxOversize) {
            self.state().counters.rx.count_length(frame_len);
        }
        self.count_dropped(fault, 1);
    }
}

impl fmt::Debug for VirtualPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let config = self.config();
        f.debug_struct("VirtualPort")
            .field("index", &self.index)
            .field("lid", &config.lid())
            .field("switch_id", &config.switch_id())
            .finish_non_exhaustive()
    }
}
