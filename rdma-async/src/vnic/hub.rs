//! The task that hands a carrier's packets to its ports.

use std::sync::{Arc, OnceLock};

use crossbeam_queue::ArrayQueue;
use tokio::sync::Semaphore;

use super::{Carrier, DatagramCarrier, Fault, Frame, PortConfig, Switchboard, VnicPort};
use crate::reactor::{Task, shutdown};
use crate::{Error, Result};

/// Frames that may wait for each port. Further ones are dropped, so that a port that nobody reads
/// does not hold up the others.
pub(super) const INBOX_LEN: usize = 1024;

/// A carrier and its ports. The carrier is closed once this and every port have been dropped.
#[derive(Debug)]
pub struct Vnic<C = DatagramCarrier> {
    hub: Arc<Hub<C>>,
    ports: Vec<VnicPort<C>>,
}

#[derive(Debug)]
pub(super) struct Hub<C> {
    pub carrier: C,
    pub switchboard: Switchboard,
    inboxes: Vec<Inbox>,
    cause_of_end: OnceLock<Error>,
}

#[derive(Debug)]
struct Inbox {
    frames: ArrayQueue<Frame>,
    /// A permit for each frame, until the end closes it.
    waiting: Semaphore,
}

impl<C: Carrier> Vnic<C> {
    /// Starts a port for each configuration, at most [`Switchboard::MAX_PORTS`].
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn new(carrier: C, configs: impl IntoIterator<Item = PortConfig>) -> Result<Self> {
        let switchboard = Switchboard::new(configs, carrier.max_packet_len())?;
        let inbox = |_| Inbox { frames: ArrayQueue::new(INBOX_LEN), waiting: Semaphore::new(0) };
        let inboxes = switchboard.ports().iter().map(inbox).collect();
        let hub = Arc::new(Hub { carrier, switchboard, inboxes, cause_of_end: OnceLock::new() });
        let task = Arc::new(Task::spawn(Running(hub.clone()).serve()));
        let port = |index| VnicPort::new(hub.clone(), index, task.clone());
        Ok(Self { ports: (0..hub.inboxes.len()).map(port).collect(), hub })
    }

    /// The ports, in the order of their configurations.
    pub fn ports(&self) -> &[VnicPort<C>] {
        &self.ports
    }

    /// The carrier.
    pub fn carrier(&self) -> &C {
        &self.hub.carrier
    }

    /// The ports' state, for a management agent.
    pub fn switchboard(&self) -> &Switchboard {
        &self.hub.switchboard
    }
}

impl<C> Hub<C> {
    /// Cancelling loses nothing.
    pub async fn next_frame(&self, port: usize) -> Result<Frame> {
        let inbox = &self.inboxes[port];
        if let Ok(permit) = inbox.waiting.acquire().await {
            permit.forget();
        }
        inbox.frames.pop().ok_or_else(|| self.cause_of_end.get_or_init(shutdown).clone())
    }
}

/// Answers every waiter when the task ends, however it does.
struct Running<C>(Arc<Hub<C>>);

impl<C: Carrier> Running<C> {
    async fn serve(self) {
        let error = loop {
            if let Err(error) = self.pass_one().await {
                break error;
            }
        };
        let _ = self.0.cause_of_end.set(error);
    }

    async fn pass_one(&self) -> Result<()> {
        let Hub { carrier, switchboard, inboxes, .. } = &*self.0;
        let no_room = |port: usize| switchboard.ports()[port].count_dropped(Fault::RxNoBuffer, 1);
        match carrier.recv().await? {
            None => no_room(0),
            Some(packet) => {
                if let Some((port, frame)) = switchboard.decapsulate(&packet) {
                    match inboxes[port].frames.push(Frame::new(packet, frame.len())?) {
                        Ok(()) => inboxes[port].waiting.add_permits(1),
                        Err(_) => no_room(port),
                    }
                }
            }
        }
        Ok(())
    }
}

impl<C> Drop for Running<C> {
    fn drop(&mut self) {
        self.0.inboxes.iter().for_each(|inbox| inbox.waiting.close());
    }
}
