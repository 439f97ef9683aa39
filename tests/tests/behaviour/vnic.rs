//! VNIC ports on the datagram carrier. A frame that must not arrive is followed by one that must.

use futures::FutureExt;
use rdma_async::vnic::{
    Carrier, CarrierOptions, DatagramCarrier, Fault, Peers, PortConfig, Vnic, VnicPort,
};
use rdma_async::{DatagramOptions, DatagramPair, ErrorKind, Mac, Mtu, Path, ProtectionDomain};
use rdma_core::wire::vnic::{self as wire, HEADER_LEN, Header};
use rdma_tests::vnic::*;
use rdma_tests::*;

fn to(port: &VnicPort, len: usize) -> Vec<u8> {
    bytes(port.config().mac(), None, len)
}

#[test]
fn frames_up_to_the_mtu_arrive_whole_and_are_counted() {
    on_both_runtimes(async || {
        let vnics = fabric(&[&[7], &[7]]).await;
        let (near, far) = (&vnics[0].ports()[0], &vnics[1].ports()[0]);
        assert_eq!(near.mtu() + 43, vnics[0].carrier().max_packet_len());
        let lens = [60, 61, 124, 252, 508, near.mtu() + 18];
        for len in lens {
            assert_arrives(near, &bytes(far.config().mac(), Some(0xa064), len), &[far]).await;
        }
        let short = bytes(Mac::BROADCAST, None, 42);
        send(near, &short).await;
        assert_eq!(*far.recv().await.unwrap(), [short, vec![0; 18]].concat());

        let tx = *near.statistics().tx();
        assert_eq!(*far.statistics().rx(), tx);
        assert_eq!([tx.unicast(), tx.mcastbcast(), tx.vlan(), tx.untagged()], [6, 1, 6, 1]);
        assert_eq!((tx.packets(), tx.errors()), (7, 0));
        assert_eq!(tx.bytes(), (lens.iter().sum::<usize>() + 60 + 7 * 4) as u64);
    });
}

#[test]
fn a_batch_keeps_its_order_and_a_received_frame_goes_out_uncopied() {
    run(async {
        let vnics = fabric(&[&[7], &[7], &[7]]).await;
        let (near, far) = (&vnics[0].ports()[0], &vnics[1].ports()[0]);
        let of = |len| if len == 130 { bytes(Mac::BROADCAST, None, len) } else { to(far, len) };
        let mut frames = Vec::new();
        for len in 60..150 {
            frames.push(frame(near, &of(len)).await);
        }
        near.send_all(frames.into_iter()).await.unwrap();
        for len in 60..150 {
            let mut frame = far.recv().await.unwrap();
            assert_eq!(*frame, of(len));
            frame[..6].copy_from_slice(&near.config().mac().octets());
            far.send(frame).await.unwrap();
            assert_eq!(*near.recv().await.unwrap(), to(near, len));
        }
    });
}

#[test]
fn switches_on_one_carrier_are_apart_and_a_group_reaches_only_its_members() {
    run(async {
        let vnics = fabric(&[&[1, 2], &[2, 1], &[1]]).await;
        let port = |host: usize, index| &vnics[host].ports()[index];
        let all = |len| bytes(Mac::BROADCAST, None, len);
        assert_arrives(port(0, 1), &all(61), &[port(1, 0)]).await;
        assert_arrives(port(0, 0), &all(62), &[port(1, 1), port(2, 0)]).await;
        assert_eq!(port(2, 0).statistics().dropped(Fault::RxBadSwitchId), 1);

        let group = port(0, 0).config().multicast_lid();
        let members = peers(&vnics).group(group, [1, 2, 2].map(lid));
        vnics[0].carrier().set_peers(&members).await.unwrap();
        assert_arrives(port(0, 0), &all(63), &[port(1, 1)]).await;
        for receiver in [port(1, 1), port(2, 0), port(0, 0)] {
            assert_arrives(port(0, 0), &to(receiver, 64), &[receiver]).await;
        }
    });
}

#[test]
fn bad_packets_are_each_counted_and_dropped() {
    run(async {
        let config = PortConfig::new(lid(1), 7).with_mtu(200).with_p_key(0x8001);
        let vnic = Vnic::new(carrier().await, [config]).unwrap();
        let domain = ProtectionDomain::new(&device()).unwrap();
        let sender = DatagramPair::new(&domain, &DatagramOptions::new()).unwrap();
        let handle = sender.address_handle(&vnic.carrier().address()).unwrap();
        let packet = |switch_id, p_key, len| {
            let mut packet = vec![0x55; wire::packet_len(len)];
            wire::encapsulate(&Header { switch_id, p_key, ..Header::default() }, &mut packet, len);
            packet
        };
        let mut runt = packet(7, 0x8001, 60);
        runt[87] += 1;
        let cases = [
            (Fault::RxTruncated, packet(7, 0x8001, 100)[..120].to_vec()),
            (Fault::RxForeign, vec![b'x'; HEADER_LEN + 100]),
            (Fault::RxBadSwitchId, packet(8, 0x8001, 100)),
            (Fault::RxBadPKey, packet(7, 0x8002, 100)),
            (Fault::RxRunt, runt),
            (Fault::RxOversize, packet(7, 0x8001, 219)),
        ];
        let port = &vnic.ports()[0];
        for (count, (fault, bad)) in (1..).zip(cases) {
            for packet in [bad, packet(7, 0x8001, 218)] {
                sender.send_to(filled(&domain, &packet), &handle).await.unwrap();
            }
            assert_eq!(*port.recv().await.unwrap(), [0x55; 218]);
            let statistics = port.statistics();
            assert_eq!(
                (statistics.dropped(fault), statistics.rx().errors()),
                (1, count),
                "{fault}"
            );
        }
    });
}

#[test]
fn a_frame_that_cannot_be_sent_comes_back_with_the_reason() {
    run(async {
        let vnic = Vnic::new(carrier().await, [PortConfig::new(lid(1), 7).with_mtu(200)]).unwrap();
        let port = &vnic.ports()[0];
        let refused = async |to: &str, len, kind, counter| {
            let bytes = bytes(to.parse().unwrap(), None, len);
            let failure = port.send(frame(port, &bytes).await).await.unwrap_err();
            assert_fails(Err::<(), _>(failure.error().clone()), kind, &[counter]);
            assert_eq!(*failure.into_inner().unwrap(), bytes);
        };
        refused("ff:ff:ff:ff:ff:ff", 13, ErrorKind::InvalidInput, "tx_runt").await;
        refused("ff:ff:ff:ff:ff:ff", 219, ErrorKind::MessageTooLarge, "tx_oversize").await;
        refused("02:00:00:00:00:00", 60, ErrorKind::Unreachable, "tx_dlid_zero").await;
        refused("02:00:00:09:00:00", 60, ErrorKind::Unreachable, "tx_dlid_unknown").await;
        port.configure(|config| Ok(config.with_forwarding(false))).unwrap();
        refused("ff:ff:ff:ff:ff:ff", 60, ErrorKind::NotConnected, "tx_drop_state").await;
        assert_eq!(port.statistics().tx().errors(), 5);
        let mut frame = port.frame().await.unwrap();
        assert_fails(frame.set_len(usize::MAX), ErrorKind::MessageTooLarge, &["at most"]);
    });
}

#[test]
fn the_mtu_is_the_narrowest_paths_and_a_bad_table_is_refused() {
    run(async {
        let (wide, device) = (carrier().await, device());
        let narrow = wide.address().with_path(Path::new().mtu(Mtu::MIN));
        let peers = Peers::new().peer(lid(2), narrow);
        let carrier = DatagramCarrier::open(&device, &CarrierOptions::new(), &peers).await.unwrap();
        assert_eq!(Vnic::new(carrier, [PortConfig::default()]).unwrap().ports()[0].mtu(), 213);

        wide.set_peers(&Peers::new().peer(lid(3), wide.address())).await.unwrap();
        assert_fails(wide.set_peers(&peers).await, ErrorKind::MessageTooLarge, &["peer 2", "256"]);
        for (peers, words) in [
            (Peers::new().peer(lid(0), narrow), "peer's LID"),
            (Peers::new().group(lid(5), []), "group's LID"),
            (Peers::new().group(lid(0xf0_0001), [lid(4)]), "member 4"),
        ] {
            assert_fails(wide.set_peers(&peers).await, ErrorKind::InvalidInput, &[words]);
        }
        assert!(wide.reaches(lid(3)) && !wide.reaches(lid(2)));
    });
}

#[test]
fn a_receiver_is_answered_when_the_ports_runtime_is_gone() {
    let home = runtime();
    let port = home.block_on(fabric(&[&[1]]))[0].ports()[0].clone();
    run(async {
        let mut receiving = std::pin::pin!(port.recv());
        assert!(receiving.as_mut().now_or_never().is_none());
        home.shutdown_background();
        assert_fails(receiving.await, ErrorKind::Shutdown, &["runtime"]);
    });
}
