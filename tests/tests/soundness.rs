//! Safe code at its most awkward, on the embedded provider and with no runtime.

use std::pin::pin;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use futures::FutureExt;
use rdma_core::*;
use rdma_tests::assert_fails;

fn domain() -> ProtectionDomain {
    ProtectionDomain::new(&Device::open(Device::SOFT).unwrap()).unwrap()
}

fn queue(domain: &ProtectionDomain) -> (CompletionQueue, CompletionChannel) {
    CompletionQueue::new(domain.device(), &CompletionQueueOptions::new()).unwrap()
}

fn shallow() -> QueuePairOptions {
    QueuePairOptions::new().send_depth(1).receive_depth(1).peer_timeout(Duration::from_secs(600))
}

/// Connects to a peer that never answers, so that what is posted stays in flight.
fn silent_peer(pair: &QueuePair, queue: &CompletionQueue) -> QueuePair {
    let peer = QueuePair::new(pair.domain(), queue, &shallow()).unwrap();
    pair.connect(&peer.endpoint().unwrap()).unwrap();
    peer
}

#[test]
fn settling_fails_when_the_last_of_many_queue_pairs_loses_its_channel() {
    let domain = domain();
    let ((live, _channel), (doomed, doomed_channel)) = (queue(&domain), queue(&domain));
    let make = |queue| QueuePair::new(&domain, queue, &shallow()).unwrap();
    let pairs: Vec<_> = std::iter::repeat_n(&live, 40).chain([&doomed]).map(make).collect();
    let _peers: Vec<_> = pairs.iter().map(|pair| silent_peer(pair, &live)).collect();
    let memory = domain.register(vec![0; pairs.len()]).unwrap();
    let target = domain.expose(vec![0; pairs.len()], Access::WRITE).unwrap();
    let pages = (0..pairs.len()).map(|index| Page::new(index, index as u64, 1));
    let transfer = Transfer::write(&memory, target.remote()).pages(pages).over(&pairs);
    assert!(transfer.now_or_never().is_none());

    let (mut settled, mut cx) = (pin!(memory.settled()), Context::from_waker(Waker::noop()));
    assert!(settled.as_mut().poll(&mut cx).is_pending());
    drop(doomed_channel);
    let answer = (0..4).find_map(|_| settled.as_mut().now_or_never());
    assert_fails(answer.expect("it still waits"), ErrorKind::Shutdown, &[]);
}

#[test]
fn a_used_receive_is_refused_at_once_where_it_can_never_be_posted() {
    let domain = domain();
    let (queue, _channel) = queue(&domain);
    let donor = QueuePair::new(&domain, &queue, &shallow()).unwrap();
    donor.submit_recv(1, domain.allocate(8).unwrap()).unwrap();
    drop(donor);
    let receive = queue.try_next().unwrap().1.unwrap_err().into_inner().unwrap();

    let shared = SharedReceiveQueue::new(&domain, &queue, &shallow()).unwrap();
    let pair = shared.queue_pair(&shallow()).unwrap();
    let refused = pair.execute(receive).now_or_never().expect("it waits").unwrap_err();
    assert!(refused.to_string().contains("cannot be executed"), "{refused}");
    let submitted = pair.submit(2, refused.into_inner().unwrap()).now_or_never();
    assert_fails(submitted.expect("it waits"), ErrorKind::InvalidInput, &["shared receive queue"]);
}

#[test]
fn a_forgotten_operation_never_gives_its_buffer_back() {
    let domain = domain();
    let pool = BufferPool::new(&domain, 8, 1).unwrap();
    let (queue, _channel) = queue(&domain);
    let pair = QueuePair::new(&domain, &queue, &shallow()).unwrap();
    let peer = silent_peer(&pair, &queue);
    let mut buffer = pool.try_take().unwrap();
    buffer.copy_from(b"intact").unwrap();
    let mut send = pair.execute(Request::send(buffer));
    assert!((&mut send).now_or_never().is_none());
    std::mem::forget(send);

    peer.submit_recv(1, domain.allocate(8).unwrap()).unwrap();
    peer.connect(&pair.endpoint().unwrap()).unwrap();
    let deadline = Instant::now() + Duration::from_secs(240);
    let received = loop {
        assert!(Instant::now() < deadline, "the message never came");
        match queue.try_next() {
            Some((_, received)) => break received.unwrap(),
            None => std::thread::yield_now(),
        }
    };
    assert_eq!(*received.into_buffer().unwrap(), *b"intact");
    drop(pair);
    assert_fails(pool.try_take(), ErrorKind::WouldBlock, &["in use"]);
}
