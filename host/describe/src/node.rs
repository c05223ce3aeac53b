//! Nodes and their GPUs.

use std::collections::BTreeMap;

use heddle_proto::{Gpu, Holder, Node, Resources, VERSION};

use crate::joined;

/// How much of one resource is booked, and how much there is.
pub fn booked(node: &Node, amount: impl Fn(&Resources) -> u64) -> (u64, u64) {
    let [all, free] =
        [&node.capacity, &node.free].map(|amounts| amounts.as_ref().map_or(0, &amount));
    (all.saturating_sub(free), all)
}

pub fn part_of((booked, all): (u64, u64), show: fn(u64) -> String) -> String {
    if all == 0 { "-".into() } else { format!("{} of {}", show(booked), show(all)) }
}

/// The site's own resources.
pub fn other(node: &Node) -> String {
    joined(node.capacity.iter().flat_map(|all| all.other.keys()).map(|name| {
        let amount = |amounts: &Resources| amounts.other.get(name).copied().unwrap_or(0);
        format!("{} {name}", part_of(booked(node, amount), |n| n.to_string()))
    }))
}

pub fn models(gpus: &[Gpu]) -> String {
    let mut models: Vec<_> = gpus.iter().map(|gpu| &gpu.model).filter(|m| !m.is_empty()).collect();
    models.sort();
    models.dedup();
    joined(models)
}

/// The GPUs that it is best connected to.
pub fn nearest(gpu: &Gpu) -> String {
    let best = gpu.links.iter().copied().max().filter(|&best| best > 0);
    let nearest = (0..gpu.links.len()).filter(|&other| Some(gpu.links[other]) == best);
    let link = best.map_or("", |best| if best >= 100 { " by NVLink" } else { " by PCIe" });
    joined(nearest) + link
}

pub fn holders(node: &Node, gpu: usize) -> impl Iterator<Item = &Holder> {
    node.holders.iter().filter(move |holder| holder.gpus.contains(&(gpu as u32)))
}

/// Drains, withdrawn GPUs and whatever else is unusual.
pub fn notes(node: &Node) -> Vec<String> {
    let faults = (0..).zip(&node.gpus).filter_map(|(number, gpu): (u32, _)| {
        Some(format!("GPU {number} ({}) is withdrawn: {}", gpu.id, gpu.fault.as_ref()?))
    });
    let mut causes = BTreeMap::<_, Vec<_>>::new();
    node.not_enforced.iter().for_each(|(what, cause)| causes.entry(cause).or_default().push(what));
    let lax =
        causes.iter().map(|(cause, what)| format!("does not enforce {}: {cause}", joined(what)));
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
        .collect()
}
