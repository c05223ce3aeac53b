//! Stores the authority, the hashes of tokens, and the record of administrative actions.

use heddle_core::Instant;
use heddle_proto::{AuditEntry, token::Hash};

use super::{
    Store,
    db::{Db, Result, SqlError, params},
};
use crate::access::Grant;

/// The authority's certificate and key. If there is none yet, `new` becomes it.
pub(crate) fn authority(db: &Db, [certificate, key]: [Vec<u8>; 2]) -> Result<[Vec<u8>; 2]> {
    db.write(
        "INSERT INTO authority VALUES (1, ?, ?) ON CONFLICT DO NOTHING",
        params![certificate, key],
    )?;
    db.commit()?;
    Ok([
        db.value("SELECT certificate FROM authority", &[])?,
        db.value("SELECT key FROM authority", &[])?,
    ])
}

/// Newest first.
pub(crate) fn audit(db: &Db, limit: u32) -> Result<Vec<AuditEntry>> {
    db.all("SELECT * FROM audit ORDER BY id DESC LIMIT ?", params![limit], |row| {
        Ok(AuditEntry { at: row.get("at")?, user: row.get("actor")?, action: row.get("action")? })
    })
}

impl Store {
    pub(crate) fn grants(&self) -> Result<Vec<Grant>> {
        self.db.all("SELECT * FROM tokens", &[], |row| {
            Ok(Grant {
                sha256: row
                    .get::<Vec<u8>>("sha256")?
                    .try_into()
                    .map_err(|_| SqlError::content("a token's hash is cut"))?,
                kind: row.get::<String>("kind")?.parse().map_err(SqlError::content)?,
                name: row.get("name")?,
                created: row.get("created")?,
                expires: row.get("expires")?,
            })
        })
    }

    pub(crate) fn save_grant(
        &self,
        Grant { sha256, kind, name, created, expires }: &Grant,
    ) -> Result<()> {
        let row = params![&sha256[..], <&str>::from(kind), *name, *created, *expires];
        self.db.write("INSERT INTO tokens VALUES (?, ?, ?, ?, ?)", row)
    }

    pub(crate) fn delete_grant(&self, sha256: &Hash) -> Result<()> {
        self.db.write("DELETE FROM tokens WHERE sha256 = ?", params![&sha256[..]])
    }

    pub(crate) fn save_action(&self, at: Instant, user: &str, action: &str) -> Result<()> {
        let sql =
            "INSERT INTO audit VALUES ((SELECT coalesce(max(id), 0) + 1 FROM audit), ?, ?, ?)";
        self.db.write(sql, params![at, user, action])
    }
}
