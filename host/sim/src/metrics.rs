//! The figures that compare policies. `docs/simulation.md` defines each one.

use std::{collections::BTreeMap, io};

use heddle_core::{AskId, Instant, JobId, Millis, Outcome, Resources, units};
use heddle_sandbox::Settings;
use serde::{Serialize, Serializer};

use crate::{AttemptRecord, Outcomes, Skipped, Work, Workload, timing::Timing};

/// Jobs shorter than this count as this long, or they would swamp the mean slowdown.
const SLOWDOWN_BOUND: Millis = 10 * units::SECOND;

pub const TABLE_HEADER: [&str; 11] = [
    "policy",
    "mean wait",
    "95% wait",
    "longest wait",
    "mean response",
    "slowdown",
    "utilisation",
    "fairness",
    "deadlines met",
    "wasted work",
    "failed",
];

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Summary {
    pub policy: String,
    pub settings: Settings,
    pub jobs: usize,
    pub failed_jobs: usize,
    #[serde(rename = "total_wait_s", serialize_with = "seconds")]
    pub total_wait: Millis,
    pub mean_wait_s: f64,
    #[serde(rename = "p95_wait_s", serialize_with = "seconds")]
    pub p95_wait: Millis,
    #[serde(rename = "max_wait_s", serialize_with = "seconds")]
    pub max_wait: Millis,
    pub mean_response_s: f64,
    pub mean_bounded_slowdown: f64,
    #[serde(rename = "makespan_s", serialize_with = "seconds")]
    pub makespan: Millis,
    pub utilisation: f64,
    pub gpu_utilisation: Option<f64>,
    pub fairness: f64,
    pub deadlines: usize,
    pub deadlines_met: usize,
    pub wasted_cpu_s: f64,
    pub wasted_share: f64,
    pub illegal_actions: u64,
    pub skipped: Skipped,
}

/// A whole number where it is one, so that totals compare exactly.
fn seconds<S: Serializer>(millis: &Millis, to: S) -> Result<S::Ok, S::Error> {
    match millis % 1_000 {
        0 => to.serialize_u64(millis / 1_000),
        _ => to.serialize_f64(*millis as f64 / 1e3),
    }
}

fn ratio(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}

/// How long the job would take with the cluster to itself, and room for all of its tasks.
fn ideal_time(timing: Timing<'_>, id: JobId) -> Millis {
    let job = timing.workload.job(id);
    let longest_task = |stage: usize| match job.work[stage] {
        Work::Fixed(time) => time,
        _ => {
            let tasks = 0..job.spec.stages[stage].tasks;
            tasks.map(|task| timing.work(AskId::new(id, stage as u32), task)).max().unwrap_or(0)
        }
    };
    let mut ends = vec![0; job.work.len()];
    for stage in job.spec.stage_order().unwrap_or_default() {
        let spec = &job.spec.stages[stage];
        let start = spec.after.iter().map(|&earlier| ends[earlier as usize]).max().unwrap_or(0);
        ends[stage] = start + longest_task(stage).min(spec.time_limit.unwrap_or(Millis::MAX));
    }
    ends.into_iter().max().unwrap_or(0)
}

impl Workload {
    pub(crate) fn each(&self, attempt: &AttemptRecord) -> &Resources {
        &self.job(attempt.ask.job()).spec.stages[attempt.ask.stage() as usize].each
    }

    pub(crate) fn capacity(&self, amount: impl Fn(&Resources) -> u64) -> f64 {
        self.machines.nodes.iter().map(|node| amount(&node.spec.capacity) as f64).sum()
    }

    pub(crate) fn first_submit(&self) -> Instant {
        self.jobs.first().map_or(self.origin, |job| job.submit)
    }
}

impl Outcomes {
    /// Of the jobs that started, shortest first.
    pub(crate) fn waits(&self) -> Vec<Millis> {
        let mut waits: Vec<_> =
            self.jobs.iter().filter_map(|job| Some(job.started? - job.ready)).collect();
        waits.sort_unstable();
        waits
    }

    pub(crate) fn last_end(&self) -> Instant {
        self.jobs.iter().map(|job| job.ended).max().unwrap_or(0)
    }
}

impl Summary {
    pub fn new(
        policy: String,
        settings: Settings,
        workload: &Workload,
        outcomes: &Outcomes,
    ) -> Self {
        let timing = Timing { workload, seed: outcomes.seed };
        let mut by_user: BTreeMap<&str, (f64, f64)> = BTreeMap::new();
        let (mut response, mut deadlines, mut deadlines_met) = (0, 0, 0);
        for ((id, job), record) in (1..).map(JobId).zip(&workload.jobs).zip(&outcomes.jobs) {
            deadlines += usize::from(job.spec.deadline.is_some());
            deadlines_met +=
                usize::from(record.succeeded && job.spec.deadline >= Some(record.ended));
            if let Some(started) = record.started {
                let took = record.ended - record.ready;
                let user = by_user.entry(&job.spec.owner.user).or_default();
                // A job that failed early must not be measured against work that it never did.
                let most = if record.succeeded { Millis::MAX } else { record.ended - started };
                let alone = ideal_time(timing, id).min(most).max(SLOWDOWN_BOUND);
                user.0 += (took as f64 / alone as f64).max(1.0);
                user.1 += 1.0;
                response += took;
            }
        }
        let means = || by_user.values().map(|(total, jobs)| total / jobs);
        let squares: f64 = means().map(|mean| mean * mean).sum();

        let used = |amount: fn(&Resources) -> u64, only_wasted: bool| -> f64 {
            let attempts = outcomes
                .attempts
                .iter()
                .filter(|a| !only_wasted || a.outcome != Outcome::Succeeded);
            attempts.fold(0.0, |sum, a| {
                sum + amount(workload.each(a)) as f64 * (a.ended - a.started) as f64
            })
        };
        let makespan = outcomes.last_end().saturating_sub(workload.first_submit());
        let utilisation =
            |amount| ratio(used(amount, false), workload.capacity(amount) * makespan as f64);
        let wasted = used(|each| each.cpu_millis, true);
        let waits = outcomes.waits();
        let (total_wait, started) = (waits.iter().sum::<Millis>(), waits.len() as f64);
        Self {
            policy,
            settings,
            jobs: outcomes.jobs.len(),
            failed_jobs: outcomes.jobs.iter().filter(|job| !job.succeeded).count(),
            total_wait,
            mean_wait_s: ratio(total_wait as f64 / 1e3, started),
            p95_wait: waits
                .get((waits.len() * 95).div_ceil(100).saturating_sub(1))
                .copied()
                .unwrap_or(0),
            max_wait: waits.last().copied().unwrap_or(0),
            mean_response_s: ratio(response as f64 / 1e3, started),
            mean_bounded_slowdown: ratio(by_user.values().map(|(total, _)| total).sum(), started),
            makespan,
            utilisation: utilisation(|each| each.cpu_millis),
            gpu_utilisation: (workload.capacity(|all| all.gpu_millis) > 0.0)
                .then(|| utilisation(|each| each.gpu_millis)),
            fairness: ratio(means().sum::<f64>().powi(2), by_user.len() as f64 * squares),
            deadlines,
            deadlines_met,
            wasted_cpu_s: wasted / 1e6,
            wasted_share: ratio(wasted, used(|each| each.cpu_millis, false)),
            illegal_actions: outcomes.illegal_actions,
            skipped: workload.skipped.clone(),
        }
    }

    /// The cells under [`TABLE_HEADER`].
    pub fn row(&self) -> [String; 11] {
        let percent = |share: f64| format!("{:.1}%", share * 100.0);
        let gpus = self.gpu_utilisation.map(|share| format!(", GPU {}", percent(share)));
        [
            self.policy.clone(),
            units::duration((self.mean_wait_s * 1e3) as Millis),
            units::duration(self.p95_wait),
            units::duration(self.max_wait),
            units::duration((self.mean_response_s * 1e3) as Millis),
            format!("{:.2}", self.mean_bounded_slowdown),
            percent(self.utilisation) + &gpus.unwrap_or_default(),
            format!("{:.2}", self.fairness),
            match self.deadlines {
                0 => "-".into(),
                all => format!("{} of {all}", self.deadlines_met),
            },
            percent(self.wasted_share),
            self.failed_jobs.to_string(),
        ]
    }
}

/// A name from a log must not become a formula when a spreadsheet opens the file.
fn inert(text: &str) -> String {
    if text.starts_with(['=', '+', '-', '@', '\t', '\r']) {
        format!("'{text}")
    } else {
        text.into()
    }
}

/// One row for each attempt, with times in seconds from the simulation's start.
pub fn write_attempts(
    to: impl io::Write,
    workload: &Workload,
    runs: &[(Summary, Outcomes)],
) -> csv::Result<()> {
    let mut writer = csv::Writer::from_writer(to);
    let header =
        "policy job user queue stage task attempt node cpus gpus submit_s start_s end_s outcome";
    writer.write_record(header.split(' '))?;
    let time = |at: Instant| units::thousandths(at - workload.origin);
    for (summary, outcomes) in runs {
        for attempt in &outcomes.attempts {
            let (job, each) = (workload.job(attempt.ask.job()), workload.each(attempt));
            writer.write_record([
                inert(&summary.policy),
                inert(&job.name),
                inert(&job.spec.owner.user),
                inert(&job.spec.queue),
                inert(&job.spec.stages[attempt.ask.stage() as usize].name),
                attempt.task.index.to_string(),
                attempt.task.attempt.to_string(),
                inert(&workload.machines.nodes[attempt.node.0 as usize].spec.name),
                units::thousandths(each.cpu_millis),
                units::thousandths(each.gpu_millis),
                time(job.submit),
                time(attempt.started),
                time(attempt.ended),
                <&str>::from(attempt.outcome).into(),
            ])?;
        }
    }
    Ok(writer.flush()?)
}
