//! Stores the chosen policies, their files and their faults.

use heddle_core::Instant;
use heddle_proto::PolicyFault;
use heddle_sandbox::{Fault, Lineage};

use super::{
    Store,
    db::{Db, Result, params},
    value::Json,
};

const FAULTS_KEPT: u32 = 50;

pub(crate) fn lineage(db: &Db) -> Result<Lineage> {
    Ok(db.value::<Json<_>>("SELECT lineage FROM host", &[])?.0)
}

pub(crate) fn component(db: &Db, sha256: &str) -> Result<Option<Vec<u8>>> {
    db.one("SELECT data FROM components WHERE sha256 = ?", params![sha256], |row| row.at(0))
}

/// Newest first.
pub(crate) fn faults(db: &Db) -> Result<Vec<PolicyFault>> {
    db.all("SELECT * FROM faults ORDER BY id DESC", &[], |row| {
        let Fault { kind, message, backtrace, output } = row.json("fault")?;
        Ok(PolicyFault {
            at: row.get("at")?,
            policy: row.get("policy")?,
            kind: <&str>::from(kind).into(),
            message,
            backtrace,
            output,
            fell_back_to: row.get("fell_back_to")?,
        })
    })
}

impl Store {
    /// Also drops the files that the lineage no longer needs.
    pub(crate) fn save_lineage(&self, lineage: &Lineage) -> Result<()> {
        self.db.write("UPDATE host SET lineage = ?", params![Json(lineage)])?;
        let is_needed =
            |sha256: &String| lineage.parts().any(|part| part.sha256.as_ref() == Some(sha256));
        let stored = self.db.all("SELECT sha256 FROM components", &[], |row| row.at(0))?;
        let mut spare = stored.into_iter().filter(|sha256| !is_needed(sha256));
        spare.try_for_each(|sha256| {
            self.db.write("DELETE FROM components WHERE sha256 = ?", params![sha256])
        })
    }

    pub(crate) fn save_component(&self, sha256: &str, data: &[u8]) -> Result<()> {
        self.db.write(
            "INSERT INTO components VALUES (?, ?) ON CONFLICT DO NOTHING",
            params![sha256, data],
        )
    }

    pub(crate) fn start_policy(&self) -> Result<Option<String>> {
        self.db.value("SELECT start_policy FROM host", &[])
    }

    pub(crate) fn set_start_policy(&self, policy: Option<&str>) -> Result<()> {
        self.db.write("UPDATE host SET start_policy = ?", params![policy])
    }

    pub(crate) fn save_fault(
        &self,
        at: Instant,
        policy: &str,
        fault: &Fault,
        next: &str,
    ) -> Result<()> {
        let sql =
            "INSERT INTO faults VALUES ((SELECT coalesce(max(id), 0) + 1 FROM faults), ?, ?, ?, ?)";
        self.db.write(sql, params![at, policy, Json(fault), next])?;
        self.db.write(
            "DELETE FROM faults WHERE id <= (SELECT max(id) FROM faults) - ?",
            params![FAULTS_KEPT],
        )
    }
}
