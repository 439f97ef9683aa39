//! gRPC over RDMA with tonic: concurrent calls and a two-way stream on one connection.

mod roles;

use futures::future::try_join_all;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use generated::shouter_client::ShouterClient;
use generated::shouter_server::{Shouter, ShouterServer};
use rdma_async::{StreamConnector, StreamListener};
use roles::Error;
use tonic::transport::{Endpoint, Server};
use tonic::{Request, Response, Status, Streaming};

mod generated {
    include!(concat!(env!("OUT_DIR"), "/example.Shouter.rs"));
}

const CALLS: usize = 64;

/// The request and the reply of both methods.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Note {
    #[prost(string, tag = "1")]
    text: String,
}

impl Note {
    fn numbered(number: usize) -> Self {
        Self { text: format!("note {number} ").repeat(number * 20) }
    }

    fn shouted(self) -> Self {
        Self { text: self.text.to_uppercase() }
    }
}

struct Service;

#[tonic::async_trait]
impl Shouter for Service {
    type ShoutAllStream = BoxStream<'static, Result<Note, Status>>;

    async fn shout(&self, request: Request<Note>) -> Result<Response<Note>, Status> {
        Ok(Response::new(request.into_inner().shouted()))
    }

    async fn shout_all(
        &self,
        request: Request<Streaming<Note>>,
    ) -> Result<Response<Self::ShoutAllStream>, Status> {
        Ok(Response::new(request.into_inner().map_ok(Note::shouted).boxed()))
    }
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    let listen = async |address| {
        let listener = StreamListener::bind(address).await?;
        Ok((listener.local_addr(), serve(listener)))
    };
    roles::run(listen, call).await
}

async fn serve(listener: StreamListener) -> Result<(), Error> {
    let service = ShouterServer::new(Service);
    Ok(Server::builder().serve_with_incoming(service, listener.incoming()).await?)
}

async fn call(address: String) -> Result<(), Error> {
    let endpoint = Endpoint::try_from(format!("http://{address}"))?;
    let mut client =
        ShouterClient::new(endpoint.connect_with_connector(StreamConnector::new()).await?);

    let calls = try_join_all((0..CALLS).map(|number| {
        let mut client = client.clone();
        async move { client.shout(Note::numbered(number)).await.map(Response::into_inner) }
    }));
    let streamed = async {
        let replies = client.shout_all(stream::iter(0..CALLS).map(Note::numbered)).await?;
        replies.into_inner().try_collect::<Vec<_>>().await
    };
    let (called, streamed) = tokio::try_join!(calls, streamed)?;
    let expected: Vec<_> = (0..CALLS).map(|number| Note::numbered(number).shouted()).collect();
    if called != expected || streamed != expected {
        return Err("a reply is not its request, shouted".into());
    }
    println!("{} concurrent calls and {} streamed notes intact", called.len(), streamed.len());
    Ok(())
}
