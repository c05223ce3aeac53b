//! The core and a sandboxed policy alone, on a large cluster that stays nearly full.

use std::{
    process::Command,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use heddle_core::{
    AttemptId, Cluster, Effect, Exit, JobSpec, Name, NodeSpec, Owner, QueueFile, QueueTable,
    QueueTree, Report, Resources, StageSpec, units,
};
use heddle_sandbox::{Instance, Limits, Sandbox, Settings, Source};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

const NODES: usize = 5_000;
const MEASURED: usize = 100_000;
const LONGEST: Duration = Duration::from_secs(10);
const ENDS_PER_ROUND: usize = 16;

fn resources(cpus: u64, gib: u64, gpu_millis: u64) -> Resources {
    Resources { memory_mib: gib << 10, gpu_millis, ..Resources::cpus(cpus) }
}

/// What waits, and whose it is. Each user belongs to one queue, and ten queues to a department.
#[derive(Clone, Copy)]
pub(crate) struct Load {
    queues: usize,
    users: usize,
    waiting: usize,
    shapes: usize,
}

pub(crate) const ONE_QUEUE: Load = Load { queues: 1, users: 200, waiting: 100_000, shapes: 100 };
pub(crate) const MANY_SHAPES: Load = Load { shapes: 10_000, ..ONE_QUEUE };
pub(crate) const FEW_QUEUES: Load = Load { queues: 10, users: 30, waiting: 1_000, ..ONE_QUEUE };
pub(crate) const MANY_QUEUES: Load = Load { queues: 1_000, users: 3_000, ..ONE_QUEUE };

fn queue_name(queue: usize) -> String {
    format!("d{}.q{queue}", queue / 10)
}

fn tree(queues: usize, random: &mut StdRng) -> Result<QueueTree> {
    let departments = (0..queues.div_ceil(10)).map(|department| format!("d{department}"));
    let tables = departments.chain((0..queues).map(queue_name)).map(|name| QueueTable {
        name,
        weight: Some(random.random_range(1..=4).into()),
        ..QueueTable::default()
    });
    Ok(QueueTree::new(QueueFile { queue: tables.collect(), rule: Vec::new() })?)
}

struct Bench {
    waiting: usize,
    cluster: Box<Cluster>,
    policy: Instance,
    random: StdRng,
    shapes: Vec<Resources>,
    owners: Vec<(Arc<Owner>, Name)>,
    running: Vec<AttemptId>,
}

impl Bench {
    fn refill(&mut self) -> Result<()> {
        while self.cluster.job_count() < self.waiting + self.running.len() {
            let each = self.shapes[self.random.random_range(0..self.shapes.len())].clone();
            let time_limit = Some(self.random.random_range(1..=48) * units::HOUR);
            let stages = vec![StageSpec { each, time_limit, ..StageSpec::default() }];
            let (owner, queue) =
                self.owners[self.random.random_range(0..self.owners.len())].clone();
            let mut job = JobSpec { owner, queue, stages, ..JobSpec::default() };
            self.cluster.queue_tree().admit(&mut job)?;
            self.cluster.submit(job)?;
        }
        Ok(())
    }

    /// Returns how many tasks started.
    fn round(&mut self) -> Result<usize> {
        let before = self.running.len();
        let events = self.cluster.take_events();
        self.policy.tell(&self.cluster, &events);
        self.policy.schedule(&mut self.cluster)?;
        for effect in self.cluster.take_effects() {
            if let Effect::Started(attempt) = effect {
                self.running.push(attempt.id);
            }
        }
        Ok(self.running.len() - before)
    }
}

pub(crate) fn microseconds(built_in: &str, load: Load) -> Result<f64> {
    measure(Source::BuiltIn(built_in), load)
}

/// Placements a second under a language's starter, as `heddle policy new` writes it.
pub(crate) fn starter(language: &str) -> Result<f64> {
    let output = |command: &mut Command| {
        let output = command.output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?.trim().to_owned())
    };
    let tools = output(&mut Command::new(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../scripts/policy-tools"
    )))?;
    let (folder, heddle) = (tempfile::tempdir()?, env!("CARGO_BIN_EXE_heddle"));
    output(Command::new(heddle).args(["policy", "new", "--lang", language]).arg(folder.path()))?;
    let path = output(
        Command::new(heddle).args(["policy", "build"]).arg(folder.path()).env("PATH", tools),
    )?;
    Ok(1e6 / measure(Source::Component(&std::fs::read(path)?), ONE_QUEUE)?)
}

/// The time for each placement, with the submission and the end that go with it.
fn measure(policy: Source<'_>, load: Load) -> Result<f64> {
    let mut random = StdRng::seed_from_u64(1);
    let mut cluster = Box::<Cluster>::default();
    let kinds = [
        resources(16, 64, 0),
        resources(32, 256, 0),
        resources(64, 256, 0),
        resources(48, 384, 8_000),
    ];
    for name in 0..NODES {
        let capacity = kinds[random.random_range(0..kinds.len())].clone();
        let node = cluster.describe_node(NodeSpec {
            name: name.to_string().into(),
            capacity,
            ..Default::default()
        })?;
        cluster.node_ready(node);
    }
    let mut shapes = Vec::new();
    while shapes.len() < load.shapes {
        let mut one_of = |amounts: &[u64]| amounts.choose(&mut random).copied().unwrap_or_default();
        let (cpus, gib_each) = (one_of(&[1, 2, 3, 4, 6, 8, 12, 16]), one_of(&[1, 2, 3, 4, 6, 8]));
        let mut shape = resources(
            cpus,
            cpus * gib_each,
            one_of(&[0, 0, 0, 0, 0, 0, 0, 0, 0, 500, 1_000, 2_000]),
        );
        // Round sizes do not make enough.
        if load.shapes > ONE_QUEUE.shapes {
            shape.memory_mib -= random.random_range(0..512);
        }
        if !shapes.contains(&shape) {
            shapes.push(shape);
        }
    }
    cluster.set_queues(tree(load.queues, &mut random)?)?;
    let owners = (0..load.users).map(|user| {
        let owner = Owner { user: user.to_string().into(), groups: Vec::new() };
        (owner.into(), queue_name(user % load.queues).into())
    });
    let policy = Sandbox::new(Limits::default())?.compile(policy)?.start(&Settings::new())?;
    let mut bench = Bench {
        waiting: load.waiting,
        cluster,
        policy,
        random,
        shapes,
        owners: owners.collect(),
        running: Vec::new(),
    };
    // Until the cluster is full, however little waits at a time.
    while bench.refill().and_then(|()| bench.round())? > 0 {}
    let (began, mut placed) = (Instant::now(), 0);
    while placed < MEASURED && began.elapsed() < LONGEST {
        bench.cluster.advance(bench.cluster.now() + 10);
        for _ in 0..ENDS_PER_ROUND {
            let ended =
                bench.running.swap_remove(bench.random.random_range(0..bench.running.len()));
            bench.cluster.attempt_ended(ended, Report::new(Exit::Code(0)));
        }
        bench.refill()?;
        placed += bench.round()?;
    }
    Ok(began.elapsed().as_secs_f64() * 1e6 / placed as f64)
}
