//! What an operator can say about a node.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use clap::Args;
use heddle_agent::Options;
use heddle_core::{limits, units};
use heddle_proto::Gpu;
use serde::{Deserialize, Serialize};

use crate::input;

#[derive(Clone, Args, Serialize, Deserialize)]
pub(crate) struct NodeOptions {
    /// The node's name [default: the machine's]
    #[arg(long)]
    name: Option<String>,
    /// Where the members of a gang reach this node [default: the machine's name]
    #[arg(long)]
    address: Option<String>,
    /// CPUs to offer [default: all]
    #[arg(long, value_parser = units::parse_cpus, allow_hyphen_values = true)]
    cpus: Option<u64>,
    /// Memory to offer [default: all but a reserve for the system]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_mib, allow_hyphen_values = true)]
    memory: Option<u64>,
    /// Look for no GPUs, and offer ones numbered 0 to N-1 [default: those that NVIDIA's driver has]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=limits::GPUS_DESCRIBED as i64))]
    gpus: Option<u32>,
    /// The model of GPUs that are not found through the driver
    #[arg(long, value_name = "MODEL")]
    gpu_model: Option<String>,
    /// The memory of each GPU whose memory the driver does not tell
    #[arg(long, value_name = "SIZE", value_parser = units::parse_mib)]
    gpu_memory: Option<u64>,
    /// Put numbers in CUDA_VISIBLE_DEVICES, for programs that cannot read UUIDs
    #[arg(long)]
    gpu_indices: bool,
    /// How long a GPU stays withdrawn after an Xid error; it doubles with each one after that
    #[arg(long, value_name = "TIME", value_parser = units::parse_duration, default_value = "10m")]
    gpu_rest: u64,
    /// Offer a countable resource
    #[arg(long = "resource", value_name = "K=N", value_parser = input::pair)]
    resources: Vec<(String, String)>,
    /// Offer a resource whose units have addresses, such as fpga=f0,f1
    #[arg(long = "device", value_name = "K=A,B", value_parser = input::pair)]
    devices: Vec<(String, String)>,
    /// The same from a program that prints {"name": "fpga", "addresses": ["f0", "f1"]}
    #[arg(long, value_name = "PROGRAM")]
    discover: Vec<PathBuf>,
    /// The socket of Docker or Podman, or `none` [default: DOCKER_HOST, CONTAINER_HOST, or a usual one]
    #[arg(long, value_name = "SOCKET")]
    engine: Option<String>,
    /// Processes and threads that a task may have, besides 512 for each of its CPUs
    #[arg(long, value_name = "N", default_value_t = 4_096)]
    max_processes: u32,
    /// Use no cgroups, and so enforce nothing
    #[arg(long)]
    no_cgroups: bool,
    /// The most that is kept of one task's output; past it, the middle is dropped
    #[arg(long, value_name = "SIZE", value_parser = units::parse_mib, default_value = "1G")]
    max_log: u64,
    /// How long tasks' output is kept
    #[arg(long, value_name = "TIME", value_parser = units::parse_duration, default_value = "90d")]
    keep_logs: u64,
    /// Drain the node while this program fails, with its last line as the reason
    #[arg(long, value_name = "PROGRAM")]
    health: Option<PathBuf>,
    /// The pause between its runs
    #[arg(long, value_name = "TIME", value_parser = units::parse_duration, default_value = "1m")]
    health_every: u64,
    /// If this agent is not root: take everybody's jobs, and run them all as its own user
    #[arg(long)]
    any_user: bool,
    /// If this agent is root and has joined over the network: run root's jobs too
    #[arg(long)]
    allow_root: bool,
    /// The rack that the node is in
    #[arg(long)]
    rack: Option<String>,
    /// For jobs' constraints to match
    #[arg(long = "label", value_name = "K=V", value_parser = input::pair)]
    labels: Vec<(String, String)>,
}

/// CUDA's first `count`, as this process would see them.
fn numbered_gpus(count: u32) -> Result<Vec<String>> {
    let ids: Vec<_> =
        match std::env::var("CUDA_VISIBLE_DEVICES").ok().filter(|list| !list.is_empty()) {
            Some(list) => list.split(',').map(|id| id.trim().into()).take(count as usize).collect(),
            None => (0..count).map(|number| number.to_string()).collect(),
        };
    ensure!(ids.len() == count as usize, "--gpus {count} is more than CUDA_VISIBLE_DEVICES lists");
    Ok(ids)
}

impl NodeOptions {
    pub(crate) fn resolve(self) -> Result<Options> {
        let list = |(name, list): (String, String)| {
            (name, list.split(',').map(|a| a.trim().into()).collect())
        };
        let numbered = self.gpus.map(numbered_gpus).transpose()?.map(|ids| ("gpu".into(), ids));
        let is_own = |(key, _): &(String, String)| key == heddle_proto::ENGINE_LABEL;
        ensure!(!self.labels.iter().any(is_own), "the agent sets that label itself; give --engine");
        ensure!(
            self.max_log > 0 && self.keep_logs > 0,
            "--max-log and --keep-logs must be above 0"
        );
        Ok(Options {
            max_log_bytes: self.max_log.min(limits::MEMORY_MIB) << 20,
            keep_logs: Duration::from_millis(self.keep_logs),
            name: self.name.unwrap_or_else(heddle_proto::host_name),
            address: self.address.unwrap_or_else(heddle_proto::host_name),
            rack: self.rack.unwrap_or_default(),
            labels: self.labels.into_iter().collect(),
            cpu_millis: self.cpus,
            memory_mib: self.memory,
            resources: input::counts(&self.resources)?,
            devices: self.devices.into_iter().map(list).chain(numbered).collect(),
            discover: self.discover,
            plain_gpu: Gpu {
                model: self.gpu_model.unwrap_or_default(),
                memory_mib: self.gpu_memory.unwrap_or(0),
                ..Gpu::default()
            },
            gpu_indices: self.gpu_indices,
            gpu_rest: Duration::from_millis(self.gpu_rest),
            engine: self.engine,
            max_processes: self.max_processes.into(),
            health: self.health.map(std::path::absolute).transpose()?,
            health_every: Duration::from_millis(self.health_every.max(100)),
            any_user: self.any_user,
            allow_root: self.allow_root,
            use_cgroups: !self.no_cgroups,
        })
    }
}
