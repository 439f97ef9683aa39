use std::time::Duration;

use futures::FutureExt;
use rdma_mad::{Client, ClientOptions, ErrorKind, Guid, Lid};
use rdma_tests::{run, with_panicking_subscriber};
use tokio::join;

use crate::kind;
use crate::simulator::{SLOTS, Simulator};

#[test]
fn closing_answers_every_waiter_and_frees_the_slot() {
    run(async {
        let simulator = Simulator::start();
        let client = Client::open_with(&simulator.options().max_outstanding(1)).await.unwrap();
        let queries = futures::future::join_all((0..5).map(|n| client.node_record(Guid::new(n))));
        let close = async {
            simulator.recv(0).await;
            client.clone().close().await;
            assert_eq!(simulator.state.borrow().clients, [None; SLOTS]);
        };
        assert!(
            join!(queries, close).0.into_iter().all(|outcome| kind(outcome) == ErrorKind::Shutdown)
        );
        assert_eq!(kind(client.local_port().await), ErrorKind::Shutdown);
        client.close().await;
    });
}

#[test]
fn dropping_the_client_or_its_opening_frees_the_slot() {
    run(async {
        let simulator = Simulator::start();
        drop(simulator.client().await);
        simulator.until_slots_taken(0).await;

        let mut changes = simulator.state.subscribe();
        assert!(Client::open_with(&simulator.options()).now_or_never().is_none());
        changes.changed().await.unwrap();
        simulator.until_slots_taken(0).await;
    });
}

#[test]
fn dropping_the_runtime_frees_the_slot_and_fails_the_client() {
    run(async {
        let simulator = Simulator::start();
        let options = simulator.options();
        let open =
            move || tokio::runtime::Runtime::new().unwrap().block_on(Client::open_with(&options));
        let client = tokio::task::spawn_blocking(open).await.unwrap().unwrap();
        simulator.until_slots_taken(0).await;
        assert_eq!(kind(client.node_info(Lid::new(1)).await), ErrorKind::Shutdown);
    });
}

#[test]
fn a_simulator_that_exits_is_a_lost_device() {
    run(async {
        let simulator = Simulator::start();
        let client = simulator.client().await;
        let options = simulator.options();
        simulator.exit().await;
        assert_eq!(kind(client.node_info(Lid::new(1)).await), ErrorKind::DeviceLost);
        assert_eq!(kind(client.node_record(Guid::new(1)).await), ErrorKind::DeviceLost);
        assert_eq!(kind(Client::open_with(&options).await), ErrorKind::NoDevice);
    });
}

#[test]
fn an_unknown_node_and_a_full_simulator_are_told_apart() {
    run(async {
        let simulator = Simulator::start();
        assert_eq!(
            kind(Client::open_with(&simulator.options().simulated_node("unknown")).await),
            ErrorKind::NoDevice
        );
        let _clients = futures::future::join_all((0..SLOTS).map(|_| simulator.client())).await;
        assert_eq!(kind(Client::open_with(&simulator.options()).await), ErrorKind::InUse);
    });
}

#[test]
fn options_out_of_range_are_refused() {
    run(async {
        let simulator = Simulator::start();
        for options in [
            simulator.options().max_outstanding(0),
            simulator.options().max_outstanding(129),
            simulator.options().timeout(Duration::ZERO),
            simulator.options().timeout(Duration::MAX),
            simulator.options().retries(101),
            simulator.options().device("mlx5_0"),
            simulator.options().subnet_manager(Lid::new(0)),
            simulator.options().simulated_node("n".repeat(32)),
            ClientOptions::new().simulator("s".repeat(91)),
            ClientOptions::new().simulated_node("h1"),
        ] {
            assert_eq!(kind(Client::open_with(&options).await), ErrorKind::InvalidInput);
        }
        assert_eq!(
            kind(Client::open_with(&ClientOptions::new().device("soft")).await),
            ErrorKind::EthernetPort
        );
    });
}

#[test]
fn a_log_subscriber_that_panics_does_not_end_the_client() {
    let events = with_panicking_subscriber(|| {
        run(async {
            let simulator = Simulator::start();
            let client = simulator.client().await;
            for guid in [1, 2].map(Guid::new) {
                let answer = async { simulator.send(0, &simulator.recv(0).await.reply(0)).await };
                let (record, ()) =
                    tokio::try_join!(client.node_record(guid), answer.map(Ok)).unwrap();
                assert_eq!(record.port_guid(), guid);
            }
        });
    });
    assert!(events.iter().any(|event| event.target().starts_with("rdma_mad")));
}
