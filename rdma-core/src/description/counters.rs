//! A snapshot of what a queue pair or a device has done.

/// What a [queue pair](crate::QueuePair::counters) or a [device](crate::Device::counters) has done
/// so far. The totals never fall, and each is read by itself while work goes on.
///
/// A peer's reads and plain writes complete nothing here, so only that peer counts them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Counters {
    pub(crate) operations: u64,
    pub(crate) bytes: u64,
    pub(crate) doorbells: u64,
    pub(crate) failures: u64,
    pub(crate) receives: u64,
    pub(crate) received_bytes: u64,
    pub(crate) probes: u64,
    pub(crate) wake_ups: u64,
    pub(crate) stalls: u64,
    pub(crate) retransmissions: Option<u64>,
    pub(crate) rnr_waits: Option<u64>,
    pub(crate) drops: Option<Drops>,
    pub(crate) send_slots_in_use: usize,
    pub(crate) receive_slots_in_use: usize,
}

impl Counters {
    /// Sends, writes, reads and atomics that succeeded. A batch counts as its requests.
    pub fn operations(&self) -> u64 {
        self.operations
    }

    /// The bytes that those operations carried, in either direction.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// How many posts those operations took. Each post of a request, a batch or a pipeline's chain
    /// rings one doorbell and makes one completion entry.
    pub fn doorbells(&self) -> u64 {
        self.doorbells
    }

    /// Operations that were posted and failed, with all the others of their batches.
    pub fn failures(&self) -> u64 {
        self.failures
    }

    /// Messages, and writes with immediate data, that arrived. Those that a shared receive queue
    /// took count for the device, and for a queue pair only if it is
    /// [told](crate::QueuePair::count_shared_receive), as a connection's is.
    pub fn receives(&self) -> u64 {
        self.receives
    }

    /// The bytes of those messages and writes.
    pub fn received_bytes(&self) -> u64 {
        self.received_bytes
    }

    /// [Probes](crate::Request::probe), such as keep-alives, that the peer answered.
    pub fn probes(&self) -> u64 {
        self.probes
    }

    /// Completions that found their queue asleep, and so cost an event.
    pub fn wake_ups(&self) -> u64 {
        self.wake_ups
    }

    /// How often a connection waited for seconds without any progress, because its peer was not
    /// receiving or because all its buffers were held.
    pub fn stalls(&self) -> u64 {
        self.stalls
    }

    /// How often a loss or a timeout made the sender repeat a packet or go back, if the device tells.
    pub fn retransmissions(&self) -> Option<u64> {
        self.retransmissions
    }

    /// How often the sender paused because the peer had no receive posted, if the device tells.
    pub fn rnr_waits(&self) -> Option<u64> {
        self.rnr_waits
    }

    /// The packets that arrived and were turned away, if the device tells.
    pub fn drops(&self) -> Option<Drops> {
        self.drops
    }

    /// Requests that take up room in the send queue now: all of it while some wait for room.
    pub fn send_slots_in_use(&self) -> usize {
        self.send_slots_in_use
    }

    /// Receives that are posted now, or finished and not yet taken.
    pub fn receive_slots_in_use(&self) -> usize {
        self.receive_slots_in_use
    }
}

/// Packets that were turned away, by cause. None of them changed any memory.
///
/// A connected queue pair counts the stray and refused packets that named it. The device counts all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Drops {
    pub(crate) corrupt: u64,
    pub(crate) stray: u64,
    pub(crate) shed: u64,
    pub(crate) refused: u64,
}

impl Drops {
    /// With a wrong ICRC, or headers that make no sense.
    pub fn corrupt(&self) -> u64 {
        self.corrupt
    }

    /// For no queue pair, from another source than its peer, or with a wrong queue key.
    pub fn stray(&self) -> u64 {
        self.stray
    }

    /// Sound, but past a limit: a request to connect while the backlog is full, or a datagram that
    /// finds no receive to hold it.
    pub fn shed(&self) -> u64 {
        self.shed
    }

    /// The peer's requests with a wrong key, range, access or form. Each ended its connection.
    pub fn refused(&self) -> u64 {
        self.refused
    }
}
