//! [`Vnic`], and the task that dispatches a carrier's incoming packets to its ports.

use std::sync::{Arc, OnceLock};

use crossbeam_queue::ArrayQueue;
use rdma_core::{Error, Result};
use tokio::sync::Semaphore;

use super::{Carrier, DatagramCarrier, Fault, Frame, PortConfig, Switchboard, VnicPort};
use crate::task::{Task, shutdown_error};

/// Frames that may wait for each port. Further ones are dropped, so that a port that nobody reads
/// does not hold up the others.
pub(super) const FRAME_QUEUE_LEN: usize = 1024;

/// A carrier and its ports. The [module's documentation](super) has an example.
///
/// The carrier is closed once this and every clone of its ports have been dropped.
#[derive(Debug)]
pub struct Vnic<C = DatagramCarrier> {
    shared: Arc<Shared<C>>,
    ports: Vec<VnicPort<C>>,
}

#[derive(Debug)]
pub(super) struct Shared<C> {
    pub carrier: C,
    pub switchboard: Switchboard,
    queues: Vec<FrameQueue>,
    terminal_error: OnceLock<Error>,
}

#[derive(Debug)]
struct FrameQueue {
    frames: ArrayQueue<Frame>,
    /// Has a permit for each queued frame. It is closed when the receive task ends.
    waiting: Semaphore,
}

impl<C: Carrier> Vnic<C> {
    /// Starts a port for each configuration, and spawns the task that receives their packets.
    ///
    /// # Errors
    ///
    /// Fails as [`Switchboard::new`] does, if a configuration is invalid or there are too many.
    ///
    /// # Panics
    ///
    /// Panics outside a tokio runtime.
    pub fn new(carrier: C, configs: impl IntoIterator<Item = PortConfig>) -> Result<Self> {
        let switchboard = Switchboard::new(configs, carrier.max_packet_len())?;
        let queue =
            |_| FrameQueue { frames: ArrayQueue::new(FRAME_QUEUE_LEN), waiting: Semaphore::new(0) };
        let queues = switchboard.ports().iter().map(queue).collect();
        let shared =
            Arc::new(Shared { carrier, switchboard, queues, terminal_error: OnceLock::new() });
        let task = Arc::new(Task::spawn(ReceiveTask(shared.clone()).serve()));
        let port = |index| VnicPort::new(shared.clone(), index, task.clone());
        Ok(Self { ports: (0..shared.queues.len()).map(port).collect(), shared })
    }

    /// The ports, in the order of their configurations.
    pub fn ports(&self) -> &[VnicPort<C>] {
        &self.ports
    }

    /// The carrier.
    pub fn carrier(&self) -> &C {
        &self.shared.carrier
    }

    /// The ports' state, for a management agent.
    pub fn switchboard(&self) -> &Switchboard {
        &self.shared.switchboard
    }
}

impl<C> Shared<C> {
    /// Waits for the next frame of a port. Cancelling loses nothing.
    pub async fn next_frame(&self, port: usize) -> Result<Frame> {
        let queue = &self.queues[port];
        if let Ok(permit) = queue.waiting.acquire().await {
            permit.forget();
        }
        queue.frames.pop().ok_or_else(|| self.terminal_error.get_or_init(shutdown_error).clone())
    }
}

/// The receive task's state. Dropping it wakes every waiting receiver, so they get an error even if
/// the task is aborted or panics.
struct ReceiveTask<C>(Arc<Shared<C>>);

impl<C: Carrier> ReceiveTask<C> {
    async fn serve(self) {
        let error = loop {
            if let Err(error) = self.dispatch_one().await {
                break error;
            }
        };
        let _ = self.0.terminal_error.set(error);
    }

    async fn dispatch_one(&self) -> Result<()> {
        let Shared { carrier, switchboard, queues, .. } = &*self.0;
        let count_overflow =
            |port: usize| switchboard.ports()[port].count_dropped(Fault::RxNoBuffer, 1);
        match carrier.recv().await? {
            None => count_overflow(0),
            Some(packet) => {
                if let Some((port, frame)) = switchboard.decapsulate(&packet) {
                    match queues[port].frames.push(Frame::new(packet, frame.len())?) {
                        Ok(()) => queues[port].waiting.add_permits(1),
                        Err(_) => count_overflow(port),
                    }
                }
            }
        }
        Ok(())
    }
}

impl<C> Drop for ReceiveTask<C> {
    fn drop(&mut self) {
        self.0.queues.iter().for_each(|queue| queue.waiting.close());
    }
}
