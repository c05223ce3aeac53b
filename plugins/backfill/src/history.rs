//! Predicts run times from what each user ran before.
//!
//! People run the same thing again and again, so a recent run with the same size and time limit
//! says far more about a job than its limit does.

use std::collections::VecDeque;

use heddle_policy::{Ask, Millis, Run};

/// As many as the host replays. Keeping more would make a new instance decide differently.
const KEPT: usize = 32;
/// How much a run counts beside the one after it, and if its size or its limit differs.
const OLDER: f64 = 0.8;
const OTHER_SIZE: f64 = 0.3;
const OTHER_LIMIT: f64 = 0.2;
/// With no history: jobs use about a third of their limit, and one in twenty fails at once.
const PRIOR_WEIGHT: f64 = 0.1;
const USED_SHARE: f64 = 0.3;
const EARLY_FAILURES: f64 = 0.05;
const NO_LIMIT: f64 = 3.0 * 3.6e6;
/// Shorter runs count as this long, so that one instant failure cannot outweigh the rest.
const SHORTEST: f64 = 10_000.0;

/// Tasks that run together, and their CPUs in all.
fn cpu_millis(ask: &Ask) -> u64 {
    ask.each.cpu_millis * width(ask)
}

pub(crate) fn width(ask: &Ask) -> u64 {
    if ask.gang { ask.pending.into() } else { 1 }
}

pub(crate) struct Prediction {
    pub(crate) mean: f64,
    /// The harmonic mean, which is short if the job has a fair chance of being short.
    /// A wait hurts a job in inverse proportion to its run time, so this measures the hurt.
    pub(crate) harmonic: f64,
    /// The time limit, or a stand-in for one.
    pub(crate) limit: f64,
}

#[derive(Default)]
pub(crate) struct Runs(VecDeque<Run>);

impl Runs {
    /// Returns the run that this one displaces.
    pub(crate) fn add(&mut self, run: Run) -> Option<Run> {
        self.0.push_front(run);
        self.0.remove(KEPT)
    }

    pub(crate) fn predict(&self, ask: &Ask) -> Prediction {
        let limit = ask.time_limit.map_or(NO_LIMIT, |limit| limit as f64).max(SHORTEST);
        let bounded =
            |time: Millis| (time.min(ask.time_limit.unwrap_or(time)) as f64).max(SHORTEST);
        // The ask's own finished tasks, or its submitter's estimate, beat any guess.
        if let Some(time) = ask.expected_duration.map(bounded) {
            return Prediction { mean: time, harmonic: time, limit };
        }
        let guess = (limit * USED_SHARE).max(SHORTEST);
        let (mut weights, mut times) = (PRIOR_WEIGHT, PRIOR_WEIGHT * guess);
        let mut rates = PRIOR_WEIGHT * (EARLY_FAILURES / SHORTEST + (1.0 - EARLY_FAILURES) / guess);
        let mut recency = 1.0;
        for run in &self.0 {
            let tasks = if ask.gang { run.tasks.into() } else { 1 };
            let is_same_size =
                (run.cpu_millis * tasks, run.gpu_millis) == (cpu_millis(ask), ask.each.gpu_millis);
            let weight = recency
                * if is_same_size { 1.0 } else { OTHER_SIZE }
                * if run.time_limit == ask.time_limit { 1.0 } else { OTHER_LIMIT };
            weights += weight;
            times += weight * bounded(run.took);
            rates += weight / bounded(run.took);
            recency *= OLDER;
        }
        Prediction { mean: times / weights, harmonic: weights / rates, limit }
    }
}
