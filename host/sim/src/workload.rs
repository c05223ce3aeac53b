//! What is simulated, whichever format it came from.

use std::collections::BTreeMap;

use heddle_core::{
    Cluster, Instant, JobId, JobSpec, Millis, Name, NodeSpec, QueueTree, Resources, WHOLE_GPU,
    limits,
};
use serde::Serialize;

/// How long a stage's tasks take on a node of speed 1. Policies never see it.
#[derive(Debug, Clone, PartialEq)]
pub enum Work {
    Fixed(Millis),
    /// Drawn uniformly for each task.
    Between(Millis, Millis),
    Each(Vec<Millis>),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Job {
    /// What the source calls it.
    pub name: Name,
    /// Where the source has it, for messages.
    pub line: usize,
    pub submit: Instant,
    /// A job's id is its position in the list of jobs, counted from 1.
    pub spec: JobSpec,
    /// For each stage.
    pub work: Vec<Work>,
    /// For each stage: how a task's time divides among steps that count equally in its progress.
    /// With none, it reports nothing.
    pub phases: Vec<Vec<f64>>,
}

impl Work {
    fn mean(&self) -> f64 {
        match self {
            Self::Fixed(time) => *time as f64,
            Self::Between(low, high) => (low + high) as f64 / 2.0,
            Self::Each(times) => times.iter().sum::<Millis>() as f64 / times.len().max(1) as f64,
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Node {
    pub spec: NodeSpec,
    /// A node of speed 2 runs tasks in half the time.
    pub speed: f64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Outage {
    /// A position in the list of nodes.
    pub node: usize,
    /// From the start of the simulation.
    pub at: Millis,
    pub lasts: Millis,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Machines {
    pub nodes: Vec<Node>,
    pub outages: Vec<Outage>,
}

impl Machines {
    /// One node that stands for a whole machine whose layout is not known.
    pub fn pool(capacity: Resources) -> Self {
        let spec = NodeSpec { name: "pool".into(), capacity, ..NodeSpec::default() };
        Self { nodes: vec![Node { spec, speed: 1.0 }], outages: Vec::new() }
    }
}

/// What is left to chance.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Model {
    /// Added to each attempt after a task's first.
    pub restart_cost: Millis,
    /// The chance that an attempt is slow, and by what factor.
    pub stragglers: Option<(f64, f64)>,
    /// The mean time between one node's failures, and how long each lasts.
    pub failures: Option<(Millis, Millis)>,
    /// A job with no deadline gets one, at between these multiples of the time that it takes alone.
    pub deadlines: Option<(f64, f64)>,
    /// Nodes join in a random order, so that ties between them favour none.
    pub shuffle_nodes: bool,
}

/// Rows that were left out, by reason.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Skipped(pub BTreeMap<&'static str, SkippedRows>);

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct SkippedRows {
    pub rows: usize,
    pub first: String,
}

impl Skipped {
    pub fn add(&mut self, reason: &'static str, place: impl FnOnce() -> String) {
        self.0.entry(reason).or_insert_with(|| SkippedRows { rows: 0, first: place() }).rows += 1;
    }

    pub(crate) fn add_line(&mut self, reason: &'static str, line: usize) {
        self.add(reason, || format!("line {line}"));
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Workload {
    /// When the simulation starts.
    pub origin: Instant,
    pub machines: Machines,
    /// A job whose queue is not here joins the default one.
    pub queues: QueueTree,
    pub jobs: Vec<Job>,
    pub model: Model,
    /// By a job's name, how long after its submission it is cancelled.
    pub cancellations: BTreeMap<Name, Millis>,
    /// When the policy is replaced by a new instance of itself, from the start.
    pub restarts: Vec<Millis>,
    pub skipped: Skipped,
    /// Jobs that are to be skipped because their queue refuses them, with the cause.
    pub refused: BTreeMap<JobId, String>,
    /// What was assumed in reading it.
    pub notes: Vec<String>,
}

impl Workload {
    /// Puts each job through the tree's rules as if it were submitted there. A queue's name that
    /// the tree lacks counts as none.
    pub fn admitted_to(mut self, queues: QueueTree) -> Self {
        for (id, job) in (1..).map(JobId).zip(&mut self.jobs) {
            if !queues.has_leaf(&job.spec.queue) {
                job.spec.queue = Name::default();
            }
            if let Err(cause) = queues.admit(&mut job.spec) {
                self.refused.insert(id, cause.to_string());
            }
        }
        Self { queues, ..self }
    }

    /// Replaces the nodes with one pool, in which the work that arrives is `load` times what can be
    /// done meanwhile. The pool is larger if the largest task or gang needs that.
    pub(crate) fn sized_for(mut self, load: f64) -> Option<Self> {
        let times = self.jobs.iter().map(|job| job.submit);
        let span = Some(times.clone().max()? - times.min()?).filter(|span| *span > 0)? as f64;
        let stages = || self.jobs.iter().flat_map(|job| job.spec.stages.iter().zip(&job.work));
        let mut highest_load = 0.0_f64;
        let mut size = |amount: fn(&Resources) -> u64, unit: u64, most: u64| {
            let work =
                stages().map(|(s, work)| amount(&s.each) as f64 * f64::from(s.tasks) * work.mean());
            let busy = work.sum::<f64>() / span;
            let at_once = stages().map(|(s, _)| amount(&s.each).saturating_mul(s.members().into()));
            let wanted = ((busy / load / unit as f64).round() as u64).min(most) * unit;
            let size =
                wanted.max(at_once.max().unwrap_or(0)).min(most * unit).next_multiple_of(unit);
            highest_load = highest_load.max(busy / size.max(1) as f64);
            size
        };
        self.machines = Machines::pool(Resources {
            cpu_millis: size(|each| each.cpu_millis, 1_000, limits::CPUS),
            memory_mib: size(|each| each.memory_mib, 1, limits::MEMORY_MIB),
            gpu_millis: size(|each| each.gpu_millis, WHOLE_GPU, limits::GPUS),
            ..Resources::default()
        });
        self.notes.push(format!("the offered load is {highest_load:.2}"));
        Some(self)
    }

    /// Sorts the jobs by time, keeping the order of ties, and leaves out those that can never run.
    /// A job must not be submitted before the jobs that it waits for.
    pub fn prepared(mut self) -> Self {
        let mut cluster = Cluster::default();
        cluster.restore_queues(self.queues.clone());
        for node in &self.machines.nodes {
            // An invalid node is reported when the simulation starts.
            let _ = node.join(&mut cluster);
        }
        let mut order: Vec<_> = (0..self.jobs.len()).collect();
        order.sort_by_key(|&position| self.jobs[position].submit);
        let mut new_ids = vec![None; self.jobs.len()];
        let mut jobs: Vec<_> = std::mem::take(&mut self.jobs).into_iter().map(Some).collect();
        self.jobs.reserve_exact(jobs.len());
        for position in order {
            let Some(mut job) = jobs[position].take() else { continue };
            let place = match job.line {
                0 => |job: &Job| format!("job {}", job.name),
                _ => |job: &Job| format!("line {}", job.line),
            };
            let new_id = |parent: &JobId| *new_ids.get((parent.0 as usize).checked_sub(1)?)?;
            let Some(after) = job.spec.after.iter().map(new_id).collect() else {
                self.skipped.add("it waits for a job that was skipped", || place(&job));
                continue;
            };
            if let Some(cause) = self.refused.remove(&JobId(position as u64 + 1)) {
                self.skipped.add("no queue takes it", || format!("{}: {cause}", place(&job)));
                continue;
            }
            if let Some(cause) = cluster.why_too_large(&job.spec) {
                self.skipped.add("it is too large", || format!("{}: {cause}", place(&job)));
                continue;
            }
            job.spec.after = after;
            self.jobs.push(job);
            new_ids[position] = Some(JobId(self.jobs.len() as u64));
        }
        self
    }

    pub(crate) fn capacity(&self, amount: impl Fn(&Resources) -> u64) -> f64 {
        self.machines.nodes.iter().map(|node| amount(&node.spec.capacity) as f64).sum()
    }

    pub(crate) fn job(&self, id: JobId) -> &Job {
        &self.jobs[id.0 as usize - 1]
    }

    /// One line about the size of the workload, then its notes and its skipped rows.
    pub fn describe(&self) -> Vec<String> {
        let mut total = Resources::default();
        for node in &self.machines.nodes {
            total.cpu_millis += node.spec.capacity.cpu_millis;
            total.gpu_millis += node.spec.capacity.gpu_millis;
        }
        let count = |n: usize, noun| heddle_core::units::counted(n as u64 * 1_000, noun);
        let (jobs, nodes) =
            (count(self.jobs.len(), "job"), count(self.machines.nodes.len(), "node"));
        let skipped = self.skipped.0.iter().map(|(reason, skipped)| {
            format!(
                "skipped {}, since {reason} (first: {})",
                count(skipped.rows, "row"),
                skipped.first
            )
        });
        [format!("{jobs} on {nodes} with {total}")]
            .into_iter()
            .chain(self.notes.clone())
            .chain(skipped)
            .collect()
    }
}
