//! The command line of the examples that have a server and a client.

use clap::Parser;

pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// Runs a server, a client, or with no arguments both.
#[derive(Parser)]
pub struct Arguments {
    /// Only serve, at an address such as 127.0.0.1:7471
    #[arg(long, value_name = "ADDR:PORT", conflicts_with = "connect")]
    listen: Option<String>,
    /// Only run the client, against this server
    #[arg(long, value_name = "ADDR:PORT")]
    connect: Option<String>,
}

/// `listen` starts a server at an address, and returns the address that it got and its future.
pub async fn run<F: Future<Output = Result<(), Error>>>(
    listen: impl AsyncFnOnce(String) -> Result<(std::net::SocketAddr, F), Error>,
    client: impl AsyncFnOnce(String) -> Result<(), Error>,
) -> Result<(), Error> {
    let arguments = Arguments::parse();
    if let Some(address) = arguments.connect {
        return client(address).await;
    }
    if let Some(address) = arguments.listen {
        let (address, server) = listen(address).await?;
        println!("listening on {address}");
        return server.await;
    }
    let device = rdma_async::Device::preferred()?;
    device.check_connections()?;
    let addresses = device.addresses()?;
    let host = *addresses.first().ok_or("the device has no IP address")?;
    let (address, server) = listen(std::net::SocketAddr::new(host, 0).to_string()).await?;
    tokio::select! {
        result = server => result,
        result = client(address.to_string()) => result,
    }
}
