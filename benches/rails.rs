//! How well rails add up, and how long a failed link holds transfers up. `benches/rails` runs this
//! between two network namespaces, whose links are `link0` and `link1`.

use std::process::Command;
use std::time::{Duration, Instant};

use rdma_async::{
    Access, Connection, Listener, LocalMemory, Mapping, Page, Peer, PeerListener, RemoteMemory,
    RemoteRegion, Transfer,
};
use rdma_benches::{median, quartiles};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const RAILS: [&str; 2] = ["10.0.0.2:7471", "10.1.0.2:7471"];
const PLAIN: [&str; 2] = ["10.0.0.2:7472", "10.1.0.2:7472"];
const LEN: usize = 8 << 20;
const ROUNDS: usize = 7;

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
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            rounds.push([
                rate(LEN, self.write_plain(0, LEN)).await?,
                rate(LEN / 2, self.write_plain(1, LEN / 2)).await?,
                rate(LEN, async { Ok(self.one_rail.transfer(self.write(LEN)).await?) }).await?,
                rate(LEN, async { Ok(self.two_rails.transfer(self.write(LEN)).await?) }).await?,
            ]);
        }
        let medians =
            [0, 1, 2, 3].map(|at| median(&Vec::from_iter(rounds.iter().map(|it| it[at]))));
        println!(
            "links of {megabits:?} Mbit/s; MB/s of each link alone, one rail and two: {medians:.1?}"
        );
        print_ratio("one rail, of a plain transfer", rounds.iter().map(|it| it[2] / it[0]));
        print_ratio("two rails, of one", rounds.iter().map(|it| it[3] / it[2]));
        print_ratio(
            "two rails, of the links' sum",
            rounds.iter().map(|it| it[3] / (it[0] + it[1])),
        );
        Ok(())
    }

    async fn compare_small_transfers(&self) -> Result {
        let mut ratios = Vec::new();
        for _ in 0..15 {
            let plain = rate(1, repeat(async || self.write_plain(0, 64).await)).await?;
            let rails = repeat(async || Ok(self.two_rails.transfer(self.write(64)).await?));
            ratios.push(plain / rate(1, rails).await?);
        }
        print_ratio(
            "the time of a 64-byte transfer on two rails, of a plain one",
            ratios.into_iter(),
        );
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
        for _ in 0..ROUNDS {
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
        println!(
            "{name}: the longest transfer took {pause:.0} ms (at worst {:.0})",
            worst(&longest)
        );
        println!(
            "  and the link carried data {back:.2} s after it was mended (at worst {:.2})",
            worst(&returns)
        );
        Ok(())
    }
}

async fn repeat(operation: impl AsyncFn() -> Result) -> Result {
    for _ in 0..1000 {
        operation().await?;
    }
    Ok(())
}

/// In MB/s.
async fn rate(len: usize, transfer: impl Future<Output = Result>) -> Result<f64> {
    let start = Instant::now();
    transfer.await.map(|()| len as f64 / start.elapsed().as_secs_f64() / 1e6)
}

fn print_ratio(name: &str, ratios: impl Iterator<Item = f64>) {
    let [low, ratio, high] = quartiles(ratios);
    println!("  {name}: {ratio:.2} ({low:.2} to {high:.2})");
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

    client.compare_small_transfers().await?;
    client.compare_rates([800, 200]).await?;
    client.compare_rates([400, 400]).await?;
    client.fail_over("a link goes down", "ip link set link1 down", "ip link set link1 up").await?;
    let drop_all = "ip netns exec far nft 'add table netdev cut;
        add chain netdev cut in { type filter hook ingress device link1 priority 0; policy drop; }'";
    client
        .fail_over("a link drops everything", drop_all, "ip netns exec far nft flush ruleset")
        .await
}
