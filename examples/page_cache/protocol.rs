//! The messages around the transfers. Each is JSON.

use rdma_async::{Connection, ConnectionOptions, Page, RemoteRegion};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Error;

pub const PAGE: usize = 4096;
/// The list of a value's pages has to fit one message.
pub const MAX_VALUE: usize = 1024 * PAGE;

#[derive(Serialize, Deserialize)]
pub enum Ask {
    Put { key: String, len: usize },
    Get { key: String },
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    /// Write each page with the immediate value `ticket`, and wait for `Stored`.
    Reserved {
        place: Place,
        ticket: u32,
    },
    Stored,
    Found(Place),
    Missing,
    Refused(String),
}

/// Where a value lies in the server's memory.
#[derive(Clone, Serialize, Deserialize)]
pub struct Place {
    pub memory: RemoteRegion,
    pub len: usize,
    pub pages: Vec<u16>,
}

impl Place {
    /// Maps the value, in one piece at the client, to its pages.
    pub fn scattered(&self) -> impl Iterator<Item = Page> {
        (0..self.len).step_by(PAGE).zip(&self.pages).map(|(offset, &page)| {
            Page::new(offset, u64::from(page) * PAGE as u64, PAGE.min(self.len - offset))
        })
    }
}

/// Each page that is written uses up a receive for a moment.
pub fn options() -> ConnectionOptions {
    ConnectionOptions::new().receive_depth(32)
}

pub async fn send(connection: &Connection, message: &impl Serialize) -> Result<(), Error> {
    Ok(connection.send_slice(&serde_json::to_vec(message)?).await?)
}

/// `None` once the peer has disconnected.
pub async fn receive<T: DeserializeOwned>(connection: &Connection) -> Result<Option<T>, Error> {
    Ok(connection.recv().await?.map(|message| serde_json::from_slice(&message)).transpose()?)
}
