//! Cases that also run with a different provider at each end.

use std::time::Duration;

use rdma_async::{Access, Connection, ErrorKind, RemoteRegion, Request, Status};
use rdma_tests::*;

/// Around the padding, and around each path MTU.
const SIZES: [usize; 14] =
    [0, 1, 2, 3, 64, 65, 1023, 1024, 1025, 4095, 4096, 4097, 60_000, 300_001];
const LARGEST: usize = 300_001;

async fn until_the_end(connection: &Connection) {
    while let Ok(Some(_)) = connection.recv().await {}
}

/// Exposes 4 KiB of sevens, and checks that whatever the client tries leaves them so.
async fn guard(connection: Connection, access: Access) {
    let memory =
        connection.domain().expose(filled(connection.domain(), &[7; 4096]), access).unwrap();
    // The client may break the connection before this has been acknowledged.
    let _ = connection.send_slice(&memory.remote().to_bytes()).await;
    until_the_end(&connection).await;
    assert_eq!(*memory.revoke().unwrap(), [7; 4096]);
}

#[test]
fn messages_of_every_size_come_back_intact() {
    two_ended(&options().max_message_size(LARGEST), echo, async |client| {
        for size in SIZES {
            client.send_slice(&pattern(size, size)).await.unwrap();
            assert!(*message(&client).await == *pattern(size, size), "{size} bytes");
        }
        client.close().await.unwrap();
    });
}

#[test]
fn writes_and_reads_of_every_size_land_exactly() {
    let server = async |server: Connection| {
        let buffer = server.domain().allocate(LARGEST + 2).unwrap();
        let memory = server.domain().expose(buffer, Access::READ | Access::WRITE).unwrap();
        send_region(&server, memory.remote()).await;
        until_the_end(&server).await;
        let expected = [&[0], &*pattern(LARGEST, LARGEST), &[0]].concat();
        assert!(*memory.revoke().unwrap() == *expected);
    };
    two_ended(&options(), server, async |client| {
        let (remote, pair, domain) = (region(&client).await, client.queue_pair(), client.domain());
        for size in SIZES {
            let (part, bytes) = (remote.slice(1, size as u64).unwrap(), pattern(size, size));
            pair.write(filled(domain, &bytes), part).await.unwrap();
            let copy = pair.read(domain.allocate(size).unwrap(), part).await.unwrap();
            assert!(*copy == *bytes, "{size} bytes");
        }
        client.close().await.unwrap();
    });
}

#[test]
fn immediate_data_arrives_with_sends_and_writes() {
    let server = async |server: Connection| {
        let buffer = server.domain().allocate(9000).unwrap();
        let memory = server.domain().expose(buffer, Access::WRITE).unwrap();
        server.send_slice(&memory.remote().to_bytes()).await.unwrap();
        for expected in [(Some(0x0102_0304), false, 2), (Some(0), true, 9000), (None, false, 1)] {
            let got = server.recv_completion().await.unwrap().unwrap();
            assert_eq!((got.immediate(), got.is_remote_write(), got.byte_len()), expected);
        }
        assert!(*memory.revoke().unwrap() == *pattern(1, 9000));
        until_the_end(&server).await;
    };
    two_ended(&options(), server, async |client| {
        let (remote, domain) = (region(&client).await, client.domain());
        let batch = vec![
            Request::send(filled(domain, b"hi")).with_immediate(0x0102_0304),
            Request::write(filled(domain, &pattern(1, 9000)), remote).with_immediate(0),
            Request::send(filled(domain, b"!")),
        ];
        assert_eq!(client.queue_pair().execute(batch).await.unwrap().byte_len(), 9003);
        client.close().await.unwrap();
    });
}

#[test]
fn both_ends_send_at_once_and_order_holds() {
    let end = async |connection: Connection| {
        let sending = async {
            for number in 0..300 {
                connection.send_slice(&pattern(number, number * 20)).await.unwrap();
            }
        };
        let receiving = async {
            for number in 0..300 {
                assert!(*message(&connection).await == *pattern(number, number * 20));
            }
        };
        tokio::join!(sending, receiving);
        connection
    };
    two_ended(
        &options(),
        async |server| {
            let server = end(server).await;
            server.send_slice(b"done").await.unwrap();
            until_the_end(&server).await;
        },
        async |client| {
            let client = end(client).await;
            assert_eq!(*message(&client).await, *b"done");
            client.close().await.unwrap();
        },
    );
}

/// With the kernel's default of 655 ms for each time that the receiver is not ready, this would
/// outlast the watchdog.
#[test]
fn a_sender_that_outruns_its_receiver_slows_down_without_long_stalls() {
    let server = async |server: Connection| {
        for number in 0..600_u32 {
            tokio::time::sleep(Duration::from_millis(1)).await;
            assert_eq!(*message(&server).await, number.to_be_bytes());
        }
        until_the_end(&server).await;
    };
    two_ended(&options().receive_depth(1), server, async |client| {
        for first in (0..600_u32).step_by(20) {
            let request =
                |number: u32| Request::send(filled(client.domain(), &number.to_be_bytes()));
            let batch: Vec<_> = (first..first + 20).map(request).collect();
            client.queue_pair().execute(batch).await.unwrap();
        }
        client.close().await.unwrap();
    });
}

#[test]
fn messages_that_arrived_outlive_the_disconnect() {
    let server = async |server: Connection| {
        while server.queue_pair().error().is_none() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        for number in 0..8 {
            assert_eq!(*message(&server).await, [number]);
        }
        assert!(server.recv().await.unwrap().is_none());
        assert!(server.recv().await.unwrap().is_none());
        assert_fails(server.send_slice(b"late").await, ErrorKind::Disconnected, &["closed"]);
    };
    two_ended(&options(), server, async |client| {
        for number in 0..8 {
            client.send_slice(&[number]).await.unwrap();
        }
        client.close().await.unwrap();
    });
}

#[test]
fn keep_alives_are_invisible() {
    let options = options().keep_alive(Some(Duration::from_millis(2)));
    two_ended(&options, echo, async |client| {
        // A probe is counted once the peer has acknowledged it. Any message that the peer made of
        // one would be echoed, and would come before the reply below.
        let start = std::time::Instant::now();
        while client.counters().probes() < 10 {
            assert!(start.elapsed() < Duration::from_secs(60), "no keep-alives were sent");
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        client.send_slice(b"still here").await.unwrap();
        assert_eq!(*message(&client).await, *b"still here");
        client.close().await.unwrap();
    });
}

#[test]
fn a_wrong_key_is_refused_and_the_buffer_comes_back() {
    two_ended(
        &options(),
        async |server| guard(server, Access::WRITE).await,
        async |client| {
            let remote = region(&client).await;
            let wrong = RemoteRegion::new(remote.address(), remote.len(), remote.key() ^ 0x55);
            let write = client.queue_pair().write(filled(client.domain(), b"mine"), wrong);
            let failure = write.await.unwrap_err();
            assert_eq!(failure.status(), Some(Status::REMOTE_ACCESS_ERROR));
            assert_fails(Err::<(), _>(failure.error().clone()), ErrorKind::RemoteAccess, &["key"]);
            assert_eq!(*failure.into_inner().unwrap(), *b"mine");
            assert_fails(client.send_slice(b"after").await, ErrorKind::RemoteAccess, &["key"]);
        },
    );
}

#[test]
fn a_write_past_the_end_changes_nothing() {
    two_ended(
        &options(),
        async |server| guard(server, Access::WRITE).await,
        async |client| {
            let remote = region(&client).await;
            let beyond = RemoteRegion::new(remote.address() + 4090, 8, remote.key());
            let write = client.queue_pair().write(filled(client.domain(), &[1; 8]), beyond);
            assert_fails(write.await, ErrorKind::RemoteAccess, &["out of bounds"]);
        },
    );
}

#[test]
fn memory_exposed_for_reading_cannot_be_written() {
    two_ended(
        &options(),
        async |server| guard(server, Access::READ).await,
        async |client| {
            let remote = region(&client).await;
            let write = client.queue_pair().write(filled(client.domain(), &[1; 8]), remote);
            assert_fails(write.await, ErrorKind::RemoteAccess, &["not granted"]);
        },
    );
}

#[test]
fn memory_exposed_for_writing_cannot_be_read() {
    two_ended(
        &options(),
        async |server| guard(server, Access::WRITE).await,
        async |client| {
            let remote = region(&client).await;
            let read = client.queue_pair().read(client.domain().allocate(8).unwrap(), remote);
            assert_fails(read.await, ErrorKind::RemoteAccess, &["not granted"]);
        },
    );
}

#[test]
fn a_message_too_large_for_its_receiver_tells_both_ends() {
    let server = async |server: Connection| {
        assert_fails(server.recv().await, ErrorKind::MessageTooLarge, &["max_message_size"]);
    };
    two_ended(&options().max_message_size(100), server, async |client| {
        let send = client.queue_pair().send(client.domain().allocate(101).unwrap());
        assert_fails(send.await, ErrorKind::MessageTooLarge, &["max_message_size"]);
    });
}
