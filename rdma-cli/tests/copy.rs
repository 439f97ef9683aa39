//! `rdmactl copy`, run as its users run it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, SystemTime};

use rdma_async::{Connection, ErrorKind, RemoteRegion, Request, RequestListener};
use rdma_tests::*;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::{TempDir, tempdir};

const RDMACTL: &str = env!("CARGO_BIN_EXE_rdmactl");
const MIB: usize = 1 << 20;

/// A child process that is killed on drop, so that a failed test leaves nothing running.
struct Process(Child);

impl Process {
    fn start(mut command: Command, folder: &TempDir, arguments: &[&str]) -> Self {
        command.arg("copy").args(arguments).current_dir(folder);
        Self(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
    }

    fn finish(mut self) -> Output {
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        self.0.stdout.take().unwrap().read_to_end(&mut stdout).unwrap();
        self.0.stderr.take().unwrap().read_to_end(&mut stderr).unwrap();
        Output { status: self.0.wait().unwrap(), stdout, stderr }
    }

    #[track_caller]
    fn succeeds(self) -> String {
        let output = self.finish();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    fn fails(self, words: &[&str]) {
        let Output { status, stdout, stderr } = self.finish();
        let text = String::from_utf8(stderr).unwrap();
        assert!(status.code() == Some(1) && stdout.is_empty(), "{status}: {text}");
        assert!(words.iter().all(|word| text.contains(word)), "{words:?} are not in: {text}");
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    /// Waits until a file that the process has open in `folder` holds a chunk.
    fn wait_for_data(&self, folder: &TempDir) {
        let has_data = |link: &Path| {
            fs::read_link(link).is_ok_and(|target| target.starts_with(folder))
                && fs::metadata(link).is_ok_and(|file| file.len() >= MIB as u64)
        };
        let descriptors = || fs::read_dir(format!("/proc/{}/fd", self.0.id())).unwrap().flatten();
        run(async {
            while !descriptors().any(|entry| has_data(&entry.path())) {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        });
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn copy(folder: &TempDir, arguments: &[&str]) -> Process {
    Process::start(Command::new(RDMACTL), folder, arguments)
}

fn receiver_by(command: Command, folder: &TempDir) -> (Process, String) {
    let arguments = ["--json", "--listen", &format!("{}:0", host()), "--output", "out"];
    let (mut process, mut line) = (Process::start(command, folder, &arguments), String::new());
    BufReader::with_capacity(1, process.0.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
    (process, line.trim().strip_prefix("rdmactl: listening on ").expect(&line).to_owned())
}

/// A receiver into `out`, and its address.
fn receiver(folder: &TempDir) -> (Process, String) {
    receiver_by(Command::new(RDMACTL), folder)
}

/// A folder with the file `in`, of zeros that take no room.
fn folder_with(len: u64) -> TempDir {
    let folder = tempdir().unwrap();
    File::create(folder.path().join("in")).unwrap().set_len(len).unwrap();
    folder
}

fn names(folder: &TempDir) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> =
        entries.map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn files_of_every_size_arrive_and_replace_the_output() {
    let folder = tempdir().unwrap();
    for len in [0, 6 * MIB + 1, MIB, 1] {
        let data = pattern(len, len);
        fs::write(folder.path().join("in"), &data).unwrap();
        let (receiver, address) = receiver(&folder);
        let sent = copy(&folder, &["in", &address]).succeeds();
        let checksum = format!("{:08x}", crc32fast::hash(&data));
        assert!(sent.starts_with(&format!("copied {len} bytes")) && sent.contains(&checksum));
        let report: serde_json::Value = serde_json::from_str(&receiver.succeeds()).unwrap();
        assert!(report["bytes"] == len && report["crc32"] == checksum, "{report}");
        assert_eq!(report["device"], device().name());
        assert!(fs::read(folder.path().join("out")).unwrap() == data);
        assert_eq!(names(&folder), ["in", "out"]);
    }
}

#[test]
fn several_addresses_are_rails_and_each_is_reported() {
    let folder = tempdir().unwrap();
    for len in [0, 6 * MIB + 1] {
        let data = pattern(len, len);
        fs::write(folder.path().join("in"), &data).unwrap();
        let (receiver, address) = receiver(&folder);
        let nobody = format!("{}:1", host());
        let sent = copy(&folder, &["--json", "in", &address, &nobody, &address]).succeeds();
        receiver.succeeds();
        let report: serde_json::Value = serde_json::from_str(&sent).unwrap();
        let rails = report["rails"].as_array().unwrap();
        let bytes = Vec::from_iter(rails.iter().map(|rail| rail["bytes"].as_u64().unwrap()));
        assert!(bytes[0] + bytes[2] == len as u64 && bytes[1] == 0, "{report}");
        assert!(rails[1]["up"] == false && rails[1]["peer"] == nobody, "{report}");
        assert!(fs::read(folder.path().join("out")).unwrap() == data);
    }
}

#[test]
fn a_receiver_that_cannot_store_tells_a_sender_on_rails_why() {
    let (folder, mut limited) = (folder_with(8 * MIB as u64), Command::new("sh"));
    limited.args(["-c", "trap '' XFSZ; ulimit -f 2048; exec \"$0\" \"$@\"", RDMACTL]);
    let (receiver, address) = receiver_by(limited, &folder);
    copy(&folder, &["in", &address, &address]).fails(&["sending to", "says", "File too large"]);
    receiver.fails(&["nothing was stored"]);
    assert_eq!(names(&folder), ["in"]);
}

#[test]
fn killing_either_end_midway_fails_the_other_and_leaves_no_output() {
    for (kill_sender, signal) in [(true, Signal::KILL), (false, Signal::KILL), (false, Signal::INT)]
    {
        let (source, target) = (folder_with(1 << 36), tempdir().unwrap());
        let (receiver, address) = receiver(&target);
        let sender = copy(&source, &["in", &address]);
        receiver.wait_for_data(&target);
        assert!(names(&target).is_empty());
        let (victim, survivor, words) = match kill_sender {
            true => (sender, receiver, "receiving from"),
            false => (receiver, sender, "sending to"),
        };
        victim.signal(signal);
        assert!(!victim.finish().status.success());
        survivor.fails(&[words, "failed after", "of 68719476736 bytes"]);
        assert!(names(&target).is_empty());
    }
}

#[test]
fn a_receiver_that_cannot_write_tells_the_sender_and_keeps_the_old_file() {
    let (folder, mut limited) = (folder_with(64 << 20), Command::new("sh"));
    fs::write(folder.path().join("out"), "old").unwrap();
    limited.args(["-c", r#"trap '' XFSZ; ulimit -f 100; exec "$0" "$@""#, RDMACTL]);
    let (receiver, address) = receiver_by(limited, &folder);
    copy(&folder, &["in", &address]).fails(&["the receiver says", "\"out\"", "too large"]);
    receiver.fails(&["too large", "nothing was stored"]);
    assert_eq!(fs::read(folder.path().join("out")).unwrap(), b"old");
}

#[test]
fn a_file_that_changes_while_it_is_sent_is_not_stored() {
    let changes: [fn(File) -> std::io::Result<()>; 3] = [
        |file| file.set_len(10),
        |file| file.set_len(1000),
        |file| file.set_modified(SystemTime::UNIX_EPOCH),
    ];
    for change in changes {
        let folder = folder_with(100);
        run(async {
            let listener = RequestListener::bind((host(), 0)).await.unwrap();
            let sender = copy(&folder, &["in", &listener.local_addr().to_string()]);
            let request = listener.next().await.unwrap();
            change(File::options().write(true).open(folder.path().join("in")).unwrap()).unwrap();
            let domain = rdma_async::ProtectionDomain::shared(&device()).unwrap();
            let window = domain.expose(vec![0; 100], rdma_async::Access::WRITE).unwrap();
            let answer = [PREAMBLE, &window.remote().to_bytes()].concat();
            // The sender may hang up before the handshake has ended here.
            if let Ok(connection) = request.accept(&options().private_data(answer)).await {
                while let Ok(Some(notice)) = connection.recv_completion().await {
                    assert!(notice.is_remote_write(), "the checksum was sent");
                }
            }
            sender.fails(&["changed while"]);
        });
    }
}

const PREAMBLE: &[u8] = b"RDCP\0\0\0\x01";

#[test]
fn strangers_are_turned_away_and_a_wrong_checksum_stores_nothing() {
    let folder = tempdir().unwrap();
    let (receiver, address) = receiver(&folder);
    run(async {
        assert_fails(
            Connection::connect_with(&address, &options()).await,
            ErrorKind::Rejected,
            &[],
        );
        let offer = options().private_data([PREAMBLE, &5u64.to_be_bytes()].concat());
        let connection = Connection::connect_with(&address, &offer).await.unwrap();
        let window = RemoteRegion::from_bytes(&connection.private_data()[8..]).unwrap();
        let chunk = Request::write(filled(connection.domain(), b"hello"), window);
        connection.queue_pair().execute(chunk.with_immediate(0)).await.unwrap();
        assert_eq!(*message(&connection).await, [1]);
        connection.send_slice(&crc32fast::hash(b"jello").to_be_bytes()).await.unwrap();
        assert!(message(&connection).await.starts_with(b"\x03the checksum is 3610a686"));
        connection.close().await.unwrap();
    });
    receiver.fails(&["the client is another command", "checksum"]);
    assert!(names(&folder).is_empty());
}

#[test]
fn a_server_of_another_kind_is_named_and_its_text_is_escaped() {
    let (folder, copier) = (folder_with(0), [PREAMBLE, &[0; 20]].concat());
    for (answer, words) in [(&[][..], "is not `rdmactl copy"), (&copier, r"\u{1b}[2J\nx")] {
        run(async {
            let listener = RequestListener::bind((host(), 0)).await.unwrap();
            let sender = copy(&folder, &["in", &listener.local_addr().to_string()]);
            let options = options().private_data(answer);
            if let Ok(connection) = listener.next().await.unwrap().accept(&options).await {
                let _ = connection.send_slice(b"\x03\x1b[2J\nx").await;
            }
            sender.fails(&[words]);
        });
    }
}

#[test]
fn an_output_that_is_a_link_stays_one() {
    let folder = folder_with(3);
    fs::write(folder.path().join("real"), "old").unwrap();
    std::os::unix::fs::symlink("real", folder.path().join("out")).unwrap();
    let (receiver, address) = receiver(&folder);
    copy(&folder, &["in", &address]).succeeds();
    receiver.succeeds();
    assert_eq!(fs::read(folder.path().join("real")).unwrap(), [0; 3]);
}

#[test]
fn bad_arguments_are_named_before_anything_is_sent() {
    let (folder, address) = (folder_with(1), format!("{}:0", host()));
    let _socket = std::os::unix::net::UnixListener::bind(folder.path().join("socket")).unwrap();
    for (arguments, words) in [
        (&["missing", &address][..], "\"missing\": No such file"),
        (&[".", &address], "not a regular file"),
        (&["--listen", &address, "--output", "."], "not a regular file"),
        (&["--listen", &address, "--output", "new/"], "not a regular file"),
        (&["--listen", &address, "--output", "socket"], "not a regular file"),
        (&["--listen", &address, "--output", "missing/out"], "No such file"),
    ] {
        copy(&folder, arguments).fails(&[words]);
    }
    for arguments in [
        &[][..],
        &["in"],
        &["in", "7471"],
        &["--output", "out"],
        &["in", &address, "--output", "out"],
    ] {
        assert_eq!(copy(&folder, arguments).finish().status.code(), Some(2), "{arguments:?}");
    }
    assert_eq!(names(&folder), ["in", "socket"]);
}
