//! The store, in SQLite or PostgreSQL. The engine writes through [`Store`]; anyone may read through
//! [`Readers`].

pub(crate) mod access;
pub(crate) mod applications;
mod changes;
mod db;
pub(crate) mod events;
pub(crate) mod files;
mod gangs;
pub(crate) mod lease;
pub(crate) mod listing;
mod load;
mod open;
pub(crate) mod policies;
mod postgres;
mod queues;
pub(crate) mod read;
mod readers;
pub(crate) mod samples;
mod sieve;
mod sqlite;
mod stages;
pub(crate) mod tidy;
mod url;
pub(crate) mod usage;
mod value;
mod write;

pub use db::SqlError;
use db::params;
pub(crate) use db::{Db, Result};
use heddle_core::Instant;
pub(crate) use load::NodeRecord;
pub(crate) use open::Location;
pub use open::OpenError;
pub(crate) use readers::{Readers, Share};
pub(crate) use sieve::Sieve;
pub use url::Url;
pub(crate) use write::EndNote;

pub(crate) const FILE_NAME: &str = "heddle.db";

/// Writes join one transaction, which lasts until [`Store::commit`] or [`Store::roll_back`].
pub(crate) struct Store {
    db: Db,
    epoch: u64,
    last_event: std::cell::Cell<u64>,
    /// The environment that was stored or found last, as most submissions repeat it.
    last_environment: Option<([u8; 32], u64)>,
}

impl Store {
    pub(crate) fn new(db: Db) -> Self {
        Self { db, epoch: 0, last_event: 0.into(), last_environment: None }
    }

    /// For reads that must see this transaction's own writes.
    pub(crate) fn db(&self) -> &Db {
        &self.db
    }

    /// Whether other hosts may write to it too.
    pub(crate) fn is_shared(&self) -> bool {
        matches!(self.db.connection, db::Connection::Postgres(_))
    }

    /// The latest time that was stored.
    pub(crate) fn clock(&self) -> Result<Instant> {
        self.db.value("SELECT clock FROM host", &[])
    }

    /// Once this is committed, no host with an earlier epoch can commit.
    pub(crate) fn begin_epoch(&mut self, at_least: u64) -> Result<u64> {
        self.epoch = at_least.max(self.db.value::<u64>("SELECT epoch FROM host", &[])? + 1);
        self.db.write("UPDATE host SET epoch = ?", params![self.epoch]).map(|()| self.epoch)
    }

    /// Returns once the writes are synced to disk. With none to make, it does nothing.
    pub(crate) fn commit(&self, now: Instant) -> Result<()> {
        if self.db.is_in_transaction() {
            // The fence: under another epoch this stores a null, which fails the whole transaction.
            self.db.write(
                "UPDATE host SET clock = CASE epoch WHEN ? THEN ? END",
                params![self.epoch, now],
            )?;
        }
        self.db.commit()
    }

    pub(crate) fn roll_back(&mut self) {
        self.last_environment = None;
        self.db.roll_back();
    }
}
