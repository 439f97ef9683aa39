//! A link that goes down and comes back. `RDMA_TEST_INTERFACE` names the device's only interface.

use std::collections::HashSet;
use std::process::Command;

use futures::StreamExt;
use rdma_async::{DeviceEvent, DeviceEvents, PortState};
use rdma_tests::{device, run};

#[test]
#[ignore = "needs a network to itself"]
fn a_link_flap_comes_out_of_the_stream() {
    run(async {
        let interface = std::env::var("RDMA_TEST_INTERFACE").unwrap();
        let mut events = DeviceEvents::new(&device()).unwrap();
        let going_down = HashSet::from([DeviceEvent::PortDown(1), DeviceEvent::GidsChanged(1)]);
        let coming_up = HashSet::from([DeviceEvent::PortUp(1)]);
        for (command, mut awaited, state) in
            [("down", going_down, PortState::DOWN), ("up", coming_up, PortState::ACTIVE)]
        {
            let hear = async {
                while !awaited.is_empty() {
                    awaited.remove(&events.next().await.unwrap());
                }
            };
            let set =
                async { Command::new("ip").args(["link", "set", &interface, command]).status() };
            assert!(tokio::join!(hear, set).1.unwrap().success());
            assert_eq!(device().ports().unwrap()[0].state(), state);
        }
    });
}
