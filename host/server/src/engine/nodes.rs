//! What agents and operators say about nodes, and the list of them.

use heddle_core::{NodeId, NodeState, SpecError, Users, limits};
use heddle_proto as proto;

use super::Engine;
use crate::{Error, spec, store::NodeRecord};

impl Engine {
    /// The node is unreachable afterwards.
    pub(super) fn describe_node(
        &mut self,
        spec: proto::NodeSpec,
        incarnation: String,
    ) -> Result<NodeId, Error> {
        SpecError::count("length of a node's address", spec.address.len(), 0, limits::TEXT)?;
        SpecError::count("length of a node's version", spec.version.len(), 0, limits::TEXT)?;
        if !proto::is_plain_name(&spec.name) {
            return Err(Error::Invalid(format!("{:?} cannot name a node", spec.name)));
        }
        let node = self.cluster.describe_node(spec::node(&spec))?;
        let drain_note = self.agents.records.remove(&node).and_then(|old| old.drain_note);
        let record =
            self.agents.records.entry(node).or_insert(NodeRecord { spec, incarnation, drain_note });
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
            self.store.save_node(record)?;
            self.cluster.set_drained(node, !resume);
        }
        let verb = if resume { "resumed" } else { "drained" };
        Ok(self.record(user, &format!("{verb} {}{colon}{reason}", names.join(", ")))?)
    }

    pub(crate) fn nodes(&self) -> Vec<proto::Node> {
        let describe = |node: &heddle_core::Node| {
            let NodeRecord { spec, drain_note, .. } = self.agents.records.get(&node.id())?;
            let (spec, is_empty) = (spec.clone(), node.attempts().len() == 0);
            Some(proto::Node {
                name: spec.name,
                state: match node.state() {
                    NodeState::Draining if is_empty => "drained".into(),
                    state => <&str>::from(state).into(),
                },
                drain_note: drain_note.clone(),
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
        self.cluster.nodes().iter().filter_map(describe).collect()
    }
}
