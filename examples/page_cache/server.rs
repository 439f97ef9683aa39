//! Hands out pages, and publishes a value once all of its pages have landed.
//!
//! A published value is never replaced or evicted, since a client may be reading it at any time.

use std::collections::HashMap;
use std::sync::Arc;

use rdma_async::{Access, Connection, ExposedMemory, HugePages, Listener, Mapping, WriteCounter};
use tokio::sync::Mutex;

use crate::Error;
use crate::protocol::{self, Answer, Ask, MAX_VALUE, PAGE, Place};

const PAGES: u16 = 1024;

struct Cache {
    memory: ExposedMemory<Mapping>,
    free: Mutex<Vec<u16>>,
    values: Mutex<HashMap<String, Place>>,
}

pub async fn serve(listener: Listener) -> Result<(), Error> {
    // The first client shows which device, and so which domain, the pages belong in.
    let mut connection = listener.accept().await?;
    let pages = Mapping::with_huge_pages(usize::from(PAGES) * PAGE, HugePages::Transparent)?;
    let memory = connection.domain().expose(pages, Access::READ | Access::WRITE)?;
    let (free, values) = (Mutex::new((0..PAGES).collect()), Mutex::default());
    let cache = Arc::new(Cache { memory, free, values });
    loop {
        let (cache, peer) = (cache.clone(), connection.peer_addr());
        tokio::spawn(async move {
            if let Err(error) = cache.attend(connection).await {
                eprintln!("{peer}: {}", error.to_string().escape_debug());
            }
        });
        connection = listener.accept().await?;
    }
}

impl Cache {
    async fn attend(&self, mut connection: Connection) -> Result<(), Error> {
        let (counter, mut ticket) = (WriteCounter::new(), 0u32);
        connection.count_writes(&counter)?;
        while let Some(ask) = protocol::receive(&connection).await? {
            let answer = match ask {
                Ask::Get { key } => self
                    .values
                    .lock()
                    .await
                    .get(&key)
                    .cloned()
                    .map_or(Answer::Missing, Answer::Found),
                Ask::Put { key, len } => {
                    ticket = ticket.wrapping_add(1);
                    self.put(&connection, &counter, ticket, key, len).await?
                }
            };
            protocol::send(&connection, &answer).await?;
        }
        Ok(())
    }

    async fn put(
        &self,
        connection: &Connection,
        counter: &WriteCounter,
        ticket: u32,
        key: String,
        len: usize,
    ) -> Result<Answer, Error> {
        let Some(place) = self.reserve(len).await else {
            return Ok(Answer::Refused(format!("there is no room for a value of {len} bytes")));
        };
        let landed = async {
            protocol::send(connection, &Answer::Reserved { place: place.clone(), ticket }).await?;
            Ok::<_, Error>(counter.wait(ticket, place.pages.len() as u64).await?)
        };
        let (landed, mut values) = (landed.await, self.values.lock().await);
        if landed.is_ok() && !values.contains_key(&key) {
            values.insert(key, place);
            return Ok(Answer::Stored);
        }
        // Nothing more lands in these pages: the writer has finished, or its connection has.
        self.free.lock().await.extend(place.pages);
        landed.map(|()| Answer::Refused("the key is taken".into()))
    }

    async fn reserve(&self, len: usize) -> Option<Place> {
        let mut free = self.free.lock().await;
        let kept = free.len().checked_sub(len.div_ceil(PAGE))?;
        (1..=MAX_VALUE).contains(&len).then(|| Place {
            memory: self.memory.remote(),
            len,
            pages: free.drain(kept..).rev().collect(),
        })
    }
}
