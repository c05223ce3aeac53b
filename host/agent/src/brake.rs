//! Holds back a burst of failed launches for a moment. Their slots stay taken meanwhile, so a broken
//! node cannot fail thousands of tasks before the host can tell that other nodes start the same work.

use std::time::Duration;

use heddle_proto::{Report, report::Exit};
use tokio::time::Instant;

const BURST: (u32, Duration) = (4, Duration::from_secs(1));
const HOLD: Duration = Duration::from_secs(3);
/// A large job with a mistyped command then fails at full speed.
const REST: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Brake {
    /// Failures in a row, and when the last was.
    streak: Option<(u32, Instant)>,
    applied: Option<Instant>,
    held: Vec<Report>,
}

impl Brake {
    /// Gives the report back, unless it is held.
    pub(crate) fn pass(&mut self, report: Report) -> Option<Report> {
        if report.stopped || !matches!(report.exit, Some(Exit::NotStarted(_))) {
            self.streak = None;
            return Some(report);
        }
        let now = Instant::now();
        let failures =
            1 + self.streak.filter(|(_, last)| now < *last + BURST.1).map_or(0, |(count, _)| count);
        self.streak = Some((failures, now));
        if failures >= BURST.0 && self.applied.is_none_or(|at| now >= at + REST) {
            self.applied = Some(now);
        }
        if self.applied.is_none_or(|at| now >= at + HOLD) {
            return Some(report);
        }
        self.held.push(report);
        None
    }

    /// Safe to cancel.
    pub(crate) async fn released(&mut self) -> Option<Vec<Report>> {
        tokio::time::sleep_until(self.applied.filter(|_| !self.held.is_empty())? + HOLD).await;
        Some(std::mem::take(&mut self.held))
    }
}
