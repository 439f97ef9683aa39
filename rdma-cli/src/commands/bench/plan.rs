//! The parameters of a run. The client sends them as the private data of its connection request.

use std::fmt;

/// Starts the private data, and carries the format's version.
const MAGIC: [u8; 4] = *b"rdb1";
const MAX_IN_FLIGHT: u64 = 16_384;
/// The client chooses the sizes, so this bounds the memory that it can make its server allocate.
const MAX_BYTES_IN_FLIGHT: u64 = 1 << 30;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Operation {
    Send,
    Write,
    Read,
    /// Fetch-and-add
    Atomic,
}

impl Operation {
    const ALL: [Self; 4] = [Self::Send, Self::Write, Self::Read, Self::Atomic];
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["send", "write", "read", "atomic"][*self as usize])
    }
}

#[derive(Clone, Copy, serde::Serialize)]
pub struct Plan {
    pub operation: Operation,
    pub size: u32,
    pub depth: u32,
    pub batch: u32,
    #[serde(skip)]
    pub latency: bool,
}

impl Plan {
    pub fn checked(self) -> Result<Self, String> {
        let in_flight = u64::from(self.depth) * u64::from(self.batch);
        if !(1..=MAX_IN_FLIGHT).contains(&in_flight) {
            return Err(format!(
                "--depth times --batch must be from 1 to {MAX_IN_FLIGHT}, not {in_flight}"
            ));
        }
        let bytes = in_flight * u64::from(self.size);
        if !(1..=MAX_BYTES_IN_FLIGHT).contains(&bytes) {
            return Err(format!(
                "--size times --depth times --batch must be from 1 to {MAX_BYTES_IN_FLIGHT}, not {bytes}"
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

    pub fn in_flight(self) -> usize {
        (self.depth * self.batch) as usize
    }

    pub fn echoes(self) -> bool {
        self.operation == Operation::Send && self.latency
    }

    /// How many receives to post. Twice the sends in flight means that the sender need not wait
    /// while the receiver posts them again.
    pub fn receives(self) -> usize {
        if self.operation == Operation::Send { (2 * self.in_flight()).min(32_767) } else { 1 }
    }

    /// The longest message of the run. It is at least 64 bytes, because the server's first message
    /// holds a remote region.
    pub fn longest_message(self) -> usize {
        if self.operation == Operation::Send { (self.size as usize).max(64) } else { 64 }
    }

    pub fn to_bytes(self) -> Vec<u8> {
        let words = [self.operation as u32, self.size, self.depth, self.batch, self.latency.into()];
        MAGIC.into_iter().chain(words.into_iter().flat_map(u32::to_be_bytes)).collect()
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, String> {
        let parse = || {
            let words = bytes.strip_prefix(&MAGIC)?.as_chunks().0.first_chunk()?;
            let [operation, size, depth, batch, latency] = words.map(u32::from_be_bytes);
            let operation = *Operation::ALL.get(operation as usize)?;
            Some(Self { operation, size, depth, batch, latency: latency != 0 })
        };
        parse().ok_or("the client is not `rdmactl bench`")?.checked()
    }
}
