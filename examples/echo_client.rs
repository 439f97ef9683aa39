//! Sends each line of standard input to an echo server, and prints each reply.

use std::error::Error;
use std::io::{self, BufRead, Read, Write};

use clap::Parser;
use rdma_async::Connection;

/// Sends each line of standard input to an echo server, and prints each reply.
#[derive(Parser)]
struct Arguments {
    /// The server, such as 127.0.0.1:7471
    #[arg(value_name = "ADDR:PORT")]
    address: String,
}

// Blocking on standard input holds up only this thread: the runtime's workers serve the connection.
#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let connection = Connection::connect(Arguments::parse().address).await?;
    let (mut input, mut output) = (io::stdin().lock(), io::stdout().lock());
    let (limit, mut line) = (connection.max_message_size() as u64, Vec::new());
    // A line that is longer than a message goes in several.
    while input.by_ref().take(limit).read_until(b'\n', &mut line)? > 0 {
        connection.send_slice(&line).await?;
        let reply = connection.recv().await?.ok_or("the server closed the connection")?;
        match output.write_all(&reply).and_then(|()| output.flush()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
            written => written?,
        }
        line.clear();
    }
    Ok(connection.close().await?)
}
