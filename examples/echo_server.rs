//! Echoes every message of every client, until Ctrl-C.

use std::time::Duration;

use clap::Parser;
use rdma_async::{Connection, Listener, Result};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinSet;

/// How long clients get to take the replies that are on their way.
const GRACE: Duration = Duration::from_secs(2);

/// A RoCE echo server. Stop it with Ctrl-C.
#[derive(Parser)]
struct Arguments {
    /// Where to listen, such as 127.0.0.1:7471
    #[arg(value_name = "ADDR:PORT")]
    address: String,
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments = Arguments::parse();
    let filter = std::env::var("RUST_LOG").unwrap_or("warn".into());
    tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).init();
    let mut interrupt = signal(SignalKind::interrupt())?;
    let listener = Listener::bind(arguments.address).await?;
    println!("listening on {}", listener.local_addr());

    let (stop, stopping) = watch::channel(());
    let mut clients = JoinSet::new();
    loop {
        tokio::select! {
            connection = listener.accept() => {
                clients.spawn(serve(connection?, stopping.clone()));
            }
            Some(_) = clients.join_next() => {}
            _ = interrupt.recv() => break,
        }
    }
    drop((listener, stop));
    let _ = tokio::time::timeout(GRACE, clients.join_all()).await;
    println!("stopped");
    Ok(())
}

async fn serve(connection: Connection, mut stopping: watch::Receiver<()>) {
    let result = tokio::select! {
        result = echo(&connection) => result,
        _ = stopping.changed() => connection.close().await,
    };
    if let Err(error) = result {
        eprintln!("{}: {error}", connection.peer_addr());
    }
}

async fn echo(connection: &Connection) -> Result<()> {
    while let Some(message) = connection.recv().await? {
        connection.send(message).await?; // the received buffer goes back out, uncopied
    }
    Ok(())
}
