//! The carrier that sends each packet as one unreliable datagram.

use std::net::SocketAddr;
use std::sync::Arc;

use arc_swap::ArcSwap;
use crossbeam_queue::ArrayQueue;

use super::hub::INBOX_LEN;
use super::peers::Routes;
use super::{Carrier, ExtendedLid, Metadata, Peers, Switchboard};
use crate::reactor::unblock;
use crate::{
    AddressHandle, Buffer, BufferPool, Capabilities, CompletionQueue, CompletionQueueOptions,
    DatagramAddress, DatagramOptions, DatagramPair, Device, Error, ErrorKind, Failure, Gid, Mtu,
    ProtectionDomain, QueuePairOptions, Request, Result, Wait, Work,
};

const BATCH_LEN: usize = 64;
const SEND_DEPTH: usize = 2 * BATCH_LEN;
/// The embedded provider takes about this many out of its socket at once, and a datagram that finds
/// no receive is lost.
const RECEIVE_DEPTH: usize = 1024;
/// The queue pair's number where it can be chosen: the L4 type of Ethernet.
const WELL_KNOWN_NUMBER: u32 = 0x78;

/// How to open a [`DatagramCarrier`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CarrierOptions {
    pair: QueuePairOptions,
    udp_port: Option<u16>,
    mtu: Option<Mtu>,
}

impl CarrierOptions {
    /// The defaults: on the embedded provider, a free UDP port on loopback.
    pub fn new() -> Self {
        Self::default()
    }

    /// The device's port. By default the first active one.
    pub fn port(self, port: u8) -> Self {
        Self { pair: self.pair.port(port), ..self }
    }

    /// The local GID; see [`QueuePairOptions::gid`].
    pub fn gid(self, gid: Gid) -> Self {
        Self { pair: self.pair.gid(gid), ..self }
    }

    /// The UDP port. An embedded carrier is then found [at](DatagramCarrier::address_at) its IP
    /// address and this. An adapter has, and can reach, only 4791.
    pub fn udp_port(self, port: u16) -> Self {
        Self { udp_port: Some(port), ..self }
    }

    /// The path MTU, if somewhere it is less than this port and its routes show.
    pub fn mtu(self, mtu: Mtu) -> Self {
        Self { mtu: Some(mtu), ..self }
    }
}

/// Carries packets over a datagram queue pair of either provider, to other carriers of its kind.
/// Virtual lanes are not kept apart.
///
/// It registers 1,152 buffers of the port's MTU, and up to 32,768 more while received frames are
/// held. 128 frames can be in preparation at once.
#[derive(Debug)]
pub struct DatagramCarrier {
    pair: DatagramPair,
    mtu: Mtu,
    routes: ArcSwap<Routes>,
    outgoing: BufferPool,
    incoming: BufferPool,
    /// Kept, so that sending does not allocate.
    batches: ArrayQueue<Vec<Request>>,
}

impl DatagramCarrier {
    /// Opens a carrier on a device with [`Capabilities::VNIC`]. Its MTU is the least of the
    /// options', the port's, and those of the paths to `peers`.
    ///
    /// Cancelled, it closes what it had opened.
    pub async fn open(device: &Device, options: &CarrierOptions, peers: &Peers) -> Result<Self> {
        peers.check()?;
        if !device.capabilities().contains(Capabilities::VNIC) {
            let message = format!("{} has no datagram queue pairs to carry a VNIC", device.name());
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let sizes = options.pair.clone().send_depth(SEND_DEPTH).receive_depth(RECEIVE_DEPTH);
        // Whoever makes the frames needs the CPU that spinning would take.
        let queue = CompletionQueueOptions::new().capacity(sizes.room()).wait(Wait::Sleep);
        let queue = CompletionQueue::new(device, &queue)?;
        let mut settings = DatagramOptions::new().queue_pair(sizes);
        if let Some(port) = options.udp_port {
            settings = settings.udp_port(port);
            if device.capabilities().contains(Capabilities::CHOSEN_NUMBERS) {
                settings = settings.number(WELL_KNOWN_NUMBER);
            }
        }
        let pair = DatagramPair::with_queue(&ProtectionDomain::new(device)?, &queue, &settings)?;
        let paths = peers.addresses().map(|address| pair.mtu_towards(address));
        let mtu = paths.chain(options.mtu).fold(pair.mtu(), Mtu::min);

        let (domain, len) = (pair.domain(), pair.mtu().bytes());
        let most = RECEIVE_DEPTH + Switchboard::MAX_PORTS * INBOX_LEN;
        let incoming = BufferPool::growing(domain, len, RECEIVE_DEPTH, most)?;
        for _ in 0..RECEIVE_DEPTH {
            pair.post_recv(incoming.try_take()?)?;
        }
        let outgoing = BufferPool::new(domain, len, SEND_DEPTH)?;
        let (routes, batches) = (ArcSwap::default(), ArrayQueue::new(Switchboard::MAX_PORTS));
        let this = Self { pair, mtu, routes, outgoing, incoming, batches };
        this.set_peers(peers).await.map(|()| this)
    }

    /// The address of an embedded carrier that was given this GID and UDP port.
    pub fn address_at(socket: SocketAddr) -> DatagramAddress {
        DatagramAddress::roce(socket.ip().into(), WELL_KNOWN_NUMBER).with_udp_port(socket.port())
    }

    /// What peers send to. An adapter chooses the queue pair's number, so there it has to be told
    /// to them.
    pub fn address(&self) -> DatagramAddress {
        self.pair.address()
    }

    /// Replaces the table. A peer whose path has less than the carrier's MTU is refused.
    ///
    /// Cancelled or failed, it leaves the table as it was.
    pub async fn set_peers(&self, peers: &Peers) -> Result<()> {
        peers.check()?;
        let (pair, peers, mtu) = (self.pair.clone(), peers.clone(), self.mtu);
        // An adapter's driver waits for the neighbour while it makes a handle.
        let routes = unblock(move || {
            Routes::new(&peers, pair.address(), |address| match pair.mtu_towards(address) {
                path if path < mtu => {
                    let message = format!("its path MTU is {path}; open the carrier with that MTU");
                    Err(Error::new(ErrorKind::MessageTooLarge, message))
                }
                _ => pair.address_handle(address),
            })
        });
        self.routes.store(Arc::new(routes.await?));
        Ok(())
    }

    /// Empties `batch`, and returns how many were lost.
    async fn flush(&self, batch: &mut Vec<Request>) -> Result<usize> {
        let count = batch.len();
        if count == 0 {
            return Ok(0);
        }
        match self.pair.execute(std::mem::take(batch)).await {
            Ok(completion) => {
                *batch = completion.into_work().into_requests();
                batch.clear();
                Ok(0)
            }
            Err(failure) => {
                self.survive(&failure).map(|()| count.saturating_sub(failure.completed()))
            }
        }
    }

    /// Sends the one buffer to each member in turn. Returns whether all were sent to.
    async fn fan_out(&self, mut packet: Buffer, members: &[AddressHandle]) -> Result<bool> {
        let mut is_whole = true;
        for member in members {
            let returned = match self.pair.execute(Request::send(packet).to(member)).await {
                Ok(completion) => completion.into_buffer(),
                Err(failure) => {
                    self.survive(&failure)?;
                    is_whole = false;
                    failure.into_inner().and_then(Work::into_buffer)
                }
            };
            let Some(returned) = returned else { return Ok(false) };
            packet = returned;
        }
        Ok(is_whole)
    }

    /// One operation can fail while the queue pair goes on.
    fn survive<T>(&self, failure: &Failure<T>) -> Result<()> {
        tracing::debug!(error = %failure.error(), "a packet was lost");
        self.pair.error().map_or(Ok(()), Err)
    }
}

impl Carrier for DatagramCarrier {
    fn max_packet_len(&self) -> usize {
        self.mtu.bytes()
    }

    #[inline]
    fn reaches(&self, dlid: ExtendedLid) -> bool {
        self.routes.load().to(dlid).is_some()
    }

    fn buffer(&self) -> impl Future<Output = Result<Buffer>> + Send {
        self.outgoing.take()
    }

    async fn send(
        &self,
        packets: impl Iterator<Item = (Buffer, Metadata)> + Send,
    ) -> Result<usize> {
        let routes = self.routes.load_full();
        let mut batch = self.batches.pop().unwrap_or_else(|| Vec::with_capacity(BATCH_LEN));
        let mut lost = 0;
        for (packet, metadata) in packets {
            match routes.to(metadata.dlid()) {
                Some([only]) => batch.push(Request::send(packet).to(only)),
                Some(members) => {
                    lost += self.flush(&mut batch).await?;
                    lost += usize::from(!self.fan_out(packet, members).await?);
                }
                None => lost += 1,
            }
            if batch.len() == BATCH_LEN {
                lost += self.flush(&mut batch).await?;
            }
        }
        lost += self.flush(&mut batch).await?;
        let _ = self.batches.push(batch);
        Ok(lost)
    }

    async fn recv(&self) -> Result<Option<Buffer>> {
        // With no buffer to replace it, the packet gives up its own: receiving must go on.
        let (replacement, packet) = match self.pair.recv().await {
            Ok(datagram) => match self.incoming.try_take() {
                Ok(fresh) => (fresh, Some(datagram.into_buffer())),
                Err(_) => (datagram.into_buffer(), None),
            },
            Err(failure) => {
                self.survive(&failure)?;
                let error = failure.error().clone();
                (failure.into_inner().ok_or(error)?, None)
            }
        };
        // If the queue pair has failed, the packets that had arrived still come before the cause.
        let _ = self.pair.post_recv(replacement);
        Ok(packet)
    }
}
