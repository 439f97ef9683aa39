//! What a server does on one connection.

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use rdma_async::{Connection, ErrorKind, Result};
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};
use tower_service::Service;

use super::handler::{BoxError, Handling, RequestBody, Responder};
use crate::body::Body;
use crate::limits::CallLimits;
use crate::log;
use crate::metrics::Metrics;
use crate::protocol::{Frame, Payload, Side, violation};
use crate::request::Request;
use crate::session::{Answer, Command, Greeted, Incoming, Role, Session, Totals};
use crate::time::after;

/// What a server's connections share.
pub(super) struct Server {
    pub limits: CallLimits,
    pub totals: Arc<Totals>,
    pub handlers: Arc<Semaphore>,
    pub draining: CancellationToken,
    pub metrics: Metrics,
}

struct ServerRole<S, B> {
    service: S,
    handlers: Arc<Semaphore>,
    /// This is `None` once the client has been told to drain.
    draining: Option<Pin<Box<WaitForCancellationFutureOwned>>>,
    body: PhantomData<fn(B)>,
}

/// A call's task. If the connection ends before the call is answered, this aborts it.
struct Handler(Option<JoinHandle<()>>);

impl Handler {
    fn abort(&self) {
        self.0.iter().for_each(JoinHandle::abort);
    }
}

impl Drop for Handler {
    fn drop(&mut self) {
        self.abort();
    }
}

/// Serves one client until its connection ends.
pub(super) async fn serve_client<S, B>(
    connection: Arc<Connection>,
    service: S,
    server: Arc<Server>,
) -> Result<()>
where
    S: Service<Request<B>, Response: Into<Body>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + 'static,
    B: RequestBody,
{
    let Server { limits, totals, handlers, draining, metrics } = &*server;
    let peer = connection.peer_addr();
    let serving = async {
        let greeted = Box::pin(Greeted::new(connection, Side::Server, limits)).await?;
        let mut role = ServerRole {
            service,
            handlers: handlers.clone(),
            // A child has a lock of its own, which the connections then do not contend for.
            draining: Some(Box::pin(draining.child_token().cancelled_owned())),
            body: PhantomData,
        };
        let mut session =
            Session::new(&greeted, limits.stall_timeout, Some(totals.clone()), metrics);
        session.run(greeted, &mut role).await
    };
    match serving.await {
        Err(error) if error.kind() != ErrorKind::Disconnected => {
            log::warn!(%peer, %error, "client dropped");
            Err(error)
        }
        _ => {
            log::debug!(%peer, "client left");
            Ok(())
        }
    }
}

impl<S, B> Role for ServerRole<S, B>
where
    S: Service<Request<B>, Response: Into<Body>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + 'static,
    B: RequestBody,
{
    const SIDE: Side = Side::Server;
    type Call = Handler;

    fn on_frame(&mut self, session: &mut Session<Handler>, frame: Frame<&[u8]>) -> Result<()> {
        let Session { shared, calls, .. } = session;
        match frame {
            Frame::Call { id, method, timeout, body } => calls.open(id, body.is_remote(), || {
                let (peer, len) = (shared.peer_addr, body.body_len());
                let span = log::span!("handle", %peer, method, len);
                let (body, deadline) = (Incoming::new(shared, id, body), timeout.map(after));
                let request = Request { method, body, deadline, peer_addr: Some(peer) };
                let responder = Responder::new(shared.clone(), id, span);
                let task =
                    Handling::new(self.service.clone(), request, self.handlers.clone(), responder);
                Handler(Some(tokio::spawn(task)))
            }),
            Frame::Cancel { id } => {
                // The call may have been answered while the cancellation was on its way.
                calls.unanswered(id).inspect(|handler| handler.abort());
                Ok(())
            }
            _ => Err(violation("sent a frame that only a server may send")),
        }
    }

    fn on_command(&mut self, session: &mut Session<Handler>, command: Command) -> Result<()> {
        let Command::Answer(id, answer) = command else { return Ok(()) };
        session.calls.answer(id, matches!(answer, Answer::Remote(_)))?.0 = None;
        let frame = match answer {
            Answer::Inline(bytes) => Frame::Reply { id, body: Payload::Inline(bytes) },
            Answer::Remote(offer) => {
                Frame::Reply { id, body: session.offer(id, offer, Self::SIDE) }
            }
            Answer::Status(status) => {
                let text = status.message();
                let text = &text[..text.floor_char_boundary(session.shared.max_inline())];
                let text = Bytes::copy_from_slice(text.as_bytes());
                Frame::Status { id, code: status.code().get(), text }
            }
        };
        session.send(frame);
        Ok(())
    }

    /// Only the client knows that no call is on its way, so it is the one to close the connection.
    fn poll(&mut self, session: &mut Session<Handler>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if self.draining.take_if(|draining| draining.as_mut().poll(cx).is_ready()).is_some() {
            session.send(Frame::Drain);
        }
        Poll::Pending
    }
}
