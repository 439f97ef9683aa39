//! Runs one transfer over a peer's rails.

use std::collections::HashMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use futures::future::{Either, select};
use rdma_core::{
    Affinity, Error, ErrorKind, Failure, Progress, RemoteMemory, Result, SlicedTransfer, Status,
    Transfer,
};
use tokio::task::coop::cooperative;

use super::connection::{Key, RailConnection};
use super::load::{Candidate, choose};
use super::state::{Charge, Shared};

/// Slices of tiny pages fill no window of bytes, so their number is limited too.
const MAX_SLICES_PER_RAIL: usize = 32;

pub(super) async fn run(shared: &Shared, transfer: Transfer<'_>) -> Result<(), Failure<Progress>> {
    let sliced = transfer.sliced()?;
    let (remotes, (routes, in_flight, next_tag)) = (sliced.remotes().collect(), Default::default());
    let mut running = Running { shared, sliced, remotes, routes, in_flight, next_tag };
    running.finish().await.map_err(|error| Failure::new(error, running.sliced.progress()))
}

struct Running<'a> {
    shared: &'a Shared,
    sliced: SlicedTransfer<'a>,
    remotes: Vec<RemoteMemory>,
    /// What has been found out about each connection that is up.
    routes: Vec<(Arc<RailConnection>, Result<Route>)>,
    in_flight: HashMap<u64, Charge<'a>>,
    next_tag: u64,
}

struct Route {
    /// One for each remote memory.
    keys: Vec<u32>,
    affinity: Affinity,
}

impl Running<'_> {
    async fn finish(&mut self) -> Result<()> {
        let shared = self.shared;
        // A late packet of an earlier transfer must not land on top of this one's data.
        shared.fenced().await?;
        self.move_data().await?;
        shared.fenced().await?;
        while self.sliced.has_notice() {
            let connection = least_loaded(shared)?;
            let sending = async {
                let buffer = connection.connection.buffer().await?;
                self.sliced.send_notice(connection.pair(), buffer).await
            };
            let sent = shared.watch(&connection, sending).await;
            shared.unless_rail_failed(&connection, sent).transpose()?;
        }
        Ok(())
    }

    /// After a failure this posts no more, and waits for what is in flight.
    async fn move_data(&mut self) -> Result<()> {
        let (shared, mut outcome) = (self.shared, Ok(()));
        loop {
            let changed = pin!(shared.changed.notified());
            outcome = outcome.and_then(|()| self.post_slices());
            if self.in_flight.is_empty() && (outcome.is_err() || self.sliced.unposted() == 0) {
                return outcome;
            }
            let slice = poll_fn(|cx| match self.sliced.poll_slice(cx) {
                Poll::Ready(Some(slice)) => Poll::Ready(slice),
                _ => Poll::Pending,
            });
            let (tag, result) = match select(pin!(cooperative(slice)), changed).await {
                Either::Left((slice, _)) => slice,
                Either::Right(_) => continue,
            };
            let charge = self.in_flight.remove(&tag).expect("each slice is charged");
            match result {
                Ok(()) => charge.acknowledge(),
                Err(failure) => {
                    // A slice that the peer refused would break every rail that it was tried on.
                    let was_refused = failure.status() == Some(Status::REMOTE_ACCESS_ERROR);
                    let failed = Err(failure.error().clone());
                    let own_error = shared.unless_rail_failed(&charge.connection, failed.clone());
                    outcome =
                        outcome.and(own_error.or(was_refused.then_some(failed)).unwrap_or(Ok(())));
                }
            }
        }
    }

    fn post_slices(&mut self) -> Result<()> {
        while self.sliced.unposted() > 0 {
            let is_waiting_for_keys = self.update_routes();
            let state = self.shared.state();
            state.check_up()?;
            let candidates = Vec::from_iter(state.up().filter_map(|(connection, load)| {
                let (_, route) = self.routes.iter().find(|it| it.0.id == connection.id)?;
                Some(Candidate {
                    rail: connection.rail,
                    load,
                    affinity: route.as_ref().ok()?.affinity,
                })
            }));
            if candidates.is_empty() {
                let is_settled = !is_waiting_for_keys && state.up().count() == self.routes.len();
                let cause =
                    self.routes.iter().find_map(|it| it.1.as_ref().err()).filter(|_| is_settled);
                return cause.cloned().map_or(Ok(()), Err);
            }
            let (unposted, count) = (self.sliced.unposted(), self.in_flight.len());
            let chosen = choose(&candidates, unposted, count == 0, Instant::now());
            let Some((rail, len)) =
                chosen.filter(|_| count < MAX_SLICES_PER_RAIL * candidates.len())
            else {
                break;
            };
            drop(state);
            self.post(rail, len as usize);
        }
        Ok(())
    }

    fn post(&mut self, rail: usize, len: usize) {
        let Some((connection, route)) = self.routes.iter_mut().find(|it| it.0.rail == rail) else {
            return;
        };
        let Ok(Route { keys, .. }) = route else { return };
        match self.sliced.post(connection.pair(), keys, len, self.next_tag) {
            Ok(len) => {
                _ = self.in_flight.insert(self.next_tag, self.shared.charge(connection, len))
            }
            // This rail's device cannot reach the memory, but another's may.
            Err(error) => *route = Err(error),
        }
        self.next_tag += 1;
    }

    /// Follows the rails as they come and go. Returns whether one of them is waiting for a key.
    fn update_routes(&mut self) -> bool {
        let (up, mut is_waiting) = (self.shared.connections_up(), false);
        self.routes.retain(|(known, _)| up.iter().any(|it| Arc::ptr_eq(it, known)));
        for connection in up {
            if self.routes.iter().any(|(known, _)| Arc::ptr_eq(known, &connection)) {
                continue;
            }
            match keys_on(&connection, &self.remotes) {
                Ok(None) => is_waiting = true,
                Ok(Some(keys)) => {
                    let affinity = self.sliced.affinity(connection.connection.device());
                    self.routes.push((connection, Ok(Route { keys, affinity })));
                }
                Err(error) => self.routes.push((connection, Err(error))),
            }
        }
        is_waiting
    }
}

/// The key of each memory on a connection, or `None` while the peer is being asked for some.
pub(super) fn keys_on(
    connection: &RailConnection,
    remotes: &[RemoteMemory],
) -> Result<Option<Vec<u32>>> {
    let mut keys = Vec::new();
    for remote in remotes {
        match connection.key(remote) {
            Key::Known(key) => keys.push(key),
            Key::Pending => {}
            Key::Missing => {
                let message = "the remote memory has no key for a rail that is up: its grant has \
                               ended, it is not exposed on that rail's device, or it is from \
                               another peer or from before a restart";
                return Err(Error::new(ErrorKind::RemoteAccess, message));
            }
        }
    }
    Ok((keys.len() == remotes.len()).then_some(keys))
}

/// The connection on which a short message will arrive soonest.
pub(super) fn least_loaded(shared: &Shared) -> Result<Arc<RailConnection>> {
    let state = shared.state();
    state.check_up()?;
    let affinity = Affinity::Near;
    let candidates =
        Vec::from_iter(state.up().map(|(it, load)| Candidate { rail: it.rail, load, affinity }));
    let (rail, _) = choose(&candidates, 1, true, Instant::now()).expect("a rail is up");
    Ok(state.rails[rail].connection.clone().expect("a rail that is up has a connection"))
}
