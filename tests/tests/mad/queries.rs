use std::time::Duration;

use rdma_mad::attributes::{JoinState, LinkRecord, McMemberRecord, NodeRecord, ServiceRecord};
use rdma_mad::{Client, ErrorKind, Guid, Lid};
use rdma_tests::{on_both_runtimes, run};
use tokio::join;

use crate::kind;
use crate::simulator::Simulator;

const GUID: Guid = Guid::new(0x10_0003);

#[test]
fn many_tasks_share_a_bounded_window_and_each_gets_its_own_answer() {
    on_both_runtimes(async || {
        let simulator = Simulator::start();
        let client = Client::open_with(&simulator.options().max_outstanding(8)).await.unwrap();
        let tasks: Vec<_> = (0..400)
            .map(|guid| {
                let client = client.clone();
                tokio::spawn(async move { client.node_record(Guid::new(guid)).await })
            })
            .collect();
        for _ in 0..50 {
            let mut window = Vec::new();
            for _ in 0..8 {
                window.push(simulator.recv(0).await);
            }
            assert!(!simulator.has_unread(0));
            for request in window.iter().rev() {
                simulator.send(0, &request.reply(0)).await;
            }
        }
        for (guid, task) in (0..).zip(tasks) {
            assert_eq!(task.await.unwrap().unwrap().port_guid().get(), guid);
        }
    });
}

#[test]
fn errors_name_the_query_and_the_cause() {
    run(async {
        let simulator = Simulator::start();
        let client = simulator.client().await;
        let refuse = async { simulator.send(0, &simulator.recv(0).await.reply(0x0300)).await };
        assert_eq!(
            join!(client.node_record(GUID), refuse).0.unwrap_err().to_string(),
            "cannot get the NodeRecord with port_guid 0x0000000000100003: no such record (status 0x0300)"
        );

        let impatient = Client::open_with(&simulator.options().timeout(Duration::from_millis(5)))
            .await
            .unwrap();
        assert_eq!(kind(impatient.node_record(GUID).await), ErrorKind::TimedOut);
        simulator.state.send_modify(|state| state.sm_lid = 0);
        assert_eq!(kind(impatient.node_record(GUID).await), ErrorKind::NoSubnetManager);
    });
}

#[test]
fn a_named_manager_is_used_though_the_port_knows_none() {
    run(async {
        let simulator = Simulator::start();
        simulator.state.send_modify(|state| state.sm_lid = 0);
        let client =
            Client::open_with(&simulator.options().subnet_manager(Lid::new(77))).await.unwrap();
        let (record, request) = join!(client.node_record(GUID), simulator.echo(0));
        assert_eq!((record.unwrap().port_guid(), request.lid), (GUID, 77));
    });
}

#[test]
fn after_a_failover_the_retry_goes_to_the_new_manager() {
    run(async {
        let simulator = Simulator::start();
        let client =
            Client::open_with(&simulator.options().timeout(Duration::from_secs(2))).await.unwrap();
        let fabric = async {
            let first = simulator.recv(0).await;
            simulator.state.send_modify(|state| state.sm_lid = 9);
            simulator.send_with_status(0, &first.mad, 110).await;
            [first.lid, simulator.echo(0).await.lid]
        };
        let (record, lids) = join!(client.node_record(GUID), fabric);
        assert_eq!((record.unwrap().port_guid(), lids), (GUID, [1, 9]));
    });
}

#[test]
fn a_table_that_fills_its_datagram_is_truncated() {
    run(async {
        let simulator = Simulator::start();
        let client = simulator.client().await;
        for (records, expected) in [(0, Ok(0)), (24, Ok(24)), (25, Err(ErrorKind::Truncated))] {
            let fabric = async {
                let mut reply = simulator.recv(0).await.reply(0);
                (reply[26], reply[45]) = (1, 1);
                simulator.send(0, &reply[..56 + 8 * records]).await;
            };
            let (table, ()) = join!(client.get_table(LinkRecord::query()), fabric);
            assert_eq!(table.map(|table| table.len()).map_err(|error| error.kind()), expected);
        }
    });
}

#[test]
fn noise_is_ignored_and_a_short_record_is_malformed() {
    run(async {
        let simulator = Simulator::start();
        let client = simulator.client().await;
        let fabric = async {
            let reply = simulator.recv(0).await.reply(0);
            for noise in [&[][..], &[0xff; 10], &[0xff; 288], &[0; 288], &[0x81; 4000]] {
                simulator.send_raw(0, noise).await;
            }
            simulator.send(0, &reply[..23]).await;
            simulator.send(0, &reply[..100]).await;
        };
        assert_eq!(kind(join!(client.get(NodeRecord::query()), fabric).0), ErrorKind::Protocol);
    });
}

#[test]
fn a_cancelled_querys_reply_reaches_nobody_else() {
    run(async {
        let simulator = Simulator::start();
        let client = Client::open_with(&simulator.options().max_outstanding(1)).await.unwrap();
        let abandoned = tokio::select! {
            _ = client.node_record(Guid::new(1)) => unreachable!(),
            request = simulator.recv(0) => request,
        };
        let fabric = async {
            simulator.send(0, &abandoned.reply(0)).await;
            let request = simulator.recv(0).await;
            simulator.send(0, &abandoned.reply(0)).await;
            simulator.send(0, &request.reply(0)).await;
        };
        assert_eq!(join!(client.node_record(GUID), fabric).0.unwrap().port_guid(), GUID);
    });
}

#[test]
fn joins_and_services_default_to_the_local_port() {
    run(async {
        let simulator = Simulator::start();
        let client =
            Client::open_with(&simulator.options().m_key(0x77).sm_key(0x55)).await.unwrap();
        let fabric = async || {
            let mut node_info = simulator.recv(0).await.reply(0x8000);
            assert_eq!((node_info[1], node_info[31]), (0x81, 0x77));
            node_info[64 + 27] = 3;
            simulator.send(0, &node_info).await;
            assert_eq!(simulator.echo(0).await.mad[43], 0x55);
        };
        let method_and_mask = async || {
            let mad = simulator.echo(0).await.mad;
            (mad[3], u64::from_be_bytes(mad[48..56].try_into().unwrap()))
        };

        let member = join!(client.join(McMemberRecord::query()), fabric()).0.unwrap();
        assert_eq!(member.port_gid().to_string(), "fe80::3");
        assert_eq!(member.join_state(), JoinState::FULL_MEMBER);
        let (left, request) = join!(client.leave(&member), method_and_mask());
        assert_eq!((left.unwrap(), request), ((), (0x15, 0x1_0003)));

        let service = join!(client.register_service(ServiceRecord::query()), fabric()).0.unwrap();
        assert_eq!((service.gid(), service.p_key(), service.lease()), (member.port_gid(), !0, !0));
        let (deleted, request) = join!(client.delete_service(&service), method_and_mask());
        assert_eq!((deleted.unwrap(), request), ((), (0x15, 0b111)));
    });
}
