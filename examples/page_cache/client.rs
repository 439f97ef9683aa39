//! Puts and gets. Applications use it with memory of its own, and a node with its arena.

use std::ops::Range;

use futures::TryStreamExt;
use rdma_async::{Connection, LocalMemory, Mapping, Page, RemoteRegion, Transfer};

use crate::Error;
use crate::protocol::{self, Answer, Ask, LAYER, LAYERS, PAGE};

/// A connection to a node.
pub struct Session(Connection);

impl Session {
    pub async fn connect(address: &str) -> Result<Self, Error> {
        Ok(Self(Connection::connect(address).await?))
    }

    /// Stores the bytes in `range` of `memory`.
    pub async fn put(
        &mut self,
        key: &str,
        memory: &LocalMemory<Mapping>,
        range: Range<usize>,
    ) -> Result<(), Error> {
        let ask = Ask::Put { key: key.into(), len: range.len() };
        let remote = self.ask(&ask).await?.ok_or("the node has no page")?;
        let transfer =
            Transfer::write(memory, remote).pages([Page::new(range.start, 0, range.len())]);
        transfer.with_notice(&[]).over([&self.0]).await?;
        self.answer().await.map(drop)
    }

    /// Fetches a value into the page at `offset` of `memory`, and returns its length.
    pub async fn get(
        &mut self,
        key: &str,
        memory: &LocalMemory<Mapping>,
        offset: usize,
    ) -> Result<Option<usize>, Error> {
        let Some(remote) = self.ask(&Ask::Get { key: key.into() }).await? else { return Ok(None) };
        let len = PAGE.min(remote.len() as usize);
        let transfer = Transfer::read(memory, remote).pages([Page::new(offset, 0, len)]);
        transfer.with_notice(&[]).over([&self.0]).await?;
        self.answer().await.map(|_| Some(len))
    }

    async fn ask(&self, ask: &Ask) -> Result<Option<RemoteRegion>, Error> {
        protocol::send(&self.0, ask).await?;
        self.answer().await
    }

    async fn answer(&self) -> Result<Option<RemoteRegion>, Error> {
        match protocol::receive(&self.0).await?.ok_or("the node went away")? {
            Answer::Granted(remote) => Ok(Some(remote)),
            Answer::Done | Answer::Missing => Ok(None),
            Answer::Refused(why) => Err(format!("the node refused: {why:?}").into()),
        }
    }
}

/// A session, with memory that is registered once for all its requests.
pub struct Client {
    session: Session,
    memory: LocalMemory<Mapping>,
}

impl Client {
    pub async fn connect(address: &str) -> Result<Self, Error> {
        let session = Session::connect(address).await?;
        let memory = session.0.domain().register(Mapping::new(PAGE.max(LAYERS * LAYER))?)?;
        Ok(Self { session, memory })
    }

    pub async fn put(&mut self, key: &str, value: &[u8]) -> Result<(), Error> {
        self.memory.with_bytes_mut(..value.len(), |page| page.copy_from_slice(value))?;
        self.session.put(key, &self.memory, 0..value.len()).await
    }

    pub async fn get(&mut self, key: &str) -> Result<Option<Vec<u8>>, Error> {
        let len = self.session.get(key, &self.memory, 0).await?;
        Ok(len.map(|len| self.memory.with_bytes(..len, <[u8]>::to_vec)).transpose()?)
    }

    /// Gives each layer to `compute` as soon as it has arrived, while later ones are still moving.
    pub async fn load_weights(
        &mut self,
        mut compute: impl FnMut(usize, &[u8]),
    ) -> Result<(), Error> {
        let remote = self.session.ask(&Ask::Weights).await?.ok_or("the node has no weights")?;
        let layers =
            (0..LAYERS).map(|layer| Page::new(layer * LAYER, (layer * LAYER) as u64, LAYER));
        let transfer = Transfer::read(&self.memory, remote).pages(layers).with_notice(&[]);
        let mut transfer = transfer.over([&self.session.0]);
        while let Some(layer) = transfer.finished_pages().try_next().await? {
            self.memory
                .with_bytes(layer * LAYER..(layer + 1) * LAYER, |bytes| compute(layer, bytes))?;
        }
        self.session.answer().await.map(drop)
    }
}
