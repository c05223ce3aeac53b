//! The lease that says which host leads. No clocks are compared: a standby watches the leader's beat
//! by its own. Safety does not rest on the lease, but on the epoch that each commit checks.

use std::time::{Duration, Instant};

use super::{
    db::{Db, Result, SqlError, params},
    postgres,
    url::Url,
};

/// How long the beat may stand still before another host takes over.
pub(crate) const LEASE: Duration = Duration::from_secs(3);

/// One run of one host.
#[derive(Clone)]
pub(crate) struct Holder {
    pub(super) id: String,
    address: Option<String>,
}

impl Holder {
    pub(crate) fn new(address: Option<String>) -> Self {
        Self { id: format!("{:032x}", rand::random::<u128>()), address }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Leader {
    This,
    /// With its address, if it listens on one.
    Other(Option<String>),
}

pub(crate) struct Lease {
    url: Url,
    holder: Holder,
    db: Option<Db>,
    /// The beat, and when it was first seen.
    seen: Option<(u64, Instant)>,
}

impl Lease {
    pub(crate) fn new(url: Url, holder: Holder) -> Self {
        Self { url, holder, db: None, seen: None }
    }

    /// Renews the lease, or takes it if it has lapsed. Also gives the addresses of all hosts.
    pub(crate) fn contend(&mut self) -> Result<(Leader, Vec<String>)> {
        let db = self
            .db
            .take()
            .map_or_else(|| postgres::connect(&self.url, "heddle lease", LEASE), Ok)?;
        // No statement here is in a transaction, so a host that is paused holds no lock.
        let Holder { id, address } = &self.holder;
        if address.is_some() {
            let sql = "INSERT INTO hosts SELECT ?1, now()
                WHERE NOT EXISTS (SELECT 1 FROM hosts WHERE address = ?1 AND seen > now() - interval '1 hour')
                ON CONFLICT (address) DO UPDATE SET seen = now()";
            db.all(sql, params![*address], |_| Ok(()))?;
        }
        let lapsed = self.seen.filter(|(_, since)| since.elapsed() >= LEASE).map(|(beat, _)| beat);
        let sql = "UPDATE lease SET holder = ?1, address = ?2, beat = beat + 1
            WHERE holder IS NULL OR holder = ?1 OR beat = ?3";
        db.all(sql, params![*id, *address, lapsed], |_| Ok(()))?;
        let lease = db.one("SELECT * FROM lease", &[], |row| {
            let is_ours = row.get::<Option<String>>("holder")?.as_ref() == Some(id);
            Ok((
                row.get("beat")?,
                if is_ours { Leader::This } else { Leader::Other(row.get("address")?) },
            ))
        })?;
        let (beat, leader) = lease.ok_or_else(|| SqlError::content("the lease is missing"))?;
        self.seen = self.seen.filter(|(seen, _)| *seen == beat).or(Some((beat, Instant::now())));
        let sql =
            "SELECT address FROM hosts WHERE seen > now() - interval '30 days' ORDER BY address";
        let hosts = db.all(sql, &[], |row| row.at(0))?;
        self.db = Some(db);
        Ok((leader, hosts))
    }

    /// Spares the next leader the wait.
    pub(crate) fn release(&mut self) {
        let (Some(db), id) = (self.db.take(), &self.holder.id) else { return };
        let release = move || {
            db.all("UPDATE lease SET holder = NULL WHERE holder = ?", params![*id], |_| Ok(()))
        };
        // This may be inside a runtime, where the call could not block.
        std::thread::scope(|scope| _ = std::thread::Builder::new().spawn_scoped(scope, release));
    }
}
