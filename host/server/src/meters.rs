//! What Prometheus gets. No label names a job, a user or a node, so the number of series is bounded.

use heddle_proto::{ClusterOverview, PolicyStatus, Queue, Resources};
use prometheus_client::{
    encoding::{EncodeLabelValue, LabelValueEncoder, text},
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

/// The most queues that get series of their own.
const QUEUES: usize = 200;

/// Counts by one label, whose values are the program's own words.
#[derive(Clone)]
pub(crate) struct Tally(&'static str, Family<[(&'static str, &'static str); 1], Counter>);

impl Tally {
    /// The values that are given are there from the start, so that a rate shows the first of each.
    fn new(label: &'static str, values: &'static str) -> Self {
        let tally = Self(label, Family::default());
        values.split(' ').for_each(|value| drop(tally.1.get_or_create(&[(label, value)])));
        tally
    }

    pub(crate) fn count(&self, value: &'static str) {
        self.1.get_or_create(&[(self.0, value)]).inc();
    }
}

/// Since this process started.
#[derive(Clone)]
pub(crate) struct Meters {
    pub(crate) jobs_submitted: Counter,
    pub(crate) jobs_ended: Tally,
    pub(crate) attempts_ended: Tally,
    pub(crate) job_waits: Histogram,
    pub(crate) rounds: Histogram,
    pub(crate) commits: Histogram,
    pub(crate) failed_commits: Counter,
    pub(crate) swaps: Counter,
    pub(crate) faults: Tally,
    pub(crate) requests: Tally,
}

impl Default for Meters {
    fn default() -> Self {
        let short = || Histogram::new(exponential_buckets(1.0 / 65_536.0, 4.0, 10));
        Self {
            jobs_submitted: Counter::default(),
            jobs_ended: Tally::new("state", "succeeded failed cancelled"),
            attempts_ended: Tally::new(
                "outcome",
                "succeeded failed timed-out lost preempted requeued superseded cancelled",
            ),
            job_waits: Histogram::new([
                0.01, 0.1, 1.0, 10.0, 60.0, 600.0, 3_600.0, 21_600.0, 86_400.0,
            ]),
            rounds: short(),
            commits: short(),
            failed_commits: Counter::default(),
            swaps: Counter::default(),
            faults: Tally::new("kind", "trap cpu-time memory stall load"),
            requests: Tally::new("result", "admitted denied over-limit"),
        }
    }
}

/// A label's value that somebody chose.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Quoted(String);

impl EncodeLabelValue for Quoted {
    fn encode(&self, to: &mut LabelValueEncoder<'_>) -> std::fmt::Result {
        let tame = |c: char| if c.is_control() || matches!(c, '"' | '\\') { '_' } else { c };
        String::from_iter(self.0.chars().map(tame)).encode(to)
    }
}

type Series<'a> = (Vec<(&'static str, &'a str)>, f64);

fn gauges<'a>(
    to: &mut Registry,
    name: &str,
    help: &str,
    series: impl IntoIterator<Item = Series<'a>>,
) {
    let family = Family::<Vec<(&str, Quoted)>, Gauge<f64, std::sync::atomic::AtomicU64>>::default();
    for (labels, value) in series {
        let labels = labels.into_iter().map(|(key, value)| (key, Quoted(value.into())));
        family.get_or_create(&labels.collect()).set(value);
    }
    to.register(name, help, family);
}

fn by_resource(cpus: f64, memory_mib: f64, gpus: f64) -> [(&'static str, f64); 3] {
    [("cpus", cpus), ("memory_bytes", memory_mib * f64::from(1 << 20)), ("gpus", gpus)]
}

fn cluster_gauges(to: &mut Registry, cluster: &ClusterOverview) {
    let now = cluster.now.unwrap_or_default();
    let by = |label, (value, number)| (vec![(label, value)], number);
    let capacity = by_resource(now.cpu_capacity, now.memory_capacity_mib, now.gpu_capacity);
    gauges(to, "capacity", "What the ready nodes have", capacity.map(|one| by("resource", one)));
    let used = by_resource(now.cpus, now.memory_mib, now.gpus);
    gauges(to, "used", "What tasks have booked", used.map(|one| by("resource", one)));
    let tasks = [("running", now.running_tasks), ("waiting", now.waiting_tasks)];
    gauges(to, "tasks", "Tasks that run, or wait only for room", tasks.map(|one| by("state", one)));
    let jobs = [("running", cluster.running_jobs as f64), ("waiting", cluster.waiting_jobs as f64)];
    gauges(
        to,
        "jobs",
        "Live jobs, by whether any task has started",
        jobs.map(|one| by("state", one)),
    );
    let nodes = cluster.nodes.iter().map(|(state, &count)| by("state", (state, count.into())));
    gauges(to, "nodes", "Nodes", nodes);
    gauges(
        to,
        "withdrawn_gpus",
        "GPUs that have a fault",
        [(vec![], cluster.withdrawn_gpus.into())],
    );
}

fn queue_gauges(to: &mut Registry, mut queues: Vec<Queue>) {
    let omitted = queues.len().saturating_sub(QUEUES);
    gauges(
        to,
        "queues_omitted",
        "The deepest queues, which have no series",
        [(vec![], omitted as f64)],
    );
    queues.sort_by_key(|queue| queue.name.matches('.').count());
    queues.truncate(QUEUES);
    let mut amounts = |name, help, part: fn(&Queue) -> &Option<Resources>| {
        let series = queues.iter().filter_map(|queue| Some((&*queue.name, part(queue).as_ref()?)));
        let series = series.flat_map(|(queue, r)| {
            by_resource(r.cpu_millis as f64 / 1e3, r.memory_mib as f64, r.gpu_millis as f64 / 1e3)
                .map(|(resource, amount)| (vec![("queue", queue), ("resource", resource)], amount))
        });
        gauges(to, name, help, series);
    };
    amounts("queue_guarantee", "What a queue is guaranteed", |queue| &queue.guarantee);
    amounts("queue_share", "What the policy holds a queue to be due", |queue| &queue.share);
    amounts("queue_used", "What a queue's tasks have booked", |queue| &queue.used);
    amounts("queue_demand", "What a queue would use if it had room", |queue| &queue.demand);
    let jobs = queues.iter().flat_map(|queue| {
        [("running", queue.running_jobs), ("waiting", queue.waiting_jobs)]
            .map(|(state, count)| (vec![("queue", &*queue.name), ("state", state)], count.into()))
    });
    gauges(to, "queue_jobs", "A queue's live jobs", jobs);
}

impl Meters {
    pub(crate) fn open_metrics(
        &self,
        cluster: &ClusterOverview,
        queues: Vec<Queue>,
        policy: &PolicyStatus,
    ) -> String {
        let (mut all, own) = (Registry::with_prefix("heddle"), self.clone());
        gauges(&mut all, "leading", "Whether this host leads", [(vec![], 1.0)]);
        cluster_gauges(&mut all, cluster);
        queue_gauges(&mut all, queues);
        let running = (vec![("policy", &*cluster.policy)], f64::from(policy.state == "running"));
        gauges(&mut all, "policy_running", "0 while the policy is starting", [running]);
        gauges(
            &mut all,
            "policy_memory_bytes",
            "The policy's memory",
            [(vec![], policy.memory_bytes as f64)],
        );
        all.register("jobs_submitted", "Jobs accepted", own.jobs_submitted);
        all.register("jobs_ended", "Jobs ended", own.jobs_ended.1);
        all.register("attempts_ended", "Attempts at tasks ended", own.attempts_ended.1);
        all.register("job_wait_seconds", "From submission to first start", own.job_waits);
        all.register("round_seconds", "Rounds of scheduling", own.rounds);
        all.register("commit_seconds", "Commits to the store", own.commits);
        all.register("failed_commits", "Commits that failed", own.failed_commits);
        all.register("policy_swaps", "Swaps and rollbacks", own.swaps);
        all.register("policy_faults", "Faults of policies", own.faults.1);
        all.register("requests", "Calls to the host", own.requests.1);
        let mut page = String::new();
        // Writing to a string cannot fail.
        let _ = text::encode(&mut page, &all);
        page
    }
}
