//! `capacity-scheduler.xml`.

use std::collections::{BTreeMap, BTreeSet};

use heddle_core::{QueueOrder, QueueTable, limits, units::field::Scalar};
use roxmltree::Node;

use crate::{
    Import, ImportError, access::Grants, amounts, invalid, mappings, parse, properties::Properties,
    reason_for, short,
};

struct Reader {
    properties: Properties,
    import: Import,
    /// What applies to each queue that does not say otherwise.
    user_limit_factor: f64,
    queue_parallel_apps: Option<u32>,
}

pub(crate) fn read(top: Node<'_, '_>) -> Result<Import, ImportError> {
    let mut import = Import { policy: "capacity", ..Import::default() };
    let mut properties = Properties::read(top, &mut import);
    let user_limit_factor = properties.get("user-limit-factor")?.unwrap_or(1.0);
    let queue_parallel_apps = properties.get("max-parallel-apps")?;
    let mut reader = Reader { properties, import, user_limit_factor, queue_parallel_apps };
    reader.queue("root", &Grants::default(), &BTreeMap::new())?;
    if reader.import.file.queue.len() == 1 {
        return Err(invalid("root.queues", "it is missing; is this a capacity-scheduler.xml?"));
    }
    let most = reader.applications("maximum-applications")?;
    let Reader { mut properties, mut import, .. } = reader;
    let root = &mut import.file.queue[0];
    root.max_waiting_jobs = root.max_waiting_jobs.or(most);
    root.master_percent = root.master_percent.or(master_percent(&mut properties, MASTER_SHARE)?);
    root.user_max_running_jobs = properties.get("user.max-parallel-apps")?;
    root.min_user_percent = root.min_user_percent.or(properties.get("minimum-user-limit-percent")?);
    if import.file.queue.iter().any(|queue| queue.user_maximum.is_some()) {
        let reason = "it is now user-maximum, and a task larger than that never starts; YARN let each user's first one through";
        import.note("user-limit-factor", reason);
    }
    mappings::read(&mut properties, &mut import)?;
    let declared: BTreeSet<_> = import.file.queue.iter().map(|queue| queue.name.clone()).collect();
    for (name, value) in properties.unread() {
        let queue = name.rsplit_once('.').map(|(queue, _)| short(queue));
        let is_stray = name.starts_with("root.") && queue.is_some_and(|q| !declared.contains(q));
        let reason = match reason_for(&name) {
            _ if is_stray && is_plain_key(&name) => "its queue is in no `queues` list",
            _ if name.ends_with("user-limit-percent") || name.ends_with("user-limit-factor") => {
                "YARN ignores it on a queue that has others below it"
            }
            reason => reason,
        };
        import.note(format!("{name} = {}", value.trim()), reason);
    }
    Ok(import)
}

const MASTER_SHARE: &str = "maximum-am-resource-percent";

/// Despite its name, YARN's setting is a fraction. More than the whole is no cap.
fn master_percent(properties: &mut Properties, key: &str) -> Result<Option<f64>, ImportError> {
    Ok(properties.get::<f64>(key)?.map(|share| ((share * 1e6).round() / 1e4).min(100.0)))
}

/// Whether the name ends in a key of one part, so that all before that must be a queue.
fn is_plain_key(name: &str) -> bool {
    let nested = ["policy.", "labels.", "template.", "creation", "settings."];
    !nested.iter().any(|part| name.contains(part))
}

impl Reader {
    fn queue(
        &mut self,
        path: &str,
        above: &Grants,
        user_weights: &BTreeMap<String, f64>,
    ) -> Result<(), ImportError> {
        if path.matches('.').count() > limits::QUEUE_DEPTH {
            return Err(invalid(path, "the tree is too deep"));
        }
        let key = |key: &str| format!("{path}.{key}");
        let children = self.properties.text(&key("queues")).unwrap_or_default();
        let children = Vec::from_iter(children.split(',').map(str::trim).filter(|c| !c.is_empty()));
        let mut table = QueueTable { name: short(path).into(), ..QueueTable::default() };
        self.shares(path, &mut table)?;
        self.limits(path, &mut table, children.is_empty())?;
        let list = self.properties.exact(&key("acl_submit_applications"));
        let grants = above.extended(list.as_deref(), &mut table, &mut self.import);
        let state = self.properties.text(&key("state"));
        table.closed = state.is_some_and(|s| !s.eq_ignore_ascii_case("running")).then_some(true);
        table.preemptible = self.properties.get(&key("disable_preemption"))?.map(|off: bool| !off);
        let order = self.properties.text(&key("ordering-policy"));
        match order.as_deref().map(str::to_ascii_lowercase).as_deref() {
            None | Some("utilization") => {}
            Some("fifo") if children.is_empty() => table.order = Some(QueueOrder::Fifo),
            Some("fair") if children.is_empty() => table.order = Some(QueueOrder::Fair),
            Some(other) => {
                let reason = "queues go by use over guarantee, and jobs in fifo or fair order";
                self.import.note(format!("{} = {other}", key("ordering-policy")), reason);
            }
        }
        let mut weights = user_weights.clone();
        for (name, value) in self.properties.under(&key("user-settings.")) {
            let setting = key(&format!("user-settings.{name}"));
            match name.strip_suffix(".weight") {
                Some(user) => _ = weights.insert(user.into(), parse(&setting, &value)?),
                None => self.import.note(&setting, reason_for(&name)),
            }
        }
        table.user_weights = Some(weights.clone()).filter(|weights| weights != user_weights);
        self.import.file.queue.push(table);
        children.into_iter().try_for_each(|child| self.queue(&key(child), &grants, &weights))
    }

    fn shares(&mut self, path: &str, table: &mut QueueTable) -> Result<(), ImportError> {
        let (guarantee, maximum) = (format!("{path}.capacity"), format!("{path}.maximum-capacity"));
        match self.properties.text(&guarantee) {
            // The root is the whole cluster, whatever it says.
            _ if path == "root" => {}
            // YARN gives such a queue nothing.
            None => table.guarantee = amounts::all("0%".into()),
            Some(value) if value.starts_with('[') => {
                table.guarantee = Some(amounts::read(&guarantee, &value, &mut self.import)?);
            }
            Some(value) => match value.strip_suffix(['w', 'W']) {
                Some(weight) => table.weight = Some(parse(&guarantee, weight)?),
                None => {
                    table.guarantee = amounts::all(format!("{}%", percent(&guarantee, &value)?))
                }
            },
        }
        table.maximum = match self.properties.text(&maximum) {
            None => None,
            Some(value) if value.starts_with('[') => {
                Some(amounts::read(&maximum, &value, &mut self.import)?)
            }
            Some(value) => match percent(&maximum, &value)? {
                -1.0 | 100.0 => None,
                most => amounts::all(format!("{most}%")),
            },
        };
        Ok(())
    }

    fn limits(
        &mut self,
        path: &str,
        table: &mut QueueTable,
        is_leaf: bool,
    ) -> Result<(), ImportError> {
        let key = |key: &str| format!("{path}.{key}");
        table.max_waiting_jobs = self.applications(&key("maximum-applications"))?;
        table.master_percent = master_percent(&mut self.properties, &key(MASTER_SHARE))?;
        let running = self.properties.get(&key("max-parallel-apps"))?;
        table.max_running_jobs = running.or(self.queue_parallel_apps);
        let mut seconds = |name: &str| {
            let seconds = self.properties.get::<i64>(&key(name))?.filter(|seconds| *seconds > 0);
            if seconds.is_some() {
                self.import.note(key(name), "it now limits each task, and not the whole job");
            }
            Ok::<_, ImportError>(seconds.map(|seconds| Scalar::Text(format!("{seconds}s"))))
        };
        table.max_time_limit = seconds("maximum-application-lifetime")?;
        table.default_time_limit = seconds("default-application-lifetime")?;
        let priorities = self.properties.text(&key("acl_application_max_priority"));
        if priorities.is_some_and(|list| list != "*") {
            let reason = "one highest priority holds for everyone, so it is set to 0";
            self.import.note(key("acl_application_max_priority"), reason);
            table.max_priority = Some(0);
        }
        if is_leaf && path != "root" {
            table.min_user_percent = self.properties.get(&key("minimum-user-limit-percent"))?;
            let factor = self.properties.get(&key("user-limit-factor"))?;
            let factor = factor.unwrap_or(self.user_limit_factor);
            if table.guarantee == amounts::all("0%".into()) && factor >= 0.0 {
                let reason = "a multiple of no guarantee would let nothing run, so it has no limit";
                self.import.note(key("user-limit-factor"), reason);
            } else if factor >= 0.0 {
                table.user_maximum = amounts::all(format!("{factor}x"));
            }
        }
        Ok(())
    }

    fn applications(&mut self, name: &str) -> Result<Option<u32>, ImportError> {
        let most = self.properties.get::<i64>(name)?.and_then(|most| most.try_into().ok());
        if most.is_some() {
            self.import.note(name, "it is now max-waiting-jobs, so running jobs do not count");
        }
        Ok(most)
    }
}

fn percent(setting: &str, value: &str) -> Result<f64, ImportError> {
    parse(setting, value.strip_suffix('%').unwrap_or(value))
}
