use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;

use rdma_core::{Gid, Lid};

use super::*;
use crate::message::{DirectedRoute, Reply};

const SECOND: Duration = Duration::from_secs(1);
const BUSY: u16 = 1;
const REDIRECT: u16 = 2;

/// A waiter that counts as cancelled once the test has dropped its clone.
type Mailbox = Rc<RefCell<Option<Result<Message>>>>;

impl Waiter for Mailbox {
    fn is_cancelled(&self) -> bool {
        Rc::strong_count(self) == 1
    }

    fn finish(self, outcome: Result<Message>) {
        self.replace(Some(outcome));
    }
}

struct Sent {
    request: Message,
    to: Address,
    timeout: Duration,
}

impl Sent {
    fn answer(&self, reply: Reply) -> Message {
        Message::new(reply.encode(&self.request).unwrap(), self.to).unwrap()
    }

    fn echo(&self) -> Message {
        self.answer(Reply::new(self.request.data()))
    }
}

struct Bench {
    engine: Engine<Mailbox>,
    now: Instant,
}

impl Bench {
    fn new(configured_manager: Option<u16>) -> Self {
        let policy = Policy { window: 4, first_timeout: SECOND, retries: 2 };
        Self { engine: Engine::new(policy, configured_manager.map(lid), 7), now: Instant::now() }
    }

    fn start(&mut self, destination: Destination, request: &Request) -> Mailbox {
        let mailbox = Mailbox::default();
        self.engine.start(Transaction::new(destination, request, mailbox.clone()).unwrap());
        mailbox
    }

    fn ask(&mut self, tag: u8) -> Mailbox {
        self.start(Destination::SubnetManager, &Request::sa(Method::GET, 0x11, 0, 0, &[tag]))
    }

    fn sent(&mut self) -> Vec<Sent> {
        std::iter::from_fn(|| {
            let Transmit { to, datagram, timeout, .. } = self.engine.poll_transmit(self.now)?;
            Some(Sent { request: Message::new(datagram.to_vec(), to).unwrap(), to, timeout })
        })
        .collect()
    }

    fn one_sent(&mut self) -> Sent {
        let mut sent = self.sent();
        assert_eq!(sent.len(), 1);
        sent.remove(0)
    }

    /// Advances the clock to the engine's next deadline, and returns how far that was.
    fn wait(&mut self) -> Duration {
        let waited = self.engine.next_deadline().unwrap() - self.now;
        self.now += waited;
        self.engine.advance(self.now);
        waited
    }

    fn next_attempt(&mut self) -> Sent {
        loop {
            self.wait();
            if let Some(sent) = self.sent().pop() {
                return sent;
            }
        }
    }

    fn receive(&mut self, reply: Message) {
        self.engine.receive(self.now, reply);
    }

    fn find_manager(&mut self, found: Result<Address>) {
        assert!(self.sent().is_empty());
        assert!(self.engine.poll_manager_lookup());
        assert!(!self.engine.poll_manager_lookup());
        self.engine.on_manager_lookup(self.now, found);
    }
}

fn lid(value: u16) -> Address {
    Lid::new(value).into()
}

fn tag(mailbox: &Mailbox) -> u8 {
    mailbox.take().unwrap().unwrap().data()[0]
}

fn failure(mailbox: &Mailbox) -> Error {
    mailbox.take().unwrap().unwrap_err()
}

fn no_manager() -> Result<Address> {
    Err(Error::new(ErrorKind::NoSubnetManager, "none"))
}

fn redirect_to(lid: u16) -> Reply {
    let mut data = [0; 72];
    data[25] = 0x50;
    data[28..30].copy_from_slice(&lid.to_be_bytes());
    data[30..40].copy_from_slice(&[0x80, 0x01, 0, 0, 0, 9, 0x11, 0x22, 0x33, 0x44]);
    Reply::new(data).status(REDIRECT)
}

#[test]
fn replies_find_their_waiters_in_any_order() {
    let mut bench = Bench::new(Some(1));
    let mailboxes = [10, 11, 12, 13].map(|tag| bench.ask(tag));
    assert_eq!(bench.engine.free_slots(), 0);
    let sent = bench.sent();
    for index in [2, 0, 3, 1] {
        bench.receive(sent[index].echo());
    }
    assert_eq!(mailboxes.each_ref().map(tag), [10, 11, 12, 13]);
    assert_eq!(bench.engine.free_slots(), 4);
}

#[test]
fn only_the_low_half_of_an_id_is_matched() {
    let mut bench = Bench::new(Some(1));
    let mailbox = bench.ask(5);
    let mut reply = bench.one_sent().echo().as_bytes().to_vec();
    reply[8..12].fill(0xab);
    bench.receive(Message::new(reply, lid(1)).unwrap());
    assert_eq!(tag(&mailbox), 5);
}

#[test]
fn silence_backs_off_and_then_times_out() {
    let mut bench = Bench::new(Some(1));
    let mailbox = bench.ask(1);
    let mut ids = HashSet::new();
    for factor in [1, 2, 4] {
        let sent = bench.one_sent();
        assert!(ids.insert(sent.request.id()));
        assert_eq!((sent.timeout, bench.wait()), (SECOND * factor, SECOND * factor));
        if factor < 4 {
            assert!(bench.sent().is_empty());
            assert!((SECOND * factor / 8..=SECOND * factor / 4).contains(&bench.wait()));
        }
    }
    let error = failure(&mailbox);
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    assert!(error.to_string().contains("the subnet manager at LID 1 in 3 attempts"), "{error}");
    assert_eq!((bench.engine.next_deadline(), bench.engine.free_slots()), (None, 4));
}

#[test]
fn a_table_gets_longer_to_arrive() {
    let mut bench = Bench::new(Some(1));
    let request = Request::sa(Method::GET_TABLE, 0x11, 0, 0, &[]);
    let _mailbox = bench.start(Destination::SubnetManager, &request);
    assert_eq!(bench.one_sent().timeout, 4 * SECOND);
}

#[test]
fn late_repeated_and_foreign_datagrams_are_ignored() {
    let mut bench = Bench::new(Some(1));
    let mailbox = bench.ask(1);
    let first = bench.one_sent();
    let second = bench.next_attempt();
    let mut other_class = second.echo().as_bytes().to_vec();
    other_class[1] = 4;
    bench.receive(first.answer(Reply::new([99])));
    bench.receive(second.request.clone());
    bench.receive(Message::new(other_class, lid(1)).unwrap());
    bench.engine.lost(bench.now, first.request.id());
    assert!(mailbox.borrow().is_none());

    bench.receive(second.echo());
    bench.receive(second.answer(Reply::new([99])));
    assert_eq!(tag(&mailbox), 1);
}

#[test]
fn busy_is_retried_after_a_pause_until_the_retries_run_out() {
    for busy_replies in [2, 3] {
        let mut bench = Bench::new(Some(1));
        let mailbox = bench.ask(1);
        for attempt in 0..3 {
            let sent = if attempt == 0 { bench.one_sent() } else { bench.next_attempt() };
            let busy = sent.answer(Reply::default().status(BUSY));
            bench.receive(if attempt < busy_replies { busy } else { sent.echo() });
            assert!(bench.sent().is_empty());
        }
        let outcome = mailbox.take().unwrap().map(drop).map_err(|error| error.kind());
        assert_eq!(outcome, if busy_replies == 2 { Ok(()) } else { Err(ErrorKind::Busy) });
    }
}

#[test]
fn a_redirect_is_followed_and_left_again_if_it_is_silent() {
    let mut bench = Bench::new(Some(1));
    let mailbox = bench.ask(1);
    let first = bench.one_sent();
    bench.receive(first.answer(redirect_to(40)));
    let expected = lid(40).with_queue_pair(9, 0x1122_3344).with_service_level(5).with_p_key(0x8001);
    assert_eq!(bench.one_sent().to, expected);

    let third = bench.next_attempt();
    assert_eq!(third.to, lid(1));
    bench.receive(third.echo());
    assert_eq!(tag(&mailbox), 1);
}

#[test]
fn redirects_in_a_circle_or_to_nowhere_fail() {
    for (target, expected_attempts) in [(1, 5), (0, 1), (0xc001, 1)] {
        let mut bench = Bench::new(Some(1));
        let mailbox = bench.ask(1);
        for _ in 0..expected_attempts {
            let sent = bench.one_sent();
            bench.receive(sent.answer(redirect_to(target)));
        }
        assert_eq!(failure(&mailbox).kind(), ErrorKind::Protocol);
    }
}

#[test]
fn the_manager_is_sought_once_and_again_after_a_failover() {
    let mut bench = Bench::new(None);
    assert!(!bench.engine.poll_manager_lookup());
    let mailboxes = [bench.ask(1), bench.ask(2)];
    bench.find_manager(Ok(lid(1)));
    assert!(bench.sent().iter().all(|sent| sent.to == lid(1)));

    bench.now += 2 * SECOND;
    bench.engine.advance(bench.now);
    bench.now += SECOND;
    bench.engine.advance(bench.now);
    bench.find_manager(Ok(lid(8)));
    for sent in bench.sent() {
        assert_eq!(sent.to, lid(8));
        bench.receive(sent.echo());
    }
    assert_eq!(mailboxes.each_ref().map(tag), [1, 2]);
}

#[test]
fn a_gap_between_managers_is_waited_out() {
    let mut bench = Bench::new(None);
    let mailbox = bench.ask(1);
    bench.find_manager(Ok(lid(1)));
    bench.one_sent();
    bench.wait();
    bench.wait();
    bench.find_manager(no_manager());
    bench.wait();
    bench.find_manager(Ok(lid(8)));
    let sent = bench.one_sent();
    bench.receive(sent.echo());
    assert_eq!((sent.to, tag(&mailbox)), (lid(8), 1));
}

#[test]
fn without_a_manager_only_its_requests_fail_and_at_once() {
    let mut bench = Bench::new(None);
    let query = bench.ask(1);
    bench.find_manager(no_manager());
    assert_eq!(failure(&query).kind(), ErrorKind::NoSubnetManager);

    let request = Request::new(Class::SUBNET_MANAGEMENT, Method::GET, 0x11).data([3]);
    let smp = bench.start(DirectedRoute::local().into(), &request);
    let sent = bench.one_sent();
    assert_eq!((sent.to.lid.get(), sent.to.queue_pair), (0xffff, 0));
    bench.receive(sent.answer(Reply::new([3]).status(0x8000)));
    assert_eq!(tag(&smp), 3);
}

#[test]
fn a_named_manager_is_never_sought() {
    let mut bench = Bench::new(None);
    let named = Address::from(Gid::new([7; 16]));
    bench.engine.manager = Manager::Configured(named);
    let _mailbox = bench.ask(1);
    bench.one_sent();
    assert_eq!(bench.next_attempt().to, named);
    assert!(!bench.engine.poll_manager_lookup());
}

#[test]
fn a_cancelled_request_keeps_its_place_but_is_not_sent_again() {
    let mut bench = Bench::new(Some(1));
    drop(bench.ask(1));
    assert!(bench.sent().is_empty());
    assert_eq!(bench.engine.free_slots(), 4);

    let mailbox = bench.ask(2);
    bench.one_sent();
    drop(mailbox);
    assert_eq!(bench.engine.free_slots(), 3);
    bench.wait();
    assert!(bench.sent().is_empty());
    assert_eq!((bench.engine.next_deadline(), bench.engine.free_slots()), (None, 4));
}

#[test]
fn each_status_has_its_kind() {
    use ErrorKind::*;
    for (status, kind) in [
        (0x0300, NoRecord),
        (0x0400, TooManyRecords),
        (0x0700, PermissionDenied),
        (0x0200, Rejected),
        (0x000c, Unsupported),
        (0x001c, Rejected),
        (0x8000, Rejected),
    ] {
        let mut bench = Bench::new(Some(1));
        let mailbox = bench.ask(1);
        let sent = bench.one_sent();
        bench.receive(sent.answer(Reply::default().status(status)));
        let error = failure(&mailbox);
        assert_eq!((error.kind(), error.status()), (kind, Some(status)));
    }
}

#[test]
fn a_reply_about_another_attribute_is_malformed() {
    let mut bench = Bench::new(Some(1));
    let mailbox = bench.ask(1);
    let mut reply = bench.one_sent().echo().as_bytes().to_vec();
    reply[17] = 0x35;
    bench.receive(Message::new(reply, lid(1)).unwrap());
    assert_eq!(failure(&mailbox).kind(), ErrorKind::Protocol);
}

#[test]
fn ids_wrap_around_those_in_flight() {
    let mut bench = Bench::new(Some(1));
    let _mailboxes = [1, 2].map(|tag| {
        bench.engine.next_id = u32::MAX;
        let mailbox = bench.ask(tag);
        assert_eq!(bench.one_sent().request.id(), u32::from(tag) - 1);
        mailbox
    });
}

/// Loses, returns, delays, duplicates and corrupts datagrams at random, while requests start and
/// are cancelled.
#[test]
fn on_a_hostile_fabric_every_waiter_gets_one_outcome_and_it_is_its_own() {
    let mut answered = 0;
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut bench = Bench::new(None);
        let (mut unasked, mut waiters) = (0..=100, Vec::new());
        let mut travelling: Vec<Message> = Vec::new();
        while !unasked.is_empty() || bench.engine.free_slots() < 4 {
            let newcomers: Vec<u8> = unasked.by_ref().take(bench.engine.free_slots()).collect();
            waiters.extend(newcomers.into_iter().map(|tag| (tag, bench.ask(tag))));
            for sent in bench.sent() {
                match random.u8(..10) {
                    0 | 1 => {}
                    2 => bench.engine.lost(bench.now, sent.request.id()),
                    3 => travelling.push(sent.answer(Reply::default().status(random.u16(1..)))),
                    4 => travelling.push(sent.answer(redirect_to(random.u16(..)))),
                    5 => travelling.extend([sent.echo(), sent.echo()]),
                    _ => travelling.push(sent.echo()),
                }
            }
            assert!(bench.engine.in_flight() <= 4);
            if bench.engine.poll_manager_lookup() {
                let found = if random.u8(..10) == 0 { no_manager() } else { Ok(lid(1)) };
                bench.engine.on_manager_lookup(bench.now, found);
            }
            random.shuffle(&mut travelling);
            let arriving = travelling.split_off(random.usize(..=travelling.len()));
            arriving.into_iter().for_each(|reply| bench.receive(reply));
            if random.u8(..20) == 0 {
                waiters.pop();
            }
            bench.now += Duration::from_millis(random.u64(..400));
            if bench.engine.next_deadline().is_some_and(|next_deadline| next_deadline <= bench.now)
            {
                bench.engine.advance(bench.now);
            }
        }
        for (tag, mailbox) in waiters {
            if let Ok(reply) = mailbox.take().expect("an outcome") {
                assert_eq!(reply.data()[0], tag, "seed {seed}");
                answered += 1;
            }
        }
    }
    assert!(answered > 10_000, "{answered}");
}
