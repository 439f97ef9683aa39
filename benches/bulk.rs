//! The throughput of transfers and of the byte stream, as ratios to bare pipelined WRITEs.
//!
//! Each end has a thread and a runtime of its own. The contenders take turns in every round, so
//! that a machine whose speed drifts affects them alike; a ratio is the median of the rounds'.
//!
//! `cargo bench --bench bulk -- [MIB [ROUNDS]]` sets the block and the rounds: 64 and 15.

use std::net::SocketAddr;
use std::time::Instant;

use futures::future::try_join_all;
use rdma_async::{
    Access, Buffer, ByteStream, Connection, ConnectionOptions, Device, Listener, LocalMemory,
    Mapping, Page, RemoteRegion, Transfer,
};
use rdma_benches::table::{Sample, Unit, heading, print_rows};
use rdma_benches::{median, rounds};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::oneshot;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The size of each bare WRITE, and how many are in flight. The baseline is the fastest.
const BARE: [(usize, usize); 3] = [(64 << 10, 16), (256 << 10, 16), (1 << 20, 4)];
const PAGE: usize = 4096;
/// With the default `send_depth`, only 256 KiB of such pages are in flight.
const DEEP: usize = 1024;
/// What the stream's ends write and read at a time.
const SLICE: usize = 256 << 10;

#[derive(Clone, Copy)]
enum Contender {
    Bare(usize),
    Write,
    WriteVector,
    Read,
    Scattered,
    ScatteredDeep,
    Stream,
}

impl Contender {
    fn name(self) -> String {
        match self {
            Self::Bare(index) => {
                format!("Bare WRITEs, {} of {} KiB", BARE[index].1, BARE[index].0 >> 10)
            }
            Self::Write => "Transfer, write from a `Mapping`".into(),
            Self::WriteVector => "Transfer, write from a `Vec`".into(),
            Self::Read => "Transfer, read".into(),
            Self::Scattered => "Transfer, write of scattered 4 KiB pages".into(),
            Self::ScatteredDeep => format!("The same, with a `send_depth` of {DEEP}"),
            Self::Stream => "Byte stream, default options".into(),
        }
    }
}

/// Every contender moves a whole block into a whole block, so none has the cache to itself.
struct Client {
    connection: Connection,
    stream: ByteStream,
    deep: Connection,
    remote: RemoteRegion,
    /// Page-aligned, as the bare buffers are. A vector is not.
    memory: LocalMemory<Mapping>,
    vector: LocalMemory<Vec<u8>>,
    plain: Vec<u8>,
    /// The block again, for each of `BARE`: a list of buffers for each WRITE in flight.
    buffers: Vec<Vec<Vec<Buffer>>>,
}

impl Client {
    async fn connect(address: SocketAddr, len: usize) -> Result<Self> {
        let connection = Connection::connect(address).await?;
        let remote = RemoteRegion::from_bytes(&connection.recv().await?.ok_or("no region")?)?;
        let cut = |(size, depth): (usize, usize)| -> Result<_> {
            let pool = rdma_async::BufferPool::new(connection.domain(), size, len / size)?;
            let buffer =
                |_| pool.try_take().and_then(|mut b| b.copy_from(&vec![7; size]).map(|()| b));
            (0..depth)
                .map(|_| {
                    Ok((0..len / size / depth).map(buffer).collect::<rdma_async::Result<_>>()?)
                })
                .collect()
        };
        let mut mapping = Mapping::new(len)?;
        mapping.fill(7);
        Ok(Self {
            buffers: BARE.into_iter().map(cut).collect::<Result<_>>()?,
            memory: connection.domain().register(mapping)?,
            vector: connection.domain().register(vec![7; len])?,
            plain: vec![7; len],
            stream: ByteStream::connect(address).await?,
            deep: Connection::connect_with(address, &ConnectionOptions::new().send_depth(DEEP))
                .await?,
            connection,
            remote,
        })
    }

    async fn run(&mut self, contender: Contender) -> Result {
        let Self { connection, stream, deep, remote, memory, vector, plain, buffers } = self;
        let over = [&*connection];
        match contender {
            Contender::Bare(index) => write_bare(connection, *remote, &mut buffers[index]).await?,
            Contender::Write => Transfer::write(memory, *remote).over(over).await?,
            Contender::WriteVector => Transfer::write(vector, *remote).over(over).await?,
            Contender::Read => Transfer::read(memory, *remote).over(over).await?,
            Contender::Scattered | Contender::ScatteredDeep => {
                let over = if matches!(contender, Contender::Scattered) { over } else { [&*deep] };
                let count = memory.len() / PAGE;
                let page =
                    |index| Page::new(index * PAGE, (index * 7919 % count * PAGE) as u64, PAGE);
                Transfer::write(memory, *remote).pages((0..count).map(page)).over(over).await?;
            }
            Contender::Stream => {
                for slice in plain.chunks(SLICE) {
                    stream.write_all(slice).await?;
                }
                stream.read_u8().await?;
            }
        }
        Ok(())
    }
}

async fn write_bare(
    connection: &Connection,
    remote: RemoteRegion,
    lanes: &mut [Vec<Buffer>],
) -> Result {
    let share = remote.len() / lanes.len() as u64;
    let write_all = async |(lane, buffers): (u64, &mut Vec<Buffer>)| -> Result {
        let mut offset = lane * share;
        for buffer in std::mem::take(buffers) {
            let target = remote.slice(offset, buffer.len() as u64)?;
            offset += target.len();
            buffers.push(connection.queue_pair().write(buffer, target).await?);
        }
        Ok(())
    };
    try_join_all((0..).zip(lanes).map(write_all)).await.map(drop)
}

#[tokio::main(flavor = "current_thread")]
async fn serve(address: oneshot::Sender<SocketAddr>, len: usize) -> Result {
    let host = *Device::preferred()?.addresses()?.first().ok_or("the device has no IP address")?;
    let listener = Listener::bind_with((host, 0), &ConnectionOptions::for_streams()).await?;
    let _ = address.send(listener.local_addr());
    let connection = listener.accept().await?;
    let target = connection.domain().expose(vec![1; len], Access::READ | Access::WRITE)?;
    connection.send_slice(&target.remote().to_bytes()).await?;
    let (mut stream, mut block) = (ByteStream::new(listener.accept().await?)?, vec![1; len]);
    let _deep = listener.accept().await?;
    loop {
        for slice in block.chunks_mut(SLICE) {
            stream.read_exact(slice).await?;
        }
        stream.write_u8(0).await?;
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    let mut numbers = std::env::args().skip(1).filter(|argument| argument != "--bench");
    let mut number = |default| numbers.next().map_or(Ok(default), |text| text.parse::<usize>());
    let (mebibytes, rounds) = (number(64)?, number(rounds(15))?);
    if mebibytes % 4 != 0 || !(4..=4096).contains(&mebibytes) || rounds == 0 {
        return Err("give a multiple of 4 MiB, up to 4096, and at least one round".into());
    }
    let (len, (sender, address)) = (mebibytes << 20, oneshot::channel());
    let server = std::thread::spawn(move || serve(sender, len));
    let Ok(address) = address.await else { return server.join().expect("the server panicked") };
    let mut client = Client::connect(address, len).await?;

    use Contender::{Bare, Read, Scattered, ScatteredDeep, Stream, Write, WriteVector};
    let contenders =
        [Bare(0), Bare(1), Bare(2), Stream, Write, WriteVector, Read, Scattered, ScatteredDeep];
    let mut samples = contenders.map(|_| Vec::new());
    for round in 0..=rounds {
        for (&contender, samples) in contenders.iter().zip(&mut samples) {
            let start = Instant::now();
            client.run(contender).await?;
            samples.extend((round > 0).then(|| Sample::of(1.0, start.elapsed(), None)));
        }
    }
    let time = |index: usize| median(&Vec::from_iter(samples[index].iter().map(|it| it.time)));
    let fastest = (0..BARE.len()).min_by(|&a, &b| time(a).total_cmp(&time(b))).expect("a baseline");
    let (name, bare) = (contenders[fastest].name(), &samples[fastest][..]);
    heading();
    for (contender, samples) in contenders.iter().zip(&samples).skip(BARE.len()) {
        print_rows(&contender.name(), Unit::Bytes(len), samples, [(&*name, bare)]);
    }
    Ok(())
}
