use std::sync::LazyLock;

use heddle_core::*;
use heddle_sandbox::{Fault, Instance, Limits, Program, Sandbox, Settings, Source};

pub(crate) static SANDBOX: LazyLock<Sandbox> = LazyLock::new(|| {
    Sandbox::new(Limits { cpu_time: 200, memory: 32 << 20, output: 2_000, stall: 10_000 }).unwrap()
});
pub(crate) static FIFO: LazyLock<Program> =
    LazyLock::new(|| SANDBOX.compile(Source::BuiltIn("fifo")).unwrap());
pub(crate) static BACKFILL: LazyLock<Program> =
    LazyLock::new(|| SANDBOX.compile(Source::BuiltIn("backfill")).unwrap());
pub(crate) static FAULTY: LazyLock<Program> =
    LazyLock::new(|| SANDBOX.compile(Source::Component(heddle_builtin::FAULTY)).unwrap());

pub(crate) fn settings(text: &str) -> Settings {
    text.split_whitespace()
        .map(|pair| pair.split_once('=').unwrap())
        .map(|(k, v)| (k.into(), v.into()))
        .collect()
}

pub(crate) fn cpus(count: u64) -> StageSpec {
    StageSpec { each: Resources::cpus(count), ..StageSpec::default() }
}

pub(crate) struct Rig {
    pub(crate) cluster: Box<Cluster>,
    pub(crate) policy: Instance,
}

impl Rig {
    pub(crate) fn new(program: &Program, given: &str, nodes: &[u64]) -> Self {
        let mut cluster = Box::<Cluster>::default();
        for (name, &count) in nodes.iter().enumerate() {
            let spec = NodeSpec {
                name: name.to_string().into(),
                capacity: Resources::cpus(count),
                ..Default::default()
            };
            let id = cluster.describe_node(spec).unwrap();
            cluster.node_ready(id);
        }
        Self { cluster, policy: program.start(&settings(given)).unwrap() }
    }

    pub(crate) fn submit(&mut self, priority: i32, stage: StageSpec) -> JobId {
        self.cluster
            .submit(JobSpec { priority, stages: vec![stage], ..JobSpec::default() })
            .unwrap()
    }

    /// Gives the attempts that started.
    pub(crate) fn try_round(&mut self) -> Result<Vec<Attempt>, Fault> {
        let events = self.cluster.take_events();
        self.policy.tell(&self.cluster, &events);
        let result = self.policy.schedule(&mut self.cluster);
        self.cluster.check().unwrap();
        result.and_then(|()| self.policy.check_for_stall(&mut self.cluster))?;
        let started = self.cluster.take_effects().into_iter().filter_map(|effect| match effect {
            Effect::Started(attempt) => Some(attempt),
            _ => None,
        });
        Ok(started.collect())
    }

    /// Gives the jobs of the attempts that started.
    pub(crate) fn round(&mut self) -> Vec<JobId> {
        self.try_round().unwrap().iter().map(|attempt| attempt.ask.job()).collect()
    }

    pub(crate) fn running(&self) -> Vec<AttemptId> {
        let mut running: Vec<_> = self.cluster.nodes().iter().flat_map(Node::attempts).collect();
        running.sort_unstable();
        running
    }

    pub(crate) fn finish(&mut self, attempt: AttemptId) {
        self.cluster.attempt_ended(attempt, Report::new(Exit::Code(0)));
    }

    pub(crate) fn finish_oldest(&mut self) {
        self.finish(self.running()[0]);
    }
}
