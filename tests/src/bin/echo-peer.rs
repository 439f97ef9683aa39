//! A process for tests to kill, stop, flood and weigh. It answers each line of standard input with
//! one line, and ends with its input.
//!
//! | Command | Does |
//! |---|---|
//! | `timers KEEP_ALIVE PEER_TIMEOUT` | Sets both, in milliseconds, for what follows |
//! | `backlog COUNT` | Sets it, for what follows |
//! | `share DEPTH` | Sets `shared_receives`, for what follows |
//! | `listen ADDRESS` | Starts an echo server, and gives its address |
//! | `unlisten` | Drops the listeners. Their connections go on |
//! | `open ADDRESS COUNT` | Makes so many connections at once, tries each, and keeps them too |
//! | `close` | Closes those |
//! | `cycle ADDRESS COUNT` | Connects, tries the connection and closes it, so many times |
//! | `stream ADDRESS COUNT` | Has so many full-sized messages echoed, as fast as they go |
//! | `paths` | Gives the data paths of the connections that are kept, each once |
//! | `expose ADDRESS LEN` | Connects, and sends the region of so many bytes that the server may read and write |
//! | `usage` | Gives the bytes on the heap, and the device's counters |

use std::alloc::{GlobalAlloc, Layout, System};
use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::future::try_join_all;
use rdma_async::{Access, Connection, ConnectionOptions, Listener, Request, Result};
use rdma_tests::{device, filled, message, options, pattern};

struct Weighing;

static HEAP: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Weighing = Weighing;

// SAFETY: every call goes to the system's allocator unchanged.
#[allow(unsafe_code)]
unsafe impl GlobalAlloc for Weighing {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.fetch_add(layout.size(), Ordering::Relaxed);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        HEAP.fetch_add(layout.size(), Ordering::Relaxed);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size(), Ordering::Relaxed);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.dealloc(memory, layout) }
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let (mut options, mut kept) = (options().connect_timeout(Duration::from_secs(60)), Vec::new());
    let (mut servers, mut exposed) = (tokio::task::JoinSet::new(), Vec::new());
    for line in std::io::stdin().lines() {
        match Vec::from_iter(line?.split_whitespace())[..] {
            ["timers", keep_alive, peer_timeout] => {
                options = options.keep_alive(Some(Duration::from_millis(keep_alive.parse()?)));
                options = options.peer_timeout(Duration::from_millis(peer_timeout.parse()?));
            }
            ["backlog", count] => options = options.backlog(count.parse()?),
            ["share", depth] => options = options.shared_receives(depth.parse()?),
            ["listen", address] => {
                let listener = runtime.block_on(Listener::bind_with(address, &options))?;
                print!("{}", listener.local_addr());
                servers.spawn_on(serve(listener), runtime.handle());
            }
            ["unlisten"] => runtime.block_on(servers.shutdown()),
            ["open", address, count] => {
                let (address, options) = (address.parse()?, &options);
                let each = (0..count.parse()?).map(|seed| open(address, options, seed));
                kept.extend(runtime.block_on(try_join_all(each))?);
            }
            ["close"] => {
                runtime.block_on(try_join_all(
                    std::mem::take(&mut kept).iter().map(Connection::close),
                ))?;
            }
            ["cycle", address, count] => {
                for seed in 0..count.parse()? {
                    let connection = runtime.block_on(open(address.parse()?, &options, seed))?;
                    runtime.block_on(connection.close())?;
                }
            }
            ["stream", address, count] => {
                let connection = runtime.block_on(open(address.parse()?, &options, 0))?;
                runtime.block_on(stream(connection, count.parse()?))?;
            }
            ["paths"] => {
                let paths = BTreeSet::from_iter(kept.iter().map(|it| it.data_path().to_string()));
                print!("{}", Vec::from_iter(paths).join(" "));
            }
            ["expose", address, len] => {
                let connection = runtime.block_on(Connection::connect_with(address, &options))?;
                let domain = connection.domain();
                let memory =
                    domain.expose(domain.allocate(len.parse()?)?, Access::READ | Access::WRITE)?;
                runtime.block_on(connection.send_slice(&memory.remote().to_bytes()))?;
                exposed.push((connection, memory));
            }
            ["usage"] => {
                let heap = HEAP.load(Ordering::Relaxed);
                print!("{}", serde_json::json!({ "heap": heap, "counters": device().counters() }));
            }
            _ => return Err("unknown command".into()),
        }
        println!();
    }
    Ok(())
}

async fn serve(listener: Listener) {
    while let Ok(connection) = listener.accept().await {
        tokio::spawn(async move {
            while let Ok(Some(message)) = connection.recv().await
                && connection.send(message).await.is_ok()
            {}
        });
    }
}

async fn open(address: SocketAddr, options: &ConnectionOptions, seed: usize) -> Result<Connection> {
    let connection = Connection::connect_with(address, options).await?;
    connection.send_slice(&pattern(seed, 64)).await?;
    assert_eq!(*message(&connection).await, *pattern(seed, 64));
    Ok(connection)
}

async fn stream(connection: Connection, count: usize) -> Result<()> {
    const BATCH: usize = 16;
    let filling = pattern(0, connection.max_message_size() - size_of::<usize>());
    let bytes = |number: usize| [&number.to_be_bytes(), &filling[..]].concat();
    let sending = async {
        for first in (0..count).step_by(BATCH) {
            let request = |number| Request::send(filled(connection.domain(), &bytes(number)));
            let batch = Vec::from_iter((first..count).take(BATCH).map(request));
            connection.queue_pair().execute(batch).await?;
        }
        Ok(())
    };
    let receiving = async {
        for number in 0..count {
            assert!(*message(&connection).await == *bytes(number), "message {number}");
        }
        Ok::<_, rdma_async::Error>(())
    };
    tokio::try_join!(sending, receiving)?;
    connection.close().await
}
