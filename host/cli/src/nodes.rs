//! `heddle nodes` and `heddle node`.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, bail};
use clap::Subcommand;
use heddle_client::patiently;
use heddle_core::{WHOLE_GPU, units};
use heddle_proto::{DrainRequest, Gpu, Node, Resources, VERSION};

use crate::{
    connect,
    terminal::{self, joined, pairs, plain, print},
};

/// How many nodes a note names.
const NAMED: usize = 5;
const LOOK_AGAIN: Duration = Duration::from_secs(1);

#[derive(Subcommand)]
pub(crate) enum NodeCommand {
    /// Give nodes no new work; their tasks run on
    Drain {
        #[arg(value_name = "NAME", required = true)]
        names: Vec<String>,
        /// For `heddle nodes` to show
        #[arg(long)]
        reason: Option<String>,
        /// Return only once they have no task left
        #[arg(long)]
        wait: bool,
    },
    /// Let drained nodes take work again
    Resume {
        #[arg(value_name = "NAME", required = true)]
        names: Vec<String>,
    },
}

impl NodeCommand {
    pub(crate) async fn run(self, json: bool) -> Result<()> {
        let (names, resume, reason, wait) = match self {
            Self::Drain { names, reason, wait } => (names, false, reason.unwrap_or_default(), wait),
            Self::Resume { names } => (names, true, String::new(), false),
        };
        let request = DrainRequest { names: names.clone(), resume, reason };
        let client = connect().await?;
        patiently(|| async { client.jobs().drain_nodes(request.clone()).await }).await?;
        loop {
            let mut nodes = client.nodes().await?;
            nodes.retain(|node| names.contains(&node.name));
            if let Some(node) = nodes.iter().find(|node| wait && node.drain_note.is_none()) {
                bail!("node {} has been resumed meanwhile", node.name);
            }
            if let Some(node) = nodes.iter().find(|node| wait && node.state == "lost") {
                bail!("node {} is lost, so its tasks may still be running", node.name);
            }
            if !wait || nodes.iter().all(|node| node.running == 0) {
                return terminal::report(json, &nodes, |nodes| print_nodes(nodes));
            }
            tokio::time::sleep(LOOK_AGAIN).await;
        }
    }
}

pub(crate) async fn list(by_gpu: bool, json: bool) -> Result<()> {
    terminal::report(json, &connect().await?.nodes().await?, |nodes| match by_gpu {
        true => print_gpus(nodes),
        false => print_nodes(nodes).and_then(|()| print_notes(nodes)),
    })
}

pub(crate) fn print_nodes(nodes: &[Node]) -> Result<()> {
    let row = |node: &Node| {
        let (all, free) =
            (node.capacity.clone().unwrap_or_default(), node.free.clone().unwrap_or_default());
        let used = |amount: &dyn Fn(&Resources) -> u64, show: fn(u64) -> String| match amount(&all)
        {
            0 => "-".into(),
            total => format!("{} of {}", show(total.saturating_sub(amount(&free))), show(total)),
        };
        let named = all.other.keys().map(|name| {
            let amount = |r: &Resources| r.other.get(name).copied().unwrap_or(0);
            format!("{} {name}", used(&amount, |n| n.to_string()))
        });
        [
            node.name.clone(),
            node.state.clone(),
            node.running.to_string(),
            used(&|r| r.cpu_millis, units::thousandths),
            used(&|r| r.memory_mib, units::size),
            used(&|r| r.gpu_millis, units::thousandths) + &models(&node.gpus),
            joined(named),
            node.rack.clone(),
            pairs(&node.labels),
        ]
    };
    let header = ["name", "state", "tasks", "cpus", "memory", "gpus", "other", "rack", "labels"];
    terminal::headed(header, nodes.iter().map(row))
}

fn models(gpus: &[Gpu]) -> String {
    let mut models: Vec<_> = gpus.iter().map(|gpu| &gpu.model).filter(|m| !m.is_empty()).collect();
    models.sort();
    models.dedup();
    if models.is_empty() { String::new() } else { format!(" ({})", joined(models)) }
}

/// Drains, withdrawn GPUs and whatever else is unusual, with nodes that have the same note on one line.
fn print_notes(nodes: &[Node]) -> Result<()> {
    let mut notes = BTreeMap::<String, Vec<&str>>::new();
    for node in nodes {
        let faults = (0..).zip(&node.gpus).filter_map(|(number, gpu): (u32, _)| {
            Some(format!("GPU {number} ({}) is withdrawn: {}", gpu.id, gpu.fault.as_ref()?))
        });
        let mut causes = BTreeMap::<_, Vec<_>>::new();
        node.not_enforced
            .iter()
            .for_each(|(what, cause)| causes.entry(cause).or_default().push(what));
        let lax = causes
            .iter()
            .map(|(cause, what)| format!("does not enforce {}: {cause}", joined(what)));
        node.drain_note
            .clone()
            .into_iter()
            .chain((node.users != "all").then(|| format!("runs the jobs of {}", node.users)))
            .chain(
                (node.version != VERSION)
                    .then(|| format!("has Heddle {}, and this is {VERSION}", node.version)),
            )
            .chain(faults)
            .chain(lax)
            .for_each(|note| notes.entry(note).or_default().push(&node.name));
    }
    notes.iter().try_for_each(|(note, names)| {
        let more = if names.len() > NAMED {
            format!(" and {} more", names.len() - NAMED)
        } else {
            String::new()
        };
        print(plain(&format!("{}{more}: {note}", joined(names.iter().take(NAMED)))))
    })
}

fn print_gpus(nodes: &[Node]) -> Result<()> {
    let rows = nodes.iter().flat_map(|node| {
        node.gpus.iter().zip(&node.free_millis_by_gpu).enumerate().map(|(number, (gpu, &free))| {
            let best = gpu.links.iter().copied().max().filter(|&best| best > 0);
            let nearest = (0..gpu.links.len()).filter(|&other| Some(gpu.links[other]) == best);
            let link = best.map_or("", |best| if best >= 100 { " by NVLink" } else { " by PCIe" });
            let booked =
                format!("{} booked", units::thousandths(WHOLE_GPU.saturating_sub(free.into())));
            [
                node.name.clone(),
                number.to_string(),
                gpu.id.clone(),
                gpu.model.clone(),
                if gpu.memory_mib > 0 { units::size(gpu.memory_mib) } else { "-".into() },
                joined(nearest) + link,
                gpu.fault.as_ref().map_or(booked, |fault| format!("withdrawn: {fault}")),
            ]
        })
    });
    terminal::headed(["node", "gpu", "id", "model", "memory", "nearest", "state"], rows)
}
