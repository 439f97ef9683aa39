//! Mistakes that would hang in silence are logged, counted, and ended by the stall timeout.

use std::time::Duration;

use rdma_async::{ByteStream, Connection, ConnectionOptions, ErrorKind, Result};
use rdma_tests::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

const LIMIT: Duration = Duration::from_secs(1);

/// A client with a stall timeout, and a server without one.
async fn impatient_client(options: ConnectionOptions) -> (Connection, Connection) {
    let listener = listener(&options).await;
    let impatient = options.stall_timeout(Some(LIMIT));
    let client = Connection::connect_with(listener.local_addr(), &impatient).await.unwrap();
    (client, listener.accept().await.unwrap())
}

async fn send_many(connection: &Connection, count: usize) -> Result<()> {
    for _ in 0..count {
        connection.send_slice(b"message").await?;
    }
    Ok(())
}

#[test]
fn by_default_a_stall_is_logged_once_and_counted_and_the_connection_goes_on() {
    let warnings = Warnings::collect();
    run(async {
        let before = device().counters().stalls();
        let (client, server) = connections(&options()).await;
        for stalls in 1..=2 {
            let receive_late = async {
                while client.counters().stalls() < stalls {
                    sleep(Duration::from_millis(50)).await;
                }
                for _ in 0..9 {
                    message(&server).await;
                }
            };
            tokio::join!(send_many(&client, 9), receive_late).0.unwrap();
        }
        assert_eq!([client.counters().stalls(), server.counters().stalls()], [2, 0]);
        assert!(device().counters().stalls() >= before + 2);
    });
    assert_eq!(warnings.take_count("`receive_depth`"), 1);
}

#[test]
fn two_ends_that_both_send_first_time_out() {
    run(async {
        let (client, server) = impatient_client(options()).await;
        let (near, far) = tokio::join!(send_many(&client, 9), send_many(&server, 9));
        assert_fails(near, ErrorKind::TimedOut, &["`stall_timeout`", "`receive_depth`"]);
        assert!(far.is_err());
        assert_eq!(client.counters().stalls(), 1);
    });
}

#[test]
fn requests_that_are_sent_ahead_to_an_echo_server_time_out() {
    run(async {
        let (client, server) = impatient_client(options()).await;
        tokio::spawn(async move {
            while let Ok(Some(message)) = server.recv().await {
                let _ = server.send(message).await;
            }
        });
        assert_fails(send_many(&client, 18).await, ErrorKind::TimedOut, &["`receive_depth`"]);
    });
}

#[test]
fn holding_every_received_buffer_times_out() {
    run(async {
        let (client, server) = impatient_client(options().max_held_buffers(4)).await;
        tokio::spawn(async move { send_many(&server, 13).await });
        let mut held = Vec::new();
        for _ in 0..12 {
            held.push(message(&client).await);
        }
        assert_fails(client.recv().await, ErrorKind::TimedOut, &["`max_held_buffers`"]);
    });
}

#[test]
fn holding_every_send_buffer_times_out() {
    run(async {
        let (client, _server) = impatient_client(options().max_held_buffers(1)).await;
        let _held = client.buffer().await.unwrap();
        assert_fails(client.buffer().await, ErrorKind::TimedOut, &["`max_held_buffers`"]);
    });
}

#[test]
fn a_stream_whose_peer_is_a_plain_connection_times_out() {
    run(async {
        let (client, _server) = impatient_client(options()).await;
        let error = ByteStream::new(client).unwrap().read_u8().await.unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::TimedOut);
        assert!(error.to_string().contains("`StreamListener`"), "{error}");
    });
}

#[test]
fn a_stream_whose_peer_does_not_read_times_out() {
    run(async {
        let (client, server) = impatient_client(options()).await;
        let [mut client, _server] = [client, server].map(|end| ByteStream::new(end).unwrap());
        let error = client.write_all(&pattern(0, 1 << 20)).await.unwrap_err();
        assert!(error.to_string().contains("not reading"), "{error}");
    });
}

#[test]
fn waiting_for_a_message_and_leaving_one_unread_are_no_stalls() {
    run(async {
        let (client, server) = impatient_client(options()).await;
        let (other, its_server) = impatient_client(options()).await;
        send_many(&its_server, 8).await.unwrap();
        assert!(timeout(2 * LIMIT, client.recv()).await.is_err());
        send_many(&server, 1).await.unwrap();
        assert_eq!([client.counters().stalls(), other.counters().stalls()], [0, 0]);
    });
}

#[test]
fn a_stall_timeout_of_zero_is_refused() {
    run(async {
        let options = options().stall_timeout(Some(Duration::ZERO));
        let refused = Connection::connect_with((host(), 1), &options).await;
        assert_fails(refused, ErrorKind::InvalidInput, &["stall_timeout"]);
    });
}
