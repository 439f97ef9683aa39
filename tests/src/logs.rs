//! A log subscriber that panics.

use std::sync::mpsc::{self, Sender};

use tracing::{Event, Metadata, Subscriber, span};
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
