//! A new address, and a link that goes down and comes back. `RDMA_TEST_INTERFACE` names the
//! device's only interface.

use std::process::Command;

use futures::StreamExt;
use rdma_async::{DeviceEvent, DeviceEvents, PortState};
use rdma_tests::{device, run};

#[test]
#[ignore = "needs a network to itself"]
fn a_new_address_and_a_link_flap_come_out_of_the_stream() {
    run(async {
        let interface = std::env::var("RDMA_TEST_INTERFACE").unwrap();
        let mut events = DeviceEvents::new(&device()).unwrap();
        for (command, awaited, state) in [
            (["address", "add", "198.51.100.7/32"], DeviceEvent::GidsChanged(1), PortState::ACTIVE),
            (["link", "set", "down"], DeviceEvent::PortDown(1), PortState::DOWN),
            (["link", "set", "up"], DeviceEvent::PortUp(1), PortState::ACTIVE),
        ] {
            let hear = async { while events.next().await.unwrap() != awaited {} };
            let change =
                async { Command::new("ip").args(command).args(["dev", &interface]).status() };
            assert!(tokio::join!(hear, change).1.unwrap().success());
            assert_eq!(device().ports().unwrap()[0].state(), state);
        }
    });
}
