//! Links that a test can cut, and that can hold packets back and release them late.
//!
//! The `rails` suite routes everything between 10.N.0.1 and 10.N.0.2 out through one TUN interface.
//! A thread here writes those packets back into it, as link N's state allows.

use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, OnceLock};

use tun_rs::{DeviceBuilder, SyncDevice};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    #[default]
    Up,
    Cut,
    /// Requests arrive, and their acknowledgements do not.
    CutTowardsClient,
    HoldingBack,
}

#[derive(Default)]
struct Link {
    state: State,
    held: Vec<Vec<u8>>,
    /// The link takes this state after passing this many more bytes.
    planned: Option<(usize, State)>,
}

pub struct Links {
    interface: SyncDevice,
    links: Mutex<[Link; Links::COUNT]>,
}

impl Links {
    pub const COUNT: usize = 3;

    /// The links, all of them up. Tests that use them must run one at a time.
    pub fn get() -> Arc<Self> {
        static LINKS: OnceLock<Arc<Links>> = OnceLock::new();
        let links = LINKS.get_or_init(|| {
            let interface = DeviceBuilder::new().name("links").build_sync().unwrap();
            let links = Arc::new(Self { interface, links: Mutex::default() });
            let relay = links.clone();
            std::thread::spawn(move || relay.run());
            links
        });
        *links.links.lock().unwrap() = Default::default();
        links.clone()
    }

    pub fn server_address(link: usize) -> (Ipv4Addr, u16) {
        (Ipv4Addr::new(10, link as u8, 0, 2), 0)
    }

    pub fn set(&self, link: usize, state: State) {
        let link = &mut self.links.lock().unwrap()[link];
        (link.state, link.planned) = (state, None);
    }

    pub fn set_after(&self, link: usize, bytes: usize, state: State) {
        self.links.lock().unwrap()[link].planned = Some((bytes, state));
    }

    /// Brings every link up and delivers what they held back. Returns how many packets that was.
    pub fn release(&self) -> usize {
        let held = std::mem::take(&mut *self.links.lock().unwrap()).map(|link| link.held).concat();
        held.iter().for_each(|packet| _ = self.interface.send(packet).unwrap());
        held.len()
    }

    fn run(&self) {
        let mut buffer = [0; 1 << 16];
        loop {
            let len = self.interface.recv(&mut buffer).unwrap();
            let packet = &buffer[..len];
            let (0x45, &[10, link, 0, host]) = (packet[0], &packet[16..20]) else { continue };
            let link = &mut self.links.lock().unwrap()[usize::from(link)];
            if let Some((bytes, state)) = link.planned.take() {
                match bytes.checked_sub(len) {
                    Some(rest) => link.planned = Some((rest, state)),
                    None => link.state = state,
                }
            }
            match link.state {
                State::Cut => {}
                State::CutTowardsClient if host == 1 => {}
                State::HoldingBack => link.held.push(packet.to_vec()),
                _ => _ = self.interface.send(packet).unwrap(),
            }
        }
    }
}
