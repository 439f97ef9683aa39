use rdma_async::{ProtectionDomain, QueuePair, QueuePairOptions, SharedMemory};
use rdma_mad::Mtu;
use rdma_mad::attributes::{PathRecord, Select};
use rdma_tests::{device, filled, pattern, run};
use tokio::join;

use crate::simulator::Simulator;

#[test]
fn a_path_record_connects_queue_pairs() {
    run(async {
        let simulator = Simulator::start();
        let client = simulator.client().await;
        let query = PathRecord::query().p_key(0xffff).mtu(Select::Exactly(Mtu::MIN));
        let record = join!(client.get(query), simulator.echo(0)).0.unwrap();

        let domain = ProtectionDomain::new(&device()).unwrap();
        // Only packets have an MTU.
        let options = QueuePairOptions::new().shared_memory(SharedMemory::Off);
        let make = || QueuePair::new(&domain, &options).unwrap();
        let message = pattern(0, 3000);
        // A receiver on the record's MTU takes this message only from a sender that is on it too.
        for sender_has_path in [true, false] {
            let (sender, receiver) = (make(), make());
            let (near, far) = (sender.endpoint().unwrap(), receiver.endpoint().unwrap());
            receiver.connect(&near.with_path((&record).into())).unwrap();
            let far = if sender_has_path { far.with_path((&record).into()) } else { far };
            sender.connect(&far).unwrap();
            receiver.post_recv(domain.allocate(message.len()).unwrap()).unwrap();
            assert_eq!(sender.send(filled(&domain, &message)).await.is_ok(), sender_has_path);
            if sender_has_path {
                assert_eq!(*receiver.recv().await.unwrap().into_buffer().unwrap(), *message);
            }
        }
    });
}
