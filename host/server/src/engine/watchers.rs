//! Clients that wait for news of a job.

use heddle_core::{Effect, JobId};
use heddle_proto::JobEnd;
use rustc_hash::FxHashMap;
use tokio::sync::{mpsc, watch};
use tonic::Status;

use crate::store::{self, read};

pub(super) type Waiter = mpsc::UnboundedSender<Result<JobEnd, Status>>;

#[derive(Default)]
pub(super) struct Watchers {
    waiters: FxHashMap<JobId, Vec<Waiter>>,
    followers: FxHashMap<JobId, watch::Sender<()>>,
    /// Watched jobs that this batch changed, and whether it ended them.
    changed: Vec<(JobId, bool)>,
}

impl Watchers {
    pub(super) fn wait(&mut self, job: JobId, waiter: Waiter) {
        let waiters = self.waiters.entry(job).or_default();
        if waiters.len() == waiters.capacity() {
            waiters.retain(|waiter| !waiter.is_closed());
            waiters.reserve(waiters.len());
        }
        waiters.push(waiter);
    }

    /// Changes with each commit that touches the job's tasks, and closes when it ends.
    pub(super) fn follow(&mut self, job: JobId) -> watch::Receiver<()> {
        self.followers.entry(job).or_default().subscribe()
    }

    pub(super) fn note(&mut self, effect: &Effect) {
        match effect {
            Effect::Progressed { ask, .. } if self.followers.contains_key(&ask.job()) => {
                self.changed.push((ask.job(), false));
            }
            Effect::JobEnded { job, .. } => self.changed.push((*job, true)),
            _ => {}
        }
    }

    /// Call after the commit.
    pub(super) fn flush(&mut self, db: &store::Db) {
        for (job, has_ended) in self.changed.drain(..) {
            if !has_ended {
                self.followers.get(&job).map(|followers| followers.send(()));
                continue;
            }
            self.followers.remove(&job);
            // If the read fails, the waiters are dropped and their clients ask again.
            if let Some(waiters) = self.waiters.remove(&job)
                && let Ok(Some(end)) = read::job_end(db, job)
            {
                waiters.iter().for_each(|waiter| _ = waiter.send(Ok(end.clone())));
            }
        }
    }
}
