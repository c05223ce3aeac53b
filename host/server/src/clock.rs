//! The scheduler's clock. It reads the wall clock once, so later steps of that change nothing.

use std::time::{Duration, SystemTime};

use heddle_core::Instant;

/// For tokens, whose lives go by the calendar.
pub(crate) fn wall() -> Instant {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as Instant
}

pub(crate) struct Clock {
    origin: Instant,
    started: std::time::Instant,
}

impl Clock {
    /// Starts no earlier than `last`, the latest time that was stored.
    pub(crate) fn after(last: Instant) -> Self {
        Self { origin: wall().max(last), started: std::time::Instant::now() }
    }

    pub(crate) fn now(&self) -> Instant {
        self.origin + self.started.elapsed().as_millis() as Instant
    }

    pub(crate) fn until(&self, time: Instant) -> Duration {
        Duration::from_millis(time.saturating_sub(self.now()))
    }
}
