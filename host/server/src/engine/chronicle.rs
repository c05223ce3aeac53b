//! Turns what a batch did into events, samples and counts.

use std::collections::BTreeSet;

use heddle_core::{Effect, Instant, JobId, Millis, NodeId, Outcome, Usage};
use heddle_proto::ClusterOverview;
use rustc_hash::FxHashMap;
use tokio::sync::watch;

use super::{
    Engine,
    nodes::state_of,
    sampler::{BUCKETS, Sampler},
};
use crate::store::{self, events::Subject, read};

pub(super) struct Chronicle {
    pub(super) sampler: Sampler,
    /// Each node's state as last recorded.
    nodes: FxHashMap<NodeId, &'static str>,
    /// Those whose last task has ended in this batch, and which may thereby be drained.
    emptied: Vec<NodeId>,
    /// The id of the last event that is committed.
    news: watch::Sender<u64>,
}

impl Chronicle {
    pub(super) fn new(cluster: &heddle_core::Cluster) -> Self {
        Self {
            sampler: Sampler::new(cluster.now(), &cluster.gauges()),
            nodes: cluster.nodes().iter().map(|node| (node.id(), state_of(node))).collect(),
            emptied: Vec::new(),
            news: watch::Sender::new(0),
        }
    }

    /// Call after the commit.
    pub(super) fn announce(&self, last_event: u64) {
        self.news.send_if_modified(|told| std::mem::replace(told, last_event) != last_event);
    }
}

impl Engine {
    pub(crate) fn news(&self) -> watch::Receiver<u64> {
        self.chronicle.news.subscribe()
    }

    pub(super) fn job_event(
        &self,
        job: JobId,
        kind: &str,
        detail: Option<&str>,
    ) -> store::Result<()> {
        tracing::debug!(job = job.0, detail, "{kind}");
        self.store.save_event(self.now(), kind, Subject::Job(job), detail)
    }

    /// For a change that the plots mark.
    pub(super) fn mark(
        &self,
        kind: &str,
        name: Option<&str>,
        by: Option<&str>,
        detail: &str,
    ) -> store::Result<()> {
        self.store.save_event(self.now(), kind, Subject::Setting { name, by }, Some(detail))
    }

    pub(super) fn chronicle_effect(&mut self, effect: &Effect) -> store::Result<()> {
        match effect {
            Effect::JobStarted { job, submitted } => {
                self.meters.job_waits.observe((self.now() - submitted) as f64 / 1e3);
                self.job_event(*job, "job-started", None)
            }
            Effect::JobEnded { job, verdict, .. } => {
                let state = read::outcome(verdict.clone()).0.name();
                self.meters.jobs_ended.count(state);
                let reason =
                    verdict.as_ref().map(|_| read::reason(self.store.db(), *job)).transpose()?;
                self.job_event(*job, &["job-", state].concat(), reason.flatten().as_deref())
            }
            Effect::Ended { attempt, ending, .. } => {
                let outcome = <&str>::from(ending.outcome);
                self.meters.attempts_ended.count(outcome);
                let node = self.cluster.node(attempt.node);
                self.chronicle
                    .emptied
                    .extend(node.filter(|node| state_of(node) == "drained").map(|node| node.id()));
                if let Outcome::Succeeded | Outcome::Superseded | Outcome::Cancelled =
                    ending.outcome
                {
                    return Ok(());
                }
                let task =
                    read::stage(self.store.db(), attempt.ask)?.name_of_task(attempt.task.index);
                let node = node.map_or("", |node| &node.spec().name);
                let detail =
                    format!("{task} {ending} (attempt {} on {node})", attempt.task.attempt);
                self.job_event(attempt.ask.job(), &["task-", outcome].concat(), Some(&detail))
            }
            _ => Ok(()),
        }
    }

    /// Call last in a batch.
    pub(super) fn chronicle_batch(&mut self, changed: &BTreeSet<NodeId>) -> store::Result<()> {
        let now = self.now();
        let emptied = std::mem::take(&mut self.chronicle.emptied);
        for node in changed.iter().chain(&emptied).filter_map(|&id| self.cluster.node(id)) {
            let state = state_of(node);
            if self.chronicle.nodes.insert(node.id(), state) != Some(state) {
                let note = self.agents.records.get(&node.id()).and_then(|record| record.note());
                let (kind, subject) = (["node-", state].concat(), Subject::Node(&node.spec().name));
                self.store.save_event(now, &kind, subject, note.as_deref())?;
            }
        }
        for (width, sample) in self.chronicle.sampler.observe(now, &self.cluster.gauges()) {
            self.store.save_sample(width, &sample, now.saturating_sub(width * BUCKETS))?;
        }
        Ok(())
    }

    /// All but what is stored. Call between batches.
    pub(crate) fn overview(&self, width: Millis) -> ClusterOverview {
        let (gauges, (open, now)) = (self.cluster.gauges(), self.chronicle.sampler.latest(width));
        ClusterOverview {
            now: Some(now),
            samples: open.into_iter().collect(),
            marks: Vec::new(),
            running_jobs: gauges.running_jobs.into(),
            waiting_jobs: gauges.waiting_jobs.into(),
            nodes: self.node_counts(),
            withdrawn_gpus: gauges.fleet.withdrawn_gpus,
            policy: self.lineage().current().title(),
        }
    }

    /// What running attempts have held in the period, for each user and queue.
    pub(crate) fn running_usage(&self, since: Instant, until: Instant) -> Vec<Usage> {
        let mut totals = FxHashMap::<_, [f64; 3]>::default();
        for attempt in self.cluster.attempts() {
            let held = until.min(self.now()).saturating_sub(since.max(attempt.started));
            let Some((job, each)) = self.cluster.holding(attempt).filter(|_| held > 0) else {
                continue;
            };
            let total = totals.entry((&job.owner.user, &job.queue)).or_default();
            total.iter_mut().zip(Usage::seconds(each, held)).for_each(|(sum, more)| *sum += more);
        }
        totals
            .into_iter()
            .map(|((user, queue), sums)| Usage::new(since, &(user.clone(), queue.clone()), sums))
            .collect()
    }
}
