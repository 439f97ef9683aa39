//! Loss, and subnet managers that are missing or die.

use std::time::Duration;

use futures::future::join_all;
use rdma_mad::attributes::{InformInfo, TrapNumber};
use rdma_mad::{Client, DirectedRoute, ErrorKind};
use rdma_tests::{Subnet, on_both_runtimes, run};

use crate::events::next;
use crate::guid;

#[test]
#[ignore = "needs ibsim and OpenSM"]
fn with_30_percent_loss_each_query_gets_its_own_answer_or_a_timeout() {
    on_both_runtimes(async || {
        let subnet = Subnet::start(&[]);
        // At the manager's port requests bounce, and at the client's replies vanish.
        for (lossy, healed) in [("h1", "h2"), ("h2", "h1")] {
            subnet.console(&format!(r#"Error "{lossy}"[1] 30"#));
            subnet.console(&format!(r#"Error "{healed}"[1] 0"#));
            // Of 400 queries, 120 should time out with no retry, and 11 with two.
            // A single try is longer, or a pause of the manager would count as loss.
            for (retries, millis, likely_timeouts) in [(0, 1000, 60..200), (2, 250, 0..50)] {
                let options = subnet.options("h2").timeout(Duration::from_millis(millis));
                let client = Client::open_with(&options.retries(retries).max_outstanding(128))
                    .await
                    .unwrap();
                let tasks = (0..400).map(|index| {
                    let (client, host) = (client.clone(), index % 4 + 1);
                    tokio::spawn(async move { (host, client.node_record(guid(host)).await) })
                });
                let mut timeouts = 0;
                for task in join_all(tasks).await {
                    match task.unwrap() {
                        (host, Ok(node)) => {
                            assert_eq!(node.port_guid(), guid(host));
                            assert_eq!(node.description().to_string(), format!("h{host}"));
                        }
                        (_, Err(error)) => {
                            assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
                            timeouts += 1;
                        }
                    }
                }
                println!("loss at {lossy}, {retries} retries: {timeouts} of 400 timed out");
                assert!(likely_timeouts.contains(&timeouts), "{timeouts}");
                client.close().await;
            }
        }
    });
}

#[test]
#[ignore = "needs ibsim and OpenSM"]
fn without_a_manager_queries_say_so_and_discovery_works() {
    run(async {
        let subnet = Subnet::start(&["--managers", ""]);
        let client = subnet.client().await;
        let query = client.node_record(guid(1)).await.unwrap_err();
        let subscription = client.subscribe(InformInfo::all()).await.unwrap_err();
        assert_eq!([query.kind(), subscription.kind()], [ErrorKind::NoSubnetManager; 2]);
        assert_eq!(client.node_info(DirectedRoute::local()).await.unwrap().port_guid(), guid(2));
        assert_eq!(client.discover().await.unwrap().nodes().len(), 7);
    });
}

#[test]
#[ignore = "needs ibsim and OpenSM"]
fn queries_and_subscriptions_outlive_the_master() {
    run(async {
        let subnet = Subnet::start(&["--managers", "h1 h3"]);
        let options = subnet.options("h2").timeout(Duration::from_millis(500));
        let client = Client::open_with(&options.retries(40)).await.unwrap();
        let standby = client.node_record(guid(3)).await.unwrap();
        let interest = InformInfo::trap(TrapNumber::OUT_OF_SERVICE);
        let mut departures = client.subscribe(interest).await.unwrap();

        subnet.kill_manager("h1");
        // A query that slipped in before the kill took effect proves nothing.
        while client.local_port().await.unwrap().subnet_manager().unwrap().lid() != standby.lid() {
            client.node_record(guid(4)).await.unwrap();
        }
        assert_eq!(client.node_record(guid(3)).await.unwrap().lid(), standby.lid());

        assert_eq!(departures.recv().await.unwrap().unwrap_err().kind(), ErrorKind::Lagged);
        subnet.console(r#"Unlink "h4""#);
        assert_eq!(next(&mut departures).await.1, "fe80::10:7");
    });
}
