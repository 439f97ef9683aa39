//! Puts and gets, straight from and into the caller's vectors.

use rdma_async::{Connection, Transfer};

use crate::Error;
use crate::protocol::{self, Answer, Ask, MAX_VALUE};

pub struct Client(Connection);

impl Client {
    pub async fn connect(address: &str) -> Result<Self, Error> {
        Ok(Self(Connection::connect_with(address, &protocol::options()).await?))
    }

    /// Hands `value` back once it is stored.
    pub async fn put(&mut self, key: &str, value: Vec<u8>) -> Result<Vec<u8>, Error> {
        let memory = self.0.domain().register(value)?;
        protocol::send(&self.0, &Ask::Put { key: key.into(), len: memory.len() }).await?;
        let Answer::Reserved { place, ticket } = self.answer().await? else { return unexpected() };
        let transfer = Transfer::write(&memory, place.memory).pages(place.scattered());
        transfer.with_immediate_per_page(ticket).over([&self.0]).await?;
        let Answer::Stored = self.answer().await? else { return unexpected() };
        Ok(memory.release().await?)
    }

    pub async fn get(&mut self, key: &str) -> Result<Option<Vec<u8>>, Error> {
        protocol::send(&self.0, &Ask::Get { key: key.into() }).await?;
        let place = match self.answer().await? {
            Answer::Found(place) if place.len <= MAX_VALUE => place,
            Answer::Missing => return Ok(None),
            _ => return unexpected(),
        };
        let memory = self.0.domain().register(vec![0; place.len])?;
        Transfer::read(&memory, place.memory).pages(place.scattered()).over([&self.0]).await?;
        Ok(Some(memory.release().await?))
    }

    async fn answer(&self) -> Result<Answer, Error> {
        match protocol::receive(&self.0).await?.ok_or("the server went away")? {
            Answer::Refused(why) => Err(format!("the server refused: {why:?}").into()),
            answer => Ok(answer),
        }
    }
}

fn unexpected<T>() -> Result<T, Error> {
    Err("the server's answer does not fit the question".into())
}
