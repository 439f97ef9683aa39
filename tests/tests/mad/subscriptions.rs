use rdma_mad::attributes::{InformInfo, TrapNumber};
use rdma_mad::{Client, ErrorKind, Subscription};
use rdma_tests::run;
use tokio::join;

use crate::kind;
use crate::simulator::{Packet, Simulator};

const QUERIES: usize = 0;
const REPORTS: usize = 1;

fn gone() -> InformInfo {
    InformInfo::trap(TrapNumber::OUT_OF_SERVICE)
}

/// Whether an InformInfo subscribes, and to which trap.
fn meaning(request: &Packet) -> (bool, u16) {
    let data = request.sa_data();
    (data[23] == 1, u16::from_be_bytes([data[26], data[27]]))
}

async fn subscribe(simulator: &Simulator, client: &Client) -> Subscription {
    let (subscription, request) = join!(client.subscribe(gone()), simulator.echo(QUERIES));
    assert_eq!(meaning(&request), (true, 65));
    subscription.unwrap()
}

/// Sends a Report, with its serial number as the issuer's LID, and awaits the acknowledgement.
async fn report(simulator: &Simulator, trap: u8, serial: u16) {
    let mut mad = [0; 256];
    mad[..4].copy_from_slice(&[1, 3, 2, 6]);
    mad[8..14].fill(0xcd);
    mad[14..16].copy_from_slice(&serial.to_be_bytes());
    (mad[17], mad[56], mad[61]) = (2, 0x83, trap);
    mad[62..64].copy_from_slice(&serial.to_be_bytes());
    simulator.send(REPORTS, &mad).await;
    let acknowledgement = simulator.recv(REPORTS).await;
    assert_eq!((acknowledgement.mad[3], &acknowledgement.mad[8..18]), (0x86, &mad[8..18]));
}

async fn next_serial(subscription: &mut Subscription) -> u16 {
    subscription.recv().await.unwrap().unwrap().issuer_lid().get()
}

#[test]
fn reports_are_acknowledged_filtered_and_delivered_once() {
    run(async {
        let simulator = Simulator::start();
        let client = simulator.client().await;
        let mut subscription = subscribe(&simulator, &client).await;
        for (trap, serial) in [(65, 1), (65, 1), (64, 2), (65, 3)] {
            report(&simulator, trap, serial).await;
        }
        assert_eq!(
            [next_serial(&mut subscription).await, next_serial(&mut subscription).await],
            [1, 3]
        );

        let ((), withdrawal) = join!(client.close(), simulator.echo(QUERIES));
        assert_eq!(meaning(&withdrawal), (false, 65));
        assert!(subscription.recv().await.is_none());
        assert!(simulator.state.borrow().clients.iter().all(Option::is_none));
    });
}

#[test]
fn a_shared_trap_is_withdrawn_only_with_its_last_subscription() {
    run(async {
        let simulator = Simulator::start();
        let client = simulator.client().await;
        let first = subscribe(&simulator, &client).await;
        let mut second = client.subscribe(gone()).await.unwrap();
        drop((first, client));
        report(&simulator, 65, 1).await;
        assert_eq!(next_serial(&mut second).await, 1);
        assert!(!simulator.has_unread(QUERIES));

        drop(second);
        assert_eq!(meaning(&simulator.echo(QUERIES).await), (false, 65));
        simulator.until_slots_taken(0).await;
    });
}

#[test]
fn a_cancelled_subscription_is_withdrawn_and_a_refused_one_fails() {
    run(async {
        let simulator = Simulator::start();
        let client = simulator.client().await;
        let request = tokio::select! {
            _ = client.subscribe(gone()) => unreachable!(),
            request = simulator.recv(QUERIES) => request,
        };
        simulator.send(QUERIES, &request.reply(0)).await;
        assert_eq!(meaning(&simulator.echo(QUERIES).await), (false, 65));

        let refuse =
            async { simulator.send(QUERIES, &simulator.recv(QUERIES).await.reply(0x700)).await };
        assert_eq!(kind(join!(client.subscribe(gone()), refuse).0), ErrorKind::PermissionDenied);
    });
}

#[test]
fn a_slow_reader_is_told_what_it_missed() {
    run(async {
        let simulator = Simulator::start();
        let client = simulator.client().await;
        let mut subscription = subscribe(&simulator, &client).await;
        for serial in 0..1030 {
            report(&simulator, 65, serial).await;
        }
        let error = subscription.recv().await.unwrap().unwrap_err();
        assert!(error.kind() == ErrorKind::Lagged && error.to_string().starts_with("6 notices"));
        assert_eq!(next_serial(&mut subscription).await, 6);
    });
}

#[test]
fn a_subscription_follows_a_failover_and_ends_with_the_device() {
    run(async {
        let simulator = Simulator::start();
        let client = simulator.client().await;
        let mut subscription = subscribe(&simulator, &client).await;
        simulator.state.send_modify(|state| state.sm_lid = 9);
        let renewal = simulator.echo(QUERIES).await;
        assert_eq!((renewal.lid, meaning(&renewal)), (9, (true, 65)));
        assert_eq!(kind(subscription.recv().await.unwrap()), ErrorKind::Lagged);

        simulator.exit().await;
        assert_eq!(kind(subscription.recv().await.unwrap()), ErrorKind::DeviceLost);
        assert!(subscription.recv().await.is_none());
    });
}
