//! How long things take. Each draw depends only on the seed and on what it is for, so every
//! policy meets the same tasks, the same stragglers and the same failures.

use heddle_core::{AskId, Attempt, Millis};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{Work, Workload};

#[derive(Clone, Copy)]
enum Draw {
    Work,
    Straggler,
    Failure,
}

#[derive(Clone, Copy)]
pub(crate) struct Timing<'a> {
    pub(crate) workload: &'a Workload,
    pub(crate) seed: u64,
}

impl Timing<'_> {
    fn random(self, draw: Draw, subject: u64, instance: u64) -> ChaCha8Rng {
        let words = [self.seed, draw as u64, subject, instance].map(u64::to_le_bytes);
        ChaCha8Rng::from_seed(std::array::from_fn(|byte| words[byte / 8][byte % 8]))
    }

    /// On a node of speed 1, with nothing going wrong.
    pub(crate) fn work(self, ask: AskId, task: u32) -> Millis {
        match &self.workload.job(ask.job()).work[ask.stage() as usize] {
            Work::Fixed(time) => *time,
            Work::Between(low, high) => {
                self.random(Draw::Work, ask.0, task.into()).random_range(*low..=*high)
            }
            Work::Each(times) => times.get(task as usize).copied().unwrap_or(0),
        }
    }

    pub(crate) fn attempt(self, attempt: &Attempt) -> Millis {
        let (model, task) = (&self.workload.model, attempt.task);
        let instance = u64::from(task.index) << 32 | u64::from(task.attempt);
        let strikes = |&(chance, _): &(f64, f64)| {
            self.random(Draw::Straggler, attempt.ask.0, instance).random_bool(chance)
        };
        let slowdown = model.stragglers.filter(strikes).map_or(1.0, |(_, factor)| factor);
        let speed = self.workload.machines.nodes[attempt.node.0 as usize].speed;
        let time = (self.work(attempt.ask, task.index) as f64 * slowdown / speed).round() as Millis;
        time.max(1) + if task.attempt > 1 { model.restart_cost } else { 0 }
    }

    /// How long the node works before its failure of this number, and how long that lasts.
    pub(crate) fn failure(self, node: usize, number: u64) -> Option<(Millis, Millis)> {
        let (mean, lasts) = self.workload.model.failures?;
        let uniform: f64 = self.random(Draw::Failure, node as u64, number).random();
        Some((1 + (-(1.0 - uniform).ln() * mean as f64) as Millis, lasts))
    }
}
