//! The interface between a VNIC's ports and its hardware.

use rdma_core::{Buffer, Result};

use super::{ExtendedLid, Metadata};

/// The part of a VNIC that depends on the hardware. It moves Omni-Path 16B packets between LIDs,
/// and may lose or reorder them.
///
/// An error from any method means that the carrier has stopped permanently.
pub trait Carrier: Send + Sync + 'static {
    /// The length of the longest packet that can reach every LID. It must not change.
    fn max_packet_len(&self) -> usize;

    /// Whether the carrier has a route to this port or multicast group.
    fn reaches(&self, dlid: ExtendedLid) -> bool;

    /// Returns a buffer that can hold the longest packet, waiting if all are in use.
    ///
    /// # Cancel safety
    ///
    /// Cancelling must lose no buffer.
    fn buffer(&self) -> impl Future<Output = Result<Buffer>> + Send;

    /// Sends the packets in order, waiting while the send queue is full, and returns how many could
    /// not be sent. Each buffer came from [`buffer`](Self::buffer) or [`recv`](Self::recv).
    ///
    /// # Cancel safety
    ///
    /// If cancelled, each packet must be sent whole or not at all.
    fn send(
        &self,
        packets: impl Iterator<Item = (Buffer, Metadata)> + Send,
    ) -> impl Future<Output = Result<usize>> + Send;

    /// Waits for the next packet. `None` stands for a packet that was dropped because no buffer was
    /// free.
    ///
    /// Only one task calls this, in a loop, so it must spend the [cooperative
    /// budget](tokio::task::coop) as tokio's own I/O does.
    ///
    /// # Cancel safety
    ///
    /// It is cancelled only when every port has been dropped, so it may then lose a packet.
    fn recv(&self) -> impl Future<Output = Result<Option<Buffer>>> + Send;
}
