//! The verbs provider on the libibverbs double, for what Soft-RoCE cannot show.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::time::Duration;

use futures::StreamExt;
use rdma_async::{
    Access, Capabilities, CompletionQueue, CompletionQueueOptions, DatagramAddress,
    DatagramOptions, DatagramPair, Device, DeviceEvent, DeviceEvents, Endpoint, ErrorKind, Fields,
    Lid, LinkLayer, Path, ProtectionDomain, QueuePair, QueuePairOptions, Request,
};
use rdma_tests::{assert_fails, filled, queue_pairs_on, run};

/// One of the double's own functions. `F` must be its type.
unsafe fn control<F: Copy>(name: &str) -> F {
    // SAFETY: the caller's promise, and the library is never unloaded.
    unsafe {
        *std::mem::ManuallyDrop::new(libloading::Library::new("libibverbs.so.1").unwrap())
            .get(name)
            .unwrap()
    }
}

fn refuse_after(count: c_int, lasting: bool) {
    // SAFETY: this is the function's type.
    unsafe { control::<extern "C" fn(c_int, bool)>("double_refuse_after")(count, lasting) }
}

fn be_busy(polls: c_int) {
    // SAFETY: this is the function's type.
    unsafe { control::<extern "C" fn(c_int)>("double_be_busy")(polls) }
}

fn haunt(on: bool) {
    // SAFETY: this is the function's type.
    unsafe { control::<extern "C" fn(bool)>("double_haunt")(on) }
}

fn skip_seconds(seconds: u32) {
    // SAFETY: this is the function's type.
    unsafe { control::<extern "C" fn(u32)>("double_skip_seconds")(seconds) }
}

fn raise_event(device: &CStr, code: c_int) {
    // SAFETY: this is the function's type, and the name is terminated.
    unsafe {
        control::<extern "C" fn(*const c_char, c_int)>("double_raise_event")(device.as_ptr(), code)
    }
}

fn queue(device: &str, options: CompletionQueueOptions) -> rdma_async::Result<CompletionQueue> {
    CompletionQueue::new(&Device::open(device).unwrap(), &options)
}

fn wanting(device: &str, fields: Fields) -> CompletionQueue {
    queue(device, CompletionQueueOptions::new().want(fields)).unwrap()
}

#[test]
#[ignore = "needs the double"]
fn each_device_reports_its_link_layer_capabilities_and_fields() {
    run(async {
        let basic = Capabilities::DATAGRAMS | Capabilities::VNIC;
        let modern = basic
            | Capabilities::SHARED_RECEIVES
            | Capabilities::ATOMICS
            | Capabilities::TIMESTAMPS;
        let frames =
            Capabilities::RAW_PACKETS | Capabilities::CVLAN_STRIPPING | Capabilities::HASHING;
        let omni_path = modern | Capabilities::NATIVE_VNIC;
        for (name, link_layer, capabilities, fields) in [
            (
                "double_eth",
                LinkLayer::Ethernet,
                modern | frames | Capabilities::WINDOWS,
                Fields::all(),
            ),
            ("double_ib", LinkLayer::InfiniBand, omni_path, Fields::TIMESTAMP | Fields::WALL_CLOCK),
            ("double_picky", LinkLayer::InfiniBand, omni_path, Fields::TIMESTAMP),
            // Its port gives no link layer, and it has no extended verbs.
            ("double_old", LinkLayer::InfiniBand, basic, Fields::empty()),
        ] {
            let queue = wanting(name, Fields::all());
            let (device, (pair, _peer)) =
                (queue.device(), queue_pairs_on(&queue, &QueuePairOptions::new()));
            assert_eq!(device.ports().unwrap()[0].link_layer(), link_layer, "{name}");
            assert_eq!((device.capabilities(), queue.fields()), (capabilities, fields), "{name}");
            let completion = pair.execute(Request::probe()).await.unwrap();
            let times = (completion.timestamp().is_some(), completion.wall_clock().is_some());
            assert_eq!(
                times,
                (fields.contains(Fields::TIMESTAMP), fields.contains(Fields::WALL_CLOCK))
            );
        }
        let both = CompletionQueueOptions::new().require(Fields::TIMESTAMP | Fields::WALL_CLOCK);
        assert_fails(
            queue("double_picky", both),
            ErrorKind::Unsupported,
            &["double_picky", "WALL_CLOCK"],
        );
    });
}

#[test]
#[ignore = "needs the double"]
fn infiniband_ports_connect_by_lid() {
    run(async {
        let domain = ProtectionDomain::new(&Device::open("double_ib").unwrap()).unwrap();
        let probe = async |change: fn(Endpoint) -> Endpoint| {
            let [left, right] =
                [(); 2].map(|()| QueuePair::new(&domain, &QueuePairOptions::new()).unwrap());
            assert_eq!(right.endpoint().unwrap().lid(), Some(Lid::new(7)));
            left.connect(&change(right.endpoint().unwrap())).unwrap();
            right.connect(&left.endpoint().unwrap()).unwrap();
            left.execute(Request::probe()).await
        };
        probe(|peer| peer).await.unwrap();
        let astray = probe(|peer| peer.with_path(Path::new().destination_lid(Lid::new(8)))).await;
        assert_fails(astray, ErrorKind::PeerLost, &[]);
    });
}

#[test]
#[ignore = "needs the double"]
fn an_infiniband_datagram_names_its_senders_lid() {
    run(async {
        let (queue, options) = (wanting("double_ib", Fields::all()), DatagramOptions::new());
        let domain = ProtectionDomain::new(queue.device()).unwrap();
        let pair = DatagramPair::with_queue(&domain, &queue, &options).unwrap();
        pair.post_recv(domain.allocate(4096).unwrap()).unwrap();
        let own = DatagramAddress::infiniband(Lid::new(7), pair.address().number());
        let own = own.with_path(Path::new().service_level(3));
        pair.send_to(filled(&domain, b"by LID"), &pair.address_handle(&own).unwrap())
            .await
            .unwrap();
        let datagram = pair.recv().await.unwrap();
        assert_eq!((datagram.payload(), datagram.sender()), (&b"by LID"[..], own));
        assert!(datagram.timestamp().is_some());

        let queue = wanting("double_picky", Fields::TIMESTAMP);
        let domain = ProtectionDomain::new(queue.device()).unwrap();
        assert_fails(
            DatagramPair::with_queue(&domain, &queue, &options),
            ErrorKind::Unsupported,
            &["sender"],
        );
    });
}

#[test]
#[ignore = "needs the double"]
fn timestamps_give_durations_across_a_wrap_and_a_busy_poll_is_repeated() {
    run(async {
        let queue = wanting("double_ib", Fields::all());
        let (pair, _peer) = queue_pairs_on(&queue, &QueuePairOptions::new());
        let first = pair.execute(Request::probe()).await.unwrap();
        skip_seconds(7200);
        be_busy(3);
        let second = pair.execute(Request::probe()).await.unwrap();
        let (earlier, later) = (first.timestamp().unwrap(), second.timestamp().unwrap());
        assert!(later.ticks() < earlier.ticks());
        let by_wall_clock =
            second.wall_clock().unwrap().duration_since(first.wall_clock().unwrap()).unwrap();
        let by_ticks = queue.device().clock().unwrap().between(earlier, later);
        assert!(
            by_ticks.abs_diff(by_wall_clock) < Duration::from_nanos(20),
            "more than three ticks apart"
        );
    });
}

#[test]
#[ignore = "needs the double"]
fn a_partly_posted_batch_is_resumed_or_fails_the_queue_pair() {
    run(async {
        let (pair, _peer) =
            queue_pairs_on(&wanting("double_eth", Fields::empty()), &QueuePairOptions::new());
        let domain = pair.domain();
        let counter = domain.expose(domain.allocate(8).unwrap(), Access::ATOMIC).unwrap();
        let add = |_| Request::fetch_add(domain.allocate(8).unwrap(), counter.remote(), 1);
        let batch = || (0..8).map(add).collect::<Vec<_>>();
        refuse_after(3, false);
        assert_eq!(pair.execute(batch()).await.unwrap().fetched(), Some(7), "each is posted once");

        refuse_after(0, false);
        let refused = pair.execute(batch()).await.unwrap_err();
        assert_eq!(refused.into_inner().unwrap().requests().len(), 8);
        assert_eq!(pair.fetch_add(counter.remote(), 0).await.unwrap(), 8);

        refuse_after(3, true);
        assert!(
            pair.execute(batch()).await.unwrap_err().into_inner().is_none(),
            "the device has some"
        );
        refuse_after(-1, false);
        assert_fails(
            pair.execute(Request::probe()).await,
            ErrorKind::ResourcesExhausted,
            &["cannot post"],
        );
    });
}

#[test]
#[ignore = "needs the double"]
fn events_are_translated_and_the_stream_ends_with_the_device() {
    run(async {
        let events = DeviceEvents::new(&Device::open("double_old").unwrap()).unwrap();
        // The fourth is a path's migration, which is not reported.
        [10, 9, 18, 6, 11, 0, 14, 8].into_iter().for_each(|code| raise_event(c"double_old", code));
        let expected = [
            DeviceEvent::PortDown(1),
            DeviceEvent::PortUp(1),
            DeviceEvent::GidsChanged(1),
            DeviceEvent::PortReconfigured(1),
            DeviceEvent::CompletionQueueFailed,
            DeviceEvent::ReceiveQueueFailed,
            DeviceEvent::DeviceLost,
        ];
        assert_eq!(events.collect::<Vec<_>>().await, expected);
    });
}

#[test]
#[ignore = "needs the libibverbs double"]
fn repeated_and_unknown_completions_are_ignored() {
    run(async {
        let device = Device::open("double_eth").unwrap();
        let queue = CompletionQueue::new(&device, &CompletionQueueOptions::new()).unwrap();
        let (left, right) =
            queue_pairs_on(&queue, &QueuePairOptions::new().send_depth(1).receive_depth(1));
        haunt(true);
        for len in 1..=100 {
            right.post_recv(right.domain().allocate(100).unwrap()).unwrap();
            left.send(filled(left.domain(), &vec![7; len])).await.unwrap();
            assert_eq!(right.recv().await.unwrap().byte_len(), len);
        }
        haunt(false);
        assert_eq!((left.counters().operations(), right.counters().receives()), (100, 100));
    });
}

#[test]
#[ignore = "needs the double, on which operations finish as they are posted"]
fn a_task_whose_operations_finish_at_once_does_not_starve_its_neighbour() {
    run(async {
        let (left, _right) =
            queue_pairs_on(&wanting("double_eth", Fields::empty()), &QueuePairOptions::new());
        let memory = left.domain().expose(vec![0; 8], Access::WRITE).unwrap();
        let neighbour = tokio::spawn(async {});
        let mut buffer = left.domain().allocate(8).unwrap();
        for round in 0..200 {
            buffer = left.write(buffer, memory.remote()).await.unwrap();
            assert!(round > 10 || !neighbour.is_finished(), "an operation had to wait");
        }
        assert!(neighbour.is_finished());
    });
}

#[test]
#[ignore = "needs the double"]
fn revoking_a_grant_keeps_its_window_for_the_next() {
    // SAFETY: this is the function's type.
    let allocations =
        || unsafe { control::<extern "C" fn() -> c_int>("double_window_allocations")() };
    run(async {
        let queue = wanting("double_eth", Fields::empty());
        let (near, _far) = queue_pairs_on(&queue, &QueuePairOptions::new());
        let (arena, before) = (near.domain().register(vec![0; 8]).unwrap(), allocations());
        for _ in 0..100 {
            arena.grant(.., Access::WRITE, &near).await.unwrap().revoke().await.unwrap();
        }
        assert_eq!(allocations() - before, 1);
    });
}
