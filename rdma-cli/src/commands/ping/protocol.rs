//! rping's protocol. In each round the client names a source, which the server READs, and then a
//! sink, to which the server WRITEs the same bytes. The server confirms each step with a message.

use std::time::{Duration, Instant};

use rdma_async::{Access, Connection, Error, ErrorKind, ExposedMemory, RemoteRegion, Result};

/// The largest ping that rping accepts.
pub const MAX_SIZE: u32 = 65_535;
/// A message holds an address (8 bytes), a key (4) and a length (4), all big-endian. The server's
/// confirmations have the same length.
const MESSAGE_LEN: usize = 16;
/// How long a connected server may take over one round.
const ROUND_TIMEOUT: Duration = Duration::from_secs(10);
const GONE: &str = "the server disconnected";

pub struct Client<'a> {
    connection: &'a Connection,
    source: ExposedMemory,
    sink: ExposedMemory,
}

impl<'a> Client<'a> {
    pub fn new(connection: &'a Connection, size: u32) -> Result<Self> {
        let domain = connection.domain();
        let source = domain.expose(domain.allocate(size as usize)?, Access::READ)?;
        let sink = domain.expose(domain.allocate(size as usize)?, Access::WRITE)?;
        Ok(Self { connection, source, sink })
    }

    /// Returns how long the round took.
    pub async fn ping(&self, sequence: u64) -> Result<Duration> {
        // rping writes back a C string, so the only zero is the last byte.
        let letters = (b'A'..=b'Z').cycle().skip((sequence % 26) as usize);
        let len = self.source.remote().len() as usize;
        let sent = Vec::from_iter(letters.take(len - 1).chain([0]));
        let mut returned = vec![0xff; len];
        self.source.write_at(0, &sent)?;
        self.sink.write_at(0, &returned)?;

        let start = Instant::now();
        tokio::time::timeout(ROUND_TIMEOUT, self.round(sequence)).await.map_err(|_| {
            let message =
                format!("ping {sequence} got no answer in {ROUND_TIMEOUT:?}; is it a ping server?");
            Error::new(ErrorKind::TimedOut, message)
        })??;
        let time = start.elapsed();

        self.sink.read_at(0, &mut returned)?;
        match sent.iter().zip(&returned).position(|(sent, returned)| sent != returned) {
            None => Ok(time),
            Some(at) => {
                Err(protocol_error(format!("ping {sequence} came back changed at byte {at}")))
            }
        }
    }

    /// Waits for the time of the next ping, and fails at once if the server leaves meanwhile.
    pub async fn idle_until(&self, time: Instant) -> Result<()> {
        match tokio::time::timeout_at(time.into(), self.connection.recv()).await {
            Err(_) => Ok(()),
            Ok(message) => Err(match message? {
                None => Error::new(ErrorKind::Disconnected, GONE),
                Some(_) => protocol_error("the server sent a message between two pings".into()),
            }),
        }
    }

    async fn round(&self, sequence: u64) -> Result<()> {
        for region in [self.source.remote(), self.sink.remote()] {
            let last = u64::from(region.key()) << 32 | region.len();
            let message = u128::from(region.address()) << 64 | u128::from(last);
            self.connection.send_slice(&message.to_be_bytes()).await?;
            next_region(self.connection).await?.ok_or_else(|| {
                let hint =
                    if sequence == 1 { "; if it is rping, its -S may be too small" } else { "" };
                Error::new(ErrorKind::Disconnected, format!("{GONE}{hint}"))
            })?;
        }
        Ok(())
    }
}

/// Answers pings until the client disconnects, and adds each to `count`.
pub async fn serve(connection: &Connection, count: &mut u64) -> Result<()> {
    let pair = connection.queue_pair();
    let mut buffer = connection.domain().allocate(MAX_SIZE as usize)?;
    while let Some(source) = next_region(connection).await? {
        let len = source.len();
        if len > MAX_SIZE.into() {
            return Err(protocol_error(format!(
                "a ping of {len} bytes is past the limit of {MAX_SIZE}"
            )));
        }
        buffer.set_len(len as usize)?;
        buffer = pair.read(buffer, source).await?;
        connection.send_slice(&[0; MESSAGE_LEN]).await?;
        let Some(sink) = next_region(connection).await? else { break };
        buffer = pair.write(buffer, sink).await?;
        *count += 1;
        match connection.send_slice(&[0; MESSAGE_LEN]).await {
            // After its last ping, a client may disconnect before it has acknowledged this message.
            Err(error) if error.kind() == ErrorKind::Disconnected => break,
            sent => sent?,
        }
    }
    Ok(())
}

async fn next_region(connection: &Connection) -> Result<Option<RemoteRegion>> {
    let Some(message) = connection.recv().await? else { return Ok(None) };
    let fields = u128::from_be_bytes(message[..].try_into().map_err(|_| {
        let len = message.len();
        protocol_error(format!(
            "the peer sent {len} bytes, where rping's messages have {MESSAGE_LEN}"
        ))
    })?);
    let (address, key, len) = ((fields >> 64) as u64, (fields >> 32) as u32, fields as u32);
    Ok(Some(RemoteRegion::new(address, len.into(), key)))
}

fn protocol_error(message: String) -> Error {
    Error::new(ErrorKind::Other, message)
}
