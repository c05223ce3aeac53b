//! What agents and operators say about nodes, and the list of them.

use std::collections::BTreeMap;

use heddle_core::{FleetTotals, Name, Node, NodeId, NodeState, SpecError, Users, limits};
use heddle_proto as proto;

use super::{Engine, agents::clip};
use crate::{Error, spec, store::NodeRecord};

pub(super) fn state_of(node: &Node) -> &'static str {
    match node.state() {
        NodeState::Draining if node.attempts().len() == 0 => "drained",
        state => state.into(),
    }
}

/// Each of the search's words comes with its two sides, as if it were a label.
fn passes(node: &Node, filter: &proto::NodeFilter, words: &[(&str, (&str, &str))]) -> bool {
    let spec = node.spec();
    let is_in_state = filter.state.as_deref().is_none_or(|wanted| match wanted {
        "troubled" => {
            node.state() != NodeState::Ready || spec.gpus.iter().any(|gpu| gpu.fault.is_some())
        }
        _ => wanted == state_of(node) || wanted == <&str>::from(node.state()),
    });
    let is_found = |&(word, (key, value)): &(&str, (&str, &str))| {
        let has = |text: &Name, part: &str| {
            part.is_empty()
                || text
                    .as_bytes()
                    .windows(part.len())
                    .any(|own| own.eq_ignore_ascii_case(part.as_bytes()))
        };
        [&spec.name, &spec.rack]
            .into_iter()
            .chain(spec.gpus.first().map(|gpu| &gpu.model))
            .any(|text| has(text, word))
            || spec
                .labels
                .iter()
                .any(|(own, text)| has(own, word) || has(own, key) && has(text, value))
    };
    is_in_state && words.iter().all(is_found)
}

impl Engine {
    /// The node is unreachable afterwards.
    pub(super) fn describe_node(
        &mut self,
        mut spec: proto::NodeSpec,
        incarnation: String,
    ) -> Result<NodeId, Error> {
        SpecError::count("length of a node's address", spec.address.len(), 0, limits::TEXT)?;
        SpecError::count("length of a node's version", spec.version.len(), 0, limits::TEXT)?;
        if !proto::is_plain_name(&spec.name) {
            return Err(Error::Invalid(format!("{:?} cannot name a node", spec.name)));
        }
        let node = self.cluster.describe_node(spec::node(&spec))?;
        let old = self.agents.records.remove(&node).map(|old| (old.drain_note, old.suspicion));
        let (drain_note, suspicion) = old.unwrap_or_default();
        spec.ailment = spec.ailment.map(clip);
        let record = NodeRecord { spec, incarnation, drain_note, suspicion };
        let record = self.agents.records.entry(node).or_insert(record);
        self.cluster.set_drained(node, record.note().is_some());
        self.store.save_node(record)?;
        Ok(node)
    }

    /// Takes in a change to a node that is connected. Returns false if it is refused.
    pub(super) fn redescribe_node(&mut self, node: NodeId, spec: proto::NodeSpec) -> bool {
        let Some(record) = self.agents.records.get(&node).filter(|r| r.spec.name == spec.name)
        else {
            return false;
        };
        let was_in_reach = self.cluster.node(node).is_some_and(|node| node.state().is_in_reach());
        match self.describe_node(spec, record.incarnation.clone()) {
            Ok(_) if was_in_reach => self.cluster.node_ready(node),
            Ok(_) => {}
            Err(Error::Store(cause)) => _ = self.failure.get_or_insert(cause),
            Err(_) => return false,
        }
        true
    }

    pub(crate) fn drain(&mut self, request: proto::DrainRequest, user: &str) -> Result<(), Error> {
        let proto::DrainRequest { names, resume, reason } = request;
        SpecError::count("length of the reason", reason.len(), 0, limits::TEXT)?;
        let colon = if reason.is_empty() { "" } else { ": " };
        let find = |name: &String| {
            self.cluster
                .node_named(name)
                .map(|node| node.id())
                .ok_or_else(|| Error::UnknownNode(name.clone()))
        };
        for node in names.iter().map(find).collect::<Result<Vec<_>, _>>()? {
            let Some(record) = self.agents.records.get_mut(&node) else { continue };
            let earlier = record.drain_note.take().filter(|_| reason.is_empty());
            record.drain_note =
                (!resume).then(|| earlier.unwrap_or(format!("drained by {user}{colon}{reason}")));
            record.suspicion = None;
            self.suspects.clear(node);
            self.store.save_node(record)?;
            self.cluster.set_drained(node, record.note().is_some());
        }
        let verb = if resume { "resumed" } else { "drained" };
        Ok(self.record(user, &format!("{verb} {}{colon}{reason}", names.join(", ")))?)
    }

    pub(super) fn node_counts(&self) -> BTreeMap<String, u32> {
        let FleetTotals { ready, draining, unreachable, lost, .. } = self.cluster.gauges().fleet;
        [("ready", ready), ("draining", draining), ("unreachable", unreachable), ("lost", lost)]
            .map(|(state, count)| (state.into(), count))
            .into()
    }

    fn holders(&self, node: &Node, has_all: bool) -> Vec<proto::Holder> {
        let attempts = node.attempts().filter_map(|id| self.cluster.attempt(id));
        let holders =
            attempts.filter(|attempt| has_all || !attempt.gpus.is_empty()).filter_map(|attempt| {
                let (job, each) = self.cluster.holding(attempt)?;
                Some(proto::Holder {
                    job: job.id.0,
                    user: job.owner.user.to_string(),
                    gpus: attempt.gpus.iter().map(|&gpu| gpu.into()).collect(),
                    resources: Some(spec::resources_to_proto(each)),
                    started: attempt.started,
                })
            });
        holders.collect()
    }

    /// The filter's names must be in order.
    pub(crate) fn nodes(&self, filter: &proto::NodeFilter, most: usize) -> proto::NodeList {
        let describe = |node: &Node| {
            let record = self.agents.records.get(&node.id())?;
            let spec = record.spec.clone();
            Some(proto::Node {
                name: spec.name,
                state: state_of(node).into(),
                holders: self.holders(node, !filter.names.is_empty()),
                drain_note: record.note(),
                rack: spec.rack,
                labels: spec.labels,
                capacity: Some(spec::resources_to_proto(&node.spec().capacity)),
                free: Some(spec::resources_to_proto(&node.free())),
                free_millis_by_gpu: node.free_millis_by_gpu(),
                running: node.attempts().len() as u32,
                gpus: spec.gpus,
                not_enforced: spec.not_enforced,
                address: spec.address,
                users: match &node.spec().users {
                    Users::All => "all".into(),
                    Users::AllBut(user) => format!("all but {user}"),
                    Users::Only(user) => format!("only {user}"),
                },
                version: spec.version,
            })
        };
        let later = filter.names.iter().filter(|name| **name > filter.after);
        let named = later.filter_map(|name| self.cluster.node_named(name));
        let all = filter.names.is_empty().then(|| self.cluster.nodes_after(&filter.after));
        let words = filter.search.split_whitespace();
        let words =
            Vec::from_iter(words.map(|word| (word, word.split_once('=').unwrap_or(("", word)))));
        let mut found =
            named.chain(all.into_iter().flatten()).filter(|node| passes(node, filter, &words));
        let nodes = found.by_ref().take(most).filter_map(describe).collect();
        proto::NodeList { nodes, more: found.next().is_some(), counts: self.node_counts() }
    }
}
