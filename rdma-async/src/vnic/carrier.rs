//! The seam between a VNIC's two halves.

use super::{ExtendedLid, Metadata};
use crate::{Buffer, Result};

/// The half of a VNIC that depends on the hardware: it moves 16B packets between LIDs, and may lose
/// or reorder them. An error means that it has stopped for good.
pub trait Carrier: Send + Sync + 'static {
    /// The longest packet that reaches every LID. It must not change.
    fn max_packet_len(&self) -> usize;

    /// Whether there is a way to this port or group.
    fn reaches(&self, dlid: ExtendedLid) -> bool;

    /// A buffer that holds the longest packet, waiting if all are out.
    ///
    /// Cancelling must lose no buffer.
    fn buffer(&self) -> impl Future<Output = Result<Buffer>> + Send;

    /// Sends the packets in order, waiting for room, and returns how many it could not send. Each
    /// buffer came from [`buffer`](Self::buffer) or [`recv`](Self::recv).
    ///
    /// Cancelled, each packet must go out whole or not at all.
    fn send(
        &self,
        packets: impl Iterator<Item = (Buffer, Metadata)> + Send,
    ) -> impl Future<Output = Result<usize>> + Send;

    /// The next packet, or `None` for one that was dropped for want of a buffer. Only one task
    /// calls this.
    ///
    /// It must spend the [cooperative budget](tokio::task::coop), as tokio's own I/O does, and is
    /// cancelled only when no port is left.
    fn recv(&self) -> impl Future<Output = Result<Option<Buffer>>> + Send;
}
