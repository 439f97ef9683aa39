//! The parameters of a run. The client sends them as the private data of its connection request.

use std::fmt;

use crate::commands::server::MAX_CONNECTIONS;

/// Starts the private data, and carries the format's version. A run with one queue pair and one
/// direction uses the first format, which every release serves.
const MAGIC: [u8; 4] = *b"rdb1";
/// Starts the second format, which has three more words before the last.
const MAGIC_2: [u8; 4] = *b"rdb2";
const MAX_IN_FLIGHT: u128 = 16_384;
/// The client chooses the sizes, so this bounds the memory that it can make its server allocate.
pub const MAX_BYTES_IN_FLIGHT: u32 = 1 << 30;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Operation {
    Send,
    Write,
    Read,
    /// Fetch-and-add
    Atomic,
    /// An echo through rdma-rpc
    Call,
}

impl Operation {
    const ALL: [Self; 5] = [Self::Send, Self::Write, Self::Read, Self::Atomic, Self::Call];
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["send", "write", "read", "atomic", "call"][*self as usize])
    }
}

#[derive(Clone, Copy, serde::Serialize)]
pub struct Plan {
    pub operation: Operation,
    pub size: u32,
    pub depth: u32,
    pub batch: u32,
    pub pipeline: bool,
    pub queue_pairs: u32,
    pub bidirectional: bool,
    #[serde(skip)]
    pub latency: bool,
    /// A random number, by which a server knows which connections belong together.
    #[serde(skip)]
    pub run_id: u32,
}

impl Plan {
    pub fn checked(self) -> Result<Self, String> {
        if !(1..=MAX_CONNECTIONS).contains(&(self.queue_pairs as usize)) {
            let count = self.queue_pairs;
            return Err(format!("--queue-pairs must be from 1 to {MAX_CONNECTIONS}, not {count}"));
        }
        if self.bidirectional && self.latency {
            return Err("--latency cannot be used with --bidirectional".into());
        }
        if self.pipeline && (self.latency || self.batch > 1) {
            return Err("--pipeline cannot be used with --latency or --batch".into());
        }
        if self.operation == Operation::Call
            && (self.batch != 1 || self.pipeline || self.bidirectional)
        {
            return Err("call cannot be used with --batch, --pipeline or --bidirectional".into());
        }
        let in_flight: u128 =
            [self.depth, self.batch, self.queue_pairs].map(u128::from).iter().product();
        if !(1..=MAX_IN_FLIGHT).contains(&in_flight) {
            return Err(format!(
                "--depth times --batch times --queue-pairs must be from 1 to {MAX_IN_FLIGHT}, not {in_flight}"
            ));
        }
        let bytes = in_flight * u128::from(self.size);
        if !(1..=MAX_BYTES_IN_FLIGHT.into()).contains(&bytes) {
            return Err(format!(
                "--size times --depth times --batch times --queue-pairs must be from 1 to \
                 {MAX_BYTES_IN_FLIGHT}, not {bytes}"
            ));
        }
        if self.operation == Operation::Atomic && self.size != 8 {
            return Err(format!(
                "an atomic operation is 8 bytes, not {}; leave --size out",
                self.size
            ));
        }
        Ok(self)
    }

    /// How many operations each queue pair has in flight.
    pub fn in_flight(self) -> usize {
        (self.depth * self.batch) as usize
    }

    /// Whether the run is single operations in one direction on one queue pair.
    pub fn is_plain(self) -> bool {
        self.batch == 1 && self.queue_pairs == 1 && !self.bidirectional
    }

    pub fn echoes(self) -> bool {
        self.operation == Operation::Send && self.latency
    }

    /// How many receives to post. Twice the sends in flight means that the sender need not wait
    /// while the receiver posts them again. Other operations need receives only for a few control
    /// messages.
    pub fn receives(self) -> usize {
        match self.operation {
            Operation::Send => (2 * self.in_flight()).min(32_767),
            _ if self.bidirectional => 2,
            _ => 1,
        }
    }

    /// The longest message of the run. It is at least 64 bytes, because the server's first message
    /// holds a remote region.
    pub fn longest_message(self) -> usize {
        if self.operation == Operation::Send { (self.size as usize).max(64) } else { 64 }
    }

    pub fn to_bytes(self) -> Vec<u8> {
        let mut words =
            vec![self.operation as u32, self.size, self.depth, self.batch, self.latency.into()];
        let mut magic = MAGIC;
        if self.queue_pairs > 1 || self.bidirectional {
            magic = MAGIC_2;
            words.extend([self.queue_pairs, self.bidirectional.into(), self.run_id]);
        }
        // The first release ignores this word, and serves a pipeline as it does any other client.
        words.push(self.pipeline.into());
        magic.into_iter().chain(words.into_iter().flat_map(u32::to_be_bytes)).collect()
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, String> {
        let parse = || {
            let (&magic, words) = bytes.as_chunks().0.split_first()?;
            let (words, rest) = words.split_first_chunk()?;
            let [operation, size, depth, batch, latency] = words.map(u32::from_be_bytes);
            let [queue_pairs, bidirectional, run_id, pipeline] = match magic {
                MAGIC => [1, 0, 0, u32::from_be_bytes(*rest.first()?)],
                MAGIC_2 => rest.first_chunk()?.map(u32::from_be_bytes),
                _ => return None,
            };
            let operation = *Operation::ALL.get(operation as usize)?;
            let (bidirectional, latency) = (bidirectional != 0, latency != 0);
            Some(Self {
                operation,
                size,
                depth,
                batch,
                pipeline: pipeline != 0,
                queue_pairs,
                bidirectional,
                latency,
                run_id,
            })
        };
        parse().ok_or("the client is a newer version of `rdmactl bench`")?.checked()
    }
}
