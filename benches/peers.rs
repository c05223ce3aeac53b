//! Asks a harness for the peers' figures. `HEDDLE_PEERS` names it; it takes `run PEER WORKLOAD [FLAG…]`,
//! and prints one JSON object.

use std::{
    collections::HashMap,
    process::{Command, Stdio},
};

use serde_json::Value;

#[derive(Clone, Copy)]
pub(crate) struct Peer {
    pub(crate) label: &'static str,
    arguments: &'static str,
    field: &'static str,
    /// From the field's unit to the benchmark's.
    scale: f64,
}

const fn peer(label: &'static str, arguments: &'static str, field: &'static str) -> Peer {
    Peer { label, arguments, field, scale: 1.0 }
}

const MEMORY: &str = "hyperqueue memory --n 1000000";

impl Peer {
    pub(crate) const ARRAY: Self = peer("HyperQueue", "hyperqueue array", "tasks_per_s");
    pub(crate) const JOBS: Self = peer("HyperQueue", "hyperqueue jobs", "tasks_per_s");
    pub(crate) const LATENCY: Self = peer("HyperQueue", "hyperqueue latency", "median_ms");
    pub(crate) const SUBMIT: Self = peer("HyperQueue", "hyperqueue submit", "submits_per_s");
    pub(crate) const SERVER_MIB: Self = peer("HyperQueue", MEMORY, "server_pending_mib");
    pub(crate) const WORKER_MIB: Self = peer("HyperQueue", MEMORY, "worker_idle_mib");
    pub(crate) const FLOOR_ARRAY: Self = peer("floor", "floor array", "tasks_per_s");
    pub(crate) const FLOOR_LATENCY: Self = peer("floor", "floor latency", "median_ms");
    pub(crate) const BINDING: Self =
        peer("kube-scheduler", "kube place --nodes 5000 --timeout 300", "pods_per_s");
    pub(crate) const DECISION_MICROS: Self =
        peer("kube-scheduler", "kube algorithm --nodes 5000 --timeout 300", "algorithm_us_per_pod");
    pub(crate) const DECISION_MILLIS: Self = Self { scale: 1e-3, ..Self::DECISION_MICROS };
}

#[derive(Default)]
pub(crate) struct Harness {
    /// These take a minute each, so one answer serves the whole run.
    slow: HashMap<&'static str, Option<Value>>,
}

fn ask(arguments: &str) -> Option<Value> {
    let mut command = Command::new(std::env::var_os("HEDDLE_PEERS")?);
    let output = command.arg("run").args(arguments.split(' ')).stderr(Stdio::inherit()).output();
    let answer = output.and_then(|output| Ok(serde_json::from_slice(&output.stdout)?));
    answer.inspect_err(|cause| eprintln!("the harness gave nothing for {arguments}: {cause}")).ok()
}

impl Harness {
    /// `None` if the peer is not installed.
    pub(crate) fn measure(&mut self, Peer { arguments, field, scale, .. }: Peer) -> Option<f64> {
        let answer = match arguments.starts_with("kube") {
            true => self.slow.entry(arguments).or_insert_with(|| ask(arguments)).clone(),
            false => ask(arguments),
        };
        Some(answer?[field].as_f64()? * scale)
    }
}
