//! Finding, opening and querying adapters.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use libc::c_int;
use zerocopy::FromZeros;

use super::abi::*;
use super::events::AsyncEvents;
use super::library::{Ibverbs, Mlx5};
use super::{addressing, created, set_nonblocking, status, warn_if_leaked};
use crate::address::{Gid, Lid, Mtu};
use crate::description::{Capabilities, GidEntry, GidKind, Limits, Port, PortState};
use crate::error::{Error, ErrorKind, Result};
use crate::options::MAX_SEGMENTS;
use crate::provider::api::Device as _;

struct DeviceList {
    verbs: &'static Ibverbs,
    list: NonNull<*mut ibv_device>,
    len: usize,
}

impl DeviceList {
    fn get() -> Result<Self> {
        let (verbs, mut len) = (Ibverbs::get()?, 0);
        // SAFETY: `len` is a valid place for the count.
        let list = created(unsafe { (verbs.ibv_get_device_list)(&mut len) }).map_err(|error| {
            Error::new(ErrorKind::NoDevice, format!("the kernel has no RDMA support ({error})"))
        })?;
        Ok(Self { verbs, list, len: len.try_into().unwrap_or(0) })
    }

    fn devices(&self) -> impl Iterator<Item = (*mut ibv_device, String)> {
        // SAFETY: the list holds `len` devices, which live as long as it does.
        (0..self.len).map(|index| unsafe {
            let device = self.list.add(index).read();
            (device, name_of(device))
        })
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: the list came from `ibv_get_device_list`; devices opened from it outlive it.
        unsafe { (self.verbs.ibv_free_device_list)(self.list.as_ptr()) }
    }
}

/// # Safety
///
/// `device` must be live.
pub(super) unsafe fn name_of(device: *mut ibv_device) -> String {
    // SAFETY: libibverbs terminates the name.
    unsafe { CStr::from_ptr((&raw const (*device).name).cast()) }.to_string_lossy().into_owned()
}

/// # Safety
///
/// The context must be open.
pub(super) unsafe fn query_port(
    verbs: &Ibverbs,
    context: NonNull<ibv_context>,
    number: u8,
) -> io::Result<ibv_port_attr> {
    // Later releases of libibverbs have a longer struct and fill all of it, so this leaves room.
    let mut room = <[ibv_port_attr; 4]>::new_zeroed();
    // SAFETY: the caller's promise, and `room` is larger than any release's struct.
    status(unsafe { (verbs.ibv_query_port)(context.as_ptr(), number, room.as_mut_ptr()) })?;
    Ok(room[0])
}

pub(crate) fn adapter_names() -> Vec<String> {
    DeviceList::get().map_or(Vec::new(), |list| list.devices().map(|(_, name)| name).collect())
}

/// Explains why libibverbs offers no adapter, or returns `None` if it offers some.
pub(crate) fn why_no_adapters() -> Option<String> {
    match DeviceList::get() {
        Err(error) => Some(error.to_string()),
        Ok(list) if list.len > 0 => None,
        Ok(_) if kernel_has_adapters() => Some(
            "libibverbs cannot use the kernel's adapters; install its providers, and check that \
             /dev/infiniband is there"
                .to_owned(),
        ),
        Ok(_) => Some("this machine has no RDMA adapter".to_owned()),
    }
}

/// Whether there are adapters, usable or not.
pub(crate) fn kernel_has_adapters() -> bool {
    std::fs::read_dir("/sys/class/infiniband").is_ok_and(|mut entries| entries.next().is_some())
}

pub(crate) struct Device {
    pub(super) verbs: &'static Ibverbs,
    pub(super) context: NonNull<ibv_context>,
    pub(super) name: String,
    pub(super) transport: c_int,
    pub(super) attributes: ibv_device_attr,
    /// The driver's extended verbs. Those that it lacks are null.
    pub(super) extensions: verbs_context,
    pub(super) extended_attributes: ibv_device_attr_ex,
    pub(super) capabilities: Capabilities,
    pub(super) request_len: usize,
    pub(super) tick_converter: Option<&'static Mlx5>,
    pub(super) events: Arc<AsyncEvents>,
}

// SAFETY: libibverbs' calls are thread-safe, and this type only reads the context.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    pub fn open(name: &str) -> Result<Option<Arc<Self>>> {
        let Ok(list) = DeviceList::get() else { return Ok(None) };
        let Some((device, name)) = list.devices().find(|(_, other)| other == name) else {
            return Ok(None);
        };
        let verbs = list.verbs;
        // SAFETY: the device is in a live list.
        let (context, transport) =
            unsafe { (created((verbs.ibv_open_device)(device)), (*device).transport_type) };
        let context = context.map_err(|error| {
            Error::os(format_args!("open {name} through /dev/infiniband"), error)
        })?;
        let mut device = Self {
            verbs,
            context,
            // SAFETY: dropping the device stops the events before it closes the context.
            events: unsafe { AsyncEvents::new(verbs, context, &name) },
            name,
            transport,
            attributes: FromZeros::new_zeroed(),
            extensions: FromZeros::new_zeroed(),
            extended_attributes: FromZeros::new_zeroed(),
            capabilities: Capabilities::empty(),
            request_len: 0,
            tick_converter: None,
        };
        // SAFETY: the context is open, and the attributes are a whole struct.
        status(unsafe { (verbs.ibv_query_device)(context.as_ptr(), &mut device.attributes) })
            .map_err(|error| Error::os(format_args!("query {}", device.name), error))?;
        device.learn_features();
        set_nonblocking(device.event_descriptor())?;
        Ok(Some(Arc::new(device)))
    }

    /// Looks up one of the driver's fast-path functions. C programs reach them through inline
    /// wrappers in the header, so the library does not export them.
    pub(super) fn operation<F>(&self, pick: impl FnOnce(&ibv_context) -> Option<F>) -> Result<F> {
        // SAFETY: the context is open, and nothing declared in it but the mutex changes.
        pick(unsafe { self.context.as_ref() }).ok_or_else(|| {
            Error::new(ErrorKind::Unsupported, format!("{} has no data path", self.name))
        })
    }

    pub fn limits(&self) -> Limits {
        let size = |value: c_int| usize::try_from(value).unwrap_or(0);
        let reads = self.attributes.max_qp_rd_atom.min(self.attributes.max_qp_init_rd_atom);
        Limits {
            queue_capacity: size(self.attributes.max_cqe),
            queue_depth: size(self.attributes.max_qp_wr),
            segments: size(self.attributes.max_sge).min(MAX_SEGMENTS),
            request_len: self.request_len,
            read_depth: size(reads).try_into().unwrap_or(u8::MAX),
        }
    }

    /// Describes the port called `number`, which the device must have.
    pub(super) fn port(&self, number: u8) -> Result<Port> {
        Ok(self.ports()?.swap_remove(usize::from(number) - 1))
    }

    pub(super) fn requires_grh(&self, port: u8) -> bool {
        self.query_port(port).is_ok_and(|port| port.flags & IBV_QPF_GRH_REQUIRED != 0)
    }

    /// The port called `number`, or else the first active one.
    pub(super) fn choose_port(&self, number: Option<u8>) -> Result<u8> {
        let mut numbers = 1..=self.attributes.phys_port_cnt;
        let is_active = |&number: &u8| {
            self.query_port(number)
                .is_ok_and(|port| PortState::from_code(port.state as u8) == PortState::ACTIVE)
        };
        match number {
            Some(number) if numbers.contains(&number) => Ok(number),
            Some(number) => Err(Error::invalid(format!(
                "{} has ports 1 to {}, and no port {number}",
                self.name,
                numbers.end()
            ))),
            None => numbers.find(is_active).ok_or_else(|| {
                let message = format!("{} has no active port; check `rdma link`", self.name);
                Error::new(ErrorKind::NoDevice, message)
            }),
        }
    }

    pub(super) fn query_port(&self, number: u8) -> io::Result<ibv_port_attr> {
        // SAFETY: the context is open.
        unsafe { query_port(self.verbs, self.context, number) }
    }

    /// Where the port's table has the partition. The top bit of a key only tells full from limited
    /// membership, so a partition can be there twice; the entry that matches `key` comes first.
    pub(super) fn partition_indices(&self, port: u8, key: u16) -> impl Iterator<Item = u16> {
        let index_of = move |key: u16| {
            // SAFETY: the context is open.
            let index = unsafe {
                (self.verbs.ibv_get_pkey_index)(self.context.as_ptr(), port, key.to_be())
            };
            u16::try_from(index).ok()
        };
        [key, key ^ 0x8000].into_iter().filter_map(index_of)
    }

    pub(super) fn partition_index(&self, port: u8, key: u16) -> Result<u16> {
        self.partition_indices(port, key).next().ok_or_else(|| {
            Error::invalid(format!("port {port} of {} is not in partition {key:#06x}", self.name))
        })
    }

    pub(super) fn gid_table(&self, capacity: usize) -> io::Result<Vec<ibv_gid_entry>> {
        let mut entries = vec![ibv_gid_entry::new_zeroed(); capacity.max(1)];
        let (context, size) = (self.context.as_ptr(), size_of::<ibv_gid_entry>());
        // SAFETY: the context is open, and there is room for as many entries as it is told.
        let count = unsafe {
            (self.verbs._ibv_query_gid_table)(context, entries.as_mut_ptr(), entries.len(), 0, size)
        };
        let count =
            usize::try_from(count).map_err(|_| io::Error::from_raw_os_error(-count as i32))?;
        entries.truncate(count);
        Ok(entries)
    }

    pub(super) fn describe(
        &self,
        number: u8,
        port: &ibv_port_attr,
        gids: &[ibv_gid_entry],
    ) -> Port {
        let entry = |entry: &ibv_gid_entry| GidEntry {
            index: entry.gid_index,
            gid: Gid::new(entry.gid),
            kind: GidKind(entry.gid_type),
            interface_index: Some(entry.ndev_ifindex).filter(|&index| index != 0),
        };
        Port {
            number,
            state: PortState::from_code(port.state as u8),
            link_layer: addressing::link_layer(port.link_layer, self.transport),
            mtu: Mtu::from_code(port.active_mtu as u8).unwrap_or(Mtu::MIN),
            lid: Lid::new(port.lid),
            gids: gids.iter().filter(|gid| gid.port_num == u32::from(number)).map(entry).collect(),
        }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.events.stop();
        // SAFETY: everything made from the context held this device, and so is gone.
        warn_if_leaked("a device", unsafe { (self.verbs.ibv_close_device)(self.context.as_ptr()) });
    }
}
