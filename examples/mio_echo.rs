//! An echo server and its client in one bare mio loop, with rdma-core alone and no runtime.

use std::error::Error;
use std::net::SocketAddr;
use std::time::Duration;

use mio::{Events, Interest, Poll, Token};
use rdma_core::cm::{Link, LinkEvent, Listener, Route};
use rdma_core::{
    BufferPool, CompletionQueue, CompletionQueueOptions, Device, DeviceChoice, ProtectionDomain,
    QueuePair, QueuePairOptions, Request, Turn, Wait,
};

const ROUNDS: u32 = 1000;

// Tags say what an operation was when it comes out of the completion queue.
const SENT: u64 = 0;
const AT_SERVER: u64 = 1;
const AT_CLIENT: u64 = 2;

fn main() -> Result<(), Box<dyn Error>> {
    let device = Device::preferred()?;
    // `RDMA_DEVICE` can name a device that cannot connect here, and this says why.
    device.check_connections()?;
    let address = *device.addresses()?.first().ok_or("the device has no IP address")?;
    let choice = DeviceChoice::Device(device.clone());
    let domain = ProtectionDomain::new(&device)?;
    let pool = BufferPool::growing(&domain, 64, 8, 256)?;
    let (queue, mut channel) = CompletionQueue::new(
        &device,
        &CompletionQueueOptions::new().capacity(256).wait(Wait::Sleep),
    )?;

    let mut listener = Listener::bind(SocketAddr::new(address, 0), &choice, 8)?;
    let route = Route::to(listener.local_addr(), &choice)?;
    let options = QueuePairOptions::new().port(route.port());
    let server = QueuePair::new(&domain, &queue, &options)?;
    let client = QueuePair::new(&domain, &queue, &options)?;
    server.submit_recv(AT_SERVER, pool.try_take()?)?;
    let (mut client_link, mut server_link) = (Link::connect(&route, &client, &[])?, None);

    // Each source is cheap to ask, so the loop asks them all and needs only one token.
    let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(8));
    poll.registry().register(&mut channel, Token(0), Interest::READABLE)?;
    poll.registry().register(&mut listener, Token(0), Interest::READABLE)?;
    poll.registry().register(&mut client_link, Token(0), Interest::READABLE)?;

    let ping = |round: u32| -> rdma_core::Result<()> {
        let mut message = pool.try_take()?;
        message.copy_from(&round.to_be_bytes())?;
        client.submit_recv(AT_CLIENT, pool.try_take()?)?;
        Ok(client.try_submit(SENT, Request::send(message))?)
    };
    let (mut round, mut established) = (0_u32, 0);
    while round < ROUNDS {
        while let Some(request) = listener.next_request()? {
            let link = server_link.insert(request.accept(&server, &[])?);
            poll.registry().register(link, Token(0), Interest::READABLE)?;
        }
        for link in server_link.iter().chain([&client_link]) {
            while let Some(event) = link.next_event()? {
                established += u32::from(event == LinkEvent::Established);
                if event == LinkEvent::Established && established == 2 {
                    ping(round)?;
                }
            }
        }
        while let Some((tag, result)) = queue.try_next() {
            match (tag, result?.into_buffer()) {
                (AT_SERVER, Some(message)) => {
                    server.submit_recv(AT_SERVER, pool.try_take()?)?;
                    server.try_submit(SENT, Request::send(message))?;
                }
                (AT_CLIENT, Some(reply)) if *reply == round.to_be_bytes() => {
                    round += 1;
                    if round < ROUNDS {
                        ping(round)?;
                    }
                }
                (AT_CLIENT, _) => return Err("a reply differs from its message".into()),
                _ => {}
            }
        }
        let may_sleep = channel.turn()? == Turn::Sleep && round < ROUNDS;
        poll.poll(&mut events, if may_sleep { None } else { Some(Duration::ZERO) })?;
    }
    println!("{ROUNDS} messages echoed on {}, with no runtime", device.name());
    Ok(())
}
