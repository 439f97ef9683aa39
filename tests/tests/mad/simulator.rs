//! A stand-in for ibsim that needs no package. The test itself plays the fabric.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::time::Duration;

use rdma_mad::{Client, ClientOptions};
use tokio::net::UnixDatagram;
use tokio::sync::watch;
use tokio::task::JoinHandle;

pub const SLOTS: usize = 3;
const MAD_AT: usize = 32;

#[derive(Clone, Default)]
pub struct State {
    /// The number in the socket names of each slot's client.
    pub clients: [Option<u32>; SLOTS],
    pub sm_lid: u8,
}

pub struct Simulator {
    name: String,
    pub state: watch::Sender<State>,
    outputs: [UnixDatagram; SLOTS],
    control: JoinHandle<()>,
}

/// What a client sent.
pub struct Packet {
    pub lid: u16,
    pub mad: Vec<u8>,
}

impl Packet {
    pub fn sa_data(&self) -> &[u8] {
        &self.mad[56..]
    }

    /// The request turned into its reply.
    pub fn reply(&self, status: u16) -> Vec<u8> {
        let mut mad = self.mad.clone();
        mad[3] = if mad[3] == 2 { 0x81 } else { mad[3] | 0x80 };
        mad[4..6].copy_from_slice(&status.to_be_bytes());
        mad
    }
}

impl Simulator {
    pub fn start() -> Self {
        let name = format!("stand-in-{:x}", fastrand::u64(..));
        let outputs = std::array::from_fn(|slot| bind(&name, &format!("out{slot}")));
        let state = watch::Sender::new(State { sm_lid: 1, ..State::default() });
        let control = tokio::spawn(control(bind(&name, "ctl"), state.clone()));
        Self { name, state, outputs, control }
    }

    pub fn options(&self) -> ClientOptions {
        ClientOptions::new().simulator(&self.name).timeout(Duration::from_secs(60))
    }

    pub async fn client(&self) -> Client {
        Client::open_with(&self.options()).await.unwrap()
    }

    pub async fn until_slots_taken(&self, count: usize) {
        let mut state = self.state.subscribe();
        state.wait_for(|state| state.clients.iter().flatten().count() == count).await.unwrap();
    }

    pub async fn recv(&self, slot: usize) -> Packet {
        let mut bytes = [0; 512];
        assert_eq!(self.outputs[slot].recv(&mut bytes).await.unwrap(), 288);
        Packet { lid: u16::from_be_bytes([bytes[0], bytes[1]]), mad: bytes[MAD_AT..288].to_vec() }
    }

    pub fn has_unread(&self, slot: usize) -> bool {
        let flags = rustix::net::RecvFlags::PEEK | rustix::net::RecvFlags::DONTWAIT;
        rustix::net::recv(&self.outputs[slot], &mut [0], flags).is_ok()
    }

    /// Answers the next request with its own data.
    pub async fn echo(&self, slot: usize) -> Packet {
        let packet = self.recv(slot).await;
        self.send(slot, &packet.reply(0)).await;
        packet
    }

    pub async fn send(&self, slot: usize, mad: &[u8]) {
        self.send_with_status(slot, mad, 0).await;
    }

    pub async fn send_with_status(&self, slot: usize, mad: &[u8], status: u8) {
        let mut packet = [0; 288];
        (packet[5], packet[15], packet[19]) = (self.state.borrow().sm_lid, 1, status);
        packet[24..MAD_AT].copy_from_slice(&(mad.len() as u64).to_be_bytes());
        packet[MAD_AT..][..mad.len()].copy_from_slice(mad);
        self.send_raw(slot, &packet).await;
    }

    pub async fn send_raw(&self, slot: usize, bytes: &[u8]) {
        let number = self.state.borrow().clients[slot].unwrap();
        let to = format!("{}:in{number}\0", self.name);
        let to = rustix::net::SocketAddrUnix::new_abstract_name(to.as_bytes()).unwrap();
        let socket = &self.outputs[slot];
        let send = || Ok(rustix::net::sendto(socket, bytes, rustix::net::SendFlags::empty(), &to)?);
        socket.async_io(tokio::io::Interest::WRITABLE, send).await.unwrap();
    }

    pub async fn exit(mut self) {
        self.control.abort();
        _ = (&mut self.control).await;
    }
}

fn bind(name: &str, role: &str) -> UnixDatagram {
    let address = SocketAddr::from_abstract_name(format!("{name}:{role}\0")).unwrap();
    let socket = std::os::unix::net::UnixDatagram::bind_addr(&address).unwrap();
    socket.set_nonblocking(true).unwrap();
    UnixDatagram::from_std(socket).unwrap()
}

async fn control(socket: UnixDatagram, state: watch::Sender<State>) {
    loop {
        let mut message = [0; 80];
        let (_, from) = socket.recv_from(&mut message).await.unwrap();
        let word = |at: usize| u32::from_ne_bytes(message[at..at + 4].try_into().unwrap());
        let (slot, kind, number) = (word(4) as usize, word(8), word(16));
        state.send_modify(|state| match kind {
            1 => match state.clients.iter().position(Option::is_none) {
                Some(slot) if !message[28..].starts_with(b"unknown") => {
                    state.clients[slot] = Some(number);
                    message[16..20].copy_from_slice(&(slot as u32).to_ne_bytes());
                }
                _ => message[8..12].fill(0),
            },
            2 => state.clients[slot] = None,
            8 => {
                let info = &mut message[16..];
                (info[8], info[9], info[17], info[19]) = (0xfe, 0x80, 5, state.sm_lid);
                info[32] = if state.sm_lid == 0 { 2 } else { 4 };
            }
            _ => panic!("control message of type {kind}"),
        });
        let from = SocketAddr::from(from);
        let to = rustix::net::SocketAddrUnix::new_abstract_name(from.as_abstract_name().unwrap());
        // A client that was dropped does not wait for its reply.
        _ = rustix::net::sendto(&socket, &message, rustix::net::SendFlags::empty(), &to.unwrap());
    }
}
