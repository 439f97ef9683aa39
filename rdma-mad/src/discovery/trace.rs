//! Following a packet's way through the switches' forwarding tables, as `ibtracert` does.

use rdma_core::{Lid, PortState};

use crate::attributes::{NodeInfo, NodeType, Text};
use crate::client::Client;
use crate::error::{Error, ErrorKind, Result};
use crate::message::{Address, DirectedRoute};

/// The nodes that a packet passes; see [`Client::trace_route`].
#[derive(Clone, Debug)]
pub struct Trace {
    hops: Vec<Hop>,
    failure: Option<Error>,
}

impl Trace {
    /// The source, and then each node in turn. The last is the destination, unless there is a
    /// [`failure`](Self::failure).
    pub fn hops(&self) -> &[Hop] {
        &self.hops
    }

    /// Why the trace ends before the destination. It is [`NoRoute`](ErrorKind::NoRoute) if packets
    /// get no further either, and otherwise the error of an SMP.
    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }
}

/// One node of a [`Trace`].
#[derive(Clone, Debug)]
pub struct Hop {
    route: DirectedRoute,
    info: NodeInfo,
    description: Text,
    lid: Lid,
    lmc: u8,
    ingress: Option<u8>,
    egress: Option<u8>,
}

impl Hop {
    /// The node's NodeInfo. An adapter's is that of the port on the way.
    pub fn info(&self) -> &NodeInfo {
        &self.info
    }

    /// The name that the node gives itself.
    pub fn description(&self) -> Text {
        self.description
    }

    /// The base LID of the switch, or of the adapter's port.
    pub fn lid(&self) -> Lid {
        self.lid
    }

    /// The port by which packets arrive. The source has none.
    pub fn ingress(&self) -> Option<u8> {
        self.ingress
    }

    /// The port by which packets leave. The destination has none, nor has a node that drops them
    /// for lack of a route.
    pub fn egress(&self) -> Option<u8> {
        self.egress
    }

    fn is_switch(&self) -> bool {
        self.info.node_type() == NodeType::SWITCH
    }

    fn has_lid(&self, lid: Lid) -> bool {
        self.lid.get() >> self.lmc == lid.get() >> self.lmc
    }

    fn no_route(&self, problem: impl std::fmt::Display) -> Error {
        let message = format!("\"{}\" ({}) {problem}", self.description, self.info.node_guid());
        Error::new(ErrorKind::NoRoute, message)
    }
}

/// # Route traces
impl Client {
    /// Finds the way that packets take from one LID to another, by reading the linear forwarding
    /// table of each switch on it. Neither LID need be the local port's. A trace that breaks off is
    /// returned as far as it got, with the cause in [`Trace::failure`].
    ///
    /// A switch with adaptive routing may send packets another way than its table says.
    ///
    /// # Errors
    ///
    /// Fails with [`NoRoute`](ErrorKind::NoRoute) if the local port has no way to `from`, with
    /// [`InvalidInput`](ErrorKind::InvalidInput) if a LID is not unicast, and as [any
    /// request](Client#errors) can.
    ///
    /// # Cancel safety
    ///
    /// This only reads, so cancelling has no effect.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// use rdma_mad::Lid;
    ///
    /// # async fn run(client: rdma_mad::Client) -> rdma_mad::Result<()> {
    /// let trace = client.trace_route(Lid::new(4), Lid::new(9)).await?;
    /// for hop in trace.hops() {
    ///     println!("{} sends through port {:?}", hop.description(), hop.egress());
    /// }
    /// if let Some(failure) = trace.failure() {
    ///     eprintln!("the trace ends early: {failure}");
    /// }
    /// # Ok(()) }
    /// ```
    #[doc(alias = "ibtracert")]
    pub async fn trace_route(&self, from: Lid, to: Lid) -> Result<Trace> {
        [from, to].into_iter().try_for_each(|lid| Address::from(lid).check())?;
        // The SMPs go along directed routes, which work where forwarding is broken. A first trace,
        // from the local port, gives the directed route to the source.
        let local = self.read_hop(DirectedRoute::local()).await?;
        let source = (self.follow(local, from, &mut Vec::new()).await)
            .map_err(|error| error.during(format_args!("reach LID {from} from the local port")))?;
        let mut hops = Vec::new();
        match self.follow(Hop { ingress: None, ..source }, to, &mut hops).await {
            Ok(destination) => {
                hops.push(destination);
                Ok(Trace { hops, failure: None })
            }
            Err(error) if error.is_fatal() => Err(error),
            Err(error) => {
                let failure = error.during(format_args!("reach LID {to} from LID {from}"));
                Ok(Trace { hops, failure: Some(failure) })
            }
        }
    }

    /// Goes from `hop` to the node that has the LID `to`, and returns that node. The nodes before
    /// it are added to `passed`.
    async fn follow(&self, mut hop: Hop, to: Lid, passed: &mut Vec<Hop>) -> Result<Hop> {
        while !hop.has_lid(to) {
            let next = self.next_hop(&mut hop, to, passed).await;
            passed.push(hop);
            hop = next?;
        }
        Ok(hop)
    }

    /// Finds the port by which `hop` sends packets for `to`, and the node behind it.
    async fn next_hop(&self, hop: &mut Hop, to: Lid, passed: &[Hop]) -> Result<Hop> {
        let egress = if hop.is_switch() {
            if passed.iter().any(|earlier| earlier.info.node_guid() == hop.info.node_guid()) {
                return Err(hop.no_route("is reached twice: the forwarding tables have a loop"));
            }
            let port = self.forwarding_port(hop.route.clone(), to).await?;
            port.filter(|port| (1..=hop.info.port_count()).contains(port))
                .ok_or_else(|| hop.no_route("has no route for that LID"))?
        } else if passed.is_empty() {
            hop.info.local_port()
        } else {
            return Err(hop.no_route("gets the packets, but does not have that LID"));
        };
        hop.egress = Some(egress);
        let state = self.port_info(hop.route.clone(), egress).await?.state();
        if state != PortState::ACTIVE {
            return Err(hop.no_route(format_args!("sends through port {egress}, which is {state}")));
        }
        match hop.route.split_last() {
            // An adapter does not forward SMPs, but its neighbour is the node before it on its
            // own route.
            Some((before, port)) if !hop.is_switch() => {
                Ok(Hop { ingress: Some(port), ..self.read_hop(before).await? })
            }
            _ => self.read_hop(hop.route.then(egress)?).await,
        }
    }

    async fn read_hop(&self, route: DirectedRoute) -> Result<Hop> {
        let info = self.node_info(route.clone()).await?;
        let description = self.node_description(route.clone()).await?;
        let end_port = if info.node_type() == NodeType::SWITCH { 0 } else { info.local_port() };
        let port = self.port_info(route.clone(), end_port).await?;
        let ingress = Some(info.local_port());
        Ok(Hop {
            route,
            info,
            description,
            lid: port.lid(),
            lmc: port.lmc(),
            ingress,
            egress: None,
        })
    }
}
