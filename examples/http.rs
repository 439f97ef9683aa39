//! HTTP over RDMA with axum, and hyper as the client. Only the lines that bind and connect differ
//! from TCP.

mod roles;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::ConnectInfo;
use axum::response::IntoResponse;
use axum::routing::post;
use futures::future::try_join_all;
use http_body_util::{BodyExt, Full};
use hyper::{Request, client};
use hyper_util::rt::TokioIo;
use rdma_async::{ByteStream, StreamInfo, StreamListener};
use roles::Error;

const CONNECTIONS: usize = 4;
const REQUESTS: usize = 8;

#[tokio::main]
async fn main() -> Result<(), Error> {
    let listen = async |address| {
        let listener = StreamListener::bind(address).await?;
        Ok((listener.local_addr(), serve(listener)))
    };
    roles::run(listen, async |address| {
        let bytes = try_join_all((0..CONNECTIONS).map(|number| ask(&address, number))).await?;
        let (count, bytes) = (CONNECTIONS * REQUESTS, bytes.iter().sum::<usize>());
        println!("{count} requests on {CONNECTIONS} connections, {bytes} bytes echoed intact");
        Ok(())
    })
    .await
}

async fn serve(listener: StreamListener) -> Result<(), Error> {
    let app = Router::new().route("/echo", post(echo));
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<StreamInfo>()).await?)
}

async fn echo(ConnectInfo(stream): ConnectInfo<StreamInfo>, body: Body) -> impl IntoResponse {
    ([("x-client", stream.peer_addr().to_string())], body)
}

/// Posts ever larger bodies on one connection, and returns how many bytes came back.
async fn ask(address: &str, number: usize) -> Result<usize, Error> {
    let stream = ByteStream::connect(address).await?;
    let (mut sender, connection) = client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let connection = tokio::spawn(connection);
    let mut total = 0;
    for round in 0..REQUESTS {
        let body = Bytes::from(format!("{number}.{round} ").repeat(1 << (2 * round)));
        let request =
            Request::post("/echo").header("host", address).body(Full::new(body.clone()))?;
        sender.ready().await?;
        let reply = sender.send_request(request).await?.collect().await?.to_bytes();
        if reply != body {
            return Err("the reply differs from the request".into());
        }
        total += reply.len();
    }
    drop(sender);
    connection.await??;
    Ok(total)
}
