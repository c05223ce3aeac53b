//! Work that waits for a time: jobs that were put off, and tasks between their retries.

use super::Cluster;
use crate::{AskId, Instant, JobId, Task};

/// One that outlives its purpose does nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Alarm {
    Job(JobId),
    Gang(AskId),
    Task(AskId, Task),
}

impl Cluster {
    /// Has the task run again, from that time on.
    pub(super) fn put_back(&mut self, ask: AskId, task: Task, not_before: Instant) {
        let Some(job) = self.jobs.get_mut(&ask.job()) else { return };
        let stage = &mut job.stages[ask.stage() as usize];
        if not_before <= self.now {
            return stage.requeued.push_back(task);
        }
        stage.resting += 1;
        self.alarms.insert((not_before, Alarm::Task(ask, task)));
    }

    /// Holds back a gang whose release is still to come.
    pub(super) fn rest_gang(&mut self, ask: AskId) {
        let now = self.now;
        let Some(stage) = self.stage_mut(ask).filter(|stage| stage.spec.gang) else { return };
        if let Some(until) = stage.progress.released.filter(|&until| until > now) {
            stage.resting = stage.unstarted();
            self.alarms.insert((until, Alarm::Gang(ask)));
        }
    }

    /// A job that is retried must not hear those from before it was cancelled.
    pub(super) fn drop_alarms(&mut self, job: JobId) {
        self.alarms.retain(|(_, alarm)| match alarm {
            Alarm::Job(own) => *own != job,
            Alarm::Gang(ask) | Alarm::Task(ask, _) => ask.job() != job,
        });
    }

    pub(super) fn ring_alarms(&mut self) {
        while let Some(&(_, alarm)) = self.alarms.first().filter(|(at, _)| *at <= self.now) {
            self.alarms.pop_first();
            match alarm {
                Alarm::Job(id) => {
                    self.jobs.entry(id).and_modify(|job| job.not_before = 0);
                    self.begin_wait(id);
                }
                Alarm::Gang(ask) | Alarm::Task(ask, _) => {
                    let Some(stage) = self.stage_mut(ask).filter(|stage| stage.resting > 0) else {
                        continue;
                    };
                    stage.resting = if stage.spec.gang { 0 } else { stage.resting - 1 };
                    if let Alarm::Task(_, task) = alarm {
                        stage.requeued.push_back(task);
                    }
                    self.needs_round = true;
                    self.touch(ask);
                }
            }
        }
    }

    /// The job's wait for room counts from now, so time spent held or put off earns it nothing.
    pub(super) fn begin_wait(&mut self, id: JobId) {
        self.needs_round = true;
        for ask in self.asks_of(id) {
            let now = Some(self.now);
            if let Some(stage) = self.stage_mut(ask).filter(|stage| stage.waits_for == 0) {
                stage.progress.released = stage.progress.released.max(now);
                self.progressed(ask);
            }
        }
        self.rank_requests(id);
    }
}
