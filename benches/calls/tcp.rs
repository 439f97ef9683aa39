//! tarpc with bincode, and tonic, over TCP with `TCP_NODELAY`.
//!
//! Both are given `Bytes`, which they encode with one copy, and no limit on the size of a message.

use std::convert::Infallible;
use std::net::SocketAddr;

use bytes::Bytes;
use futures::StreamExt;
use tarpc::context::Context;
use tarpc::server::{BaseChannel, Channel as _};
use tarpc::tokio_serde::formats::Bincode;
use tarpc::tokio_util::codec::{Framed, LengthDelimitedCodec};
use tokio::net::{TcpListener, TcpStream};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};
use tonic_prost::ProstCodec;

use crate::{Echo, Result};

/// HTTP/2's flow-control windows, wide enough not to hold a body back.
const WINDOW: u32 = 32 << 20;

#[tarpc::service]
pub trait Mirror {
    async fn reflect(body: Bytes) -> Bytes;
}

#[derive(Clone)]
struct MirrorServer;

impl Mirror for MirrorServer {
    async fn reflect(self, _: Context, body: Bytes) -> Bytes {
        body
    }
}

fn framed(stream: TcpStream) -> std::io::Result<Framed<TcpStream, LengthDelimitedCodec>> {
    stream.set_nodelay(true)?;
    Ok(LengthDelimitedCodec::builder().max_frame_length(1 << 30).new_framed(stream))
}

pub async fn serve_tarpc() -> Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(async move {
        let frames = framed(listener.accept().await?.0)?;
        let transport = tarpc::serde_transport::new(frames, Bincode::default());
        let calls = BaseChannel::with_defaults(transport).execute(MirrorServer.serve());
        calls.for_each(async |call| drop(tokio::spawn(call))).await;
        std::io::Result::Ok(())
    });
    Ok(address)
}

pub async fn connect_tarpc(address: &str) -> Result<MirrorClient> {
    let frames = framed(TcpStream::connect(address).await?)?;
    let transport = tarpc::serde_transport::new(frames, Bincode::default());
    Ok(MirrorClient::new(tarpc::client::Config::default(), transport).spawn())
}

impl Echo for MirrorClient {
    async fn echo(&mut self, body: &Bytes) -> Result<()> {
        assert_eq!(self.reflect(tarpc::context::current(), body.clone()).await?.len(), body.len());
        Ok(())
    }
}

pub fn serve_tonic() -> Result<SocketAddr> {
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into())?.with_nodelay(Some(true));
    let address = incoming.local_addr()?;
    let service = tower::service_fn(async |request: http::Request<tonic::body::Body>| {
        let method = tower::service_fn(async |call: tonic::Request<Bytes>| {
            Ok(tonic::Response::new(call.into_inner()))
        });
        let grpc = tonic::server::Grpc::new(ProstCodec::<Bytes, Bytes>::default());
        Ok::<_, Infallible>(grpc.max_decoding_message_size(1 << 30).unary(method, request).await)
    });
    let server = Server::builder().max_frame_size(1 << 20).initial_stream_window_size(WINDOW);
    let server = server.initial_connection_window_size(WINDOW);
    tokio::spawn(server.serve_with_incoming(service, incoming));
    Ok(address)
}

pub async fn connect_tonic(address: &str) -> Result<tonic::client::Grpc<Channel>> {
    let endpoint = Endpoint::from_shared(format!("http://{address}"))?;
    let endpoint = endpoint.initial_stream_window_size(WINDOW);
    let channel = endpoint.initial_connection_window_size(WINDOW).connect().await?;
    Ok(tonic::client::Grpc::new(channel).max_decoding_message_size(1 << 30))
}

impl Echo for tonic::client::Grpc<Channel> {
    async fn echo(&mut self, body: &Bytes) -> Result<()> {
        self.ready().await?;
        let path = http::uri::PathAndQuery::from_static("/bench.Mirror/Reflect");
        let codec = ProstCodec::<Bytes, Bytes>::default();
        let reply = self.unary(tonic::Request::new(body.clone()), path, codec).await?;
        assert_eq!(reply.into_inner().len(), body.len());
        Ok(())
    }
}
