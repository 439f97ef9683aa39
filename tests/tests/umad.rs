//! `rdma-mad` through the kernel's umad device, against a subnet administrator played by an agent on
//! the same port. The tests run one at a time, since a port's requests go to one agent.
//!
//! Soft-RoCE has no queue pair 0 and no LIDs, and routes these replies only between IPv6 GIDs.

use std::collections::HashSet;
use std::process::Command;
use std::time::Duration;

use futures::future::join_all;
use rdma_mad::attributes::{InformInfo, NodeRecord};
use rdma_mad::{
    Agent, Class, Client, ClientOptions, DirectedRoute, ErrorKind, Gid, Guid, Lid, LinkLayer,
    Message, Method, Reply, Request,
};
use rdma_tests::run;
use tokio::join;

const SA: Class = Class::SUBNET_ADMINISTRATION;

fn gid() -> Gid {
    "fd00::2".parse().unwrap()
}

fn options() -> ClientOptions {
    ClientOptions::new().device("rxe0").subnet_manager(gid()).timeout(Duration::from_secs(30))
}

async fn open(options: ClientOptions) -> (Client, Agent) {
    let client = Client::open_with(&options).await.unwrap();
    let administrator = client.listen(SA, &[Method::GET, Method::GET_TABLE, Method::SET]).await;
    (client, administrator.unwrap())
}

/// A NodeRecord that matches a query is the query itself.
fn echo(agent: &mut Agent, request: &Message) {
    agent.reply(request, &Reply::new(request.data())).unwrap();
}

async fn echo_next(agent: &mut Agent) -> Message {
    let request = agent.recv().await.unwrap();
    echo(agent, &request);
    request
}

fn port_guid(request: &Message) -> u64 {
    NodeRecord::from_bytes(request.data()).unwrap().port_guid().get()
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn tables_of_up_to_2000_records_arrive_whole() {
    run(async {
        let (client, mut administrator) = open(options()).await;
        for count in [2000, 0, 1, 2, 25] {
            let records = (0..count).map(|index| rdma_tests::pattern(index, 108));
            let records: Vec<_> =
                records.map(|bytes| NodeRecord::from_bytes(&bytes).unwrap()).collect();
            let serve = async {
                let request = administrator.recv().await.unwrap();
                administrator.reply(&request, &Reply::table(&records)).unwrap();
            };
            let (table, ()) = join!(client.get_table(NodeRecord::query()), serve);
            assert!(table.unwrap() == records, "a table of {count}");
        }
    });
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn concurrent_queries_are_answered_out_of_order() {
    run(async {
        let (client, mut administrator) = open(options().max_outstanding(20)).await;
        let serve = async {
            for _ in 0..10 {
                let mut requests = Vec::new();
                for _ in 0..20 {
                    requests.push(administrator.recv().await.unwrap());
                }
                requests.iter().rev().for_each(|request| echo(&mut administrator, request));
            }
        };
        let queries = join_all((0..200).map(|guid| client.node_record(Guid::new(guid))));
        let guids = join!(queries, serve).0.into_iter().map(|node| node.unwrap().port_guid().get());
        assert!(guids.eq(0..200));
    });
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn silence_is_three_attempts_and_a_timeout_and_late_replies_do_no_harm() {
    run(async {
        let (client, mut administrator) = open(options().timeout(Duration::from_millis(400))).await;
        let error = client.node_record(Guid::new(1)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
        let mut ids = HashSet::new();
        for _ in 0..3 {
            let late = echo_next(&mut administrator).await;
            assert!(port_guid(&late) == 1 && ids.insert(late.as_bytes()[8..16].to_vec()));
        }
        let serve = async {
            loop {
                assert_eq!(port_guid(&echo_next(&mut administrator).await), 2);
            }
        };
        tokio::select! {
            node = client.node_record(Guid::new(2)) => assert_eq!(node.unwrap().port_guid().get(), 2),
            () = serve => {}
        }
    });
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn cancelled_queries_give_up_their_places_and_their_replies_reach_nobody() {
    run(async {
        let (client, mut administrator) = open(options().max_outstanding(1)).await;
        for round in 0..20 {
            // The second is cancelled while it still waits for the first's place.
            let both = async {
                join!(biased; client.node_record(Guid::new(1000)), client.node_record(Guid::new(2000)))
            };
            let abandoned = tokio::select! {
                _ = both => unreachable!(),
                request = administrator.recv() => request.unwrap(),
            };
            assert_eq!(port_guid(&abandoned), 1000);
            let serve = async {
                if round % 2 == 0 {
                    echo(&mut administrator, &abandoned);
                } else {
                    administrator.reply(&abandoned, &Reply::table(&[[0; 108]; 50])).unwrap();
                }
                assert_eq!(port_guid(&echo_next(&mut administrator).await), round);
            };
            let (node, ()) = join!(client.node_record(Guid::new(round)), serve);
            assert_eq!(node.unwrap().port_guid().get(), round);
        }
    });
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn busy_and_a_redirect_lead_to_the_answer() {
    run(async {
        let (client, mut administrator) = open(options().timeout(Duration::from_secs(5))).await;
        let mut elsewhere = [0; 72];
        elsewhere[8..24].copy_from_slice(&gid().octets());
        elsewhere[30..40].copy_from_slice(&[0xff, 0xff, 0, 0, 0, 1, 0x80, 1, 0, 0]);
        let serve = async {
            for reply in [Reply::default().status(1), Reply::new(elsewhere).status(2)] {
                let request = administrator.recv().await.unwrap();
                administrator.reply(&request, &reply).unwrap();
            }
            echo_next(&mut administrator).await;
        };
        assert_eq!(join!(client.node_record(Guid::new(7)), serve).0.unwrap().port_guid().get(), 7);
    });
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_report_is_acknowledged_and_only_one_client_gets_them() {
    run(async {
        let (client, mut administrator) = open(options()).await;
        let subscribing = client.subscribe(InformInfo::all());
        let (subscription, request) = join!(subscribing, echo_next(&mut administrator));
        let mut subscription = subscription.unwrap();

        let other = Client::open_with(&options()).await.unwrap();
        assert_eq!(other.subscribe(InformInfo::all()).await.unwrap_err().kind(), ErrorKind::InUse);
        let report = Request::new(SA, Method::REPORT, 2).data([0x83, 0, 0, 4, 0, 65]);
        assert_eq!(other.call(request.source(), &report).await.unwrap().method().code(), 0x86);
        assert_eq!(subscription.recv().await.unwrap().unwrap().trap().code(), 65);
        join!(client.close(), echo_next(&mut administrator));
    });
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn a_vendors_class_is_called_and_answered() {
    run(async {
        let client = Client::open_with(&options()).await.unwrap();
        let class = Class::new(0x33, 1).with_oui(0x00_1405);
        let mut agent = client.listen(class, &[Method::SET]).await.unwrap();
        let request = Request::new(class, Method::SET, 0x99).modifier(5).data([7; 216]);
        let (reply, seen) = join!(client.call(gid(), &request), echo_next(&mut agent));
        assert_eq!((reply.unwrap().data(), seen.modifier()), (&[7; 216][..], 5));
    });
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn an_ethernet_port_says_that_it_has_no_subnet_administrator() {
    run(async {
        let client = Client::open().await.unwrap();
        assert_eq!(client.local_port().await.unwrap().link_layer(), LinkLayer::Ethernet);
        for error in [
            client.node_record(Guid::new(1)).await.unwrap_err(),
            client.subscribe(InformInfo::all()).await.unwrap_err(),
            client.node_info(DirectedRoute::local()).await.unwrap_err(),
            client.port_counters(Lid::new(1), 1).await.unwrap_err(),
            client.discover().await.unwrap_err(),
        ] {
            assert_eq!(error.kind(), ErrorKind::EthernetPort, "{error}");
        }
    });
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn removing_the_device_answers_every_waiter() {
    run(async {
        let rdma = |arguments: &str| {
            assert!(Command::new("rdma").args(arguments.split(' ')).status().unwrap().success());
        };
        let (client, mut administrator) = open(options().timeout(Duration::from_secs(600))).await;
        let remove = async {
            administrator.recv().await.unwrap();
            rdma("link delete rxe0");
            administrator.recv().await.unwrap_err()
        };
        let (query, agent) = join!(client.node_record(Guid::new(1)), remove);
        rdma("link add rxe0 type rxe netdev eth0");
        assert_eq!([query.unwrap_err().kind(), agent.kind()], [ErrorKind::DeviceLost; 2]);
    });
}
