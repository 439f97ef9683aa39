//! A peer's access to one range, on each of its rails.

use std::collections::HashMap;
use std::fmt;
use std::ops::RangeBounds;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures::future::join_all;
use rdma_core::{Access, Grant, LocalMemory, RemoteMemory, Result, Storage};

use super::connection::RailConnection;
use super::random;
use super::state::Shared;

/// For each of a peer's grants by its id, the grant on each rail with the id of its connection.
#[derive(Default)]
pub(super) struct Grants(Mutex<HashMap<u64, Vec<OnRail>>>);

struct OnRail {
    rail: usize,
    connection: u64,
    grant: Grant,
}

impl Grants {
    fn lock(&self) -> MutexGuard<'_, HashMap<u64, Vec<OnRail>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A [`Grant`] on every rail of one [`Peer`](super::Peer), including those that connect later. The
/// access ends when this is dropped or [revoked](Self::revoke).
#[must_use = "dropping a grant ends the access"]
pub struct PeerGrant {
    shared: Arc<Shared>,
    id: u64,
    remote: RemoteMemory,
}

impl PeerGrant {
    pub(super) async fn new<T: Storage>(
        shared: &Arc<Shared>,
        memory: &LocalMemory<T>,
        range: impl RangeBounds<usize>,
        access: Access,
    ) -> Result<Self> {
        let (id, range) = (random()?, (range.start_bound().cloned(), range.end_bound().cloned()));
        let (first, grant) = loop {
            shared.connected().await?;
            let Some(first) = shared.connections_up().into_iter().next() else { continue };
            memory.register_in(first.connection.domain())?;
            let _watched = shared.charge(&first, 0);
            let granted = memory.grant(range, access, &first.connection).await;
            if let Some(granted) = shared.unless_rail_failed(&first, granted) {
                break (first, granted?);
            }
        };
        let region = grant.remote();
        shared
            .grants
            .lock()
            .insert(id, vec![OnRail { rail: first.rail, connection: first.id, grant }]);
        let mut this = Self { shared: shared.clone(), id, remote: region.into() };
        let key = async |it: Arc<RailConnection>| Some((it.id, key_for(shared, id, &it).await?));
        let keys = join_all(shared.connections_up().into_iter().map(key)).await;
        this.remote = RemoteMemory::new(region, Some(id), keys.into_iter().flatten());
        Ok(this)
    }

    /// What the peer needs to access the range.
    pub fn remote(&self) -> &RemoteMemory {
        &self.remote
    }

    /// Ends the access on every rail, as [`Grant::revoke`] does on one.
    ///
    /// # Errors
    ///
    /// Fails only if a device will not end the access. The memory is then leaked.
    ///
    /// # Cancel safety
    ///
    /// The access still ends, at the latest when the memory has [settled](LocalMemory::settled).
    pub async fn revoke(self) -> Result<()> {
        let (shared, up) = (&self.shared, self.shared.connections_up());
        let on_rails = shared.grants.lock().remove(&self.id).unwrap_or_default();
        let revoke = async |OnRail { connection, grant, .. }| {
            let _watched = up.iter().find(|it| it.id == connection).map(|it| shared.charge(it, 0));
            grant.revoke().await
        };
        join_all(on_rails.into_iter().map(revoke)).await.into_iter().collect()
    }
}

/// The key of the grant `id` on a connection, which is made if need be. There is none if the grant
/// has ended, or the connection's device cannot reach the memory.
pub(super) async fn key_for(shared: &Shared, id: u64, on: &Arc<RailConnection>) -> Option<u32> {
    let known =
        |all: &[OnRail]| Some(all.iter().find(|it| it.connection == on.id)?.grant.remote().key());
    let sharing = {
        let grants = shared.grants.lock();
        let on_rails = grants.get(&id)?;
        if let Some(key) = known(on_rails) {
            return Some(key);
        }
        on_rails.first()?.grant.share(&on.connection)
    };
    let _watched = shared.charge(on, 0);
    let grant = sharing.await.ok()?;
    let mut grants = shared.grants.lock();
    let on_rails = grants.get_mut(&id)?;
    // A connection that has ended must not displace the rail's next one.
    on.pair().error().is_none().then_some(())?;
    let key = grant.remote().key();
    let replaced = Vec::from_iter(on_rails.extract_if(.., |it| it.rail == on.rail));
    on_rails.push(OnRail { rail: on.rail, connection: on.id, grant });
    drop((grants, replaced));
    Some(key)
}

impl Drop for PeerGrant {
    fn drop(&mut self) {
        let _on_rails = self.shared.grants.lock().remove(&self.id);
    }
}

impl fmt::Debug for PeerGrant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PeerGrant").field("len", &self.remote.len()).finish_non_exhaustive()
    }
}
