//! Whether the cost of one transfer, and of one task that waits on `recv`, grows with their number.
//!
//! `cargo bench --bench scaling` prints each cost with 100 and with 32,000 at once, and the median
//! ratio of the two over rounds in which they take turns.

use std::sync::Arc;
use std::time::Instant;

use rdma_async::{Access, Connection, Listener, Page, Result, Transfer};
use rdma_benches::rounds;
use rdma_benches::table::{Sample, Unit, heading, print_rows};
use tokio::task::JoinSet;

const FEW: usize = 100;
const MANY: usize = 32_000;
const ROUNDS: usize = 9;
const PAGE: usize = 64;

/// The seconds for each of `MANY` transfers of a page each, of which `count` share one memory at a
/// time.
async fn transfers(near: &Arc<Connection>, far: &Connection, count: usize) -> Result<f64> {
    let source = far.domain().expose(vec![1; PAGE], Access::READ)?;
    let memory = Arc::new(near.domain().register(vec![0; 2 * MANY * PAGE])?);
    let start = Instant::now();
    for _ in 0..MANY / count {
        let mut tasks = JoinSet::new();
        for index in 0..count {
            let (near, memory, remote) = (near.clone(), memory.clone(), source.remote());
            // The gaps keep neighbouring claims from merging.
            let page = Page::new(2 * index * PAGE, 0, PAGE);
            tasks.spawn(async move {
                Transfer::read(&memory, remote).pages([page]).over([&near]).await
            });
        }
        tasks.join_all().await.into_iter().collect::<Result<(), _>>()?;
    }
    Ok(start.elapsed().as_secs_f64() / MANY as f64)
}

/// The seconds for each message, while `count` tasks wait on the receiver's `recv`.
async fn waiters(near: &Arc<Connection>, far: &Connection, count: usize) -> Result<f64> {
    const MESSAGES: usize = 5000;
    let mut tasks = JoinSet::new();
    for _ in 0..count {
        let near = near.clone();
        tasks.spawn(async move { while let Ok(Some(_)) = near.recv().await {} });
    }
    // A task that is spawned last runs once all the others have begun to wait.
    let _ = tokio::spawn(async {}).await;
    let start = Instant::now();
    for _ in 0..MESSAGES {
        far.send_slice(&[0; PAGE]).await?;
    }
    let elapsed = start.elapsed();
    tasks.shutdown().await;
    Ok(elapsed.as_secs_f64() / MESSAGES as f64)
}

async fn compare(name: &str, cost: impl AsyncFn(usize) -> Result<f64>) -> Result<()> {
    let (mut few, mut many) = (Vec::new(), Vec::new());
    for _ in 0..rounds(ROUNDS) {
        few.push(Sample::from(cost(FEW).await? * 1e9));
        many.push(Sample::from(cost(MANY).await? * 1e9));
    }
    let (case, baseline) = (format!("{name}, among {MANY}"), format!("Among {FEW}"));
    print_rows(&case, Unit::Time, &many, [(&*baseline, &few[..])]);
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let listener = Listener::bind("127.0.0.1:0").await?;
    let near = Arc::new(Connection::connect(listener.local_addr()).await?);
    let far = listener.accept().await?;
    heading();
    compare("A transfer on one memory", async |count| transfers(&near, &far, count).await).await?;
    compare("A message to tasks that wait on one `recv`", async |count| {
        waiters(&near, &far, count).await
    })
    .await
}
