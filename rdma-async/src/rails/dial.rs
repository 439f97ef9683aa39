//! The client's tasks, each of which keeps one rail connected.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rdma_core::{Error, ErrorKind, Result};
use zerocopy::IntoBytes;

use super::connection::{Established, serve};
use super::state::Shared;
use super::wire::{Hello, MAGIC, Refusal, Secret, Welcome};
use super::{MAX_RAILS, random};
use crate::connection::{Connection, ConnectionOptions};
use crate::time::sleep;

const FIRST_BACK_OFF: Duration = Duration::from_millis(20);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(1);
/// A handshake backs off by itself, so a long one would be slow to notice that its link is back.
const REDIAL_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Dialler {
    shared: Arc<Shared>,
    secret: Secret,
    /// The id of the listener that accepted the first rail.
    listener: OnceLock<u64>,
}

impl Dialler {
    /// Starts a rail to each list of addresses, and waits until one is up or all have failed.
    pub async fn connect(shared: &Arc<Shared>, rails: Vec<Vec<SocketAddr>>) -> Result<()> {
        let secret = zerocopy::transmute!([random()?, random()?]);
        let this = Arc::new(Self { shared: shared.clone(), secret, listener: OnceLock::new() });
        // All rails are listed before any starts, so that one failure is not taken for all.
        shared.state().rail(rails.len() - 1);
        for (index, addresses) in rails.iter().enumerate() {
            this.start(index, addresses.clone(), shared.options.for_address(Some(index)));
        }
        let settled = shared.until(&shared.changed, |state| {
            let mut errors = state.rails.iter().map(|rail| rail.status.last_error.as_ref());
            let first = errors.clone().next()?;
            match state.check_up() {
                // A quick server may already have sent its messages and closed.
                _ if state.has_been_up => Some(Ok(state.advertised.clone())),
                Err(all) if errors.all(|error| error.is_some()) => {
                    Some(Err(Error::new(first?.kind(), all.to_string())))
                }
                _ => state.end.clone().map(Err),
            }
        });
        let advertised = settled.await?;
        if shared.options.discovers {
            // To a host elsewhere, a loopback address would mean this one.
            let is_local = rails.concat().iter().any(|address| address.ip().is_loopback());
            let new = advertised.into_iter().filter(|it| is_local || !it.ip().is_loopback());
            let new = new.filter(|address| !rails.concat().contains(address));
            for (index, address) in (rails.len()..MAX_RAILS).zip(new) {
                this.start(index, vec![address], shared.options.for_address(None));
            }
        }
        Ok(())
    }

    fn start(
        self: &Arc<Self>,
        rail: usize,
        addresses: Vec<SocketAddr>,
        options: &ConnectionOptions,
    ) {
        self.shared.state().rail(rail).status.peer_addr = addresses.first().copied();
        tokio::spawn(self.clone().keep_connected(rail, addresses, options.clone()));
    }

    async fn keep_connected(
        self: Arc<Self>,
        rail: usize,
        addresses: Vec<SocketAddr>,
        mut options: ConnectionOptions,
    ) {
        let (shared, mut back_off) = (&*self.shared, FIRST_BACK_OFF);
        while let Ok(attempt) = shared.unless_ended(self.dial(rail, &addresses, &options)).await {
            let start = Instant::now();
            match attempt {
                Ok(established) => serve(shared, established).await,
                Err(error) => {
                    shared.state().rail(rail).status.last_error = Some(error);
                    shared.notify();
                }
            }
            if start.elapsed() > LONGEST_BACK_OFF {
                back_off = FIRST_BACK_OFF;
            }
            let _ = shared.unless_ended(sleep(back_off)).await;
            back_off = LONGEST_BACK_OFF.min(2 * back_off);
            options.connect_timeout = options.connect_timeout.min(REDIAL_TIMEOUT);
        }
    }

    async fn dial(
        &self,
        rail: usize,
        addresses: &[SocketAddr],
        options: &ConnectionOptions,
    ) -> Result<Established> {
        let (id, listener) = (random()?, self.listener.get().copied().unwrap_or(0).into());
        let hello = Hello {
            magic: MAGIC,
            rail: rail as u8,
            secret: self.secret,
            connection: id.into(),
            listener,
        };
        let options = options.clone().private_data(hello.as_bytes());
        let (start, mut back_off) = (Instant::now(), FIRST_BACK_OFF);
        let connection = loop {
            match Connection::connect_with(addresses, &options).await {
                Ok(connection) => break connection,
                Err(error)
                    if refusal(&error) == Some(Refusal::Busy)
                        && start.elapsed() < options.connect_timeout =>
                {
                    sleep(back_off).await;
                    back_off = LONGEST_BACK_OFF.min(2 * back_off);
                }
                Err(error) => return Err(self.explain(rail, error)),
            }
        };
        let listener = Welcome::parse(connection.private_data()).ok_or_else(|| {
            Error::new(ErrorKind::Protocol, "the server there is not a `PeerListener`")
        })?;
        if *self.listener.get_or_init(|| listener) != listener {
            return Err(other_listener());
        }
        let ready_timeout = options.connect_timeout;
        Ok(Established { rail, id, connection, addresses: Vec::new(), ready_timeout })
    }

    /// Puts a refusal into words, and ends the peer if the server no longer knows it.
    fn explain(&self, rail: usize, error: Error) -> Error {
        let state = self.shared.state();
        let was_this_server =
            state.rails[rail].status.local_addr.is_some() && state.check_up().is_err();
        drop(state);
        let rejected = |message| Error::new(ErrorKind::Rejected, message);
        let end = match refusal(&error) {
            None => return error,
            Some(Refusal::NotUnderstood) => {
                return rejected("the server has another version of rails");
            }
            Some(Refusal::Busy) => return rejected("the server's `backlog` of peers stayed full"),
            Some(Refusal::NotAccepting) => return rejected("the server takes no more peers now"),
            Some(Refusal::OtherListener) if !was_this_server => return other_listener(),
            Some(Refusal::OtherListener) => {
                Error::new(ErrorKind::PeerLost, "the server has restarted")
            }
            Some(Refusal::UnknownPeer) => {
                Error::new(ErrorKind::PeerLost, "the server has dropped this peer")
            }
        };
        self.shared.end(end.clone());
        end
    }
}

fn refusal(error: &Error) -> Option<Refusal> {
    error.rejection_data().and_then(Refusal::parse)
}

fn other_listener() -> Error {
    Error::new(ErrorKind::Rejected, "this address leads to another server than the other rails do")
}
