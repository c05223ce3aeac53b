//! Interactive jobs, which are cancelled once their client has been gone for a while.

use std::collections::BTreeSet;

use heddle_core::{AskId, AttemptId, Cancellation, Instant, JobId};
use rustc_hash::FxHashMap;

use super::Engine;
use crate::Error;

#[derive(Default)]
pub(super) struct Clients {
    /// Those that each job has now, and when it last had one.
    jobs: FxHashMap<JobId, (BTreeSet<u64>, Instant)>,
    /// The jobs that have none, by that time.
    absent: BTreeSet<(Instant, JobId)>,
}

impl Clients {
    /// After a start, every client has the whole time to come back.
    pub(super) fn new(jobs: Vec<JobId>, now: Instant) -> Self {
        let mut clients = Self::default();
        jobs.into_iter().for_each(|job| clients.expect(job, now));
        clients
    }

    pub(super) fn expect(&mut self, job: JobId, now: Instant) {
        self.jobs.insert(job, (BTreeSet::new(), now));
        self.absent.insert((now, job));
    }

    /// Returns whether the job depended on a client.
    pub(super) fn forget(&mut self, job: JobId) -> bool {
        self.jobs.remove(&job).map(|(_, since)| self.absent.remove(&(since, job))).is_some()
    }
}

impl Engine {
    pub(crate) fn client_came(&mut self, job: JobId, client: u64) {
        if let Some((present, since)) = self.clients.jobs.get_mut(&job) {
            present.insert(client);
            self.clients.absent.remove(&(*since, job));
        }
    }

    pub(crate) fn client_left(&mut self, job: JobId, client: u64) {
        let was_last =
            |(present, _): &mut (BTreeSet<_>, _)| present.remove(&client) && present.is_empty();
        if self.clients.jobs.get_mut(&job).is_some_and(was_last) {
            self.clients.expect(job, self.now());
        }
    }

    /// The task has had all of its input, so it can go on alone.
    pub(crate) fn release_client(&mut self, job: JobId) -> Result<(), Error> {
        if self.clients.forget(job) {
            self.store.set_unattended(job)?;
        }
        Ok(())
    }

    pub(super) fn client_timer(&self) -> Option<Instant> {
        self.clients.absent.first().map(|(since, _)| since + self.config.client_silent_after)
    }

    pub(super) fn cancel_abandoned(&mut self) {
        while self.client_timer().is_some_and(|due| due <= self.now())
            && let Some((_, job)) = self.clients.absent.pop_first()
        {
            let _ = self.cluster.cancel(job, Cancellation::Abandoned);
        }
    }

    /// The running attempt at the first of those tasks, and its node. `None` stands for any task.
    pub(crate) fn running_task(
        &self,
        targets: &[(AskId, Option<u32>)],
    ) -> Option<(AttemptId, String)> {
        let targets = FxHashMap::from_iter(targets.iter().copied());
        let is_wanted = |ask, position| {
            targets.get(&ask).is_some_and(|only| only.is_none_or(|only| only == position))
        };
        let running = self.cluster.attempts_of(targets.keys().next()?.job());
        let first = running
            .filter(|a| is_wanted(a.ask, a.task.index))
            .min_by_key(|a| (a.ask, a.task.index))?;
        Some((first.id, self.cluster.node(first.node)?.spec().name.to_string()))
    }
}
