//! How well rails add up, and how long a failed link holds transfers up. `benches/rails` runs this
//! between two network namespaces, whose links are `link0` and `link1`.

use std::process::Command;
use std::time::{Duration, Instant};

use rdma_async::{
    Access, Connection, Listener, LocalMemory, Mapping, Page, Peer, PeerListener, RemoteMemory,
    RemoteRegion, Transfer,
};
use rdma_benches::table::{Sample, Unit, heading, print_rows};
use rdma_benches::{median, rounds};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const RAILS: [&str; 2] = ["10.0.0.2:7471", "10.1.0.2:7471"];
const PLAIN: [&str; 2] = ["10.0.0.2:7472", "10.1.0.2:7472"];
const LEN: usize = 8 << 20;
const ROUNDS: usize = 7;
const REPEATS: usize = 1000;

async fn serve() -> Result {
    let (peers, plain) = (PeerListener::bind(RAILS).await?, Listener::bind("0.0.0.0:7472").await?);
    let mut connections = vec![plain.accept().await?, plain.accept().await?];
    let memory = connections[0].domain().expose(Mapping::new(LEN)?, Access::WRITE)?;
    connections[0].send_slice(&memory.remote().to_bytes()).await?;
    let _peers = [peers.accept().await?, peers.accept().await?];
    let _ = connections.remove(0).recv().await;
    std::future::pending().await
}

fn shell(command: &str) -> Result {
    let succeeded = Command::new("sh").args(["-ec", command]).status()?.success();
    if succeeded { Ok(()) } else { Err(format!("`{command}` failed").into()) }
}

fn limit(megabits: [u32; 2]) -> Result {
    let queue = |(link, rate)| {
        format!("tc qdisc replace dev link{link} root tbf rate {rate}mbit burst 32k limit 1m")
    };
    megabits.into_iter().enumerate().try_for_each(|link| shell(&queue(link)))
}

struct Client {
    memory: LocalMemory<Mapping>,
    remote: RemoteRegion,
    plain: [Connection; 2],
    one_rail: Peer,
    two_rails: Peer,
}

impl Client {
    fn write(&self, len: usize) -> Transfer<'_> {
        Transfer::write_to(&self.memory, &RemoteMemory::from(self.remote))
            .pages([Page::new(0, 0, len)])
    }

    async fn write_plain(&self, link: usize, len: usize) -> Result {
        let transfer = Transfer::write(&self.memory, self.remote).pages([Page::new(0, 0, len)]);
        Ok(transfer.over([&self.plain[link]]).await?)
    }

    async fn compare_rates(&self, megabits: [u32; 2]) -> Result {
        limit(megabits)?;
        let [mut first, mut sum, mut one, mut two] = [const { Vec::new() }; 4];
        let write_over = async |peer: &Peer| Ok(peer.transfer(self.write(LEN)).await?);
        for _ in 0..rounds(ROUNDS) {
            let alone = first.push_mut(time(LEN, self.write_plain(0, LEN)).await?).time;
            let other = time(LEN / 2, self.write_plain(1, LEN / 2)).await?.time;
            sum.push(Sample::from(1.0 / (1.0 / alone + 1.0 / other)));
            one.push(time(LEN, write_over(&self.one_rail)).await?);
            two.push(time(LEN, write_over(&self.two_rails)).await?);
        }
        let ([near, far], unit) = (megabits, Unit::Bytes(1));
        let baselines = [("One rail", &one[..]), ("The two links' sum", &sum[..])];
        print_rows(&format!("Rails of {near} and {far} Mbit/s"), unit, &two, baselines);
        let plain = ("A plain `Transfer`", &first[..]);
        print_rows(&format!("One rail of {near} Mbit/s"), unit, &one, [plain]);
        Ok(())
    }

    async fn compare_small_transfers(&self) -> Result {
        let (mut plain, mut rails) = (Vec::new(), Vec::new());
        for _ in 0..rounds(15) {
            plain.push(time(REPEATS, repeat(async || self.write_plain(0, 64).await)).await?);
            let writes = repeat(async || Ok(self.two_rails.transfer(self.write(64)).await?));
            rails.push(time(REPEATS, writes).await?);
        }
        let plain = ("A plain `Transfer`", &plain[..]);
        print_rows("A 64-byte transfer on two rails, unlimited", Unit::Time, &rails, [plain]);
        Ok(())
    }

    /// Breaks the second link while transfers follow each other, and mends it after a second.
    async fn fail_over(&self, name: &str, cut: &'static str, mend: &'static str) -> Result {
        let (mut longest, mut returns) = (Vec::new(), Vec::new());
        let peer = &self.two_rails;
        let transfer_while = async |go_on: &dyn Fn() -> bool| -> Result<f64> {
            let mut longest = Duration::ZERO;
            while go_on() {
                let start = Instant::now();
                peer.transfer(self.write(256 << 10)).await?;
                longest = longest.max(start.elapsed());
            }
            Ok(longest.as_secs_f64() * 1e3)
        };
        for _ in 0..rounds(ROUNDS) {
            let (start, failures) = (Instant::now(), peer.rails()[1].failures());
            let cutting = std::thread::spawn(move || {
                std::thread::sleep(Duration::from_millis(200));
                shell(cut)
            });
            longest.push(transfer_while(&|| start.elapsed() < Duration::from_millis(1200)).await?);
            cutting.join().expect("the thread does not panic")?;
            assert!(peer.rails()[1].failures() > failures, "the rail was not in use");
            shell(mend)?;
            let (mended, bytes) = (Instant::now(), peer.rails()[1].bytes());
            transfer_while(&|| peer.rails()[1].bytes() == bytes).await?;
            returns.push(mended.elapsed().as_secs_f64());
        }
        let worst = |all: &[f64]| all.iter().copied().fold(0.0, f64::max);
        let (pause, back) = (median(&longest), median(&returns));
        let (longest, latest) = (worst(&longest), worst(&returns));
        println!(
            "| {name} | {pause:.0} ms, and at worst {longest:.0} | {back:.2} s, and at worst {latest:.2} |"
        );
        Ok(())
    }
}

async fn repeat(operation: impl AsyncFn() -> Result) -> Result {
    for _ in 0..REPEATS {
        operation().await?;
    }
    Ok(())
}

/// The time for each of `count` bytes or operations.
async fn time(count: usize, work: impl Future<Output = Result>) -> Result<Sample> {
    let start = Instant::now();
    work.await.map(|()| Sample::of(count as f64, start.elapsed(), None))
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    match std::env::args().nth(1).as_deref() {
        Some("server") => return serve().await,
        Some("client") => {}
        _ => return Err("this needs its network: run benches/rails as root".into()),
    }
    let plain = [Connection::connect(PLAIN[0]).await?, Connection::connect(PLAIN[1]).await?];
    let remote = RemoteRegion::from_bytes(&plain[0].recv().await?.ok_or("no region")?)?;
    let memory = plain[0].domain().register(Mapping::new(LEN)?)?;
    let (one_rail, two_rails) = (Peer::connect([RAILS[0]]).await?, Peer::connect(RAILS).await?);
    let client = Client { memory, remote, plain, one_rail, two_rails };

    heading();
    client.compare_small_transfers().await?;
    client.compare_rates([800, 200]).await?;
    client.compare_rates([400, 400]).await?;
    println!("\n| The link | The longest transfer took | The mended link carried data after |");
    println!("|---|---|---|");
    client.fail_over("Goes down", "ip link set link1 down", "ip link set link1 up").await?;
    let drop_all = "ip netns exec far nft 'add table netdev cut;
        add chain netdev cut in { type filter hook ingress device link1 priority 0; policy drop; }'";
    client.fail_over("Drops everything", drop_all, "ip netns exec far nft flush ruleset").await
}
