//! Shortest job first. Waiting counts in a job's favour, so a long one is not passed for ever.

use std::cmp::Reverse;

use heddle_policy::{Backlog, Basis, Event, Instant, Manifest, Millis, Policy, Setting, Settings};

struct Shortest {
    assumed: Millis,
    backlog: Backlog<(Reverse<i32>, Instant)>,
}

impl Policy for Shortest {
    fn describe() -> Manifest {
        let settings = vec![Setting::new("assume", "1h", "the length of a job that states none")];
        Manifest { settings, ..Manifest::new("my-policy", "Shortest job first.") }
    }

    fn new(settings: &Settings) -> Result<Self, String> {
        Ok(Self { assumed: settings.duration("assume")?, backlog: Backlog::default() })
    }

    fn observe(&mut self, _now: Instant, event: Event) {
        self.backlog.observe_by(&event, |ask| {
            let length = ask.expected_duration.or(ask.time_limit).unwrap_or(self.assumed);
            // The lowest goes first. A minute of length is worth ten of waiting.
            (Reverse(ask.priority), ask.waiting_since + 10 * length)
        });
    }

    fn schedule(&mut self, _now: Instant) -> Option<Instant> {
        self.backlog.start_all(true, Basis::Limits);
        None
    }
}

heddle_policy::export_policy!(Shortest);
