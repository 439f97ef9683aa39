//! Loads on the libibverbs double, whose queue pairs connect by hand.

use std::sync::Barrier;
use std::time::{Duration, Instant};

use rdma_async::{
    Access, CompletionQueue, CompletionQueueOptions, Device, Fields, FrameOptions, Mac,
    ProtectionDomain, QueuePair, QueuePairOptions, RawPacketPair, Request, Wait, Work,
};
use tokio::task::JoinSet;

use super::{Arguments, Result, Way};

pub async fn writes(device: &Device, arguments: &Arguments, ready: &Barrier) -> Result<Duration> {
    let &Arguments { way, count, size, batch, depth, pairs, sleep, .. } = arguments;
    let (domain, sizes) = (ProtectionDomain::new(device)?, QueuePairOptions::new());
    let options = CompletionQueueOptions::new().capacity(2 * pairs * sizes.room());
    let wait = if sleep { Wait::Sleep } else { Wait::default() };
    let queue = CompletionQueue::new(device, &options.wait(wait))?;
    let memory = domain.expose(domain.allocate(size)?, Access::WRITE)?;
    let write = |_| Ok(Request::write(domain.allocate(size)?, memory.remote()));
    let work = |_| match batch {
        1 => write(0).map(Work::from),
        _ => (0..batch).map(write).collect::<Result<Vec<_>>>().map(Work::from),
    };
    let (mut tasks, mut kept) = (JoinSet::new(), Vec::new());
    for _ in 0..pairs {
        let make = || QueuePair::with_queue(&domain, &queue, &sizes);
        let [pair, peer] = kept.push_mut([make()?, make()?]);
        pair.connect(&peer.endpoint()?)?;
        peer.connect(&pair.endpoint()?)?;
        let works = (0..depth).map(work).collect::<Result<Vec<_>>>()?;
        if way == Way::Pipeline {
            tasks.spawn(pipeline(pair.clone(), works, count / pairs));
            continue;
        }
        for work in works {
            tasks.spawn(repeat(pair.clone(), work, count / batch / depth / pairs));
        }
    }
    ready.wait();
    let start = Instant::now();
    let _works = tasks.join_all().await.into_iter().collect::<Result<Vec<_>>>()?;
    Ok(start.elapsed())
}

/// Returns the work, so that its memory is not freed while others are being timed.
async fn repeat(pair: QueuePair, mut work: Work, count: usize) -> Result<Vec<Work>> {
    for _ in 0..count {
        work = pair.execute(work).await?.into_work();
    }
    Ok(vec![work])
}

async fn pipeline(pair: QueuePair, works: Vec<Work>, count: usize) -> Result<Vec<Work>> {
    let (mut pipeline, mut unpushed) = (pair.pipeline(), count - works.len());
    let mut finished = Vec::new();
    for work in works {
        pipeline.push(work)?;
    }
    while unpushed > 0
        && let Some(result) = pipeline.next().await
    {
        pipeline.push(result?.into_work())?;
        unpushed -= 1;
    }
    while let Some(result) = pipeline.next().await {
        finished.push(result?.into_work());
    }
    Ok(finished)
}

pub async fn receives(device: &Device, arguments: &Arguments) -> Result<Duration> {
    const BURST: usize = 16;
    const OURS: [u8; 6] = [2, 0, 0, 0, 0, 2];
    let &Arguments { count, size, fields: has_fields, .. } = arguments;
    let domain = ProtectionDomain::new(device)?;
    let pair = |fields, options| {
        let queue = CompletionQueue::new(device, &CompletionQueueOptions::new().require(fields))?;
        RawPacketPair::with_queue(&domain, &queue, &options)
    };
    let fields = if has_fields { Fields::CVLAN | Fields::TIMESTAMP } else { Fields::empty() };
    let sender = pair(Fields::empty(), FrameOptions::new())?;
    let receiver = pair(fields, FrameOptions::new().destination(Mac::new(OURS)).strip_cvlan(true))?;
    let mut frame = domain.allocate(size)?;
    frame[..6].copy_from_slice(&OURS);
    frame[12..18].copy_from_slice(&[0x81, 0, 0, 100, 0x88, 0xb5]);
    for _ in 0..BURST {
        receiver.post_recv(domain.allocate(size)?)?;
    }
    let mut elapsed = Duration::ZERO;
    for _ in 0..count / BURST {
        for _ in 0..BURST {
            frame = sender.send(frame).await?;
        }
        let start = Instant::now();
        for _ in 0..BURST {
            let completion = receiver.recv().await?;
            assert_eq!(completion.cvlan().and(completion.timestamp()).is_some(), has_fields);
            receiver.post_recv(completion.into_buffer().ok_or("a receive has a buffer")?)?;
        }
        elapsed += start.elapsed();
    }
    Ok(elapsed)
}
