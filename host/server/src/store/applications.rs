//! Stores what masters have asked for, been granted and been told. It goes when their jobs end.

use heddle_core::{AskId, AttemptId, JobId, Role, StageSpec, Wish};
use heddle_proto::{self as proto, AllocateResponse, Allocation, ContainerCommand};
use prost::Message;

use super::{
    Store,
    db::{Result, params},
    stages::asks_of,
    value::{Json, Proto},
};
use crate::spec;

/// One attempt of a master, or the last. Its fields' numbers and meanings must never change.
#[derive(Clone, Message)]
pub(crate) struct MasterRecord {
    #[prost(uint64, tag = 1)]
    pub(crate) attempt: u64,
    /// Empty once the attempt has ended.
    #[prost(bytes, tag = 2)]
    pub(crate) secret_sha256: Vec<u8>,
    #[prost(bytes, tag = 3)]
    pub(crate) client_key: Vec<u8>,
    /// It is there once the master has registered.
    #[prost(message, tag = 4)]
    pub(crate) status: Option<proto::MasterStatus>,
    /// The last answer. The next request must have its response id.
    #[prost(message, tag = 5)]
    pub(crate) answer: Option<AllocateResponse>,
    /// That request has been applied, and waits for news.
    #[prost(bool, tag = 6)]
    pub(crate) is_applied: bool,
    #[prost(string, repeated, tag = 7)]
    pub(crate) blacklist: Vec<String>,
    #[prost(bool, tag = 8)]
    pub(crate) has_succeeded: bool,
}

/// A container, until its master has been told of its end.
pub(crate) struct ContainerRecord {
    pub(crate) allocation: Allocation,
    /// The part of the request that it met.
    pub(crate) met: Wish,
    /// The present attempt of the master has heard of it.
    pub(crate) is_known: bool,
    pub(crate) is_started: bool,
}

impl Store {
    pub(super) fn save_request(
        &self,
        ask: AskId,
        spec: &StageSpec,
        job_tasks: u64,
        wish: Option<&Wish>,
    ) -> Result<()> {
        let Role::Containers { priority } = spec.role else { return Ok(()) };
        let mut stage = proto::Stage {
            name: spec.name.to_string(),
            tasks: Some(spec.tasks),
            container_priority: Some(priority),
            requeue_on: Some(proto::RequeueOn {
                preempt: spec.requeue_on.preempt,
                ..Default::default()
            }),
            without_gpus: spec.without_gpus,
            ..Default::default()
        };
        spec::copy_admitted(spec, &mut stage);
        let sql = "INSERT INTO stages VALUES (?1, ?2) ON CONFLICT (ask) DO UPDATE SET spec = ?2";
        self.db.write(sql, params![ask.0, stage.encode_to_vec()])?;
        self.db.write("UPDATE jobs SET tasks = ? WHERE id = ?", params![job_tasks, ask.job().0])?;
        let sql = "INSERT INTO wishes VALUES (?1, ?2) ON CONFLICT (ask) DO UPDATE SET wish = ?2";
        self.db.write(sql, params![ask.0, Json(wish)])
    }

    pub(crate) fn save_master(&self, job: JobId, record: &MasterRecord) -> Result<()> {
        let sql = "INSERT INTO masters VALUES (?1, ?2) ON CONFLICT (job) DO UPDATE SET spec = ?2";
        self.db.write(sql, params![job.0, record.encode_to_vec()])
    }

    pub(crate) fn save_container(&self, job: JobId, record: &ContainerRecord) -> Result<()> {
        let ContainerRecord { allocation, met, is_known, .. } = record;
        self.db.write(
            "INSERT INTO containers (id, job, spec, met, is_known) VALUES (?1, ?2, ?3, ?4, ?5)
             ON CONFLICT (id) DO UPDATE SET spec = ?3, is_known = ?5",
            params![allocation.id, job.0, allocation.encode_to_vec(), Json(met), *is_known],
        )
    }

    pub(crate) fn save_command(&self, command: &ContainerCommand) -> Result<()> {
        let row = params![command.encode_to_vec(), command.container];
        self.db.write("UPDATE containers SET command = ? WHERE id = ?", row)
    }

    /// `None` unless the container has been started.
    pub(crate) fn command_of(&self, container: AttemptId) -> Result<Option<ContainerCommand>> {
        let sql = "SELECT command FROM containers WHERE id = ? AND command IS NOT NULL";
        self.db.one(sql, params![container.0], |row| Ok(row.at::<Proto<_>>(0)?.0))
    }

    pub(crate) fn delete_container(&self, id: u64) -> Result<()> {
        self.db.write("DELETE FROM containers WHERE id = ?", params![id])
    }

    pub(crate) fn delete_application(&self, job: JobId) -> Result<()> {
        let [first, end] = asks_of(job);
        self.db.write("DELETE FROM wishes WHERE ask >= ? AND ask < ?", params![first, end])?;
        self.db.write("DELETE FROM containers WHERE job = ?", params![job.0])?;
        self.db.write("DELETE FROM masters WHERE job = ?", params![job.0])
    }

    pub(crate) fn masters(&self) -> Result<Vec<(JobId, MasterRecord)>> {
        let sql = "SELECT job, spec FROM masters";
        self.db.all(sql, &[], |row| Ok((JobId(row.at(0)?), row.at::<Proto<_>>(1)?.0)))
    }

    pub(crate) fn containers(&self) -> Result<Vec<(JobId, ContainerRecord)>> {
        let sql =
            "SELECT job, spec, met, is_known, command IS NOT NULL FROM containers ORDER BY id";
        self.db.all(sql, &[], |row| {
            let (Proto(allocation), Json(met)) = (row.at(1)?, row.at(2)?);
            let (is_known, is_started) = (row.at(3)?, row.at(4)?);
            Ok((JobId(row.at(0)?), ContainerRecord { allocation, met, is_known, is_started }))
        })
    }
}
