//! Peers that stall, lie, vanish or speak something else.

use std::time::Duration;

use rdma_async::{Access, Connection, RemoteRegion};
use rdma_rpc::{CallLimits, Code, ErrorKind};
use rdma_tests::calls::*;
use rdma_tests::*;

use crate::fixture::wire::*;
use crate::fixture::*;

fn impatient() -> CallLimits {
    CallLimits::new().stall_timeout(Duration::from_secs(2))
}

/// Waits until the server holds nothing for anybody, and checks that it still serves.
async fn recovers(server: &Server) {
    until(|| server.metrics.open_connections() == 0).await;
    until_idle(&server.metrics).await;
    assert_eq!(server.client().call(ECHO, "fine").await.unwrap(), "fine");
}

#[test]
fn a_client_that_breaks_the_protocol_is_dropped() {
    let cases = [
        vec![1, 2, 3],
        frame(99, 0, 0, &[]),
        frame(CALL, 0, 0, &[0; 11]),
        call(0, ECHO, b"longer than its message")[..30].to_vec(),
        call(256, ECHO, &[]),
        [call(1, HANG, &[]), call(1, HANG, &[])].concat(),
        remote_call(0, ECHO, RemoteRegion::new(8, 0, 8)),
        frame(RELEASE, 0, 0, &[]),
        frame(REPLY, 0, 0, &[]),
    ];
    run(async {
        let server = Server::new().await;
        for case in cases {
            let client = connect(server.address).await;
            // The server may hang up before it has acknowledged this.
            let _ = client.send_slice(&case).await;
            until_closed(&client).await;
        }
        recovers(&server).await;
    });
}

#[test]
fn a_client_that_lies_about_a_length_gets_no_memory_for_long() {
    run(async {
        let server = Server::new().await;
        let (client, memory) =
            (connect(server.address).await, domain().register(vec![0; 9000]).unwrap());
        let grant = memory.grant(.., Access::READ, &client).await.unwrap();
        let claiming = |len| RemoteRegion::new(grant.remote().address(), len, grant.remote().key());

        client.send_slice(&remote_call(0, ECHO, claiming(u64::MAX))).await.unwrap();
        let mut answers = frames(&client).await;
        if answers.len() < 2 {
            answers.extend(frames(&client).await);
        }
        let (.., status) = answers.iter().find(|frame| frame.0 == STATUS).unwrap();
        assert_eq!(status[..4], Code::RESOURCE_EXHAUSTED.get().to_be_bytes());
        assert!(answers.contains(&(RELEASE, 0, vec![])));
        assert_eq!(server.metrics.bytes_held(), 0);

        let _ = client.send_slice(&remote_call(0, ECHO, claiming(1 << 20))).await;
        until_closed(&client).await;
        recovers(&server).await;
    });
}

#[test]
fn a_client_that_stalls_is_dropped_and_holds_bounded_memory_until_then() {
    run(async {
        let limits = impatient().max_body_size(100_000).max_bytes(300_000);
        let server = Server::with_limits(limits).await;
        let says_nothing = async {
            until_closed(&Connection::connect_with(server.address, &options()).await.unwrap())
                .await;
        };
        let reads_no_reply = async {
            let client = connect(server.address).await;
            let request = checked_request(1, 0, 100_000, 0);
            let calls = Vec::from_iter((0..200).flat_map(|id| call(id, CHECK, &request)));
            client.send_slice(&calls).await.unwrap();
            while let Ok(Some(_)) = client.recv().await {
                assert!(server.metrics.bytes_held() <= 300_000);
            }
        };
        let takes_no_message = async {
            let client = connect(server.address).await;
            for id in 0..40 {
                let _ = client.send_slice(&call(id, ECHO, &[0; 8000])).await;
            }
            until(|| client.queue_pair().error().is_some()).await;
        };
        tokio::join!(says_nothing, reads_no_reply, takes_no_message);
        recovers(&server).await;
    });
}

#[test]
fn a_client_that_takes_no_answers_gets_no_ids_back() {
    run(async {
        let server = Server::with_limits(CallLimits::new().max_calls(4)).await;
        let client = connect(server.address).await;
        let mut sent = 0;
        while client.send_slice(&call(sent % 4, ECHO, &[0; 8000])).await.is_ok() {
            sent += 1;
            assert!(sent < 100, "the server goes on queueing answers");
            until(|| {
                server.metrics.succeeded() >= sent.into() || server.metrics.open_connections() == 0
            })
            .await;
        }
        recovers(&server).await;
    });
}

#[test]
fn a_client_that_vanishes_leaves_nothing() {
    run(async {
        let server = Server::new().await;
        let client = connect(server.address).await;
        let calls = [call(0, HANG, &[]), call(1, CHECK, &checked_request(1, 0, 100_000, 0))];
        client.send_slice(&calls.concat()).await.unwrap();
        frames(&client).await;
        assert_eq!((server.metrics.in_flight(), server.metrics.bytes_held()), (1, 100_000));
        drop(client);
        recovers(&server).await;
    });
}

#[test]
fn a_server_of_another_protocol_or_version_is_named_as_such() {
    let mut newer = hello(true);
    newer[9..11].copy_from_slice(&[2, 3]);
    let cases = [
        (Some(hello(false)), "not an rdma-rpc server"),
        (Some(b"HTTP/1.1 400 Bad Request".to_vec()), "does not speak rdma-rpc"),
        (Some(newer), "versions 2 to 3"),
        (None, "no rdma-rpc hello"),
    ];
    run(async {
        let listener = listener(&options()).await;
        for (answer, words) in cases {
            let limits = if answer.is_some() { CallLimits::new() } else { impatient() };
            let call = tokio::spawn(client_with(listener.local_addr(), limits).call(ECHO, ()));
            let server = listener.accept().await.unwrap();
            message(&server).await;
            if let Some(answer) = answer {
                let _ = server.send_slice(&answer).await;
            }
            assert!(!failure(call.await.unwrap(), ErrorKind::Connect, words).may_have_run());
        }
    });
}

#[test]
fn a_server_that_breaks_the_protocol_fails_the_call_with_the_cause() {
    let claiming = |len| frame(REPLY, 1, 0, &RemoteRegion::new(4096, len, 8).to_bytes());
    let cases = [
        (frame(REPLY, 0, 7, &[]), ErrorKind::ConnectionLost, "call 7, which is not waiting"),
        (frame(RELEASE, 0, 0, &[]), ErrorKind::ConnectionLost, "released a body"),
        (call(0, 0, &[]), ErrorKind::ConnectionLost, "only a client"),
        (claiming(u64::MAX), ErrorKind::TooLarge, "max_body_size"),
        (claiming(20_000), ErrorKind::ConnectionLost, "the connection ended"),
        (frame(STATUS, 0, 0, b"\0\0\0\x02\xff\x1b"), ErrorKind::Status, "\u{fffd}\\u{1b}"),
    ];
    run(async {
        let listener = listener(&options()).await;
        for (answer, kind, words) in cases {
            let call =
                tokio::spawn(client_with(listener.local_addr(), CallLimits::new()).call(0, ()));
            let server = accept(&listener).await;
            frames(&server).await;
            let _ = server.send_slice(&answer).await;
            assert!(failure(call.await.unwrap(), kind, words).may_have_run());
        }
    });
}
