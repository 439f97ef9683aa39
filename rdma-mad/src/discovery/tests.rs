use std::collections::BTreeMap;

use rdma_core::Guid;

use super::*;
use crate::attributes::{Attribute, LinkSpeed, LinkWidth, NodeInfo, PortInfo, Text};
use crate::error::{Error, ErrorKind};
use crate::message::DirectedRoute;

/// A node's index and a port. Node 0 is the local one, and those from 100 up are switches.
type Plug = (u64, u8);

const PORTS: u8 = 8;

struct Model {
    cables: Vec<[Plug; 2]>,
    silent: Option<u64>,
    guid_of: fn(u64) -> u64,
    checks_windows: bool,
}

impl Model {
    fn new(cables: &[[Plug; 2]]) -> Self {
        Self { cables: cables.to_vec(), silent: None, guid_of: |node| node, checks_windows: false }
    }

    fn peer(&self, plug: Plug) -> Option<Plug> {
        let both_ways = self.cables.iter().flat_map(|&[a, b]| [(a, b), (b, a)]);
        both_ways.collect::<BTreeMap<_, _>>().get(&plug).copied()
    }

    fn end_of(&self, route: &[u8]) -> Plug {
        let mut at = (0, 1);
        for (hop, &port) in route.iter().enumerate() {
            assert!((hop, port) == (0, 1) || at.0 >= 100, "{route:?} passes through an adapter");
            at = self.peer((at.0, port)).expect("only cabled ports are followed");
        }
        at
    }

    /// Checks that no node has more than two SMPs that ask about it or about its neighbours.
    fn check_windows(&self, in_flight: &[Probe]) {
        let mut counts = BTreeMap::<u64, usize>::new();
        for probe in in_flight {
            let route = probe.route.ports();
            let is_new = matches!(probe.target, Target::Node { behind: Some(_) });
            *counts
                .entry(self.end_of(&route[..route.len() - usize::from(is_new)]).0)
                .or_default() += 1;
        }
        assert!(counts.values().all(|&count| count <= 2), "{counts:?}");
    }

    fn answer(&self, probe: &Probe) -> Result<Response> {
        let at = self.end_of(probe.route.ports());
        if self.silent == Some(at.0) {
            return Err(Error::new(ErrorKind::TimedOut, "silence"));
        }
        let mut bytes = [0; 64];
        Ok(match probe.target {
            Target::Node { .. } => node_info((self.guid_of)(at.0), at.0 >= 100, at.1),
            Target::Description(_) => {
                bytes[0] = at.0 as u8;
                Response::Description(Text::parse(&bytes)?)
            }
            Target::Mellanox(_) => unreachable!("the model has no Mellanox devices"),
            Target::Port(end) | Target::OtherPort(end) => {
                (bytes[16], bytes[17]) = (end.port, at.0 as u8);
                bytes[32] = if self.peer((at.0, end.port)).is_some() { 2 } else { 1 };
                Response::Port(PortInfo::parse(&bytes)?)
            }
        })
    }

    /// Answers up to 16 probes at a time, in random order.
    fn walk(&self, seed: u64) -> Result<Fabric> {
        let (mut random, mut walk) = (fastrand::Rng::with_seed(seed), Walk::new());
        let mut in_flight = Vec::new();
        loop {
            let room = MAX_PROBES - in_flight.len();
            in_flight.extend(std::iter::from_fn(|| walk.next()).take(room));
            if in_flight.is_empty() {
                return Ok(walk.finish());
            }
            if self.checks_windows {
                self.check_windows(&in_flight);
            }
            let probe = in_flight.swap_remove(random.usize(..in_flight.len()));
            let response = self.answer(&probe);
            walk.on_response(probe, response)?;
        }
    }
}

fn node_info(guid: u64, is_switch: bool, ingress: u8) -> Response {
    let mut bytes = [0; 40];
    (bytes[2], bytes[3], bytes[36]) = (1 + u8::from(is_switch), PORTS, ingress);
    bytes[12..20].copy_from_slice(&guid.to_be_bytes());
    bytes[20..28].copy_from_slice(
        &(guid << 8 | u64::from(if is_switch { 0 } else { ingress })).to_be_bytes(),
    );
    Response::Node(NodeInfo::parse(&bytes).unwrap())
}

fn cables(fabric: &Fabric) -> Vec<[Plug; 2]> {
    let plug = |end: End| (end.node().get(), end.port());
    fabric.links().iter().map(|link| link.ends().map(plug)).collect()
}

/// A ring, parallel cables, a cable from a switch to itself, and adapters with two ports.
const TANGLE: [[Plug; 2]; 10] = [
    [(0, 1), (100, 1)],
    [(0, 2), (102, 5)],
    [(1, 1), (102, 3)],
    [(1, 2), (100, 5)],
    [(2, 1), (101, 8)],
    [(100, 2), (101, 1)],
    [(100, 3), (101, 2)],
    [(100, 4), (102, 2)],
    [(101, 3), (102, 1)],
    [(101, 5), (101, 6)],
];

#[test]
fn every_cable_is_found_once_whatever_the_order_of_replies() {
    for seed in 0..100 {
        let fabric = Model::new(&TANGLE).walk(seed).unwrap();
        assert_eq!(cables(&fabric), TANGLE);
        assert!(fabric.failures().is_empty());
        let lids: Vec<_> = fabric.nodes().iter().map(|node| node.lid().unwrap().get()).collect();
        assert_eq!(lids, [0x100, 0x101, 0x102, 100, 101, 102]);
        let description = fabric.node(Guid::new(101)).unwrap().description().unwrap();
        assert_eq!(description.as_bytes(), [101]);
    }
}

#[test]
fn two_adapters_back_to_back_or_one_alone_are_a_fabric() {
    let pair = [[(0, 1), (1, 2)]];
    assert_eq!(cables(&Model::new(&pair).walk(0).unwrap()), pair);
    let alone = Model::new(&[]).walk(0).unwrap();
    assert_eq!((alone.nodes().len(), alone.links().len()), (1, 0));
}

#[test]
fn a_silent_node_is_a_listed_failure_unless_it_is_the_local_one() {
    let fabric = Model { silent: Some(2), ..Model::new(&TANGLE) }.walk(0).unwrap();
    assert_eq!((fabric.nodes().len(), fabric.links().len(), fabric.failures().len()), (5, 9, 1));
    assert!(Model { silent: Some(0), ..Model::new(&TANGLE) }.walk(0).is_err());
}

#[test]
fn a_guid_that_is_used_twice_is_reported() {
    let twins = Model { guid_of: |node| if node == 2 { 1 } else { node }, ..Model::new(&TANGLE) };
    let fabric = twins.walk(0).unwrap();
    assert_eq!(fabric.failures().len(), 1);
    assert!(fabric.failures()[0].to_string().contains("used twice"));
}

#[test]
fn a_chain_is_followed_for_63_hops() {
    let mut chain = vec![[(0, 1), (100, 1)]];
    chain.extend((100..170).map(|switch| [(switch, 2), (switch + 1, 1)]));
    let fabric = Model::new(&chain).walk(0).unwrap();
    assert_eq!((fabric.nodes().len(), fabric.failures().len()), (64, 1));
}

#[test]
fn a_node_that_invents_neighbours_cannot_keep_the_walk_going() {
    let mut walk = Walk::new();
    let outcome = (0..).try_for_each(|guid| {
        let probe = walk.next().unwrap();
        let response = match probe.target {
            Target::Node { .. } => node_info(guid, true, 1),
            Target::Description(_) => Response::Description(Text::parse(&[0; 64])?),
            _ => Response::Port(PortInfo::parse(&[4; 64])?),
        };
        walk.on_response(probe, Ok(response))
    });
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Protocol);
    assert_eq!(walk.progress().nodes(), walk::MAX_NODES);
}

#[test]
fn no_node_gets_more_than_two_smps_at_once() {
    for seed in 0..10 {
        let fabric = Model { checks_windows: true, ..Model::new(&TANGLE) }.walk(seed).unwrap();
        assert_eq!(cables(&fabric), TANGLE);
    }
}

#[test]
fn an_adapter_has_all_its_ports_and_addresses_for_those_in_this_fabric() {
    let mut cables = TANGLE.to_vec();
    cables.push([(1, 4), (199, 1)]);
    for seed in 0..20 {
        let fabric = Model::new(&cables).walk(seed).unwrap();
        let ports = fabric.node(Guid::new(1)).unwrap().ports().take(4).map(|port| {
            let (guid, lid) = (port.guid().map(Guid::get), port.lid().map(|lid| lid.get()));
            (guid, lid, port.peer().map(|end| end.node().get()), port.info().state().code())
        });
        let (first, second) =
            ((Some(0x101), Some(0x101), Some(102), 2), (Some(0x102), Some(0x201), Some(100), 2));
        let (down, elsewhere) = ((None, None, None, 1), (None, None, None, 2));
        assert_eq!(ports.collect::<Vec<_>>(), [first, second, down, elsewhere]);
    }
}

/// A port with these widths, and these bytes for its extended speeds and their second set.
fn port(supported_widths: u8, width: LinkWidth, extended: u8, extended_2: u8) -> Port {
    let mut bytes = [0; 64];
    (bytes[30], bytes[31], bytes[32], bytes[35]) = (supported_widths, width.code(), 0x74, 0x47);
    (bytes[56], bytes[62]) = (extended_2, extended);
    Port::new(1, PortInfo::parse(&bytes).unwrap(), DirectedRoute::local())
}

#[test]
fn xdr_outranks_the_speed_in_the_older_fields() {
    assert_eq!(port(3, LinkWidth::X4, 0x8f, 0x29).info().link_speed().to_string(), "XDR");
    assert_eq!(port(3, LinkWidth::X4, 0x8f, 0x09).info().link_speed().to_string(), "NDR");
}

#[test]
fn a_link_could_be_better_only_in_what_both_ends_support() {
    use LinkWidth as Width;
    let better = |near: Port, far: Port| near.better_with(&far);
    let (xdr_at_hdr, ndr_at_hdr) =
        (|| port(0x13, Width::X2, 0x4f, 0x09), port(0x11, Width::X2, 0x4f, 0));
    assert_eq!(better(xdr_at_hdr(), xdr_at_hdr()), (Some(Width::X4), Some(LinkSpeed::XDR)));
    assert_eq!(better(xdr_at_hdr(), ndr_at_hdr), (None, Some(LinkSpeed::NDR)));
    assert_eq!(
        better(port(0x13, Width::X4, 0x2f, 0), port(0x13, Width::X4, 0x23, 0)),
        (None, None)
    );
}
