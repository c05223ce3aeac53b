//! `fair-scheduler.xml`.

use heddle_core::{
    AmountText, QueueError, QueueOrder, QueueTable, QueueTree, limits, units::field::Scalar,
};
use roxmltree::Node;

use crate::{
    Import, ImportError, access::Grants, amounts, elements, invalid, parse, placement, reason_for,
    short, text,
};

/// What applies to each queue below the root that does not say otherwise.
#[derive(Default)]
struct Defaults {
    running_jobs: Option<u32>,
    maximum: Option<AmountText>,
    order: Option<QueueOrder>,
}

/// What a queue's table depends on in those above it.
#[derive(Default)]
struct Above {
    grants: Grants,
    order: Option<QueueOrder>,
    has_maximum: bool,
}

fn is_queue(element: &Node<'_, '_>) -> bool {
    matches!(element.tag_name().name(), "queue" | "pool")
}

fn name<'a>(queue: Node<'a, '_>) -> &'a str {
    queue.attribute("name").unwrap_or_default().trim()
}

fn order(setting: &str, value: &str, import: &mut Import) -> Option<QueueOrder> {
    match value.trim().to_ascii_lowercase().as_str() {
        "fifo" => Some(QueueOrder::Fifo),
        "fair" => Some(QueueOrder::Fair),
        "drf" => Some(QueueOrder::Drf),
        other => {
            import.note(format!("{setting} = {other}"), "the orders are fifo, fair and drf");
            None
        }
    }
}

pub(crate) fn read(top: Node<'_, '_>) -> Result<Import, ImportError> {
    let mut import = Import { policy: "fair", ..Import::default() };
    let (mut defaults, mut user_jobs, mut rules) = (Defaults::default(), None, None);
    for element in elements(top).filter(|element| !is_queue(element)) {
        let (key, value) = (element.tag_name().name(), text(element));
        match key {
            "queueMaxAppsDefault" | "poolMaxAppsDefault" => {
                defaults.running_jobs = Some(parse(key, &value)?);
            }
            "queueMaxResourcesDefault" => {
                defaults.maximum = Some(maximum(key, &value, &mut import)?);
            }
            "defaultQueueSchedulingPolicy" | "defaultQueueSchedulingMode" => {
                defaults.order = order(key, &value, &mut import);
            }
            "userMaxAppsDefault" => user_jobs = Some(parse(key, &value)?),
            "queuePlacementPolicy" => rules = Some(element),
            "user" => {
                let reason = "limits hold for every user alike: see user-max-running-jobs";
                import.note(format!("user {}", name(element)), reason);
            }
            _ => import.note(format!("{key} = {}", value.trim()), reason_for(key)),
        }
    }
    let queues: Vec<_> = elements(top).filter(is_queue).collect();
    let (root, children) = match queues[..] {
        [root] if name(root).eq_ignore_ascii_case("root") => (Some(root), Vec::new()),
        _ => (None, queues),
    };
    let mut reader = Reader { import, defaults };
    reader.queue("root", root, children, &Above::default())?;
    let mut import = reader.import;
    import.file.queue[0].user_max_running_jobs = user_jobs;
    drop_impossible_minima(&mut import);
    placement::read(rules, &mut import);
    Ok(import)
}

/// The fair scheduler accepts minima that can never all be met.
fn drop_impossible_minima(import: &mut Import) {
    while let Err(error) = QueueTree::new(import.file.clone()) {
        let (QueueError::Overbooked(name, _) | QueueError::Crossed(name, _)) = &error else {
            return;
        };
        let queues = &mut import.file.queue;
        let has_own = queues.iter().any(|queue| queue.name == *name && queue.guarantee.is_some());
        let is_cause = |queue: &&mut QueueTable| match has_own {
            true => queue.name == *name,
            false => queue.name.rsplit_once('.').map_or("root", |(parent, _)| parent) == name,
        };
        let dropped = queues.iter_mut().filter(is_cause);
        let dropped: Vec<_> =
            dropped.filter_map(|q| q.guarantee.take().map(|_| q.name.clone())).collect();
        if dropped.is_empty() {
            return;
        }
        for queue in dropped {
            import.note(format!("root.{queue}.minResources"), format!("it cannot be met: {error}"));
        }
    }
}

/// Where only memory is shared, files give 0 vcores and mean no limit on them.
fn maximum(setting: &str, value: &str, import: &mut Import) -> Result<AmountText, ImportError> {
    let mut maximum = amounts::read(setting, value, import)?;
    if let AmountText::Each(table) = &mut maximum
        && table.get("cpus") == Some(&Scalar::Whole(0))
        && table.get("memory").is_some_and(|memory| *memory != Scalar::Text("0M".into()))
    {
        table.remove("cpus");
        import.note(setting, "0 vcores would let nothing run, so CPUs have no maximum");
    }
    Ok(maximum)
}

struct Reader {
    import: Import,
    defaults: Defaults,
}

impl Reader {
    fn queue<'a, 'x>(
        &mut self,
        path: &str,
        element: Option<Node<'a, 'x>>,
        mut children: Vec<Node<'a, 'x>>,
        above: &Above,
    ) -> Result<(), ImportError> {
        if path.matches('.').count() > limits::QUEUE_DEPTH {
            return Err(invalid(path, "the tree is too deep"));
        }
        let (is_root, mut list) = (path == "root", None);
        let mut table = QueueTable { name: short(path).into(), ..QueueTable::default() };
        for part in element.into_iter().flat_map(elements) {
            match part.tag_name().name() {
                "queue" | "pool" => children.push(part),
                "aclSubmitApps" => list = Some(text(part)),
                key => self.setting(&format!("{path}.{key}"), key, &text(part), &mut table)?,
            }
        }
        if !is_root {
            table.max_running_jobs = table.max_running_jobs.or(self.defaults.running_jobs);
            table.maximum = table.maximum.or(self.defaults.maximum.clone());
        }
        // In YARN a queue does not take its parent's order.
        let order = table.order.or(self.defaults.order).unwrap_or(QueueOrder::Fair);
        table.order = Some(order).filter(|order| Some(*order) != above.order);
        let is_nested = path.matches('.').count() > 1;
        let shifts =
            [(&table.guarantee, is_nested, "min"), (&table.maximum, above.has_maximum, "max")];
        for (amounts, has_shifted, key) in shifts {
            if has_shifted && amounts.as_ref().is_some_and(amounts::is_relative) {
                let reason = "a percentage is now of the parent's, and not of the cluster";
                self.import.note(format!("{path}.{key}Resources"), reason);
            }
        }
        let is_parent = element.and_then(|element| element.attribute("type")) == Some("parent");
        if is_parent && children.is_empty() {
            let reason = "queues are not made on demand; it is closed until it is opened or filled";
            self.import.note(format!("{path} type=\"parent\""), reason);
            table.closed = Some(true);
        }
        let below = Above {
            grants: above.grants.extended(list.as_deref(), &mut table, &mut self.import),
            order: Some(order),
            has_maximum: above.has_maximum || table.maximum.is_some(),
        };
        self.import.file.queue.push(table);
        children.into_iter().try_for_each(|child| {
            if name(child).is_empty() || name(child).contains('.') || name(child) == "root" {
                return Err(invalid(
                    path,
                    format!("no queue in it can be named {:?}", name(child)),
                ));
            }
            self.queue(&format!("{path}.{}", name(child)), Some(child), Vec::new(), &below)
        })
    }

    fn setting(
        &mut self,
        setting: &str,
        key: &str,
        value: &str,
        table: &mut QueueTable,
    ) -> Result<(), ImportError> {
        let import = &mut self.import;
        match key {
            // The root is the whole cluster, whatever it says.
            "weight" | "minResources" if table.name == "root" => {}
            "weight" => table.weight = Some(parse(setting, value)?),
            "minResources" => table.guarantee = Some(amounts::read(setting, value, import)?),
            "maxResources" => table.maximum = Some(maximum(setting, value, import)?),
            // YARN takes -1 for no cap.
            "maxAMShare" => {
                table.master_percent = Some(parse::<f64>(setting, value)?.abs() * 100.0)
            }
            "maxRunningApps" => table.max_running_jobs = Some(parse(setting, value)?),
            "schedulingPolicy" | "schedulingMode" => table.order = order(setting, value, import),
            "allowPreemptionFrom" => {
                table.preemptible = Some(parse(setting, value)?).filter(|allowed: &bool| !allowed);
            }
            _ => {
                let is_misplaced = key.ends_with("Default") || key.starts_with("default");
                let reason = match is_misplaced {
                    true => "it belongs at the top level, and YARN ignores it here too",
                    false => reason_for(key),
                };
                import.note(format!("{setting} = {}", value.trim()), reason);
            }
        }
        Ok(())
    }
}
