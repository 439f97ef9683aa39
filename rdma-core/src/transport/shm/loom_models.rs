//! Loom explores the ring between two threads that sleep as the link's ends do. A lost wake-up shows
//! as a deadlock, and an ordering that is too weak as a stale or overwritten record.

use std::sync::Arc;

use loom::sync::Notify;
use loom::thread;

use super::ring::{Reader, RingMemory, Writer};
use super::test_memory::TestMemory;
use crate::wire::shm::{Header, kind};

/// Three records fill it.
type Memory = TestMemory<32>;
const PAYLOAD: usize = 16;

/// One end of a link, with what stands for its socket.
struct End {
    incoming: Memory,
    reader: Reader<Memory>,
    writer: Writer<Memory>,
    own: Arc<Notify>,
    peer: Arc<Notify>,
}

impl End {
    fn pair() -> [Self; 2] {
        let sides = [(); 2].map(|()| (Memory::new(), Arc::new(Notify::new())));
        [0, 1].map(|side| {
            let ((incoming, own), (outgoing, peer)) =
                (sides[side].clone(), sides[1 - side].clone());
            let (reader, writer) = (Reader::new(incoming.clone()), Writer::new(outgoing));
            Self { incoming, reader, writer, own, peer }
        })
    }

    /// Looks, asks for a wake-up, looks again, and only then sleeps.
    fn wait_until(&mut self, is_ready: impl Fn(&mut Self) -> bool) {
        while !is_ready(self) {
            self.incoming.arm();
            if is_ready(self) {
                return;
            }
            self.own.wait();
        }
    }

    fn wake_peer(&self) {
        if self.writer.take_sleeper() {
            self.peer.notify();
        }
    }

    fn send(&mut self, number: u64) {
        let has_room = |end: &mut Self| {
            end.writer.has_room(PAYLOAD)
                || end.writer.refresh().map(|_| end.writer.has_room(PAYLOAD)).unwrap()
        };
        self.wait_until(has_room);
        self.writer.payload().set_operands([number, !number]);
        let len = PAYLOAD as u16;
        self.writer.push(Header { len, address: number, ..Header::new(kind::FETCH_ADD, 0) });
        self.writer.publish();
        self.wake_peer();
        self.writer.prepare();
    }

    fn expect(&mut self, number: u64) {
        self.wait_until(|end| end.reader.peek().unwrap().is_some());
        let (header, payload) = self.reader.peek().unwrap().unwrap();
        assert_eq!((header.address, payload.operands()), (number, [number, !number]));
        if self.reader.pop(&header) {
            self.wake_peer();
        }
    }
}

fn model(test: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(2);
    builder.check(test);
}

#[test]
fn a_request_and_its_reply_each_wake_a_sleeper() {
    model(|| {
        let [mut client, mut server] = End::pair();
        let server = thread::spawn(move || {
            server.expect(1);
            server.send(2);
        });
        client.send(1);
        client.expect(2);
        server.join().unwrap();
    });
}

#[test]
fn a_writer_that_lacks_room_is_woken_and_overwrites_nothing() {
    model(|| {
        let [mut writer, mut reader] = End::pair();
        (1..=3).for_each(|number| writer.send(number));
        let reader = thread::spawn(move || (1..=2).for_each(|number| reader.expect(number)));
        (4..=5).for_each(|number| writer.send(number));
        reader.join().unwrap();
    });
}

#[test]
fn a_reader_never_takes_an_old_record_for_a_new_one() {
    model(|| {
        let [mut writer, mut reader] = End::pair();
        for number in 1..=4 {
            writer.send(number);
            reader.expect(number);
        }
        let reader = thread::spawn(move || (5..=6).for_each(|number| reader.expect(number)));
        (5..=6).for_each(|number| writer.send(number));
        reader.join().unwrap();
    });
}
