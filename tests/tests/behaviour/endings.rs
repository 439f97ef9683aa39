//! However things end, every waiter is answered.

use std::pin::pin;
use std::time::Duration;

use futures::{StreamExt, poll};
use rdma_async::{
    CompletionQueue, CompletionQueueOptions, Connection, Error, ErrorKind, ProtectionDomain,
    QueuePair, QueuePairOptions, Request, SharedMemory, Wait,
};
use rdma_tests::*;

#[test]
fn dropping_a_connection_answers_the_peers_receives_and_sends() {
    on_both_runtimes(async || {
        let (client, server) = connections(&options().receive_depth(1)).await;
        client.send_slice(b"fills the queue").await.unwrap();
        let mut stuck = pin!(client.send(filled(client.domain(), b"stuck")));
        assert!(poll!(&mut stuck).is_pending());
        drop(server);
        assert!(client.recv().await.unwrap().is_none());
        let failure = stuck.await.unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::Disconnected);
        assert_eq!(*failure.into_inner().unwrap(), *b"stuck");
        assert_fails(client.close().await, ErrorKind::Disconnected, &[]);
    });
}

#[test]
fn both_ends_can_close_at_once_and_again() {
    on_both_runtimes(async || {
        let (client, server) = connections(&options()).await;
        tokio::try_join!(client.close(), server.close(), client.close()).unwrap();
        server.close().await.unwrap();
        assert!(client.recv().await.unwrap().is_none());
    });
}

#[test]
fn a_keep_alive_finds_a_peer_that_went_silent() {
    run(async {
        // Through shared memory, a queue pair that fails tells its peer.
        let watchful = options().peer_timeout(Duration::from_millis(200));
        let listener = listener(&options().keep_alive(None).shared_memory(SharedMemory::Off)).await;
        let watchful = watchful.keep_alive(Some(Duration::from_millis(20)));
        let client = Connection::connect_with(listener.local_addr(), &watchful).await.unwrap();
        let server = listener.accept().await.unwrap();
        server.queue_pair().fail(Error::new(ErrorKind::Other, "stops answering"));
        let error = client.recv().await.unwrap_err();
        assert_eq!(std::io::Error::from(error).kind(), std::io::ErrorKind::ConnectionReset);
    });
}

#[test]
fn failing_a_queue_pair_answers_everyone_with_the_cause() {
    run(async {
        let (left, _right) = queue_pairs(&QueuePairOptions::new().send_depth(2), Wait::Sleep);
        let buffer = || filled(left.domain(), b"x");
        left.submit(1, Request::send(buffer())).await.unwrap();
        let (posted, waiting, receiving, ()) =
            tokio::join!(left.send(buffer()), left.send(buffer()), left.recv(), async {
                tokio::task::yield_now().await;
                left.fail(Error::new(ErrorKind::Other, "the cause"));
            });
        let (_, tagged) = left.completion_queue().completions().next().await.unwrap();
        for failure in [posted.unwrap_err(), waiting.unwrap_err()] {
            assert_eq!(failure.to_string(), "the cause");
            assert_eq!(*failure.into_inner().unwrap(), *b"x");
        }
        assert_fails(receiving, ErrorKind::Other, &["the cause"]);
        assert_fails(tagged, ErrorKind::Other, &["the cause"]);
    });
}

#[test]
fn a_runtime_that_shuts_down_answers_waiters_elsewhere() {
    let home = runtime();
    let (listener, (client, _server)) = home.block_on(async {
        (listener(&options()).await, connections(&options().receive_depth(1)).await)
    });
    home.block_on(client.send_slice(b"fills the queue")).unwrap();
    run(async {
        let shut_down = async { home.shutdown_background() };
        let (sent, received, accepted, ()) = tokio::join!(biased; client.send_slice(b"stuck"), client.recv(), listener.accept(), shut_down);
        // The peer's end shuts down too, and may get its disconnect in first.
        let kind = sent.unwrap_err().kind();
        assert!(matches!(kind, ErrorKind::Shutdown | ErrorKind::Disconnected), "{kind:?}");
        assert!(received.map_or_else(|error| error.kind() == kind, |message| message.is_none()));
        assert_fails(accepted, ErrorKind::Shutdown, &["runtime"]);
    });
}

#[test]
fn a_task_that_panics_ends_its_own_connection_and_no_other() {
    on_both_runtimes(async || {
        let (client, server) = connections(&options().receive_depth(1)).await;
        let (near, far) = connections(&options()).await;
        let task = tokio::spawn(async move {
            server.send_slice(b"fills the queue").await.unwrap();
            let mut stuck = pin!(server.send_slice(b"stuck"));
            assert!(poll!(&mut stuck).is_pending());
            std::panic::resume_unwind(Box::new("on purpose"));
        });
        assert_eq!(task.await.unwrap_err().into_panic().downcast_ref(), Some(&"on purpose"));
        assert_eq!(*message(&client).await, *b"fills the queue");
        while client.recv().await.unwrap().is_some() {}
        near.send_slice(b"unharmed").await.unwrap();
        assert_eq!(*message(&far).await, *b"unharmed");
    });
}

/// Destroying a queue or an identifier waits for its events to be acknowledged.
#[test]
fn a_panic_unwinds_through_resources_that_have_events_waiting() {
    use rdma_core::cm::{Link, Listener, Route};
    use rdma_core::{CompletionQueue, DeviceChoice, QueuePair, Request, Turn};
    use rustix::event::{PollFd, PollFlags, Timespec, poll};

    fn wait_for_event(source: &impl std::os::fd::AsFd) {
        let limit = Timespec { tv_sec: 60, tv_nsec: 0 };
        assert_eq!(poll(&mut [PollFd::new(source, PollFlags::IN)], Some(&limit)), Ok(1));
    }

    let outcome = std::panic::catch_unwind(|| {
        let (domain, choice) =
            (ProtectionDomain::new(&device()).unwrap(), DeviceChoice::Device(device()));
        let sleeping = CompletionQueueOptions::new().wait(Wait::Sleep);
        let (queue, mut channel) = CompletionQueue::new(&device(), &sleeping).unwrap();
        let [left, right, client] =
            [(); 3].map(|()| QueuePair::new(&domain, &queue, &QueuePairOptions::new()).unwrap());
        left.connect(&right.endpoint().unwrap()).unwrap();
        right.connect(&left.endpoint().unwrap()).unwrap();

        let listener = Listener::bind((rdma_tests::host(), 0).into(), &choice, 1).unwrap();
        let route = Route::to(listener.local_addr(), &choice).unwrap();
        let link = Link::connect(&route, &client, &[]).unwrap();
        // On an adapter the request leaves only once the address and the route are resolved.
        let mut sources = [PollFd::new(&listener, PollFlags::IN)];
        while poll(&mut sources, Some(&Timespec { tv_sec: 0, tv_nsec: 1_000_000 })) != Ok(1) {
            assert_eq!(link.next_event().unwrap(), None);
        }

        // The second round takes the first one's event, and leaves one of its own waiting.
        for _ in 0..2 {
            while channel.turn().unwrap() == Turn::Again {}
            left.try_submit(1, Request::probe()).unwrap();
            wait_for_event(&channel);
        }
        wait_for_event(&listener);
        std::panic::resume_unwind(Box::new("on purpose"));
    });
    assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&"on purpose"));
}

#[test]
fn a_queue_pair_that_is_dropped_has_acknowledged_what_it_took() {
    run(async {
        let domain = ProtectionDomain::new(&device()).unwrap();
        for _ in 0..20 {
            // Polling one queue would send the acknowledgement for the other's sake.
            let [left, right] = [(); 2].map(|()| {
                let queue = CompletionQueue::new(&device(), &CompletionQueueOptions::new());
                QueuePair::with_queue(&domain, &queue.unwrap(), &QueuePairOptions::new()).unwrap()
            });
            left.connect(&right.endpoint().unwrap()).unwrap();
            right.connect(&left.endpoint().unwrap()).unwrap();
            right.post_recv(domain.allocate(8).unwrap()).unwrap();
            let take_and_leave = async move { drop(right.recv().await.unwrap()) };
            tokio::join!(biased; left.send(filled(&domain, b"last")), take_and_leave).0.unwrap();
        }
    });
}
