//! An Ethernet Manager and the agent, over datagram queue pairs.

use std::net::IpAddr;

use rdma_async::vnic::MacEntry;
use rdma_async::{
    DatagramAddress, DatagramOptions, DatagramPair, Gid, Mac, ProtectionDomain, QueuePairOptions,
};
use rdma_core::wire::mad::MadHeader;
use rdma_mad::Method;
use rdma_mad::vnic::{
    CLASS, EthernetAgent, MacListHeader, MacTableEntry, MacTableHeader, SummaryCounters,
    VeswPortInfo, id,
};
use rdma_tests::vnic::*;
use rdma_tests::*;
use zerocopy::{FromBytes, IntoBytes};

fn pair_at(ip: IpAddr) -> DatagramPair {
    let options = DatagramOptions::new().queue_pair(QueuePairOptions::new().gid(ip.into()));
    DatagramPair::new(&ProtectionDomain::new(&device()).unwrap(), &options).unwrap()
}

struct Manager {
    pair: DatagramPair,
    agent: DatagramAddress,
}

impl Manager {
    async fn ask(&self, method: Method, attribute: u16, data: &[u8]) {
        let header = MadHeader {
            base_version: 0x80,
            class: CLASS.id(),
            class_version: 0x80,
            method: method.code(),
            attribute_id: attribute.into(),
            ..MadHeader::default()
        };
        let request = [header.as_bytes(), &[0; 14], &[0x06, 0x6a], data].concat();
        let (domain, to) = (self.pair.domain(), self.pair.address_handle(&self.agent).unwrap());
        self.pair.post_recv(domain.allocate(4096).unwrap()).unwrap();
        self.pair.send_to(filled(domain, &request), &to).await.unwrap();
    }

    async fn call<T: FromBytes>(&self, method: Method, attribute: u16, data: &[u8]) -> T {
        self.ask(method, attribute, data).await;
        let reply = self.pair.recv().await.unwrap().into_buffer();
        assert_eq!(reply[3..6], [0x81, 0, 0]);
        T::read_from_prefix(&reply[40..]).ok().unwrap().0
    }

    async fn steer(&self, mac: Mac, dlid: u32) {
        let header = MacTableHeader { count: 1.into(), ..MacTableHeader::default() };
        let entry = MacTableEntry::from(MacEntry::new(mac, lid(dlid)));
        let data = [header.as_bytes(), entry.as_bytes()].concat();
        assert_eq!(self.call::<[u8; 24]>(Method::SET, id::MAC_TABLE, &data).await[..], data);
    }

    async fn change(&self, change: impl FnOnce(&mut VeswPortInfo)) {
        let mut info = self.call(Method::GET, id::PORT_INFO, &[]).await;
        change(&mut info);
        assert_eq!(
            self.call::<VeswPortInfo>(Method::SET, id::PORT_INFO, info.as_bytes()).await,
            info
        );
    }
}

#[test]
fn a_set_from_the_manager_and_from_nobody_else_changes_where_frames_go() {
    on_both_runtimes(async || {
        let vnics = fabric(&[&[1], &[1], &[1, 2]]).await;
        let port = |host: usize, index| &vnics[host].ports()[index];
        let (pair, agent) = (pair_at(host()), EthernetAgent::new(vnics[0].switchboard()));
        let manager = Manager { pair: pair_at(host()), agent: pair.address() };
        let mut serving = Box::pin(async move { agent.serve(&pair, Gid::from(host())).await });
        // It posts its receives when first polled.
        assert!(futures::poll!(&mut serving).is_pending());
        tokio::spawn(serving);

        let two = port(1, 0).config().mac();
        assert_arrives(port(0, 0), &bytes(two, None, 60), &[port(1, 0)]).await;
        manager.steer(two, 3).await;
        assert_arrives(port(0, 0), &bytes(two, None, 61), &[port(2, 0)]).await;
        manager.change(|info| info.vesw_id = 2.into()).await;
        assert_arrives(port(0, 0), &bytes(two, None, 62), &[port(2, 1)]).await;

        let stranger = Manager { pair: pair_at([127, 0, 0, 2].into()), ..manager };
        stranger.ask(Method::SET, id::DELETE, &[]).await;
        let counters: SummaryCounters = manager.call(Method::GET, id::SUMMARY_COUNTERS, &[]).await;
        assert_eq!((counters.tx_packets.get(), counters.port.vesw_id.get()), (3, 2));
        let info: VeswPortInfo = manager.call(Method::SET, id::DELETE, &[]).await;
        assert_eq!(info.oper_state, VeswPortInfo::DROP_ALL);
        assert!(port(0, 0).send(frame(port(0, 0), &bytes(two, None, 60)).await).await.is_err());
    });
}

/// The suite then checks where host 1's frames go, and its interface.
#[test]
#[ignore = "needs the vnic suite's hosts"]
fn the_suites_manager_redirects_host_2s_frames_to_host_3() {
    run(async {
        let agent = DatagramAddress::roce("10.0.0.1".parse().unwrap(), 0x34);
        let manager = Manager { pair: pair_at([10, 0, 0, 9].into()), agent };
        manager.steer("02:00:01:02:00:00".parse().unwrap(), 171).await;
        manager.change(|info| (info.eth_mtu, info.base_mac[1]) = (900.into(), 0x77)).await;
        // The bridge reads the interface's groups once a second.
        let all_hosts = [1, 0, 0x5e, 0, 0, 1];
        let groups = || manager.call::<[u8; 14]>(Method::GET, id::MULTICAST_MACS, &[0; 8]);
        while groups().await[size_of::<MacListHeader>()..] != all_hosts {
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        }
    });
}
