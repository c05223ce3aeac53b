//! Stores the points of the overview's plots.

use heddle_core::{Instant, Millis};
use heddle_proto::Sample;
use prost::Message;

use super::{
    Store,
    db::{Db, Result, params},
    value::Proto,
};

/// Oldest first, from the one that held at `since`.
pub(crate) fn since(db: &Db, width: Millis, since: Instant) -> Result<Vec<Sample>> {
    let sql = "SELECT spec FROM samples WHERE width = ?1
        AND at >= (SELECT coalesce(max(at), 0) FROM samples WHERE width = ?1 AND at <= ?2) ORDER BY at";
    db.all(sql, params![width, since], |row| Ok(row.at::<Proto<_>>(0)?.0))
}

impl Store {
    /// Also drops those of that width which no longer held at `horizon`.
    pub(crate) fn save_sample(
        &self,
        width: Millis,
        sample: &Sample,
        horizon: Instant,
    ) -> Result<()> {
        let sql = "INSERT INTO samples VALUES (?1, ?2, ?3) ON CONFLICT (width, at) DO UPDATE SET spec = ?3";
        self.db.write(sql, params![width, sample.at, sample.encode_to_vec()])?;
        let sql = "DELETE FROM samples WHERE width = ?1
            AND at < (SELECT max(at) FROM samples WHERE width = ?1 AND at <= ?2)";
        self.db.write(sql, params![width, horizon])
    }
}
