//! What an adapter would pay a bus transaction for, as the double counts it.

use futures::{SinkExt, StreamExt};
use rdma_core::*;
use rdma_tests::assert_fails;

use crate::fixture::{Host, bus_transactions, connect, finish, refuse_after};

const COUNT: u32 = 960;

/// How many send doorbells, send completions and receive doorbells `action` takes.
fn cost_of(action: impl FnOnce()) -> [u32; 3] {
    let before = bus_transactions();
    action();
    let after = bus_transactions();
    std::array::from_fn(|index| after[index] - before[index])
}

#[test]
#[ignore = "needs the double"]
fn a_pipeline_of_sixteen_or_more_takes_one_doorbell_and_one_completion_for_eight() {
    let (host, _channel) = Host::new("double_ib");
    let memory = host.domain.expose(vec![0; 8], Access::WRITE).unwrap();
    let write = || Request::write(host.buffer(), memory.remote());
    let (pair, _peer) = connect(host.pair(64), host.pair(1));
    let futures = cost_of(|| (0..COUNT).for_each(|_| drop(finish(pair.execute(write())).unwrap())));
    assert_eq!(futures, [COUNT, COUNT, 0]);
    for (depth, per_doorbell) in [(16, 8), (40, 16), (64, 16)] {
        let counted = pair.counters().doorbells();
        let [doorbells, completions, _] = cost_of(|| {
            let mut pipeline = pair.pipeline();
            (0..depth).for_each(|_| pipeline.push(write()).unwrap());
            for _ in depth..COUNT {
                let work = finish(pipeline.next()).unwrap().unwrap().into_work();
                pipeline.push(work).unwrap();
            }
            assert_eq!(finish(pipeline.count()), depth as usize);
        });
        println!("depth {depth}: {doorbells} doorbells for {COUNT}");
        assert!(doorbells <= COUNT / per_doorbell, "{doorbells} at depth {depth}");
        assert_eq!(completions, doorbells);
        assert_eq!(pair.counters().doorbells() - counted, u64::from(doorbells));
    }
}

#[test]
#[ignore = "needs the double"]
fn a_sink_and_chained_receives_take_one_doorbell_for_thirty_two_messages() {
    let (host, _channel) = Host::new("double_ib");
    let shared = SharedReceiveQueue::new(&host.domain, &host.queue, &crate::fixture::options(32));
    let shared = shared.unwrap();
    let (pair, peer) = connect(host.pair(64), host.pair(32));
    let sharing = shared.queue_pair(&QueuePairOptions::new()).unwrap();
    let (other, _sharing) = connect(host.pair(64), sharing);
    let buffers = || std::iter::repeat_with(|| host.buffer());
    let cost = cost_of(|| {
        let mut sinks = [pair.sink(), other.sink()];
        for _ in 0..COUNT / 64 {
            peer.post_recv_all(buffers()).unwrap();
            shared.post_recv_all(buffers()).unwrap();
            for sink in &mut sinks {
                (0..32).for_each(|_| finish(sink.feed(Request::send(host.buffer()))).unwrap());
                finish(sink.flush()).unwrap();
            }
            (0..32)
                .for_each(|_| drop((finish(peer.recv()).unwrap(), finish(shared.recv()).unwrap())));
        }
    });
    assert_eq!(cost, [COUNT / 32; 3]);
}

#[test]
#[ignore = "needs the double"]
fn nothing_is_posted_after_a_chain_that_the_device_refused() {
    let (host, _channel) = Host::new("double_ib");
    for taken in [0, 2] {
        let memory = host.domain.expose(vec![0; 8], Access::WRITE).unwrap();
        let write = || Request::write(host.buffer(), memory.remote());
        let (pair, _peer) = connect(host.pair(8), host.pair(1));
        let mut pipeline = pair.pipeline();
        (0..4).for_each(|_| pipeline.push(write()).unwrap());
        refuse_after(taken, true);
        pipeline.post();
        refuse_after(-1, false);
        assert!(pipeline.push(write()).is_err());
        let failures = finish(pipeline.map(|result| result.unwrap_err()).collect::<Vec<_>>());
        // The device may still be using the buffers of a chain that it took a part of.
        let returned = Vec::from_iter(failures.into_iter().map(|it| it.into_inner().is_some()));
        assert_eq!(returned, [taken == 0; 4]);

        let (pair, _peer) = connect(host.pair(8), host.pair(1));
        let mut sink = pair.sink();
        (0..4).for_each(|_| finish(sink.feed(write())).unwrap());
        refuse_after(taken, true);
        let kind = finish(sink.flush()).unwrap_err().kind();
        refuse_after(-1, false);
        assert_fails(finish(sink.send(write())), kind, &["post"]);
        assert_fails(finish(sink.close()), kind, &["post"]);
    }
}

#[test]
#[ignore = "needs the double"]
fn receives_that_the_device_refused_give_their_room_and_buffers_back() {
    let (host, _channel) = Host::new("double_ib");
    let (pair, peer) = connect(host.pair(8), host.pair(8));
    let pool = BufferPool::new(&host.domain, 8, 8).unwrap();
    let buffers = || std::iter::from_fn(|| pool.try_take().ok());
    refuse_after(3, false);
    assert!(peer.post_recv_all(buffers()).is_err());
    assert_eq!(peer.receive_room(), 5);
    peer.post_recv_all(buffers()).unwrap();
    for _ in 0..8 {
        finish(pair.execute(Request::send(host.buffer()))).unwrap();
        finish(peer.recv()).unwrap();
    }
}
