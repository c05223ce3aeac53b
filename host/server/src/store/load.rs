//! Rebuilds the core from the store.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use heddle_core::{
    AskId, Attempt, AttemptId, Cluster, JobId, JobSpec, NodeId, Owner, Run, SavedJob, SavedStage,
    Slot, Task, Usage,
};
use rustc_hash::FxHashMap;

use super::{
    Store,
    db::{Result, Row, SqlError, params},
    stages::{self, stage_columns},
    value::{Json, Proto},
};
use crate::spec;

/// Jobs are loaded this many at a time, with one query for each table.
const PAGE: u32 = 4_096;

/// Selects from a table's rows for the live jobs whose ids are between the two parameters.
macro_rules! of_live_jobs {
    ($columns:expr, $table:literal, $rest:literal) => {
        concat!(
            "SELECT ",
            $columns,
            ", ask FROM (SELECT id << 20 AS base FROM jobs WHERE ended IS NULL AND id BETWEEN ? AND ?) AS live
             CROSS JOIN ",
            $table,
            " WHERE ask >= base AND ask < base + (1 << 20) ",
            $rest
        )
    };
}

/// Selects what [`job`] reads.
macro_rules! jobs {
    ($rest:literal) => {
        concat!(
            "SELECT id, owner, groups, queue, priority, deadline, hard, labels, parents, not_before, held_by,
                submitted, verdict FROM jobs ",
            $rest
        )
    };
}

pub(crate) struct NodeRecord {
    pub(crate) spec: heddle_proto::NodeSpec,
    pub(crate) incarnation: String,
    /// An operator's.
    pub(crate) drain_note: Option<String>,
    /// Why the host has drained it for a while. This is not stored.
    pub(crate) suspicion: Option<String>,
}

impl NodeRecord {
    /// Why it takes no new work, if so.
    pub(crate) fn note(&self) -> Option<String> {
        let ailment =
            self.spec.ailment.as_ref().map(|said| format!("drained by its health check: {said}"));
        let notes = Vec::from_iter(
            self.drain_note.clone().into_iter().chain(ailment).chain(self.suspicion.clone()),
        );
        (!notes.is_empty()).then(|| notes.join("; "))
    }
}

fn task(row: &Row<'_>) -> Result<Task> {
    Ok(Task {
        index: row.get("task")?,
        attempt: row.get("number")?,
        retries_used: row.get("retries_used")?,
    })
}

/// The core refuses a node that it doesn't know.
fn node_id(cluster: &Cluster, name: &str) -> NodeId {
    cluster.node_named(name).map_or(NodeId(u32::MAX), |node| node.id())
}

/// It has no stages yet. By position, since a million may be read.
fn job(row: &Row<'_>, last_owner: &mut Arc<Owner>) -> Result<SavedJob> {
    let owner = Owner { user: row.at(1)?, groups: row.at::<Json<_>>(2)?.0 };
    if owner != **last_owner {
        *last_owner = owner.into();
    }
    let Json([after, after_any, after_failed]) = row.at(8)?;
    let spec = JobSpec {
        owner: last_owner.clone(),
        queue: row.at(3)?,
        priority: row.at(4)?,
        deadline: row.at(5)?,
        hard: row.at(6)?,
        labels: spec::labels(&row.at::<Json<BTreeMap<_, _>>>(7)?.0),
        after,
        after_any,
        after_failed,
        not_before: row.at(9)?,
        is_held: row.at::<Option<String>>(10)?.is_some(),
        stages: Vec::new(),
    };
    let (id, submitted) = (JobId(row.at(0)?), row.at(11)?);
    let verdict = row.at::<Option<Json<_>>>(12)?.map(|json| json.0);
    Ok(SavedJob { id, spec, submitted, verdict, stages: Vec::new(), running: Vec::new() })
}

fn attempt(row: &Row<'_>, cluster: &Cluster) -> Result<Attempt> {
    Ok(Attempt {
        id: AttemptId(row.get("id")?),
        ask: AskId(row.get("ask")?),
        task: task(row)?,
        node: node_id(cluster, &row.get::<String>("node")?),
        gpus: row.json("gpus")?,
        started: row.get("started")?,
        due: row.get("due")?,
        stopping: row.get("stopping")?,
        is_copy: row.get("is_copy")?,
        original_outcome: row.get("original_outcome")?,
        last_number: row.get("last_number")?,
    })
}

impl Store {
    /// Fills an empty cluster. Gives what each node's agent last said.
    pub(crate) fn load(&self, cluster: &mut Cluster) -> Result<HashMap<NodeId, NodeRecord>> {
        self.last_event.set(super::events::bounds(&self.db)?.1);
        cluster.restore_queues(self.queue_tree()?);
        let records = self.db.all("SELECT * FROM nodes ORDER BY name", &[], |row| {
            let Proto(spec) = row.get("spec")?;
            let id = cluster.describe_node(spec::node(&spec)).map_err(SqlError::content)?;
            let record = NodeRecord {
                spec,
                incarnation: row.get("incarnation")?,
                drain_note: row.get("drain_note")?,
                suspicion: None,
            };
            cluster.set_drained(id, record.note().is_some());
            Ok((id, record))
        })?;
        let (mut owner, mut after) = (Arc::default(), 0);
        loop {
            let sql = jobs!("WHERE ended IS NULL AND id > ? ORDER BY id LIMIT ?");
            let mut page = self.db.all(sql, params![after, PAGE], |row| job(row, &mut owner))?;
            let Some(last) = page.last().map(|job| job.id.0) else { break };
            self.complete(&mut page, [after + 1, last], cluster)?;
            page.into_iter()
                .try_for_each(|job| cluster.restore_job(job))
                .map_err(SqlError::content)?;
            after = last;
        }
        cluster.finish_restoring();
        let last = self.db.value("SELECT coalesce(max(id), 0) FROM jobs", &[])?;
        cluster.skip_ids(JobId(last), AttemptId(0));
        self.load_history(cluster)?;
        Ok(records.into_iter().collect())
    }

    /// It has no stages, and may have ended.
    pub(crate) fn outline_of(&self, id: JobId) -> Result<SavedJob> {
        let found = self
            .db
            .one(jobs!("WHERE id = ?"), params![id.0], |row| job(row, &mut Arc::default()))?;
        found.ok_or_else(|| SqlError::content(format!("job {id} is missing")))
    }

    pub(crate) fn live_job(&self, id: JobId, cluster: &Cluster) -> Result<SavedJob> {
        let mut job = self.outline_of(id)?;
        self.complete(std::slice::from_mut(&mut job), [id.0; 2], cluster).map(|()| job)
    }

    /// Adds the jobs' stages and running attempts.
    fn complete(
        &self,
        page: &mut [SavedJob],
        [first, last]: [u64; 2],
        cluster: &Cluster,
    ) -> Result<()> {
        let (ids, mut stages) = (params![first, last], FxHashMap::default());
        let sql = of_live_jobs!(stage_columns!(), "stages LEFT JOIN progress USING (ask)", "");
        self.db.all(sql, ids, |row| {
            let (spec, progress) = stages::stage(row)?;
            stages.insert(
                AskId(row.at(11)?),
                (spec, SavedStage { progress, ..SavedStage::default() }),
            );
            Ok(())
        })?;
        let mut add = |sql, change: &dyn Fn(&mut SavedStage, &Row<'_>) -> Result<()>| {
            self.db.all(sql, ids, |row| {
                let ask = AskId(row.get("ask")?);
                let missing = || SqlError::content(format!("job {} lacks a stage", ask.job()));
                change(&mut stages.get_mut(&ask).ok_or_else(missing)?.1, row)
            })
        };
        add(
            of_live_jobs!(
                "task, number, retries_used, not_before",
                "requeued",
                "ORDER BY ask, task"
            ),
            &|stage, row| {
                stage.requeued.push((task(row)?, row.get("not_before")?));
                Ok(())
            },
        )?;
        add(of_live_jobs!("wish", "wishes", ""), &|stage, row| {
            row.json("wish").map(|wish| stage.wish = wish)
        })?;
        add(of_live_jobs!("slots", "plans", ""), &|stage, row| {
            let slots = row.json::<Vec<(String, _, _)>>("slots")?.into_iter();
            stage.slots = slots
                .map(|(node, start, gpus)| Slot { node: node_id(cluster, &node), start, gpus })
                .collect();
            Ok(())
        })?;
        let sql = of_live_jobs!(
            "id, task, number, retries_used, node, gpus, started, due, stopping, is_copy,
            (SELECT max(number) FROM attempts WHERE ask = own.ask AND task = own.task) AS last_number,
            (SELECT outcome FROM attempts WHERE own.is_copy = 1 AND ask = own.ask AND task = own.task
                AND is_copy = 0 ORDER BY number DESC LIMIT 1) AS original_outcome",
            "attempts AS own",
            "AND own.ended IS NULL ORDER BY ask, task, number"
        );
        let mut running =
            self.db.all(sql, ids, |row| attempt(row, cluster))?.into_iter().peekable();
        for job in page {
            let own = (0..).map_while(|position| stages.remove(&AskId::new(job.id, position)));
            let specs: Vec<_>;
            (specs, job.stages) = own.unzip();
            job.spec.stages = spec::stages(&specs).map_err(SqlError::content)?;
            job.running
                .extend(std::iter::from_fn(|| running.next_if(|next| next.ask.job() == job.id)));
        }
        Ok(())
    }

    fn load_history(&self, cluster: &mut Cluster) -> Result<()> {
        let horizon = cluster.now().saturating_sub(Usage::KEPT_FOR + Usage::PERIOD);
        self.db.all(
            "SELECT * FROM usage WHERE since > ? ORDER BY since",
            params![horizon],
            |row| {
                cluster.restore_usage(Usage {
                    user: row.get("owner")?,
                    queue: row.get("queue")?,
                    since: row.get("since")?,
                    cpu_seconds: row.get("cpu_seconds")?,
                    memory_mib_seconds: row.get("memory_mib_seconds")?,
                    gpu_seconds: row.get("gpu_seconds")?,
                });
                Ok(())
            },
        )?;
        self.db.all("SELECT * FROM runs ORDER BY number", &[], |row| {
            cluster.restore_run(Run {
                user: row.get("owner")?,
                number: row.get("number")?,
                tasks: row.get("tasks")?,
                cpu_millis: row.get("cpu_millis")?,
                gpu_millis: row.get("gpu_millis")?,
                time_limit: row.get("time_limit")?,
                took: row.get("took")?,
                ended: row.get("ended")?,
            });
            Ok(())
        })?;
        Ok(())
    }
}
