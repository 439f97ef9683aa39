//! Runs the programs that are compared. Each gives the nanoseconds for one operation, and a failure
//! of any ends the comparison.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rdma_benches::table::Sample;

fn start(line: &str) -> Child {
    let mut command = Command::new("env");
    command.args(line.split_whitespace()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command.spawn().expect("env starts")
}

/// What a program printed, on both outputs.
fn finish(child: Child, line: &str) -> String {
    let output = child.wait_with_output().expect("the program can be waited for");
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "`{line}` failed:\n{text}");
    text
}

/// `line` may start with settings of the environment.
pub fn output_of(line: &str) -> String {
    finish(start(line), line)
}

/// A field of the first line of JSON.
pub fn field(output: &str, name: &str) -> f64 {
    let report =
        output.lines().find_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    report
        .and_then(|report| report[name].as_f64())
        .unwrap_or_else(|| panic!("no {name} in:\n{output}"))
}

/// The number just before `unit`.
pub fn number_before(output: &str, unit: &str) -> f64 {
    let number = output.split_once(unit).and_then(|(before, _)| before.split_whitespace().last());
    number
        .and_then(|number| number.replace(',', "").parse().ok())
        .unwrap_or_else(|| panic!("no {unit} in:\n{output}"))
}

pub fn alone(line: &str) -> f64 {
    field(&output_of(line), "ns_per_op")
}

/// Adds the CPU time of the programs that `run` starts. They warm up for a tenth of `seconds`, and
/// then measure for `seconds`.
pub fn with_cpu(seconds: f64, run: impl FnOnce() -> f64) -> Sample {
    let before = cpu_of_children();
    let time = run();
    Sample { time, cpu: Some(time * (cpu_of_children() - before) / (1.1 * seconds)) }
}

/// In seconds, of all that have ended.
#[allow(unsafe_code)]
fn cpu_of_children() -> f64 {
    let mut usage = libc::rusage::default();
    // SAFETY: the call only writes to the struct.
    assert_eq!(unsafe { libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage) }, 0);
    [usage.ru_utime, usage.ru_stime]
        .map(|it| it.tv_sec as f64 + it.tv_usec as f64 / 1e6)
        .iter()
        .sum()
}

/// Two processes, of which the server takes `--listen` and says where it does.
pub fn between(line: &str, host: &str) -> f64 {
    let mut server = start(&format!("{line} --listen {host}:0"));
    let mut remarks = BufReader::new(server.stderr.take().expect("it is piped")).lines();
    let remark = remarks.next().and_then(Result::ok).unwrap_or_default();
    let (_, address) =
        remark.split_once("listening on ").unwrap_or_else(|| panic!("`{line}`: {remark}"));
    let output = output_of(&format!("{line} {address}"));
    field(&(output + &finish(server, line)), "ns_per_op")
}

/// Two processes of a stock program, whose server says nothing before its client has come.
fn between_stock(line: &str) -> String {
    let port =
        TcpListener::bind("127.0.0.1:0").and_then(|free| free.local_addr()).expect("a port").port();
    let line = format!("{line} -p {port}");
    let server = start(&line);
    let is_listening = || !output_of(&format!("ss -Hltn sport = {port}")).is_empty();
    assert!(
        (0..3000)
            .any(|_| is_listening() || (std::thread::sleep(Duration::from_millis(10)), false).1),
        "`{line}` does not listen"
    );
    let output = output_of(&format!("{line} 127.0.0.1"));
    finish(server, &line);
    output
}

/// `test` is one of `ucx_perftest`'s. Its latency tests give half a round trip, and this a whole.
pub fn ucx(transport: &str, test: &str, size: usize, count: usize) -> f64 {
    let warm_up = count / 10;
    let output = between_stock(&format!(
        "UCX_TLS={transport} UCX_NET_DEVICES=lo UCX_WARN_UNUSED_ENV_VARS=n ucx_perftest -t {test} -s {size} -n {count} -w {warm_up} -f -v"
    ));
    let micros = output.lines().rev().find_map(|line| line.split(',').nth(3)?.parse::<f64>().ok());
    micros.unwrap_or_else(|| panic!("no result in:\n{output}"))
        * if test.ends_with("_lat") { 2e3 } else { 1e3 }
}

pub fn pingpong(gid_index: u32, count: usize) -> f64 {
    1e3 * number_before(
        &between_stock(&format!("ibv_rc_pingpong -e -g {gid_index} -s 64 -n {count}")),
        "usec/iter",
    )
}
