//! Byte streams: flow control, half-close, and every way of ending.

use std::hash::{DefaultHasher, Hasher};
use std::io::{self, IoSlice};
use std::time::Duration;

use rdma_async::{
    ByteStream, Connection, ConnectionOptions, Error, ErrorKind, ReadHalf, Request, StreamListener,
    WriteHalf,
};
use rdma_tests::*;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

const WINDOW: usize = 512 * 1024;

fn stream_options() -> ConnectionOptions {
    ConnectionOptions::for_streams().device(device())
}

async fn streams_with(near: &ConnectionOptions, far: &ConnectionOptions) -> [ByteStream; 2] {
    let listener = StreamListener::bind_with((host(), 0), far).await.unwrap();
    let client = ByteStream::connect_with(listener.local_addr(), near).await.unwrap();
    [client, listener.accept().await.unwrap()]
}

async fn streams() -> [ByteStream; 2] {
    streams_with(&stream_options(), &stream_options()).await
}

/// Writes `total` random bytes in pieces of 1 byte to 256 KiB, and returns their hash.
async fn write_randomly(mut writer: WriteHalf, seed: u64, total: usize) -> u64 {
    let (mut random, mut hash) = (fastrand::Rng::with_seed(seed), DefaultHasher::new());
    let (source, mut left) = (pattern(seed as usize, 1 << 19), total);
    while left > 0 {
        let longest = 1 << random.u8(..=18);
        let piece = &source[random.usize(..1 << 18)..][..random.usize(1..=longest).min(left)];
        writer.write_all(piece).await.unwrap();
        hash.write(piece);
        left -= piece.len();
    }
    writer.shutdown().await.unwrap();
    hash.finish()
}

/// Reads to the end in random sizes, stalling eight times on the way, and returns the hash.
async fn read_fitfully(mut reader: ReadHalf, seed: u64, total: usize) -> u64 {
    let (mut random, mut hash) = (fastrand::Rng::with_seed(seed), DefaultHasher::new());
    let (mut room, mut read, mut stalls) = (vec![0; 1 << 18], 0, 0);
    loop {
        if read * 8 > stalls * total {
            stalls += 1;
            sleep(Duration::from_millis(random.u64(5..30))).await;
        }
        let longest = 1 << random.u8(..=18);
        let count = reader.read(&mut room[..random.usize(1..=longest)]).await.unwrap();
        if count == 0 {
            assert_eq!(read, total);
            return hash.finish();
        }
        hash.write(&room[..count]);
        read += count;
    }
}

async fn exchange(streams: [ByteStream; 2], total: usize) {
    let mut seeds = 0..;
    let [near, far] = streams.map(|stream| {
        let ((reader, writer), seed) = (stream.into_split(), seeds.next().unwrap());
        let reading = tokio::spawn(read_fitfully(reader, seed + 2, total));
        (tokio::spawn(write_randomly(writer, seed, total)), reading)
    });
    assert_eq!(near.0.await.unwrap(), far.1.await.unwrap());
    assert_eq!(far.0.await.unwrap(), near.1.await.unwrap());
}

#[test]
fn both_ends_write_at_once_to_readers_that_stall() {
    on_both_runtimes(async || exchange(streams().await, scaled(16 << 20).max(3 * WINDOW)).await);
}

#[test]
#[ignore = "long: tests/system/run large"]
fn both_ends_write_a_gibibyte_at_once() {
    on_both_runtimes(async || exchange(streams().await, scaled(1 << 30)).await);
}

#[test]
fn the_smallest_queues_and_unequal_ends_work() {
    let least = stream_options().max_message_size(1024).receive_depth(1).send_depth(1);
    let few_held = stream_options().max_held_buffers(1).send_depth(2);
    for (near, far) in [(&least, &least), (&least, &stream_options()), (&few_held, &options())] {
        run(async { exchange(streams_with(near, far).await, scaled(200_000)).await });
    }
}

#[test]
fn a_reader_that_stops_stops_the_writer_within_two_windows() {
    run(async {
        let [mut client, mut server] = streams().await;
        let (data, mut written) = (pattern(1, 4 * WINDOW), 0);
        while let Ok(count) =
            timeout(Duration::from_millis(200), client.write(&data[written..])).await
        {
            written += count.unwrap();
            assert!(written <= 2 * WINDOW);
        }
        // The other direction is not held up, and the cancelled write took nothing.
        server.write_u8(7).await.unwrap();
        assert_eq!(client.read_u8().await.unwrap(), 7);
        let mut received = vec![0; data.len()];
        tokio::try_join!(client.write_all(&data[written..]), server.read_exact(&mut received))
            .unwrap();
        assert!(received == data);
    });
}

#[test]
fn small_writes_do_not_use_up_the_window() {
    on_both_runtimes(async || {
        let talk = async |mut stream: ByteStream| {
            for number in 0..100 {
                stream.write_u8(number).await.unwrap();
                stream.flush().await.unwrap();
                sleep(Duration::from_millis(1)).await;
            }
            stream.write_all(&[0; 128 * 1024]).await.unwrap();
            stream.shutdown().await.unwrap();
            let mut received = Vec::new();
            stream.read_to_end(&mut received).await.unwrap();
            assert!(received.into_iter().eq((0..100).chain([0; 128 * 1024])));
        };
        futures::future::join_all(streams().await.map(talk)).await;
    });
}

#[test]
fn a_half_closed_stream_still_carries_the_answer() {
    let server = async |connection| {
        let mut stream = ByteStream::new(connection).unwrap();
        let mut lines = (&mut stream).lines();
        let mut answer = String::new();
        while let Some(line) = lines.next_line().await.unwrap() {
            answer.insert_str(0, &line);
        }
        stream.write_all(answer.repeat(20_000).as_bytes()).await.unwrap();
        stream.shutdown().await.unwrap();
    };
    let client = async |connection| {
        let mut stream = ByteStream::new(connection).unwrap();
        let slices = [&b"one\nt"[..], b"", b"wo\n"].map(IoSlice::new);
        assert_eq!(stream.write_vectored(&slices).await.unwrap(), 8);
        assert_eq!(stream.write(b"").await.unwrap(), 0);
        stream.shutdown().await.unwrap();
        assert_eq!(stream.write(b"late").await.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
        let mut answer = String::new();
        stream.read_to_string(&mut answer).await.unwrap();
        assert!(answer == "twoone".repeat(20_000));
        assert_eq!(stream.read(&mut [0]).await.unwrap(), 0);
    };
    two_ended(&stream_options(), server, client);
}

#[test]
fn a_client_can_write_before_the_server_accepts() {
    run(async {
        let listener = StreamListener::bind_with((host(), 0), &stream_options()).await.unwrap();
        let address = listener.local_addr();
        let mut client = ByteStream::connect_with(address, &stream_options()).await.unwrap();
        client.write_u64(7).await.unwrap();
        assert_eq!(listener.accept().await.unwrap().read_u64().await.unwrap(), 7);
    });
}

#[test]
fn a_dropped_stream_delivers_what_was_written_and_then_refuses_more() {
    on_both_runtimes(async || {
        let [mut client, mut server] = streams().await;
        let data = pattern(2, WINDOW);
        client.write_all(&data).await.unwrap();
        drop(client);
        let mut received = Vec::new();
        server.read_to_end(&mut received).await.unwrap();
        assert!(received == data);
        let refused = tokio::io::copy(&mut tokio::io::repeat(0), &mut server).await.unwrap_err();
        assert_eq!(refused.kind(), io::ErrorKind::BrokenPipe);
    });
}

#[test]
fn a_shutdown_fails_if_the_peer_never_got_the_data() {
    run(async {
        let [mut client, server] = streams().await;
        client.write_all(&vec![0; WINDOW + WINDOW / 4]).await.unwrap();
        assert!(timeout(Duration::from_millis(50), client.shutdown()).await.is_err());
        server.abort();
        assert_eq!(client.shutdown().await.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
        assert!(client.flush().await.is_err());
    });
}

#[test]
fn a_dropped_stream_makes_room_for_a_peer_that_writes_before_it_reads() {
    run(async {
        let [mut client, mut server] = streams().await;
        client.write_all(&vec![1; WINDOW + WINDOW / 2]).await.unwrap();
        drop(client);
        server.write_all(&vec![2; 3 * WINDOW]).await.unwrap();
        assert_eq!(server.read_to_end(&mut Vec::new()).await.unwrap(), WINDOW + WINDOW / 2);
    });
}

#[test]
fn an_abort_or_a_panic_is_an_error_after_the_data() {
    on_both_runtimes(async || {
        for panics in [false, true] {
            let [mut client, mut server] = streams().await;
            client.write_all(b"partial").await.unwrap();
            assert_eq!(server.fill_buf().await.unwrap(), b"partial");
            let ending = tokio::spawn(async move {
                if panics {
                    std::panic::resume_unwind(Box::new(()));
                }
                client.abort();
            });
            assert_eq!(ending.await.is_err(), panics);
            let mut received = Vec::new();
            let error = server.read_to_end(&mut received).await.unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::ConnectionReset, "{error}");
            assert_eq!(received, b"partial");
            assert!(server.read(&mut [0]).await.is_err() && server.shutdown().await.is_err());
        }
    });
}

#[test]
fn an_idle_stream_finds_a_peer_that_went_silent() {
    run(async {
        let watchful = stream_options().keep_alive(Some(Duration::from_millis(20)));
        let watchful = watchful.peer_timeout(Duration::from_millis(200));
        let listener = listener(&options().keep_alive(None)).await;
        let mut client = ByteStream::connect_with(listener.local_addr(), &watchful).await.unwrap();
        let server = listener.accept().await.unwrap();
        message(&server).await;
        server.queue_pair().fail(Error::new(ErrorKind::Other, "stops answering"));
        assert_eq!(client.read_u8().await.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
    });
}

#[test]
fn a_runtime_that_shuts_down_answers_a_reader_elsewhere() {
    let home = runtime();
    let [mut client, _server] = home.block_on(streams());
    run(async {
        let (read, ()) =
            tokio::join!(biased; client.read_u8(), async { home.shutdown_background() });
        assert!(read.unwrap_err().to_string().contains("runtime"));
    });
}

/// A header and a payload.
type Raw = (u32, &'static [u8]);

const HELLO: Raw = (0x0100_0004, b"RDBS\0\0\0\x01\0\0\x04\0");

async fn send_raw(connection: &Connection, (header, payload): Raw) {
    let request = Request::send(filled(connection.domain(), payload)).with_immediate(header);
    // The stream may disconnect before it acknowledges.
    let _ = connection.queue_pair().execute(request).await;
}

#[test]
fn a_peer_that_follows_the_documented_format_is_understood() {
    run(async {
        let (raw, connection) = connections(&stream_options()).await;
        let mut stream = ByteStream::new(connection).unwrap();
        let expect = async |header, payload: &[u8]| {
            let message = raw.recv_completion().await.unwrap().unwrap();
            assert_eq!(message.immediate(), Some(header));
            assert_eq!(*message.into_buffer().unwrap(), *payload);
        };
        expect(0x0100_0010, b"RDBS\0\0\0\x01\0\0\x80\0").await;
        for message in [HELLO, (0x0200_0000, b"ping"), (0x0400_0000, b"")] {
            send_raw(&raw, message).await;
        }
        let (reader, writer) = stream.halves();
        assert_eq!(tokio::io::copy_buf(reader, writer).await.unwrap(), 4);
        stream.shutdown().await.unwrap();
        expect(0x0200_0001, b"ping").await;
        expect(0x0400_0000, b"").await;
    });
}

/// The credits tell the peer that its data arrived, even if the acknowledgement was lost.
#[test]
fn a_stream_returns_its_last_credits_before_it_disconnects() {
    run(async {
        let (raw, connection) = connections(&stream_options()).await;
        let mut stream = ByteStream::new(connection).unwrap();
        send_raw(&raw, HELLO).await;
        stream.shutdown().await.unwrap();
        send_raw(&raw, (0x0200_0000, b"reply")).await;
        send_raw(&raw, (0x0400_0000, b"")).await;
        assert_eq!(stream.read_to_end(&mut Vec::new()).await.unwrap(), 5);
        drop(stream);
        let mut headers = Vec::new();
        while let Some(message) = raw.recv_completion().await.unwrap() {
            headers.extend(message.immediate());
        }
        assert_eq!(headers, [0x0100_0010, 0x0400_0000, 0x0300_0001]);
    });
}

#[test]
fn a_peer_that_breaks_the_rules_is_named_and_cut_off() {
    let full: Raw = (0x0200_0000, &[0; 1024]);
    let cases: [(&[Raw], &str); 5] = [
        (&[(0, b"GET / HTTP/1.1")], "both ends"),
        (&[(0x0100_0004, b"RDBS\0\0\0\x02")], "version 2"),
        (&[HELLO, HELLO], "second hello"),
        (&[HELLO, (0x0300_ffff, b"")], "65,535 credits"),
        (&[HELLO, full, full], "no credit"),
    ];
    for (messages, expected) in cases {
        run(async {
            let (raw, far) = connections(&options().max_message_size(1024).receive_depth(5)).await;
            let mut stream = ByteStream::new(far).unwrap();
            message(&raw).await;
            for &message in messages {
                send_raw(&raw, message).await;
            }
            assert!(raw.recv().await.unwrap().is_none());
            let error = stream.read_to_end(&mut Vec::new()).await.unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::InvalidData);
            assert!(error.to_string().contains(expected), "{error}");
        });
    }
}

#[test]
fn a_message_size_that_is_too_small_is_refused_at_once() {
    run(async {
        let bound = StreamListener::bind_with((host(), 0), &options().max_message_size(64)).await;
        assert_fails(bound, ErrorKind::InvalidInput, &["max_message_size", "1024"]);
    });
}
