//! Which tasks wait for containers, and the asks that say so.

use std::collections::{BTreeSet, HashMap, VecDeque};

use heddle_proto::{Ask, Resources};

use super::TaskId;

/// What a task needs of its container.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Need {
    /// Lower is more urgent.
    pub priority: i32,
    /// In thousandths. With 0 for these two, the queue's defaults apply.
    pub cpu_millis: u64,
    pub memory_mib: u64,
    pub gpu_millis: u64,
    /// Names of nodes, and of racks after a slash, to try first.
    pub places: Vec<String>,
    /// No other place will do.
    pub only_there: bool,
}

/// Tasks with equal needs share a request, whose id is its position.
#[derive(Default)]
pub(super) struct Backlog {
    ids: HashMap<Need, usize>,
    requests: Vec<(Need, VecDeque<TaskId>)>,
    /// Those whose counts at the host are out of date.
    changed: BTreeSet<usize>,
}

impl Backlog {
    pub(super) fn push(&mut self, task: TaskId, need: &Need) {
        let id = *self.ids.entry(need.clone()).or_insert(self.requests.len());
        if id == self.requests.len() {
            self.requests.push((need.clone(), VecDeque::new()));
        }
        self.requests[id].1.push_back(task);
        self.changed.insert(id);
    }

    /// Returns whether it was waiting.
    pub(super) fn remove(&mut self, task: TaskId, need: &Need) -> bool {
        let Some(&id) = self.ids.get(need) else { return false };
        let waiting = &mut self.requests[id].1;
        let removed =
            waiting.iter().position(|other| *other == task).and_then(|at| waiting.remove(at));
        self.changed.extend(removed.map(|_| id));
        removed.is_some()
    }

    /// The task that a grant is for. With none, an ask crossed a grant and this one is spare.
    pub(super) fn take(&mut self, request: u64) -> Option<TaskId> {
        self.requests.get_mut(request as usize)?.1.pop_front()
    }

    pub(super) fn resend_all(&mut self) {
        self.changed.extend(0..self.requests.len());
    }

    pub(super) fn take_asks(&mut self) -> Vec<Ask> {
        let mut asks = Vec::new();
        for id in std::mem::take(&mut self.changed) {
            let (need, waiting) = &self.requests[id];
            let Need { priority, cpu_millis, memory_mib, gpu_millis, .. } = *need;
            let ask = Ask {
                priority,
                request_id: id as u64,
                count: waiting.len() as u32,
                ..Ask::default()
            };
            asks.extend(
                need.places.iter().map(|place| Ask { place: place.clone(), ..ask.clone() }),
            );
            let resources =
                Some(Resources { cpu_millis, memory_mib, gpu_millis, ..Resources::default() });
            asks.push(Ask { resources, relax_locality: Some(!need.only_there), ..ask });
        }
        asks
    }
}
