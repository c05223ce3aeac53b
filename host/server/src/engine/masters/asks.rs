//! Turns a master's asks into the core's changes, and checks them.

use std::collections::{BTreeMap, BTreeSet};

use heddle_core::{AskId, JobId, Level, RequestChange, RequestKey, SpecError, limits};
use heddle_proto::{self as proto, Ask};

use crate::{Error, engine::Engine, spec, store::read};

const ASKS_IN_CALL: usize = 100_000;

fn check_place(place: &str) -> Result<(), Error> {
    let wrong = || format!("{place:?} is neither a node's name, nor a slash and a rack's");
    proto::is_place(place).then_some(()).ok_or_else(|| Error::Invalid(wrong()))
}

/// The list after the changes, or `None` if they leave it as it is.
pub(super) fn new_blacklist(
    old: &[String],
    add: Vec<String>,
    remove: &[String],
) -> Result<Option<Vec<String>>, Error> {
    if add.is_empty() && remove.is_empty() {
        return Ok(None);
    }
    add.iter().try_for_each(|place| check_place(place))?;
    let mut places: BTreeSet<_> = old.iter().cloned().chain(add).collect();
    remove.iter().for_each(|place| _ = places.remove(place));
    SpecError::count("places on the blacklist", places.len(), 0, limits::PLACES)?;
    Ok(Some(Vec::from_iter(places)).filter(|new| new != old))
}

impl Engine {
    pub(super) fn read_asks(
        &self,
        job: JobId,
        asks: Vec<Ask>,
    ) -> Result<BTreeMap<RequestKey, RequestChange>, Error> {
        SpecError::count("asks in one call", asks.len(), 0, ASKS_IN_CALL)?;
        let mut changes = BTreeMap::<_, RequestChange>::new();
        if asks.is_empty() {
            return Ok(changes);
        }
        let master = read::stage(self.store.db(), AskId::new(job, 0))?.stage;
        // Only the image matters here, for the nodes that it needs.
        let container = master.command.and_then(|command| command.container);
        for ask in asks {
            let level = Level { count: ask.count, relax: ask.relax_locality.unwrap_or(true) };
            let change = changes.entry((ask.priority, ask.request_id)).or_default();
            if !matches!(&*ask.place, "" | "*") {
                check_place(&ask.place)?;
                change.places.insert(ask.place.into(), level);
                continue;
            }
            let preempt =
                ask.preemptible.or(master.requeue_on.map(|on| on.preempt)).unwrap_or(false);
            let mut spec = spec::stage(&proto::Stage {
                command: Some(proto::Command {
                    container: container.clone(),
                    ..Default::default()
                }),
                container_priority: Some(ask.priority),
                resources: ask.resources,
                constraints: ask.constraints,
                time_limit_ms: ask.time_limit_ms,
                requeue_on: Some(proto::RequeueOn { preempt, ..Default::default() }),
                ..Default::default()
            });
            self.cluster.admit_container(job, &mut spec)?;
            change.total = Some((level, spec));
        }
        Ok(changes)
    }
}
