//! What a VNIC port does whichever provider carries it.

use futures::FutureExt;
use rdma_async::vnic::{
    Carrier, Cast, ExtendedLid, Fault, Metadata, PortConfig, ServiceClass, Vnic, VnicPort,
};
use rdma_async::{Buffer, BufferPool, Error, ErrorKind, Mac, ProtectionDomain, Result};
use rdma_tests::vnic::*;
use rdma_tests::*;
use tokio::sync::{Mutex, mpsc};

/// A carrier from outside the crates. It loses what is on lane 1, and stops at what is on lane 2.
#[derive(Debug)]
struct Loop {
    pool: BufferPool,
    entrance: mpsc::Sender<Result<Buffer>>,
    exit: Mutex<mpsc::Receiver<Result<Buffer>>>,
}

impl Carrier for Loop {
    fn max_packet_len(&self) -> usize {
        self.pool.buffer_capacity()
    }

    fn reaches(&self, _: ExtendedLid) -> bool {
        true
    }

    async fn buffer(&self) -> Result<Buffer> {
        self.pool.take().await
    }

    async fn send(
        &self,
        packets: impl Iterator<Item = (Buffer, Metadata)> + Send,
    ) -> Result<usize> {
        let mut lost = 0;
        for (packet, metadata) in packets {
            let unplugged = Error::new(ErrorKind::DeviceLost, "unplugged");
            match metadata.vl() {
                0 => self.entrance.send(Ok(packet)).await.unwrap(),
                1 => lost += 1,
                _ => self.entrance.send(Err(unplugged)).await.unwrap(),
            }
        }
        Ok(lost)
    }

    async fn recv(&self) -> Result<Option<Buffer>> {
        self.exit.lock().await.recv().await.transpose()
    }
}

#[test]
fn a_port_runs_on_any_carrier_and_yields_its_frames_before_the_carriers_failure() {
    on_both_runtimes(async || {
        let pool = BufferPool::new(&ProtectionDomain::new(&device()).unwrap(), 10_240, 4).unwrap();
        let (entrance, exit) = mpsc::channel(1);
        let lane = |config: PortConfig, vl| {
            config.with_class(Cast::Multicast, Some(vl), ServiceClass::new(0, vl).unwrap())
        };
        let config = [1, 2].into_iter().fold(PortConfig::new(lid(1), 1), lane);
        let vnic = Vnic::new(Loop { pool, entrance, exit: exit.into() }, [config]).unwrap();
        let port = &vnic.ports()[0];
        assert_eq!(port.mtu(), 10_197);

        let at = |priority: u16| bytes(Mac::BROADCAST, Some(priority << 13), 9018);
        let sent = frame(port, &at(0)).await;
        let place = sent.as_ptr() as usize;
        port.send(sent).await.unwrap();
        assert_fails(port.send(frame(port, &at(1)).await).await, ErrorKind::Other, &["tx_carrier"]);
        assert_eq!(port.statistics().dropped(Fault::TxCarrier), 1);
        send(port, &at(2)).await;

        let received = port.recv().await.unwrap();
        assert!(*received == at(0) && received.as_ptr() as usize == place);
        for _ in 0..2 {
            assert_fails(port.recv().await, ErrorKind::DeviceLost, &["unplugged"]);
        }
    });
}

#[test]
fn a_port_that_nobody_reads_drops_its_excess_and_holds_up_no_other() {
    run(async {
        let to = |port: &VnicPort, len| bytes(port.config().mac(), None, len);
        let vnics = fabric(&[&[1, 2], &[1, 2]]).await;
        let ([unread, near], [full, far]) = (vnics[0].ports(), vnics[1].ports()) else { panic!() };
        for _ in 0..43 {
            for _ in 0..24 {
                send(unread, &to(full, 60)).await;
            }
            assert!(far.recv().now_or_never().is_none());
            assert_arrives(near, &to(far, 60), &[far]).await;
        }
        assert_eq!(full.statistics().dropped(Fault::RxNoBuffer), 8);
        for _ in 0..1024 {
            full.recv().await.unwrap();
        }
        assert_arrives(unread, &to(full, 61), &[full]).await;
    });
}
