//! The optional fields of completions: there where the device has them, and absent elsewhere.

use futures::StreamExt;
use rdma_async::{
    Capabilities, Completion, CompletionQueue, CompletionQueueOptions, ErrorKind, Fields,
    QueuePairOptions, Request, Wait,
};
use rdma_tests::{assert_fails, device, filled, queue_pairs, queue_pairs_on, run};

fn has_clock() -> bool {
    device().capabilities().contains(Capabilities::TIMESTAMPS)
}

fn optional(completion: &Completion) -> [bool; 3] {
    [
        completion.cvlan().is_some(),
        completion.timestamp().is_some(),
        completion.wall_clock().is_some(),
    ]
}

#[test]
fn wanted_times_reach_futures_and_the_stream_or_are_absent() {
    run(async {
        let options = CompletionQueueOptions::new().want(Fields::all());
        let queue = CompletionQueue::new(&device(), &options).unwrap();
        assert_eq!(queue.fields().contains(Fields::TIMESTAMP), has_clock());
        let (left, right) = queue_pairs_on(&queue, &QueuePairOptions::new());
        let before = device().clock().map(|clock| clock.now().unwrap());
        right.submit_recv(1, right.domain().allocate(8).unwrap()).unwrap();
        let sent = left.execute(Request::send(filled(left.domain(), b"when?"))).await.unwrap();
        let received = queue.completions().next().await.unwrap().1.unwrap();
        assert_eq!(received.byte_len(), 5);
        for completion in [sent, received] {
            assert_eq!(optional(&completion), [false, has_clock(), has_clock()]);
            if let Some((clock, before)) = device().clock().zip(before) {
                let stamped = clock.between(before, completion.timestamp().unwrap());
                assert!(stamped <= clock.between(before, clock.now().unwrap()));
            }
        }
    });
}

#[test]
fn fields_that_nobody_asked_for_are_absent() {
    run(async {
        let (left, _right) = queue_pairs(&QueuePairOptions::new(), Wait::default());
        assert_eq!(optional(&left.execute(Request::probe()).await.unwrap()), [false; 3]);
    });
}

#[test]
fn a_required_field_is_there_or_the_error_names_it_and_the_device() {
    run(async {
        let options = CompletionQueueOptions::new().require(Fields::TIMESTAMP);
        match CompletionQueue::new(&device(), &options) {
            queue if has_clock() => assert_eq!(queue.unwrap().fields(), Fields::TIMESTAMP),
            refused => {
                assert_fails(refused, ErrorKind::Unsupported, &[device().name(), "TIMESTAMP"])
            }
        }
    });
}
