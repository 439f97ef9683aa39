//! Sending and receiving frames.

use std::ops::Deref;
use std::sync::Arc;

use super::hub::Hub;
use super::{Carrier, DatagramCarrier, Fault, Frame, Metadata, VirtualPort};
use crate::reactor::Task;
use crate::{Buffer, Error, ErrorKind, Failure, Result};

/// A port on a virtual switch. Clones are the same port, and any number of tasks may use it.
///
/// It dereferences to its configuration and counters. As on an Ethernet, frames can be lost: at
/// most 1,024 wait to be [received](Self::recv), and further ones count as [`Fault::RxNoBuffer`].
#[derive(Debug)]
pub struct VnicPort<C = DatagramCarrier> {
    hub: Arc<Hub<C>>,
    index: usize,
    receiver: Arc<Task>,
}

impl<C: Carrier> VnicPort<C> {
    pub(super) fn new(hub: Arc<Hub<C>>, index: usize, receiver: Arc<Task>) -> Self {
        Self { hub, index, receiver }
    }

    /// An empty frame, waiting if all of the carrier's buffers are out.
    ///
    /// Cancelling loses no buffer.
    pub async fn frame(&self) -> Result<Frame> {
        Frame::new(self.hub.carrier.buffer().await?, 0)
    }

    /// Sends a frame. One that the port drops is counted and handed back, with the reason.
    ///
    /// Cancelled, the frame goes out whole or not at all, to each member of a group.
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

    /// Sends frames in order, in as few batches as the carrier can. Those that are dropped are
    /// only counted, so an error means that the carrier has stopped.
    ///
    /// Cancelled, each frame goes out whole or not at all.
    pub async fn send_all(&self, frames: impl Iterator<Item = Frame> + Send) -> Result<()> {
        self.transmit(frames.filter_map(|frame| self.encapsulate(frame).ok())).await.map(drop)
    }

    /// The next frame, which is counted now. Once the carrier has stopped, it yields the frames
    /// that had arrived, then the cause.
    ///
    /// Cancelling loses nothing.
    pub async fn recv(&self) -> Result<Frame> {
        self.recv_uncounted().await.inspect(|frame| self.count_received(frame))
    }

    pub(super) async fn recv_uncounted(&self) -> Result<Frame> {
        self.hub.next_frame(self.index).await
    }

    #[inline]
    fn encapsulate(&self, frame: Frame) -> Result<(Buffer, Metadata), (Frame, Fault)> {
        frame.into_packet(|buffer, len| {
            let reaches = |dlid| self.hub.carrier.reaches(dlid);
            let metadata = VirtualPort::encapsulate(self, buffer, len, reaches)?;
            Ok((metadata.packet_len(), metadata))
        })
    }

    async fn transmit(
        &self,
        packets: impl Iterator<Item = (Buffer, Metadata)> + Send,
    ) -> Result<usize> {
        let lost = self.hub.carrier.send(packets).await?;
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
        Self { hub: self.hub.clone(), index: self.index, receiver: self.receiver.clone() }
    }
}

impl<C> Deref for VnicPort<C> {
    type Target = VirtualPort;

    #[inline]
    fn deref(&self) -> &VirtualPort {
        &self.hub.switchboard.ports()[self.index]
    }
}

/// The carrier has had the frame, so there is none to hand back.
fn consumed(error: Error) -> Failure<Frame> {
    Failure::new(error, ()).and_then(|()| None)
}
