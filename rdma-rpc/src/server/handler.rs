//! The task of one call: it waits at the limits, runs the service, and always answers.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures::future::BoxFuture;
use pin_project_lite::pin_project;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, Sleep};
use tower_service::Service;

use crate::body::Body;
use crate::error::Error;
use crate::log::{self, contain_panic};
use crate::metrics::Outcome;
use crate::protocol::CallId;
use crate::request::Request;
use crate::session::{Answer, Charge, Command, Incoming, Offer, Shared};
use crate::status::{Code, Status};
use crate::time::poll_deadline;

pub(super) type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The body of a [`Request`] that a server's service can take. That is `Bytes`, which has arrived
/// whole before the service is called, or an [`Incoming`], which the service reads itself.
pub trait RequestBody: sealed::Sealed {}

impl RequestBody for Bytes {}
impl RequestBody for Incoming {}

mod sealed {
    use super::{Bytes, Incoming};

    pub trait Sealed: Send + 'static {
        /// Whether the service can have `body` as it is, without its being read first.
        fn is_ready(body: &Incoming) -> bool;

        /// The body must be ready.
        fn new(body: Incoming) -> Self;
    }

    impl Sealed for Bytes {
        fn is_ready(body: &Incoming) -> bool {
            body.has_arrived()
        }

        fn new(body: Incoming) -> Self {
            body.into_arrived()
        }
    }

    impl Sealed for Incoming {
        fn is_ready(_: &Incoming) -> bool {
            true
        }

        fn new(body: Incoming) -> Self {
            body
        }
    }
}

/// The duty to answer a call. If the task is aborted, dropping this answers that it was cancelled.
pub(super) struct Responder {
    shared: Arc<Shared>,
    id: CallId,
    span: log::Span,
    answer: Option<(Answer, Outcome)>,
}

impl Responder {
    pub fn new(shared: Arc<Shared>, id: CallId, span: log::Span) -> Self {
        shared.metrics.on_call();
        Self { shared, id, span, answer: None }
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        let cancelled = || (Answer::Status(Status::new(Code::CANCELLED, "")), Outcome::Cancelled);
        let (answer, outcome) = self.answer.take().unwrap_or_else(cancelled);
        self.shared.metrics.on_outcome(outcome);
        self.shared.push(Command::Answer(self.id, answer));
        self.span.in_scope(|| log::debug!(?outcome, "call ended"));
    }
}

pin_project! {
    /// The future of a call's task. It is written by hand, and the steps that few calls need are
    /// boxed, because an `async fn` would be much larger, and spawning copies it often.
    pub(super) struct Handling<S, B> where S: Service<Request<B>> {
        #[pin]
        step: Step<S, B, S::Future>,
        deadline: Option<Instant>,
        #[pin]
        timer: Option<Sleep>,
        // This is dropped last, so that a cancellation is answered once the handler is gone.
        responder: Responder,
    }
}

pin_project! {
    #[project = StepProjection]
    #[project_replace = OwnedStep]
    enum Step<S, B, F> {
        New { service: S, request: Request<Incoming>, handlers: Arc<Semaphore> },
        // The call waits at a limit, or for its body.
        Admitting { admission: BoxFuture<'static, Result<(S, Request<B>, Admission), Status>> },
        Admitted { service: S, request: Request<B>, admission: Admission },
        Running { #[pin] reply: F, admission: Admission },
        Offering { offer: BoxFuture<'static, Result<Box<Offer>, Error>> },
        Ended,
    }
}

/// What a call holds while its handler runs.
struct Admission {
    _turn: Option<OwnedSemaphorePermit>,
    _body: Option<Box<Charge>>,
}

impl<S: Service<Request<B>>, B> Handling<S, B> {
    /// `handlers` has a permit for each handler that may run in the whole server.
    pub fn new(
        service: S,
        request: Request<Incoming>,
        handlers: Arc<Semaphore>,
        responder: Responder,
    ) -> Self {
        let (deadline, step) = (request.deadline, Step::New { service, request, handlers });
        Self { step, deadline, timer: None, responder }
    }
}

impl<S, B> Future for Handling<S, B>
where
    S: Service<Request<B>, Response: Into<Body>, Error: Into<BoxError>> + Send + 'static,
    B: RequestBody,
{
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.project();
        let Responder { shared, span, answer, .. } = this.responder;
        let failed = |code, text| Answer::Status(Status::new(code, text));
        *answer = Some(match span.in_scope(|| contain_panic(|| this.step.poll(shared, cx))) {
            Some(Poll::Ready(Ok(reply))) => (reply, Outcome::Succeeded),
            Some(Poll::Ready(Err(status))) => (Answer::Status(status), Outcome::Failed),
            // The panic's message is for the server's operator, who has it from the panic hook.
            None => (failed(Code::INTERNAL, "the handler panicked"), Outcome::Failed),
            Some(Poll::Pending) => {
                ready!(poll_deadline(this.timer, *this.deadline, cx));
                (failed(Code::DEADLINE_EXCEEDED, "the deadline passed"), Outcome::TimedOut)
            }
        });
        Poll::Ready(())
    }
}

impl<S, B> Step<S, B, S::Future>
where
    S: Service<Request<B>, Response: Into<Body>, Error: Into<BoxError>> + Send + 'static,
    B: RequestBody,
{
    fn poll(
        mut self: Pin<&mut Self>,
        shared: &Arc<Shared>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Answer, Status>> {
        loop {
            let next = match self.as_mut().project() {
                StepProjection::New { .. } | StepProjection::Ended => {
                    self.as_mut().start(shared)?
                }
                StepProjection::Admitting { admission } => {
                    let (service, request, admission) = ready!(admission.as_mut().poll(cx))?;
                    Self::Admitted { service, request, admission }
                }
                StepProjection::Admitted { service, .. } => {
                    ready!(service.poll_ready(cx)).map_err(into_status)?;
                    self.as_mut().start(shared)?
                }
                StepProjection::Running { reply, .. } => {
                    let reply: Body = ready!(reply.poll(cx)).map_err(into_status)?.into();
                    shared.check_len("reply", reply.len())?;
                    match reply.into_inline(shared.max_inline()) {
                        Ok(bytes) => return Poll::Ready(Ok(Answer::Inline(bytes))),
                        Err(reply) => {
                            let charge = shared.budget.charge_reply(reply.len());
                            let shared = shared.clone();
                            let offer = async move { Offer::new(&shared, reply, charge).await };
                            Self::Offering { offer: Box::pin(offer) }
                        }
                    }
                }
                StepProjection::Offering { offer } => {
                    return offer.as_mut().poll(cx).map(|offer| Ok(Answer::Remote(offer?)));
                }
            };
            self.set(next);
        }
    }

    /// Returns the step after one of the two that have to give up their fields for it.
    fn start(self: Pin<&mut Self>, shared: &Arc<Shared>) -> Result<Self, Status> {
        match self.project_replace(Self::Ended) {
            OwnedStep::New { service, request, handlers } => {
                shared.check_len("request", request.body.len())?;
                if B::is_ready(&request.body)
                    && shared.budget.has_room_for_replies()
                    && let Ok(turn) = handlers.clone().try_acquire_owned()
                {
                    let admission = Admission { _turn: Some(turn), _body: None };
                    return Ok(Self::Admitted { service, request: request.map(B::new), admission });
                }
                let admission = admit(service, request, handlers, shared.clone());
                Ok(Self::Admitting { admission: Box::pin(admission) })
            }
            OwnedStep::Admitted { mut service, request, admission } => {
                Ok(Self::Running { reply: service.call(request), admission })
            }
            _ => unreachable!("a call's task was polled after it finished"),
        }
    }
}

async fn admit<S, B: RequestBody>(
    service: S,
    Request { method, mut body, deadline, peer_addr }: Request<Incoming>,
    handlers: Arc<Semaphore>,
    shared: Arc<Shared>,
) -> Result<(S, Request<B>, Admission), Status> {
    shared.budget.room_for_replies().await;
    let mut _body = None;
    if !B::is_ready(&body) {
        let (bytes, charge) = body.charged_bytes().await?;
        (body, _body) = (Incoming::arrived(bytes), charge.map(Box::new));
    }
    // The turn is taken only now, so that a client that is slow to be read from does not hold one.
    let _turn = handlers.acquire_owned().await.ok();
    let request = Request { method, body: B::new(body), deadline, peer_addr };
    Ok((service, request, Admission { _turn, _body }))
}

/// tower's layers box the errors that pass through them, so a status is found by its type.
fn into_status(error: impl Into<BoxError>) -> Status {
    let error = match error.into().downcast::<Status>() {
        Ok(status) => return *status,
        Err(error) => error,
    };
    match error.downcast::<Error>() {
        Ok(error) => (*error).into(),
        Err(error) => Status::new(Code::UNKNOWN, error.to_string()),
    }
}
