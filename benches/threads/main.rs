//! Many connections through one listener: on two threads beside one, and into one receiver beside
//! TCP. With `RDMA_SHARED_MEMORY=0` they use UDP. Arguments choose among the tables.
//!
//! ```sh
//! cargo bench -p rdma-benches --bench threads -- [two-threads] [fan-in]
//! ```

mod fan_in;
mod two_threads;

use tokio::runtime::{Builder, Runtime};

fn main() {
    let chosen = Vec::from_iter(std::env::args().skip(1).filter(|word| !word.starts_with("--")));
    let tables: [(&str, fn()); _] = [("two-threads", two_threads::run), ("fan-in", fan_in::run)];
    rdma_benches::table::heading();
    for (name, rows) in tables {
        if chosen.is_empty() || chosen.iter().any(|word| word == name) {
            rows();
        }
    }
}

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().expect("a runtime")
}
