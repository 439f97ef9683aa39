//! Raw packet queue pairs and work queues. The embedded provider runs these between the veth
//! interfaces `near` and `far`, and the double on its own port. They share that wire, so they run
//! one at a time.

use std::process::Command;
use std::time::SystemTime;

use futures::StreamExt;
use rdma_async::{
    Completion, CompletionQueue, CompletionQueueOptions, ErrorKind, Fields, FrameOptions,
    HashingPair, Mac, ProtectionDomain, Provider, RawPacketPair, ReceiveQueue, Request, VlanTag,
    Wait,
};
use rdma_tests::{assert_fails, device, filled, pattern, run};

const OURS: Mac = Mac::new([2, 0, 0, 0, 0, 2]);
const OTHERS: Mac = Mac::new([2, 0, 0, 0, 1, 2]);
const CUSTOMER: u16 = 0x8100;
const SERVICE: u16 = 0x88a8;

fn is_embedded() -> bool {
    device().provider() == Provider::Soft
}

fn on(interface: &str) -> FrameOptions {
    if is_embedded() { FrameOptions::new().interface(interface) } else { FrameOptions::new() }
}

fn queue() -> CompletionQueue {
    let options = CompletionQueueOptions::new().require(Fields::all()).wait(Wait::Sleep);
    CompletionQueue::new(&device(), &options).unwrap()
}

fn pair(options: &FrameOptions) -> RawPacketPair {
    RawPacketPair::with_queue(&ProtectionDomain::shared(&device()).unwrap(), &queue(), options)
        .unwrap()
}

fn post(queue: &ReceiveQueue, count: usize) {
    (0..count).for_each(|_| queue.post_recv(queue.domain().allocate(2048).unwrap()).unwrap());
}

/// `tags` are EtherTypes and control information, outermost first.
fn frame(destination: Mac, tags: &[u16], ether_type: u16, payload: &[u8]) -> Vec<u8> {
    let words: Vec<_> =
        tags.iter().chain([&ether_type]).flat_map(|word| word.to_be_bytes()).collect();
    [&destination.octets()[..], &[2, 0, 0, 0, 0, 1], &words, payload].concat()
}

fn tagged(tags: &[u16]) -> Vec<u8> {
    frame(OURS, tags, 0x88b5, &pattern(1, 100))
}

async fn send(pair: &RawPacketPair, frame: &[u8]) {
    pair.send(filled(pair.domain(), frame)).await.unwrap();
}

fn bytes(completion: Completion) -> Vec<u8> {
    completion.into_buffer().unwrap().to_vec()
}

#[test]
#[ignore = "needs the veth pair or the double"]
fn the_outer_customer_tag_moves_into_the_completion_with_a_sane_time() {
    run(async {
        let (sender, receiver) =
            (pair(&on("near")), pair(&on("far").destination(OURS).strip_cvlan(true)));
        let clock = device().clock().unwrap();
        let all_zeros = is_embedded().then_some(0);
        for (sent, tci, left) in [
            (&[CUSTOMER, 0xb064][..], Some(0xb064), &[][..]),
            (&[], None, &[]),
            (&[CUSTOMER, 0x6000], Some(0x6000), &[]),
            (&[CUSTOMER, 0], all_zeros, &[]),
            (&[CUSTOMER, 10, CUSTOMER, 20], Some(10), &[CUSTOMER, 20]),
            (&[SERVICE, 30, CUSTOMER, 40], None, &[SERVICE, 30, CUSTOMER, 40]),
        ] {
            post(&receiver, 1);
            let before = (clock.now().unwrap(), SystemTime::now());
            let (completion, ()) =
                tokio::join!(receiver.recv(), async { send(&sender, &tagged(sent)).await });
            let (completion, after) = (completion.unwrap(), clock.now().unwrap());
            assert_eq!(completion.cvlan(), tci.map(VlanTag::from_tci), "{sent:x?}");
            let stamp = completion.timestamp().unwrap();
            assert!(clock.between(before.0, stamp) <= clock.between(before.0, after));
            assert!((before.1..=SystemTime::now()).contains(&completion.wall_clock().unwrap()));
            assert_eq!(bytes(completion), tagged(left));
        }
    });
}

#[test]
#[ignore = "needs the veth pair or the double"]
fn without_stripping_a_frame_arrives_as_it_was_sent() {
    run(async {
        let (sender, receiver) = (pair(&on("near")), pair(&on("far").destination(OURS)));
        post(&receiver, 1);
        send(&sender, &tagged(&[CUSTOMER, 0xb064])).await;
        let completion = receiver.recv().await.unwrap();
        assert_eq!(completion.cvlan(), None);
        assert_eq!(bytes(completion), tagged(&[CUSTOMER, 0xb064]));
    });
}

#[test]
#[ignore = "needs the veth pair or the double"]
fn flow_rules_choose_the_frames_and_the_stream_has_the_tag() {
    run(async {
        let (sender, chosen, queue) =
            (pair(&on("near")), pair(&on("far").destination(OURS)), queue());
        let options = on("far").everything().strip_cvlan(true);
        let all = RawPacketPair::with_queue(sender.domain(), &queue, &options).unwrap();
        post(&chosen, 2);
        (0..2).for_each(|tag| all.submit_recv(tag, all.domain().allocate(2048).unwrap()).unwrap());
        let batch = [frame(OTHERS, &[CUSTOMER, 7], 0x88b5, &[0; 50]), tagged(&[])];
        let requests = batch.iter().map(|frame| Request::send(filled(sender.domain(), frame)));
        sender.execute(requests.collect::<Vec<_>>()).await.unwrap();
        assert_eq!(bytes(chosen.recv().await.unwrap()), batch[1]);
        let tags = queue.completions().take(2).map(|(tag, result)| (tag, result.unwrap().cvlan()));
        assert_eq!(tags.collect::<Vec<_>>().await, [(0, Some(VlanTag::from_tci(7))), (1, None)]);
    });
}

#[test]
#[ignore = "needs the veth pair or the double"]
fn a_frame_that_does_not_fit_fails_its_receive_alone() {
    run(async {
        let (sender, receiver) = (pair(&on("near")), pair(&on("far").destination(OURS)));
        receiver.post_recv(receiver.domain().allocate(64).unwrap()).unwrap();
        post(&receiver, 1);
        send(&sender, &tagged(&[])).await;
        send(&sender, &tagged(&[])).await;
        assert_fails(
            receiver.recv().await,
            ErrorKind::MessageTooLarge,
            &["larger than the receive"],
        );
        assert_eq!(bytes(receiver.recv().await.unwrap()), tagged(&[]));
        let runt = sender.send(filled(sender.domain(), &[0; 13])).await;
        assert_fails(runt, ErrorKind::InvalidInput, &["Ethernet header"]);
    });
}

#[test]
#[ignore = "needs the veth pair or the double"]
fn hashing_spreads_flows_keeps_each_together_and_strips() {
    const FLOWS: u8 = 32;
    run(async {
        let (sender, queue) = (pair(&on("near")), queue());
        let options = on("far").destination(OURS).strip_cvlan(true);
        let three = HashingPair::with_queues(sender.domain(), &vec![queue.clone(); 3], &options);
        assert_fails(three, ErrorKind::InvalidInput, &["power of two"]);
        let hashing =
            HashingPair::with_queues(sender.domain(), &vec![queue.clone(); 4], &options).unwrap();
        for (index, work) in (0..).zip(hashing.queues()) {
            (0..2 * FLOWS).for_each(|_| {
                work.submit_recv(index, work.domain().allocate(256).unwrap()).unwrap()
            });
        }
        for flow in (0..FLOWS).chain(0..FLOWS) {
            let ip = [
                &[0x45, 0, 0, 46, 0, 0, 0, 0, 64, 253, 0, 0, 10, 0, 0, flow, 10, 0, 1, 1][..],
                &[0; 26],
            ];
            send(&sender, &frame(OURS, &[CUSTOMER, 100 + u16::from(flow)], 0x0800, &ip.concat()))
                .await;
        }
        let mut seen = vec![Vec::new(); FLOWS.into()];
        for (index, result) in
            queue.completions().take(2 * usize::from(FLOWS)).collect::<Vec<_>>().await
        {
            seen[usize::from(result.unwrap().cvlan().unwrap().id() - 100)].push(index);
        }
        assert!(seen.iter().all(|queues| queues.len() == 2 && queues[0] == queues[1]), "{seen:?}");
        assert!(seen.iter().any(|queues| queues[0] != seen[0][0]), "{seen:?}");

        let survivor = hashing.queues()[0].clone();
        drop(hashing);
        assert_fails(survivor.recv().await, ErrorKind::Disconnected, &["dropped"]);
    });
}

#[test]
#[ignore = "needs the veth pair"]
fn embedded_frames_wait_for_a_receive_and_a_dead_interface_answers_the_waiter() {
    run(async {
        let (sender, receiver) = (pair(&on("near")), pair(&on("far").destination(OURS)));
        let long =
            sender.send(filled(sender.domain(), &frame(OURS, &[], 0x88b5, &[0; 1501]))).await;
        assert_fails(long, ErrorKind::MessageTooLarge, &["MTU"]);
        // Linux turns stamping on in the background, and until then gives the time of reading.
        loop {
            send(&sender, &tagged(&[])).await;
            let sent = SystemTime::now();
            post(&receiver, 1);
            if receiver.recv().await.unwrap().wall_clock().unwrap() <= sent {
                break;
            }
        }
        send(&sender, &tagged(&[])).await;
        let sent = SystemTime::now();
        post(&receiver, 2);
        assert!(
            receiver.recv().await.unwrap().wall_clock().unwrap() <= sent,
            "not the kernel's time"
        );

        let set = |state| {
            assert!(
                Command::new("ip").args(["link", "set", "far", state]).status().unwrap().success()
            )
        };
        let (waited, ()) = tokio::join!(receiver.recv(), async { set("down") });
        assert_fails(waited, ErrorKind::DeviceLost, &["down"]);
        let open = |name| RawPacketPair::with_queue(sender.domain(), &queue(), &on(name));
        assert_fails(open("far"), ErrorKind::NoDevice, &["\"far\"", "ip link set"]);
        assert_fails(open("nowhere"), ErrorKind::NoDevice, &["\"nowhere\""]);
    });
}
