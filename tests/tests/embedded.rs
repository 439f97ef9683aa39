//! What only the embedded provider does: loopback, with no configuration.

use rdma_async::{Connection, Device, Listener};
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
