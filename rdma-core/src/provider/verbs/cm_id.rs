//! An rdma_cm identifier with an event channel of its own.
//!
//! The identifier never owns the queue pair. librdmacm opens its own device contexts, and a queue
//! pair made there could not use memory that was registered in ours.

#![allow(unsafe_code)]

use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::Mutex;

use libc::c_int;
use socket2::{SockAddr, SockAddrStorage};
use zerocopy::FromZeros;

use super::abi::*;
use super::device::{name_of, query_port};
use super::library::{Ibverbs, Rdmacm};
use super::{created, set_nonblocking, status, warn_if_leaked};
use crate::error::{Error, ErrorKind, Result};
use crate::options::QueuePairOptions;
use crate::sync::lock;

const RESOLVE_TIMEOUT_MS: c_int = 5000;

struct Channel {
    library: &'static Rdmacm,
    raw: NonNull<rdma_event_channel>,
}

impl Channel {
    fn new() -> Result<Self> {
        let library = Rdmacm::get()?;
        // SAFETY: the call has no preconditions.
        let raw = created(unsafe { (library.rdma_create_event_channel)() }).map_err(|error| {
            if !matches!(error.raw_os_error(), Some(libc::ENODEV | libc::ENOENT)) {
                return Error::os("open /dev/infiniband/rdma_cm", error);
            }
            let why =
                super::why_no_adapters().unwrap_or("the rdma_ucm module is not loaded".into());
            Error::new(ErrorKind::NoDevice, format!("no connection manager for adapters: {why}"))
        })?;
        let channel = Self { library, raw };
        set_nonblocking(channel.descriptor())?;
        Ok(channel)
    }

    fn create_id(&self) -> io::Result<NonNull<rdma_cm_id>> {
        let (channel, mut raw) = (self.raw.as_ptr(), ptr::null_mut());
        // SAFETY: the channel is live, and `raw` is a valid place.
        status(unsafe {
            (self.library.rdma_create_id)(channel, &mut raw, ptr::null_mut(), RDMA_PS_TCP)
        })?;
        created(raw)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel is live and keeps its descriptor open.
        unsafe { BorrowedFd::borrow_raw(self.raw.as_ref().fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: the channel's identifier, if it had one, has been destroyed.
        unsafe { (self.library.rdma_destroy_event_channel)(self.raw.as_ptr()) }
    }
}

/// A copy of an event. The original is acknowledged at once, because destroying an identifier waits
/// for all of its events to be.
pub(super) struct Event {
    pub kind: u32,
    pub status: c_int,
    pub private_data: Vec<u8>,
    /// How many READs the peer would have in flight, and how many it serves.
    pub reads: (u8, u8),
    /// The new identifier of a connection request.
    pub child: Option<Result<Id>>,
}

pub(super) struct Id {
    /// Locked for each call, since librdmacm changes the identifier without a lock of its own.
    raw: Mutex<NonNull<rdma_cm_id>>,
    channel: Channel,
}

// SAFETY: the identifier is reached only under its lock, and is not tied to a thread.
unsafe impl Send for Id {}
// SAFETY: as above.
unsafe impl Sync for Id {}

impl Id {
    pub fn new() -> Result<Self> {
        let channel = Channel::new()?;
        let raw = channel
            .create_id()
            .map_err(|error| Error::os("make a connection identifier", error))?;
        Ok(Self { raw: Mutex::new(raw), channel })
    }

    /// Replaces the identifier and keeps its descriptor, because an identifier that was rejected
    /// cannot connect again.
    pub fn renew(&self) -> io::Result<()> {
        let old = std::mem::replace(&mut *lock(&self.raw), self.channel.create_id()?);
        // SAFETY: nothing has the old identifier any more, and each event is acknowledged at once.
        status(unsafe { (self.channel.library.rdma_destroy_id)(old.as_ptr()) })
    }

    /// Lends the live identifier to one call.
    fn call(&self, call: impl FnOnce(&Rdmacm, *mut rdma_cm_id) -> c_int) -> io::Result<()> {
        let raw = lock(&self.raw);
        status(call(self.channel.library, raw.as_ptr()))
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.channel.descriptor()
    }

    /// The device and port, once the identifier is bound to one.
    pub fn device(&self) -> Option<(String, u8)> {
        let raw = lock(&self.raw);
        // SAFETY: the identifier is live, and keeps the context and its device so.
        unsafe {
            raw.as_ref()
                .verbs
                .as_ref()
                .map(|context| (name_of(context.device), raw.as_ref().port_num))
        }
    }

    /// The local and the peer's address, where known.
    pub fn addresses(&self) -> [Option<SocketAddr>; 2] {
        let raw = lock(&self.raw);
        // SAFETY: the identifier is live.
        let id = unsafe { raw.as_ref() };
        [id.source, id.destination].map(|address| {
            let mut storage = SockAddrStorage::zeroed();
            let len = storage.size_of();
            // SAFETY: the storage is a `sockaddr_storage`, all of which is initialised.
            let address = unsafe {
                *storage.view_as() = address;
                SockAddr::new(storage, len)
            };
            address.as_socket().map(crate::host::canonical)
        })
    }

    pub fn bind(&self, address: SocketAddr) -> io::Result<()> {
        let address = SockAddr::from(address);
        // SAFETY: the address outlives the call.
        self.call(|library, id| unsafe { (library.rdma_bind_addr)(id, address.as_ptr().cast()) })
    }

    pub fn listen(&self, backlog: usize) -> io::Result<()> {
        // SAFETY: only the live identifier is passed.
        self.call(|library, id| unsafe { (library.rdma_listen)(id, backlog as c_int) })
    }

    /// Sets `RDMA_OPTION_ID_TOS` or `RDMA_OPTION_ID_ACK_TIMEOUT`.
    pub fn set_option(&self, name: c_int, mut value: u8) -> io::Result<()> {
        let value = (&raw mut value).cast();
        // SAFETY: the option is one byte, which outlives the call.
        self.call(|library, id| unsafe {
            (library.rdma_set_option)(id, RDMA_OPTION_ID, name, value, 1)
        })
    }

    pub fn resolve_address(&self, local: SocketAddr, peer: SocketAddr) -> io::Result<()> {
        let (local, peer) = (SockAddr::from(local), SockAddr::from(peer));
        // SAFETY: both addresses outlive the call.
        self.call(|library, id| unsafe {
            (library.rdma_resolve_addr)(
                id,
                local.as_ptr().cast(),
                peer.as_ptr().cast(),
                RESOLVE_TIMEOUT_MS,
            )
        })
    }

    pub fn resolve_route(&self) -> io::Result<()> {
        // SAFETY: only the live identifier is passed.
        self.call(|library, id| unsafe { (library.rdma_resolve_route)(id, RESOLVE_TIMEOUT_MS) })
    }

    /// The resolved route, in the form that [`set_path`](Self::set_path) takes.
    pub fn path(&self) -> Option<ibv_path_data> {
        let raw = lock(&self.raw);
        // SAFETY: the identifier is live, and owns its path if it has one.
        let path = unsafe { raw.as_ref().path.as_ref() }?;
        let flow_label = u32::from_be(path.flow_label);
        Some(ibv_path_data {
            flags: IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL,
            dgid: path.dgid,
            sgid: path.sgid,
            dlid: path.dlid,
            slid: path.slid,
            flow_and_hops: (flow_label << 8 | u32::from(path.hop_limit)).to_be(),
            traffic_class: path.traffic_class,
            reversible: 1 << 7,
            pkey: path.pkey,
            sl: u16::from(path.sl).to_be(),
            mtu: path.mtu,
            rate: path.rate,
            packet_life_time: path.packet_life_time,
            ..FromZeros::new_zeroed()
        })
    }

    /// Sets the route by hand, instead of calling [`resolve_route`](Self::resolve_route).
    pub fn set_path(&self, mut path: ibv_path_data) -> io::Result<()> {
        let (path, len) = ((&raw mut path).cast(), size_of::<ibv_path_data>());
        // SAFETY: the option is a whole struct of that length, which outlives the call.
        self.call(|library, id| unsafe {
            (library.rdma_set_option)(id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, path, len)
        })
    }

    /// Whether the path's MTU is above the port's, which the kernel does not check in a request.
    pub fn exceeds_port_mtu(&self) -> bool {
        let (Some(path), Ok(verbs)) = (self.path(), Ibverbs::get()) else { return false };
        let raw = lock(&self.raw);
        // SAFETY: the identifier is live, and keeps its context open if it has one.
        unsafe {
            let context = NonNull::new(raw.as_ref().verbs);
            context
                .and_then(|context| query_port(verbs, context, raw.as_ref().port_num).ok())
                .is_some_and(|port| {
                    let is_ethernet = port.link_layer == IBV_LINK_LAYER_ETHERNET;
                    exceeds(path.mtu.into(), port.active_mtu, is_ethernet)
                })
        }
    }

    /// The attributes, and their mask, that take a queue pair to `state` for this connection.
    pub fn attributes_for(&self, state: u32) -> io::Result<(ibv_qp_attr, c_int)> {
        let (mut attributes, mut mask) =
            (ibv_qp_attr { qp_state: state, ..FromZeros::new_zeroed() }, 0);
        // SAFETY: both places are valid, and the attributes are a whole struct.
        self.call(|library, id| unsafe {
            (library.rdma_init_qp_attr)(id, &mut attributes, &mut mask)
        })?;
        Ok((attributes, mask))
    }

    /// Sends the request to connect, or the reply to one if `accepting`. `reads` is how many READs
    /// this end serves at once, and how many it issues.
    pub fn propose(
        &self,
        accepting: bool,
        pair: &super::QueuePair,
        reads: (u8, u8),
        data: &[u8],
    ) -> io::Result<()> {
        let mut parameters = rdma_conn_param {
            private_data: data.as_ptr(),
            private_data_len: data.len() as u8,
            responder_resources: reads.0,
            initiator_depth: reads.1,
            flow_control: 1,
            retry_count: pair.options.retries(),
            // This count is for the peer's queue pair, which should wait for this end's receives.
            rnr_retry_count: QueuePairOptions::RNR_RETRIES,
            srq: 0,
            qp_num: pair.number,
        };
        // SAFETY: the parameters and the data that they point to outlive the call.
        self.call(|library, id| unsafe {
            (if accepting { library.rdma_accept } else { library.rdma_connect })(
                id,
                &mut parameters,
            )
        })
    }

    pub fn establish(&self) -> io::Result<()> {
        // SAFETY: only the live identifier is passed.
        self.call(|library, id| unsafe { (library.rdma_establish)(id) })
    }

    pub fn reject(&self, data: &[u8]) -> io::Result<()> {
        // SAFETY: the data outlives the call, and is at least as long as it is said to be.
        self.call(|library, id| unsafe {
            (library.rdma_reject)(id, data.as_ptr(), data.len() as u8)
        })
    }

    pub fn disconnect(&self) -> io::Result<()> {
        // SAFETY: only the live identifier is passed.
        self.call(|library, id| unsafe { (library.rdma_disconnect)(id) })
    }

    pub fn next_event(&self) -> io::Result<Option<Event>> {
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is live, and `raw` is a valid place.
        match self.call(|library, _| unsafe {
            (library.rdma_get_cm_event)(self.channel.raw.as_ptr(), &mut raw)
        }) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            result => result?,
        }
        // SAFETY: the event and its private data are valid until it is acknowledged, which is the
        // last use. librdmacm zeroes the parameters of events that have none. A request's
        // identifier is new, and this code's to destroy.
        unsafe {
            let rdma_cm_event { id, event: kind, status, conn, .. } = raw.read();
            let private_data =
                NonNull::new(conn.private_data.cast_mut()).map_or(Vec::new(), |data| {
                    std::slice::from_raw_parts(data.as_ptr(), conn.private_data_len.into()).to_vec()
                });
            (self.channel.library.rdma_ack_cm_event)(raw);
            let child = NonNull::new(id).filter(|_| kind == RDMA_CM_EVENT_CONNECT_REQUEST);
            let reads = (conn.responder_resources, conn.initiator_depth);
            Ok(Some(Event {
                kind,
                status,
                private_data,
                reads,
                child: child.map(|id| self.adopt(id)),
            }))
        }
    }

    /// Moves a request's identifier from this listener's channel to one of its own.
    ///
    /// # Safety
    ///
    /// `child` must be live and have no other owner, and its request must have been acknowledged.
    unsafe fn adopt(&self, child: NonNull<rdma_cm_id>) -> Result<Self> {
        let library = self.channel.library;
        let adopted = Channel::new().and_then(|channel| {
            // SAFETY: the identifier and the channel are live, and no event is unacknowledged.
            status(unsafe { (library.rdma_migrate_id)(child.as_ptr(), channel.raw.as_ptr()) })
                .map_err(|error| Error::os("give a connection its event channel", error))?;
            Ok(Self { raw: Mutex::new(child), channel })
        });
        // SAFETY: nothing else has the identifier. Destroying it rejects the peer.
        adopted.inspect_err(|_| _ = unsafe { (library.rdma_destroy_id)(child.as_ptr()) })
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        let raw = lock(&self.raw);
        // SAFETY: the identifier is not used again, and all its events have been acknowledged.
        let destroyed = unsafe { (self.channel.library.rdma_destroy_id)(raw.as_ptr()) };
        warn_if_leaked("a connection identifier", destroyed);
    }
}

/// Whether a path's MTU is above a port's. Both are verbs' codes.
fn exceeds(path_mtu: u32, port_mtu: u32, is_ethernet: bool) -> bool {
    // Omni-Path's paths have the codes 6 and 7, for 8 and 10 KiB. Its ports carry those, but report
    // 5, which is the largest code that verbs has.
    let is_omni_path = !is_ethernet && port_mtu == 5 && matches!(path_mtu, 6 | 7);
    path_mtu > port_mtu && !is_omni_path
}

#[test]
fn an_omni_path_port_takes_paths_above_the_mtu_that_it_reports() {
    assert!(!exceeds(6, 5, false) && !exceeds(5, 5, true));
    assert!(exceeds(6, 5, true) && exceeds(6, 4, false) && exceeds(5, 3, false));
}
