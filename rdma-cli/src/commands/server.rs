//! The server loop of `ping` and `bench`, which serves one run or stays up for many.

use std::fmt::Display;
use std::net::SocketAddr;
use std::time::Duration;

use rdma_async::{
    ConnectRequest, Connection, ConnectionOptions, Device, ErrorKind, Peer, RecvHalf,
};
use serde::Serialize;
use tokio::task::JoinSet;

use super::listening::{Incoming, Listening};
use super::rails;
use crate::Outcome;
use crate::failure::{Result, explain};
use crate::interrupt::Interrupt;
use crate::output::{Format, print_status};

/// The most connections at once, including those that are being set up.
pub const MAX_CONNECTIONS: usize = 256;
/// How long a server that is interrupted waits for a client to acknowledge the end.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// The work on one connection.
pub trait Session: Send + 'static {
    type Report: Display + Serialize + Send;

    /// The options with which to accept the connection.
    fn options(&self, options: ConnectionOptions) -> ConnectionOptions;

    /// The run to which the connection belongs.
    fn run(&self) -> Run {
        Run { id: 0, connections: 1 }
    }

    /// Serves the client until it disconnects, or until the future is dropped.
    fn serve(&mut self, receiver: RecvHalf) -> impl Future<Output = Outcome> + Send;

    /// The same for a client that has several rails.
    fn serve_rails(&mut self, _: &Peer) -> impl Future<Output = Outcome> + Send {
        async { Err("this command does not take several addresses".into()) }
    }

    fn report(self, client: SocketAddr, device: &Device) -> Self::Report;
}

/// All that one invocation of a client does, over however many connections.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Run {
    pub id: u32,
    pub connections: u32,
}

pub struct Server {
    pub options: ConnectionOptions,
    pub keep_listening: bool,
    pub format: Format,
    pub interrupt: Interrupt,
}

impl Server {
    /// `admit` reads a request's private data, and returns its session or the reason to refuse it.
    pub async fn run<S: Session>(
        &self,
        listener: Listening,
        admit: impl Fn(&[u8]) -> std::result::Result<S, String>,
    ) -> Outcome {
        let mut listener = Some(listener);
        let (mut handshakes, mut sessions) = (JoinSet::new(), JoinSet::new());
        // A server for one run takes the first that connects, and counts its connections here.
        let (mut only_run, mut connections) = (None, 0);
        loop {
            let is_listening = listener.is_some();
            let next_request =
                async { self.interrupt.unless_arrived(listener.as_mut()?.next()).await };
            tokio::select! {
                request = next_request, if is_listening => {
                    let Some(request) = request.transpose()? else {
                        listener = None;
                        handshakes.shutdown().await;
                        continue;
                    };
                    let is_full = handshakes.len() + sessions.len() >= MAX_CONNECTIONS;
                    match (admit(request.greeting()), request) {
                        (Ok(session), request) if is_full || only_run.is_some_and(|run| run != session.run()) => {
                            request.refuse("the server is busy with other clients");
                        }
                        (Ok(session), Incoming::Request(request)) => {
                            handshakes.spawn(accept(*request, session, self.options.clone()));
                        }
                        (Ok(session), Incoming::Peer(peer, _)) => {
                            if !self.keep_listening {
                                listener = None;
                                handshakes.shutdown().await;
                            }
                            sessions.spawn(serve_rails(session, peer, self.interrupt.clone()));
                        }
                        (Err(reason), request) => request.refuse(&reason),
                    }
                }
                Some(handshake) = handshakes.join_next() => match handshake? {
                    (_, session, Ok(connection)) => {
                        if !self.keep_listening {
                            let run = *only_run.get_or_insert(session.run());
                            if run != session.run() {
                                continue;
                            }
                            connections += 1;
                            if connections == run.connections {
                                listener = None;
                                handshakes.shutdown().await;
                            }
                        }
                        sessions.spawn(serve(session, connection, self.interrupt.clone()));
                    }
                    (client, _, Err(error)) if self.keep_listening || is_clients_fault(&error) => {
                        print_status(format_args!("cannot accept {client}: {}", explain(error)));
                    }
                    (.., Err(error)) => return Err(error.into()),
                },
                Some(ended) = sessions.join_next() => {
                    match ended? {
                        (_, Ok(report)) => self.format.print(&report)?,
                        (client, Err(error)) if self.keep_listening => {
                            print_status(format_args!("serving {client} failed: {}", explain(error)));
                        }
                        (_, Err(error)) => return Err(error),
                    }
                    if sessions.is_empty() && !self.keep_listening {
                        return Ok(());
                    }
                }
                else => return Ok(()),
            }
        }
    }
}

fn is_clients_fault(error: &rdma_async::Error) -> bool {
    use ErrorKind::{Disconnected, PeerLost, Rejected, TimedOut, Unreachable};
    matches!(error.kind(), Disconnected | PeerLost | Rejected | TimedOut | Unreachable)
}

async fn accept<S: Session>(
    request: ConnectRequest,
    session: S,
    options: ConnectionOptions,
) -> (SocketAddr, S, rdma_async::Result<Connection>) {
    let (client, options) = (request.peer_addr(), session.options(options));
    (client, session, request.accept(&options).await)
}

async fn serve<S: Session>(
    mut session: S,
    connection: Connection,
    interrupt: Interrupt,
) -> (SocketAddr, Result<S::Report>) {
    let (_, receiver) = connection.into_split();
    let connection = receiver.connection().clone();
    let outcome = interrupt.unless_arrived(session.serve(receiver)).await;
    if outcome.is_none() {
        _ = tokio::time::timeout(CLOSE_TIMEOUT, connection.close()).await;
    }
    let client = connection.peer_addr();
    (client, outcome.unwrap_or(Ok(())).map(|()| session.report(client, connection.device())))
}

async fn serve_rails<S: Session>(
    mut session: S,
    peer: Peer,
    interrupt: Interrupt,
) -> (SocketAddr, Result<S::Report>) {
    let outcome = interrupt.unless_arrived(session.serve_rails(&peer)).await.unwrap_or(Ok(()));
    let (client, reason) =
        (rails::address_of(&peer), outcome.as_ref().err().map(ToString::to_string));
    rails::close_with_reason(&peer, reason.as_deref().unwrap_or("it has stopped")).await;
    (client, outcome.map(|()| session.report(client, peer.domain().device())))
}
