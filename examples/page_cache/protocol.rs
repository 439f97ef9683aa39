//! The messages around the transfers. Each is JSON.

use rdma_async::{Connection, RemoteRegion};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Error;

/// A value takes one page.
pub const PAGE: usize = 64 << 10;
pub const LAYER: usize = 32 << 10;
pub const LAYERS: usize = 8;

#[derive(Serialize, Deserialize)]
pub enum Ask {
    Put { key: String, len: usize },
    Get { key: String },
    Weights,
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    /// Write or read this with a transfer that ends in a notice, and then wait for `Done`.
    Granted(RemoteRegion),
    Done,
    Missing,
    Refused(String),
}

pub async fn send(connection: &Connection, message: &impl Serialize) -> Result<(), Error> {
    Ok(connection.send_slice(&serde_json::to_vec(message)?).await?)
}

/// Returns `None` once the peer has disconnected.
pub async fn receive<T: DeserializeOwned>(connection: &Connection) -> Result<Option<T>, Error> {
    Ok(connection.recv().await?.map(|message| serde_json::from_slice(&message)).transpose()?)
}
