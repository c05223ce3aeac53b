//! The record of what has happened, in order.

use heddle_core::{Instant, JobId, Millis, units::DAY};
use heddle_proto::{Event, PolicyChange};

use super::{
    Store,
    db::{Db, Result, Row, params},
};

pub(crate) const KEPT_FOR: Millis = 7 * DAY;
const DELETED_AT_ONCE: u64 = 5_000;

/// What an event is about.
pub(crate) enum Subject<'a> {
    Job(JobId),
    Node(&'a str),
    /// A policy or the queues, and who changed that.
    Setting {
        name: Option<&'a str>,
        by: Option<&'a str>,
    },
}

macro_rules! events {
    ($table:literal, $rest:literal) => {
        concat!(
            "SELECT e.id, at, kind, job, coalesce(e.name, jobs.name), coalesce(actor, owner), queue, detail
             FROM ",
            $table,
            " AS e LEFT JOIN jobs ON jobs.id = job ",
            $rest
        )
    };
}

fn event(row: &Row<'_>) -> Result<Event> {
    Ok(Event {
        id: row.at(0)?,
        at: row.at(1)?,
        kind: row.at(2)?,
        job: row.at(3)?,
        name: row.at(4)?,
        user: row.at(5)?,
        queue: row.at(6)?,
        detail: row.at(7)?,
    })
}

pub(crate) fn after(db: &Db, id: u64, limit: u32) -> Result<Vec<Event>> {
    db.all(events!("events", "WHERE e.id > ? ORDER BY e.id LIMIT ?"), params![id, limit], event)
}

/// The id before the oldest that is kept, and the newest. All between them are there.
pub(crate) fn bounds(db: &Db) -> Result<(u64, u64)> {
    let before = db.value("SELECT coalesce(min(id) - 1, 0) FROM events", &[])?;
    Ok((before, db.value("SELECT coalesce(max(id), 0) FROM events", &[])?))
}

/// The id of the last event before that time. Ids rise with time, so this needs no index.
pub(crate) fn last_before(db: &Db, time: Instant) -> Result<u64> {
    let (mut low, mut high) = bounds(db)?;
    while low < high {
        let middle = high - (high - low) / 2;
        match db.value::<Instant>("SELECT at FROM events WHERE id = ?", params![middle])? < time {
            true => low = middle,
            false => high = middle - 1,
        }
    }
    Ok(low)
}

/// Oldest first.
pub(crate) fn marks(db: &Db, since: Instant, limit: u32) -> Result<Vec<Event>> {
    let newest = db.all(events!("marks", "ORDER BY e.id DESC LIMIT ?"), params![limit], event)?;
    Ok(newest.into_iter().rev().filter(|mark| mark.at >= since).collect())
}

/// Newest first.
pub(crate) fn policy_changes(db: &Db, limit: u32) -> Result<Vec<PolicyChange>> {
    let sql = "SELECT * FROM marks WHERE name IS NOT NULL ORDER BY id DESC LIMIT ?";
    db.all(sql, params![limit], |row| {
        Ok(PolicyChange {
            at: row.get("at")?,
            kind: row.get("kind")?,
            policy: row.get("name")?,
            user: row.get("actor")?,
            detail: row.get("detail")?,
        })
    })
}

impl Store {
    pub(crate) fn last_event(&self) -> u64 {
        self.last_event.get()
    }

    pub(crate) fn save_event(
        &self,
        at: Instant,
        kind: &str,
        subject: Subject<'_>,
        detail: Option<&str>,
    ) -> Result<()> {
        self.last_event.update(|id| id + 1);
        let id = self.last_event();
        let (job, name, by) = match subject {
            Subject::Job(job) => (Some(job.0), None, None),
            Subject::Node(name) => (None, Some(name), None),
            Subject::Setting { name, by } => (None, name, by),
        };
        let row = params![id, at, kind, job, name, by, detail];
        if let Subject::Setting { .. } = subject {
            self.db.write("INSERT INTO marks VALUES (?, ?, ?, ?, ?, ?, ?)", row)?;
        }
        self.db.write("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?)", row)
    }

    /// Returns whether more are left. The newest stays, since the next id follows from it.
    pub(crate) fn delete_some_events(&self, through: u64) -> Result<bool> {
        let (before, newest) = bounds(&self.db)?;
        let through = through.min(newest.saturating_sub(1));
        let part = through.min(before + DELETED_AT_ONCE);
        if part > before {
            self.db.write("DELETE FROM events WHERE id <= ?", params![part])?;
        }
        Ok(part < through)
    }
}
