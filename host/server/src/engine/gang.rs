//! Tells a gang's members about each other, in the variables that PyTorch and its kin read.

use heddle_core::{AskId, Attempt};
use heddle_proto::push_variable;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Engine;
use crate::store;

/// Every member gets a copy of the list of nodes, so a longer one is left out.
const NODE_LIST_BYTES: usize = 16 << 10;

/// One attempt of one gang.
pub(super) struct Gang {
    key: (AskId, u32),
    shared: Vec<u8>,
    /// For each member, its node's rank and its own rank there.
    places: Vec<(usize, usize)>,
    /// For each node, how many members it has and their GPUs.
    nodes: Vec<(usize, Vec<u32>)>,
}

impl Gang {
    pub(super) fn has(&self, attempt: &Attempt) -> bool {
        self.key == (attempt.ask, attempt.task.attempt)
    }

    /// Adds the member's variables, and gives the GPUs that it may see.
    pub(super) fn introduce(&self, rank: u32, environment: &mut Vec<u8>) -> Vec<u32> {
        let Some(&(node, local_rank)) = self.places.get(rank as usize) else { return Vec::new() };
        let (neighbours, gpus) = &self.nodes[node];
        environment.extend_from_slice(&self.shared);
        let numbers = [
            ("RANK", rank as usize),
            ("LOCAL_RANK", local_rank),
            ("LOCAL_WORLD_SIZE", *neighbours),
            ("NODE_RANK", node),
            // To `torchrun`, each member is a node.
            ("PET_NODE_RANK", rank as usize),
        ];
        numbers
            .iter()
            .for_each(|(key, number)| push_variable(environment, key, number.to_string()));
        gpus.clone()
    }
}

impl Engine {
    pub(super) fn gang(&mut self, attempt: &Attempt) -> store::Result<Gang> {
        let key @ (ask, number) = (attempt.ask, attempt.task.attempt);
        let members = self.store.gang_members(ask, number)?;
        let port = self.store.port_of(ask, number)?.map_or_else(|| self.take_port(key), Ok)?;
        let mut gang = Gang { key, shared: Vec::new(), places: Vec::new(), nodes: Vec::new() };
        let (mut ranks, mut addresses, mut seen) =
            (FxHashMap::default(), Vec::new(), FxHashSet::default());
        for member in &members {
            let rank = *ranks.entry(&member.node).or_insert_with(|| {
                let node = self.cluster.node_named(&member.node);
                addresses.push(
                    node.and_then(|node| self.agents.address(node.id())).unwrap_or(&member.node),
                );
                gang.nodes.push((0, Vec::new()));
                gang.nodes.len() - 1
            });
            let (count, gpus) = &mut gang.nodes[rank];
            gang.places.push((rank, *count));
            *count += 1;
            gpus.extend(member.gpus.iter().filter(|&&gpu| seen.insert((rank, gpu))));
        }
        let (first, list) = (addresses.first().copied().unwrap_or_default(), addresses.join(","));
        let (size, port) = (members.len().to_string(), port.to_string());
        for (keys, value) in [
            (["WORLD_SIZE", "PET_NNODES"], &*size),
            (["MASTER_ADDR", "PET_MASTER_ADDR"], first),
            (["MASTER_PORT", "PET_MASTER_PORT"], &port),
        ] {
            keys.iter().for_each(|key| push_variable(&mut gang.shared, key, value));
        }
        push_variable(
            &mut gang.shared,
            "HEDDLE_NODE_LIST",
            if list.len() <= NODE_LIST_BYTES { &list } else { "" },
        );
        Ok(gang)
    }

    /// The next in turn that no running gang has. Agents can share a machine, so that goes for the
    /// whole cluster. Only if every one is taken is one given twice.
    fn take_port(&mut self, (ask, number): (AskId, u32)) -> store::Result<u16> {
        let [first, last] = self.config.gang_ports;
        let mut port = first;
        for _ in first..=last {
            port = self
                .launcher
                .last_port
                .filter(|p| (first..last).contains(p))
                .map_or(first, |p| p + 1);
            self.launcher.last_port = Some(port);
            let is_running = |(ask, number): (AskId, u32)| {
                self.cluster
                    .attempts_of(ask.job())
                    .any(|a| (a.ask, a.task.attempt) == (ask, number))
            };
            if !self.store.holder_of(port)?.is_some_and(is_running) {
                break;
            }
        }
        self.store.give_port(port, ask, number).map(|()| port)
    }
}
