//! The settings of a datagram queue pair.

use crate::address::DatagramAddress;
use crate::options::QueuePairOptions;

/// How to make a [`DatagramPair`](crate::DatagramPair).
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct DatagramOptions {
    pub(crate) pair: QueuePairOptions,
    pub(crate) q_key: u32,
    pub(crate) p_key: Option<u16>,
    pub(crate) udp_port: Option<u16>,
    pub(crate) number: Option<u32>,
}

impl Default for DatagramOptions {
    fn default() -> Self {
        let (pair, p_key, udp_port, number) = Default::default();
        Self { pair, q_key: DatagramAddress::DEFAULT_Q_KEY, p_key, udp_port, number }
    }
}

impl DatagramOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The depths, segments, inline limit, port, source GID and traffic class.
    pub fn queue_pair(self, pair: QueuePairOptions) -> Self {
        Self { pair, ..self }
    }

    /// The key that datagrams must have to be taken: below 2³¹, and
    /// [`DatagramAddress::DEFAULT_Q_KEY`] by default.
    pub fn q_key(self, q_key: u32) -> Self {
        Self { q_key, ..self }
    }

    /// The partition that the queue pair sends and receives in, which must be in the port's table.
    /// By default the table's first. The embedded provider, like RoCE adapters, has only the
    /// default partition, 0xffff.
    pub fn p_key(self, p_key: u16) -> Self {
        Self { p_key: Some(p_key), ..self }
    }

    /// The UDP port. By default the embedded provider takes a free one, which only embedded peers
    /// can send to. Adapters have, and send to, 4791 alone.
    pub fn udp_port(self, port: u16) -> Self {
        Self { udp_port: Some(port), ..self }
    }

    /// The queue pair's number, from 2, so that peers can know it beforehand. Only a device with
    /// [`Capabilities::CHOSEN_NUMBERS`](crate::Capabilities::CHOSEN_NUMBERS) takes one.
    pub fn number(self, number: u32) -> Self {
        Self { number: Some(number), ..self }
    }

    /// The room that the queue pair reserves in its completion queue.
    pub fn room(&self) -> usize {
        self.pair.room()
    }
}
