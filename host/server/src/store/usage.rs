//! What each user's ended attempts have held in each queue, by the hour.

use heddle_core::{Instant, Usage};

use super::{
    Store,
    db::{Db, Result, params},
};

/// One total for each user and queue, over the hours that begin in that period.
pub(crate) fn totals(db: &Db, since: Instant, until: Instant) -> Result<Vec<Usage>> {
    let sql = "SELECT owner, queue, sum(cpu_seconds), sum(memory_mib_seconds), sum(gpu_seconds)
        FROM usage WHERE since >= ? AND since < ? GROUP BY owner, queue";
    db.all(sql, params![since, until], |row| {
        Ok(Usage {
            user: row.at(0)?,
            queue: row.at(1)?,
            since,
            cpu_seconds: row.at(2)?,
            memory_mib_seconds: row.at(3)?,
            gpu_seconds: row.at(4)?,
        })
    })
}

impl Store {
    pub(super) fn add_usage(&self, usage: &Usage) -> Result<()> {
        let Usage { user, queue, since, cpu_seconds, memory_mib_seconds, gpu_seconds } = usage;
        let row = params![*since, *user, *queue, *cpu_seconds, *memory_mib_seconds, *gpu_seconds];
        let sql =
            "INSERT INTO usage VALUES (?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT (since, owner, queue)
            DO UPDATE SET (cpu_seconds, memory_mib_seconds, gpu_seconds)
                = (usage.cpu_seconds + ?4, usage.memory_mib_seconds + ?5, usage.gpu_seconds + ?6)";
        self.db.write(sql, row)
    }
}
