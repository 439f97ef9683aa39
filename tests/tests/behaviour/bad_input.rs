//! Each mistake gets an error that names the cause, and breaks nothing that it need not.

use std::time::Duration;

use rdma_async::{
    CompletionQueue, CompletionQueueOptions, Connection, Device, ErrorKind, Listener,
    ProtectionDomain, QueuePair, QueuePairOptions, RemoteRegion, Request, RequestListener, Wait,
};
use rdma_tests::*;

#[test]
fn nobody_listens() {
    run(async {
        // Below the ports that the other tests are given.
        let answer = Connection::connect_with((host(), 7), &options()).await;
        assert_fails(answer, ErrorKind::Refused, &["nobody listens", "start the server"]);
    });
}

#[test]
fn a_server_that_never_answers_times_out() {
    run(async {
        let listener = RequestListener::bind_with((host(), 0), &options()).await.unwrap();
        let impatient = options().connect_timeout(Duration::from_millis(100));
        let answer = Connection::connect_with(listener.local_addr(), &impatient).await;
        assert_fails(answer, ErrorKind::TimedOut, &["connect_timeout"]);
    });
}

#[test]
fn an_unknown_device_lists_the_known_ones() {
    assert_fails(Device::open("mlx9"), ErrorKind::NoDevice, &["mlx9", device().name()]);
}

#[test]
fn an_address_without_a_port_is_explained() {
    run(async {
        assert_fails(
            Connection::connect("127.0.0.1").await,
            ErrorKind::InvalidInput,
            &["HOST:PORT"],
        );
        assert_fails(Listener::bind("127.0.0.1:99999").await, ErrorKind::InvalidInput, &["99999"]);
    });
}

#[test]
fn options_that_can_never_work_are_refused_at_once() {
    run(async {
        for (options, name) in [
            (options().max_message_size(0), "max_message_size"),
            (options().receive_depth(0), "receive_depth"),
            (options().send_depth(0), "send_depth"),
            (options().max_segments(1000), "max_segments"),
            (options().max_held_buffers(usize::MAX), "max_held_buffers"),
            (options().keep_alive(Some(Duration::ZERO)), "keep_alive"),
            (options().private_data([0; 197]), "private_data"),
        ] {
            let kind = ErrorKind::InvalidInput;
            assert_fails(Listener::bind_with((host(), 0), &options).await, kind, &[name]);
            assert_fails(Connection::connect_with((host(), 7), &options).await, kind, &[name]);
        }
    });
}

#[test]
fn refused_requests_leave_the_connection_working() {
    run(async {
        let (client, server) = connections(&options().max_message_size(100).send_depth(2)).await;
        let (pair, small) = (client.queue_pair(), || filled(client.domain(), b"ab"));
        let foreign = filled(&ProtectionDomain::new(&device()).unwrap(), b"ab");
        let invalid = ErrorKind::InvalidInput;

        let too_long = client.send_slice(&[0; 101]).await;
        assert_fails(too_long, ErrorKind::MessageTooLarge, &["101", "max_message_size"]);
        assert_fails(client.send(foreign).await, invalid, &["protection domain"]);
        assert_fails(
            pair.write(small(), RemoteRegion::new(0, 1, 0)).await,
            invalid,
            &["do not fit"],
        );
        let gathered = Request::send(vec![small(), small()]);
        assert_fails(pair.execute(gathered).await, invalid, &["max_segments"]);
        let batch: Vec<_> = (0..3).map(|_| Request::send(small())).collect();
        assert_fails(pair.execute(batch).await, invalid, &["send_depth"]);
        assert_fails(pair.execute(Vec::new()).await, invalid, &["batch"]);

        client.send_slice(b"fine").await.unwrap();
        assert_eq!(*message(&server).await, *b"fine");
    });
}

#[test]
fn a_completion_queue_admits_only_what_it_has_room_for() {
    run(async {
        let (domain, options) =
            (ProtectionDomain::new(&device()).unwrap(), QueuePairOptions::new());
        let queue = CompletionQueue::new(
            &device(),
            &CompletionQueueOptions::new().capacity(options.room() + 1).wait(Wait::Sleep),
        )
        .unwrap();
        let first = QueuePair::with_queue(&domain, &queue, &options).unwrap();
        let second = QueuePair::with_queue(&domain, &queue, &options);
        assert_fails(second, ErrorKind::ResourcesExhausted, &["larger"]);
        drop(first);
        QueuePair::with_queue(&domain, &queue, &options).unwrap();
    });
}

#[test]
fn a_buffer_cannot_grow_past_what_was_registered() {
    let mut buffer = ProtectionDomain::new(&device()).unwrap().allocate(8).unwrap();
    let start = buffer.as_ptr();
    assert!(buffer.set_len(9).is_err() && buffer.copy_from(&[0; 9]).is_err());
    assert_eq!((buffer.as_ptr(), buffer.len(), buffer.capacity()), (start, 8, 8));
}
