//! Errors, panics, tower's layers and tracing.

use std::future::{Ready, ready};
use std::io::Write;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use rdma_async::{Connection, ConnectionOptions, RequestListener};
use rdma_rpc::{
    Bytes, CallLimits, Client, Code, Error, ErrorKind, Request, Status, serve_connection,
};
use rdma_tests::calls::*;
use rdma_tests::*;
use tower::balance::p2c::Balance;
use tower::discover::ServiceList;
use tower::load::{CompleteOnResponse, PendingRequestsDiscover};
use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn};

use crate::fixture::*;

#[test]
fn a_handlers_error_or_panic_fails_its_own_call() {
    on_both_runtimes(async || {
        let server = Server::of(service_fn(async |request: Request| -> Result<Bytes, BoxError> {
            match request.method() {
                10 => Err(Status::new(Code::new(1000), "no").into()),
                11 => Err(std::io::Error::other("the disk is full").into()),
                12 => panic!("this panic is part of the test"),
                13 => Err(Status::new(Code::ABORTED, format!("a{}", "é".repeat(9000))).into()),
                _ => Ok(handle(request).await?),
            }
        }))
        .await;
        let client = server.client();
        let bystander = tokio::spawn(client.call(HANG, ()));
        for (method, code, message) in [
            (10, Code::new(1000), "no"),
            (11, Code::UNKNOWN, "the disk is full"),
            (12, Code::INTERNAL, "the handler panicked"),
            (13, Code::ABORTED, &format!("a{}", "é".repeat(4085))),
        ] {
            let error = client.call(method, vec![0; 20_000]).await.unwrap_err();
            assert_eq!(error.status(), Some(&Status::new(code, message)));
        }
        assert!(!bystander.is_finished());
        assert_eq!((server.metrics.failed(), client.metrics().failed()), (4, 4));
        assert_eq!((server.metrics.bytes_held(), server.metrics.connections()), (0, 1));
    });
}

#[test]
fn a_client_can_be_served_and_passes_on_statuses_and_cancellations() {
    run(async {
        let origin = Server::new().await;
        let proxy = Server::of::<Client, Bytes>(origin.client()).await;
        let client = proxy.client();
        assert!(client.call(ECHO, pattern(1, 99_999)).await.unwrap() == pattern(1, 99_999));
        assert_eq!(client.call(77, ()).await.unwrap_err().code(), Some(Code::UNIMPLEMENTED));
        let call = tokio::spawn(client.call(HANG, ()));
        until(|| origin.metrics.in_flight() == 1).await;
        call.abort();
        until(|| origin.metrics.cancelled() == 1).await;
    });
}

#[test]
fn a_server_takes_towers_limits() {
    run(async {
        let layers = ServiceBuilder::new().load_shed().concurrency_limit(1);
        let server = Server::of(layers.service_fn(handle)).await;
        let client = server.client();
        assert_eq!(client.call(77, ()).await.unwrap_err().code(), Some(Code::UNIMPLEMENTED));
        let _first = tokio::spawn(client.call(HANG, ()));
        until(|| server.metrics.in_flight() == 1).await;
        failure(client.call(ECHO, ()).await, ErrorKind::Status, "overloaded");
    });
}

#[test]
fn a_client_is_not_ready_while_its_calls_are_all_in_flight() {
    run(async {
        let server = Server::new().await;
        let mut client = client_with(server.address, CallLimits::new().max_calls(1));
        let first = tokio::spawn(client.clone().oneshot(Request::new(HANG, ())));
        until(|| server.metrics.in_flight() == 1).await;
        assert!(ServiceExt::<Request>::ready(&mut client).now_or_never().is_none());
        first.abort();
        client.oneshot(Request::new(ECHO, ())).await.unwrap();
    });
}

/// Repeats a call that was never sent.
#[derive(Clone)]
struct IfNeverSent;

impl tower::retry::Policy<Request, Bytes, BoxError> for IfNeverSent {
    type Future = Ready<()>;

    fn retry(
        &mut self,
        _: &mut Request,
        result: &mut Result<Bytes, BoxError>,
    ) -> Option<Ready<()>> {
        let error = result.as_ref().err()?.downcast_ref::<Error>()?;
        (!error.may_have_run()).then(|| ready(()))
    }

    fn clone_request(&mut self, request: &Request) -> Option<Request> {
        Some(request.clone())
    }
}

#[test]
fn tower_balances_and_retries_around_a_server_that_is_down() {
    run(async {
        let down = RequestListener::bind_with((host(), 0), &options()).await.unwrap();
        let (servers, down_address) =
            ([Server::new().await, Server::new().await], down.local_addr());
        tokio::spawn(async move { while down.next().await.is_ok() {} });
        let clients = [down_address, servers[0].address, servers[1].address]
            .map(|address| client_with(address, CallLimits::new()));
        let list = ServiceList::new::<Request>(clients.clone());
        let balance = Balance::new(PendingRequestsDiscover::new::<Request>(
            list,
            CompleteOnResponse::default(),
        ));
        let service = ServiceBuilder::new().retry(IfNeverSent).buffer(8).service(balance);
        let has_all_been_tried = || clients.iter().all(|client| client.metrics().calls() > 0);
        while !has_all_been_tried() {
            let request =
                Request::new(ECHO, Bytes::from("hi")).with_timeout(Duration::from_secs(200));
            assert_eq!(service.clone().oneshot(request).await.unwrap(), "hi");
        }
    });
}

#[test]
fn a_client_is_not_ready_between_attempts_to_connect() {
    run(async {
        let down = RequestListener::bind_with((host(), 0), &options()).await.unwrap();
        let mut client = client_with(down.local_addr(), CallLimits::new());
        tokio::spawn(async move { while down.next().await.is_ok() {} });
        // On a busy machine, the first pauses can be over before this task runs.
        loop {
            Client::call(&client, ECHO, ()).await.unwrap_err();
            if ServiceExt::<Request>::ready(&mut client.clone()).now_or_never().is_none() {
                break;
            }
        }
        ServiceExt::<Request>::ready(&mut client).await.unwrap();
    });
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[test]
fn each_call_has_a_span_at_both_ends() {
    let (log, writer) = (Log::default(), tracing_subscriber::fmt().with_env_filter("debug"));
    let copy = log.clone();
    let subscriber = writer.with_ansi(false).with_writer(move || copy.clone()).finish();
    // With a single subscriber, tracing lets another thread's lack of one disable a call site.
    let _second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
    let _default = tracing::subscriber::set_default(subscriber);
    run(async {
        let server = Server::of(service_fn(async |_: Request| {
            tracing::info!("inside");
            Ok::<_, Status>(())
        }))
        .await;
        server.client().call(41, "abc").await.unwrap();
    });
    let log = String::from_utf8(log.0.lock().unwrap().clone()).unwrap();
    for words in
        [["handle{peer=", "method=41 len=3}", "inside"], ["call{server=", "method=41", "Succeeded"]]
    {
        assert!(log.lines().any(|line| words.iter().all(|word| line.contains(word))), "{log}");
    }
}

#[test]
fn a_subscriber_that_panics_fails_no_call() {
    let events = with_panicking_subscriber(|| {
        run(async {
            let server = Server::new().await;
            let client = server.client();
            for len in [0, 20_000] {
                assert_eq!(client.call(ECHO, vec![0; len]).await.unwrap().len(), len);
            }
            server.drain().await;
        });
    });
    assert!(events.iter().any(|event| event.target().starts_with("rdma_rpc")));
}

#[test]
fn connections_can_be_made_and_accepted_by_hand() {
    run(async {
        let listener = RequestListener::bind_with((host(), 0), &options()).await.unwrap();
        let address = listener.local_addr();
        let connect = move |options: ConnectionOptions| async move {
            Connection::connect_with(address, &options.private_data("tenant 7")).await
        };
        let serve_next = async || {
            let request = listener.next().await.unwrap();
            let tenant = Bytes::copy_from_slice(&request.private_data()[..8]);
            let service = service_fn(move |_: Request| ready(Ok::<_, Status>(tenant.clone())));
            serve_connection(request.accept(&options()).await.unwrap(), service).await
        };
        let call = Client::with_connector(connect, client_options()).unwrap().call(0, ());
        let (reply, served) = tokio::join!(async { call.await.unwrap() }, serve_next());
        assert!(reply == "tenant 7" && served.is_ok());

        let stranger = async {
            let connection = connect(options()).await.unwrap();
            let _ = connection.send_slice(b"GET / HTTP/1.1").await;
            wire::until_closed(&connection).await;
        };
        failure(
            tokio::join!(serve_next(), stranger).0,
            ErrorKind::ConnectionLost,
            "does not speak",
        );
    });
}
