//! One node of the cache. It never copies a value: pages arrive in its arena and leave from there.

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use rdma_async::{
    Access, Connection, Listener, LocalMemory, Mapping, ReadOnly, Storage, WriteCounter,
};
use tokio::sync::Mutex;

use crate::Error;
use crate::arena::Index;
use crate::client::Session;
use crate::protocol::{self, Answer, Ask, PAGE};

/// How long a client may keep a grant.
const GRANT_TIME: Duration = Duration::from_secs(30);

struct Node {
    arena: LocalMemory<Mapping>,
    index: Index,
    weights: LocalMemory<ReadOnly<Arc<[u8]>>>,
    /// The node that gets a copy of each value, and is asked for those that were evicted here.
    next: Option<Mutex<Session>>,
}

pub async fn serve(
    listener: Listener,
    pages: usize,
    next: Option<SocketAddr>,
    weights: Arc<[u8]>,
) -> Result<(), Error> {
    // The first client shows which device, and so which domain, the memory belongs in.
    let mut connection = listener.accept().await?;
    let node = Arc::new(Node {
        arena: connection.domain().register(Mapping::new(pages * PAGE)?)?,
        index: Index::new(pages),
        weights: connection.domain().register(ReadOnly(weights))?,
        next: match next {
            Some(address) => Some(Session::connect(&address.to_string()).await?.into()),
            None => None,
        },
    });
    loop {
        let (node, peer) = (node.clone(), connection.peer_addr());
        tokio::spawn(async move {
            if let Err(error) = node.attend(connection).await {
                eprintln!("{peer}: {}", error.to_string().escape_debug());
            }
        });
        connection = listener.accept().await?;
    }
}

/// A client's connection, and the notices that end its transfers.
struct Peer(Connection, WriteCounter);

impl Peer {
    /// Opens `range` to this client alone, until its notice says that it has finished.
    async fn lend(
        &self,
        memory: &LocalMemory<impl Storage>,
        range: Range<usize>,
        access: Access,
    ) -> Result<(), Error> {
        let grant = memory.grant(range, access, &self.0).await?;
        protocol::send(&self.0, &Answer::Granted(grant.remote())).await?;
        tokio::time::timeout(GRANT_TIME, self.1.notice()).await??;
        Ok(grant.revoke().await?)
    }
}

impl Node {
    async fn attend(&self, mut connection: Connection) -> Result<(), Error> {
        let notices = WriteCounter::new();
        connection.count_writes(&notices)?;
        let peer = Peer(connection, notices);
        while let Some(ask) = protocol::receive(&peer.0).await? {
            let answer = match ask {
                Ask::Put { key, len } => self.put(&peer, &key, len).await?,
                Ask::Get { key } => self.get(&peer, &key).await?,
                Ask::Weights => {
                    peer.lend(&self.weights, 0..self.weights.len(), Access::READ).await?;
                    Answer::Done
                }
            };
            protocol::send(&peer.0, &answer).await?;
        }
        Ok(())
    }

    async fn put(&self, peer: &Peer, key: &str, len: usize) -> Result<Answer, Error> {
        let Some(slot) = (1..=PAGE).contains(&len).then(|| self.index.reserve()).flatten() else {
            return Ok(Answer::Refused(format!("there is no room for a value of {len} bytes")));
        };
        // A client that wrote nothing must not get to read the value that was evicted.
        self.arena.with_bytes_mut(slot.range(len), |page| page.fill(0))?;
        peer.lend(&self.arena, slot.range(len), Access::WRITE).await?;
        // Clients can read the page while it is being forwarded.
        self.index.publish(key, &slot, len);
        if let Some(next) = &self.next {
            next.lock().await.put(key, &self.arena, slot.range(len)).await?;
        }
        Ok(Answer::Done)
    }

    async fn get(&self, peer: &Peer, key: &str) -> Result<Answer, Error> {
        let mut found = self.index.find(key);
        if let (None, Some(next)) = (&found, &self.next) {
            let slot = self.index.reserve().ok_or("every page is in use")?;
            let len = next.lock().await.get(key, &self.arena, slot.offset).await?;
            found = len.inspect(|&len| self.index.publish(key, &slot, len)).map(|len| (slot, len));
        }
        let Some((slot, len)) = found else { return Ok(Answer::Missing) };
        peer.lend(&self.arena, slot.range(len), Access::READ).await?;
        Ok(Answer::Done)
    }
}
