//! The task that gives up silent rails, and ends a peer that has closed or has had none for too long.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::select;
use rdma_core::{Error, ErrorKind};

use super::connection::Task;
use super::load::Verdict;
use super::state::{Shared, State, closed_by_peer};
use crate::task::shutdown_error;
use crate::time::{sleep, timeout};

/// How long work in flight may still finish after the peer has said goodbye.
const LAST_ANSWERS: Duration = Duration::from_millis(250);

/// Ends the peer when it is dropped, which before that happens only if the runtime shuts down.
pub(super) struct Monitor(pub Arc<Shared>);

impl Monitor {
    pub async fn run(self) {
        let (rails, peer) = (pin!(self.watch_rails()), pin!(self.watch_peer()));
        let _ = self.0.unless_ended(select(select(rails, peer), pin!(self.await_goodbye()))).await;
    }

    async fn await_goodbye(&self) {
        let shared = &*self.0;
        shared.until(&shared.changed, |state| state.has_heard_goodbye.then_some(())).await;
        // The goodbye may have overtaken the last acknowledgements, which come on other rails.
        let start = Instant::now();
        while start.elapsed() < LAST_ANSWERS && shared.state().up().any(|(_, load)| load.is_busy())
        {
            sleep(Duration::from_millis(1)).await;
        }
        shared.end(closed_by_peer());
    }

    async fn watch_rails(&self) {
        loop {
            self.0.became_busy.notified().await;
            sleep(self.0.options.rail_timeout / 8).await;
            while self.judge_rails() {
                sleep(self.0.options.rail_timeout / 8).await;
            }
        }
    }

    /// Returns whether any rail has work in flight.
    fn judge_rails(&self) -> bool {
        let (shared, now, mut verdicts) = (&*self.0, Instant::now(), Vec::new());
        let mut state = shared.state();
        for connection in Vec::from_iter(state.up().map(|(connection, _)| connection.clone())) {
            let others = state.up().filter(|(other, _)| other.id != connection.id);
            // The last rail is kept, because nothing else could carry its work.
            let Some(answered) = others.map(|(_, load)| load.answered_at()).max() else { continue };
            let load = &mut state.rails[connection.rail].load;
            verdicts.push((load.judge(shared.options.rail_timeout, answered, now), connection));
        }
        state.is_monitored = state.rails.iter().any(|rail| rail.load.is_busy());
        let is_monitored = state.is_monitored;
        drop(state);
        // The suspect is probed too, since its work may have finished without anybody looking.
        if verdicts.iter().any(|(verdict, _)| *verdict == Verdict::ProbeAll) {
            verdicts.iter().for_each(|(_, connection)| connection.queue(Task::Probe));
        }
        // One at a time, so that rails which fail together leave a last one.
        if let Some((_, connection)) = verdicts.iter().find(|it| it.0 == Verdict::GiveUp) {
            let message = "it made no progress within the `rail_timeout`, while another rail did";
            shared.fail(connection, Error::new(ErrorKind::TimedOut, message));
        }
        is_monitored
    }

    async fn watch_peer(&self) {
        let (shared, limit) = (&*self.0, self.0.options.rejoin_timeout);
        while shared.connected().await.is_ok() {
            let outage =
                shared.until(&shared.changed, |state: &mut State| state.check_up().err()).await;
            if timeout(limit, shared.connected()).await.is_none() {
                let causes = shared.state().check_up().err().unwrap_or(outage);
                let message = format!("the `rejoin_timeout` of {limit:?} has passed, and {causes}");
                shared.end(Error::new(ErrorKind::PeerLost, message));
            }
        }
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.0.end(shutdown_error());
    }
}
