//! Sending and receiving frames.

use std::ops::Deref;
use std::sync::Arc;

use rdma_core::{Buffer, Error, ErrorKind, Failure, Result};

use super::dispatch::Shared;
use super::{Carrier, DatagramCarrier, Fault, Frame, Metadata, VirtualPort};
use crate::task::Task;

/// A port on a virtual switch, which sends and receives Ethernet frames. Clones refer to the same
/// port, and any number of tasks may use it. The [module's documentation](super) has an example.
///
/// It dereferences to a [`VirtualPort`], which has its configuration and counters. As on an
/// Ethernet, frames can be lost: at most 1,024 wait to be [received](Self::recv), and further ones
/// are dropped and counted as [`Fault::RxNoBuffer`].
#[derive(Debug)]
pub struct VnicPort<C = DatagramCarrier> {
    shared: Arc<Shared<C>>,
    index: usize,
    receiver: Arc<Task>,
}

impl<C: Carrier> VnicPort<C> {
    pub(super) fn new(shared: Arc<Shared<C>>, index: usize, receiver: Arc<Task>) -> Self {
        Self { shared, index, receiver }
    }

    /// Returns an empty frame to fill and send, waiting if all of the carrier's buffers are in use.
    ///
    /// # Errors
    ///
    /// Fails if the carrier cannot provide buffers any more.
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses no buffer.
    pub async fn frame(&self) -> Result<Frame> {
        Frame::new(self.shared.carrier.buffer().await?, 0)
    }

    /// Sends a frame.
    ///
    /// # Errors
    ///
    /// If the port drops the frame, it counts that and hands the frame back in the [`Failure`]:
    ///
    /// - [`NotConnected`](ErrorKind::NotConnected) if the port is not forwarding.
    /// - [`InvalidInput`](ErrorKind::InvalidInput) or
    ///   [`MessageTooLarge`](ErrorKind::MessageTooLarge) if the frame is shorter than its header,
    ///   or too long for the MTU.
    /// - [`Unreachable`](ErrorKind::Unreachable) if its destination has no LID, or no peer has that
    ///   LID.
    ///
    /// If the carrier fails to send it, the frame is not handed back.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, the frame is sent whole or not at all. A multicast frame may reach only some
    /// members of its group.
    pub async fn send(&self, frame: Frame) -> Result<(), Failure<Frame>> {
        let packet = self
            .encapsulate(frame)
            .map_err(|(frame, fault)| Failure::new(self.explain(fault, frame.len()), frame))?;
        match self.transmit(std::iter::once(packet)).await {
            Ok(0) => Ok(()),
            Ok(_) => Err(consumed(self.explain(Fault::TxCarrier, 0))),
            Err(error) => Err(consumed(error)),
        }
    }

    /// Sends frames in order, in as few batches as the carrier can.
    ///
    /// # Errors
    ///
    /// Fails only if the carrier has stopped. Frames that are dropped are counted, but are not
    /// errors.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, each frame is sent whole or not at all.
    pub async fn send_all(&self, frames: impl Iterator<Item = Frame> + Send) -> Result<()> {
        self.transmit(frames.filter_map(|frame| self.encapsulate(frame).ok())).await.map(drop)
    }

    /// Waits for the next frame, and counts it as received.
    ///
    /// # Errors
    ///
    /// Once the carrier has stopped, this returns the frames that had already arrived, and then the
    /// cause.
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses no frame.
    pub async fn recv(&self) -> Result<Frame> {
        self.recv_uncounted().await.inspect(|frame| self.count_received(frame))
    }

    pub(super) async fn recv_uncounted(&self) -> Result<Frame> {
        self.shared.next_frame(self.index).await
    }

    #[inline]
    fn encapsulate(&self, frame: Frame) -> Result<(Buffer, Metadata), (Frame, Fault)> {
        frame.into_packet(|buffer, len| {
            let reaches = |dlid| self.shared.carrier.reaches(dlid);
            let metadata = VirtualPort::encapsulate(self, buffer, len, reaches)?;
            Ok((metadata.packet_len(), metadata))
        })
    }

    async fn transmit(
        &self,
        packets: impl Iterator<Item = (Buffer, Metadata)> + Send,
    ) -> Result<usize> {
        let lost = self.shared.carrier.send(packets).await?;
        self.count_dropped(Fault::TxCarrier, lost);
        Ok(lost)
    }

    #[cold]
    fn explain(&self, fault: Fault, len: usize) -> Error {
        let (kind, reason) = match fault {
            Fault::TxDropState => (ErrorKind::NotConnected, "the port is not forwarding".into()),
            Fault::TxRunt => (ErrorKind::InvalidInput, format!("{len} bytes hold no header")),
            Fault::TxOversize => {
                let reason = format!("{len} bytes are too many for an MTU of {}", self.mtu());
                (ErrorKind::MessageTooLarge, reason)
            }
            Fault::TxDlidZero => (ErrorKind::Unreachable, "no rule gives it a LID".into()),
            Fault::TxDlidUnknown => (ErrorKind::Unreachable, "no peer has its LID".into()),
            _ => (ErrorKind::Other, "the carrier could not send it".into()),
        };
        Error::new(kind, format!("the frame was dropped ({fault}): {reason}"))
    }
}

impl<C> Clone for VnicPort<C> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), index: self.index, receiver: self.receiver.clone() }
    }
}

impl<C> Deref for VnicPort<C> {
    type Target = VirtualPort;

    #[inline]
    fn deref(&self) -> &VirtualPort {
        &self.shared.switchboard.ports()[self.index]
    }
}

/// A failure with no frame to hand back, because the carrier has already taken it.
fn consumed(error: Error) -> Failure<Frame> {
    Failure::new(error, ()).and_then(|()| None)
}
