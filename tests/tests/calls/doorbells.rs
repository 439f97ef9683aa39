//! Under load, calls share doorbells. Each doorbell has one send completion.

use std::future::ready;
use std::sync::Mutex;

use futures::future::join_all;
use rdma_rpc::{Client, ClientOptions, serve_connection};
use rdma_tests::calls::*;
use rdma_tests::*;
use tower::service_fn;

const CALLS: u64 = 1280;
const IN_FLIGHT: u64 = 64;

/// Small calls share a message. The others fill one each, and the receive queue has room for many.
#[test]
fn eight_calls_need_at_most_one_doorbell_at_each_end() {
    for (len, options) in
        [(64, options()), (1000, options().max_message_size(1100).receive_depth(64))]
    {
        run(async {
            let (near, far) = connections(&options).await;
            let ends = [&near, &far].map(|end| end.queue_pair().clone());
            tokio::spawn(serve_connection(far, service_fn(handle)).into_future());
            let near = Mutex::new(Some(near));
            let connect = move |_| ready(Ok(near.lock().unwrap().take().unwrap()));
            let client = Client::with_connector(connect, ClientOptions::new()).unwrap();
            let call = async |_| {
                for _ in 0..CALLS / IN_FLIGHT {
                    assert_eq!(client.call(ECHO, vec![7; len]).await.unwrap().len(), len);
                }
            };
            join_all((0..IN_FLIGHT).map(call)).await;
            for end in ends {
                end.flush().await.unwrap();
                let doorbells = end.counters().doorbells();
                assert!((1..=CALLS / 8).contains(&doorbells), "{doorbells} for {len} bytes");
            }
        });
    }
}
