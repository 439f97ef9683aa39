//! What only the embedded provider does: loopback, with no configuration.

use rdma_async::{
    Buffers, Connection, Device, ErrorKind, Listener, RemoteRegion, Request, WriteCounter,
};
use rdma_tests::*;

#[test]
fn a_host_name_works_whichever_of_its_addresses_the_server_took() {
    run(async {
        for bound in ["localhost:0", "127.0.0.1:0"] {
            let listener = Listener::bind(bound).await.unwrap();
            let client =
                Connection::connect(("localhost", listener.local_addr().port())).await.unwrap();
            assert_eq!(client.peer_addr(), listener.local_addr());
            assert_eq!(client.device().name(), Device::SOFT);
        }
    });
}

/// The counter is above the provider seam, and this many writes would slow the emulated guest.
#[test]
fn a_peer_that_sends_too_many_immediate_values_is_cut_off() {
    run(async {
        let (counter, (near, mut far)) =
            (WriteCounter::new(), connections(&options().receive_depth(256)).await);
        far.count_writes(&counter).unwrap();
        let nowhere = RemoteRegion::new(0, 0, 0);
        let write = |value| Request::write(Buffers::default(), nowhere).with_immediate(value);
        for start in (0..65_536).step_by(64) {
            let batch: Vec<_> = (start..start + 64).map(write).collect();
            near.queue_pair().execute(batch).await.unwrap();
        }
        near.queue_pair().execute(write(0)).await.unwrap();
        near.send_slice(b"at the limit").await.unwrap();
        message(&far).await;
        let _ = near.queue_pair().execute(write(65_536)).await;
        assert_fails(far.recv().await, ErrorKind::ResourcesExhausted, &["65536"]);
        assert_eq!([0, 65_535, 65_536].map(|value| counter.take(value)), [2, 1, 0]);
    });
}
