//! Changing and reporting the queue tree.

use std::collections::BTreeSet;

use heddle_core::{Amounts, QueueFile, QueueState, QueueStatus, QueueTree};
use heddle_proto::{Queue, QueueChanges};

use super::Engine;
use crate::{Error, access::CONFIGURATION, spec::resources_to_proto};

impl Engine {
    pub(crate) fn queue_file(&self) -> QueueFile {
        self.cluster.queue_tree().file().clone()
    }

    pub(crate) fn apply_queues(
        &mut self,
        tree: QueueTree,
        user: &str,
    ) -> Result<QueueChanges, Error> {
        let names = |queues: &[QueueStatus], is_draining: bool| -> BTreeSet<String> {
            let queues = queues.iter().filter(|q| (q.state == QueueState::Draining) == is_draining);
            queues.map(|queue| queue.view.name.to_string()).collect()
        };
        let before = names(&self.cluster.queues(), false);
        self.cluster.set_queues(tree)?;
        self.store.save_queues(self.cluster.queue_tree())?;
        let queues = self.cluster.queues();
        let (after, draining) = (names(&queues, false), names(&queues, true));
        let changes = QueueChanges {
            added: after.difference(&before).cloned().collect(),
            removed: before
                .difference(&after)
                .filter(|q| !draining.contains(*q))
                .cloned()
                .collect(),
            draining: draining.into_iter().collect(),
        };
        let QueueChanges { added, removed, draining } = &changes;
        let kinds = [("added", added), ("removed", removed), ("draining", draining)].into_iter();
        let parts = kinds
            .filter(|(_, names)| !names.is_empty())
            .map(|(kind, names)| format!("; {kind} {}", names.join(", ")));
        let action = format!("applied a queue tree{}", String::from_iter(parts));
        self.record(user, &action)?;
        self.mark("queues-applied", None, Some(user), &super::agents::clip(action))?;
        Ok(changes)
    }

    /// A configuration without queues changes nothing, since that would drop every restriction.
    pub(crate) fn apply_queues_at_start(&mut self, file: QueueFile) -> Result<(), Error> {
        if !file.is_empty() && file != self.store.start_queues()? {
            self.apply_queues(QueueTree::new(file.clone())?, CONFIGURATION)?;
        } else if file != self.queue_file() {
            tracing::info!("the queues are those applied last; `heddle queues export` prints them");
        }
        // Hosts that share a store take turns to start, and one without queues has no say in them.
        if !file.is_empty() || !self.store.is_shared() {
            self.store.set_start_queues(&file)?;
        }
        Ok(())
    }

    /// Call between batches.
    pub(crate) fn queues(&mut self) -> Vec<Queue> {
        let shares = self.with_policy(|chain, _| chain.main.shares()).unwrap_or_default();
        let resources = |amounts: Amounts| Some(resources_to_proto(&amounts.into()));
        let describe = |queue: QueueStatus| Queue {
            name: queue.view.name.to_string(),
            parent: queue.view.parent.as_deref().map(Into::into),
            state: <&str>::from(queue.state).into(),
            weight: queue.view.weight,
            guarantee: resources(queue.view.guarantee),
            maximum: resources(queue.view.maximum),
            share: shares.get(&*queue.view.name).map(resources_to_proto),
            used: resources(queue.used),
            demand: resources(queue.demand),
            running_jobs: queue.running_jobs,
            waiting_jobs: queue.waiting_jobs,
            preempt: queue.view.preempt,
        };
        self.cluster.queues().into_iter().map(describe).collect()
    }
}
