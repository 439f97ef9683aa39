//! Log subscribers for tests.

use std::fmt::Debug;
use std::sync::mpsc::{self, Receiver, Sender};

use tracing::field::Field;
use tracing::subscriber::DefaultGuard;
use tracing::{Dispatch, Event, Level, Metadata, Subscriber, span};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

struct Panicking(Sender<&'static Metadata<'static>>);

impl<S: Subscriber> Layer<S> for Panicking {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let _ = self.0.send(event.metadata());
        panic!("this subscriber panics at every event");
    }

    fn on_close(&self, _: span::Id, _: Context<'_, S>) {
        // A second panic while unwinding would abort the other tests too.
        assert!(std::thread::panicking(), "this subscriber panics at the end of every span");
    }
}

/// Runs `test` with a subscriber that panics whenever this thread logs. Returns what was logged.
pub fn with_panicking_subscriber(test: impl FnOnce()) -> Vec<&'static Metadata<'static>> {
    // With a single subscriber, tracing lets another test's thread decide that nobody listens.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let (sender, events) = mpsc::channel();
    tracing::subscriber::with_default(tracing_subscriber::registry().with(Panicking(sender)), test);
    events.try_iter().collect()
}

struct WarningLayer(Sender<String>);

impl<S: Subscriber> Layer<S> for WarningLayer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        event.record(&mut |field: &Field, value: &dyn Debug| {
            if *event.metadata().level() == Level::WARN && field.name() == "message" {
                let _ = self.0.send(format!("{value:?}"));
            }
        });
    }
}

/// Collects the warnings that this thread logs, for as long as it lives.
#[derive(Debug)]
pub struct Warnings {
    messages: Receiver<String>,
    _subscribers: (Dispatch, DefaultGuard),
}

impl Warnings {
    /// Starts to collect.
    pub fn collect() -> Self {
        // With a single subscriber, tracing lets another test's thread decide that nobody listens.
        let second = Dispatch::new(tracing_subscriber::registry());
        let (sender, messages) = mpsc::channel();
        let subscriber = tracing_subscriber::registry().with(WarningLayer(sender));
        Self { messages, _subscribers: (second, tracing::subscriber::set_default(subscriber)) }
    }

    /// How many of the warnings since the last call contain `text`.
    pub fn take_count(&self, text: &str) -> usize {
        self.messages.try_iter().filter(|message| message.contains(text)).count()
    }
}
