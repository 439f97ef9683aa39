//! Moves a block over several rails at once, and reports what each of them carried.
//!
//! With no arguments both ends run here, with two rails on one device. Between hosts, take a link down
//! while it runs: the transfers go on, and the rail is used again once its link is back.

use clap::Parser;
use futures::StreamExt;
use rdma_async::{Access, ErrorKind, Mapping, Peer, PeerListener, RemoteMemory, Transfer};

type Error = Box<dyn std::error::Error + Send + Sync>;

/// Twice this fits in the usual `ulimit -l`, so two adapters can each lock it.
const BLOCK: usize = 2 << 20;

#[derive(Parser)]
struct Arguments {
    /// Only serve, at these addresses
    #[arg(long, value_name = "ADDR:PORT", num_args = 1.., conflicts_with = "connect")]
    listen: Vec<String>,
    /// Only run the client, with a rail to each of these addresses
    #[arg(long, value_name = "ADDR:PORT", num_args = 1..)]
    connect: Vec<String>,
    /// How many times the client writes the block
    #[arg(long, default_value_t = 16)]
    rounds: u32,
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    let Arguments { listen, connect, rounds } = Arguments::parse();
    if !connect.is_empty() {
        return write(Peer::connect(connect).await?, rounds).await;
    } else if listen.is_empty() {
        let addresses = rdma_async::Device::preferred()?.addresses()?;
        let host = *addresses.first().ok_or("the device has no IP address")?;
        let listener = PeerListener::bind([(host, 0); 2]).await?;
        let client = Peer::connect(listener.local_addrs()).await?;
        return tokio::try_join!(write(client, rounds), serve(listener.accept().await?)).map(drop);
    }
    let listener = PeerListener::bind(listen).await?;
    listener.local_addrs().iter().for_each(|address| println!("listening on {address}"));
    loop {
        let client = listener.accept().await?;
        tokio::spawn(async { serve(client).await.inspect_err(|error| eprintln!("{error}")) });
    }
}

/// Grants the client a block for each round, and checks what it has written.
async fn serve(client: Peer) -> Result<(), Error> {
    let arena = client.domain().register(Mapping::new(BLOCK)?)?;
    while client.recv().await?.is_some() {
        let grant = client.grant(&arena, .., Access::WRITE).await?;
        client.send(&grant.remote().to_bytes()).await?;
        let filling = client.notice().await?;
        grant.revoke().await?;
        if !arena.with_bytes(.., |block| block.iter().all(|byte| [*byte] == *filling))? {
            return Err("the block has wrong bytes".into());
        }
    }
    Ok(())
}

async fn write(server: Peer, rounds: u32) -> Result<(), Error> {
    tokio::spawn(server.events().for_each(async |event| eprintln!("{event:?}")));
    let block = server.domain().register(Mapping::new(BLOCK)?)?;
    for round in 0..rounds {
        server.send(b"next").await?;
        let remote =
            RemoteMemory::from_bytes(&server.recv().await?.ok_or("the server went away")?)?;
        block.with_bytes_mut(.., |bytes| bytes.fill(round as u8))?;
        let mut transfer = Transfer::write_to(&block, &remote).with_notice(&[round as u8]);
        // A transfer fails over by itself, and fails only if every rail is down at once.
        while let Err(failure) = server.transfer(transfer).await {
            if failure.kind() != ErrorKind::PeerLost {
                return Err(failure.into());
            }
            server.connected().await?;
            transfer = failure.resume();
        }
    }
    for (index, rail) in server.rails().iter().enumerate() {
        eprintln!("rail {index}: {} bytes, {} failures", rail.bytes(), rail.failures());
    }
    println!("{rounds} blocks of {BLOCK} bytes written");
    Ok(server.close().await?)
}
