//! What the `axum` and `tonic` features promise beyond what the examples show.

use std::net::SocketAddr;

use axum::Router;
use axum::extract::ConnectInfo;
use axum::routing::get;
use axum::serve::ListenerExt;
use futures::FutureExt;
use rdma_async::{ByteStream, ErrorKind, StreamConnector, StreamInfo, StreamListener};
use rdma_tests::{assert_fails, run};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tonic::transport::{Endpoint, Server};
use tower::ServiceExt;

async fn listener(host: &str) -> (StreamListener, SocketAddr) {
    let listener = StreamListener::bind((host, 0)).await.unwrap();
    let address = listener.local_addr();
    (listener, address)
}

/// Returns the client's address, and the body of the reply.
async fn fetch(server: SocketAddr) -> (SocketAddr, String) {
    let (mut stream, mut reply) = (ByteStream::connect(server).await.unwrap(), String::new());
    stream.write_all(b"GET / HTTP/1.1\r\nhost: test\r\nconnection: close\r\n\r\n").await.unwrap();
    stream.read_to_string(&mut reply).await.unwrap();
    (stream.local_addr(), reply.split_once("\r\n\r\n").unwrap().1.to_owned())
}

#[test]
fn axum_tells_the_addresses_and_shuts_down_gracefully() {
    run(async {
        let tell = async |ConnectInfo(info): ConnectInfo<StreamInfo>| {
            format!("{} {}", info.peer_addr(), info.local_addr())
        };
        let app = Router::new().route("/", get(tell));
        let (listener, server) = listener("127.0.0.1").await;
        let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
        let serving =
            axum::serve(listener, app.into_make_service_with_connect_info::<StreamInfo>());
        let serving = tokio::spawn(serving.with_graceful_shutdown(stopped.map(drop)).into_future());
        let (client, body) = fetch(server).await;
        assert_eq!(body, format!("{client} {server}"));
        drop(stop);
        serving.await.unwrap().unwrap();
    });
}

#[test]
fn axum_can_give_a_plain_socket_address_too() {
    run(async {
        let tell = async |ConnectInfo(peer): ConnectInfo<SocketAddr>| peer.to_string();
        let app = Router::new().route("/", get(tell));
        let (listener, server) = listener("127.0.0.1").await;
        let app = app.into_make_service_with_connect_info::<SocketAddr>();
        tokio::spawn(axum::serve(listener.tap_io(|_| ()), app).into_future());
        let (client, body) = fetch(server).await;
        assert_eq!(body, client.to_string());
    });
}

#[test]
fn a_tonic_request_knows_its_addresses_on_either_ip_version() {
    for host in ["127.0.0.1", "::1"] {
        run(async {
            let (listener, server) = listener(host).await;
            let (seen, mut requests) = tokio::sync::mpsc::unbounded_channel();
            let service = tower::service_fn(move |request| {
                let request = tonic::Request::from_http(request);
                let sent = seen.send((request.remote_addr(), request.local_addr()));
                std::future::ready(sent.map(|()| hyper::Response::new(tonic::body::Body::empty())))
            });
            tokio::spawn(Server::builder().serve_with_incoming(service, listener.incoming()));
            let endpoint = Endpoint::try_from(format!("http://{server}")).unwrap();
            let channel = endpoint.connect_with_connector(StreamConnector::new()).await.unwrap();
            channel.oneshot(hyper::Request::new(tonic::body::Body::empty())).await.unwrap();
            let (remote, local) = requests.recv().await.unwrap();
            assert_eq!((remote.unwrap().ip(), local), (server.ip(), Some(server)));
            assert_ne!(remote, local);
        });
    }
}

#[test]
fn a_uri_without_a_port_is_refused() {
    run(async {
        let connected = StreamConnector::new().oneshot("http://127.0.0.1".parse().unwrap()).await;
        assert_fails(connected, ErrorKind::InvalidInput, &["port"]);
    });
}
