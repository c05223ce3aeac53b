//! Where a gang's members are, and the port that they meet at.

use heddle_core::AskId;

use super::{
    Store,
    db::{Result, params},
};

pub(crate) struct Member {
    pub(crate) node: String,
    pub(crate) gpus: Vec<u32>,
}

impl Store {
    /// In order of rank, and whether or not they have ended.
    pub(crate) fn gang_members(&self, ask: AskId, attempt: u32) -> Result<Vec<Member>> {
        let sql = "SELECT node, gpus FROM attempts WHERE ask = ? AND number = ? ORDER BY task";
        self.db.all(sql, params![ask.0, attempt], |row| {
            Ok(Member { node: row.get("node")?, gpus: row.json("gpus")? })
        })
    }

    pub(crate) fn port_of(&self, ask: AskId, attempt: u32) -> Result<Option<u16>> {
        let sql = "SELECT port FROM ports WHERE ask = ? AND number = ?";
        self.db.one(sql, params![ask.0, attempt], |row| row.at(0))
    }

    /// The gang that was last given the port, and which of its attempts that was.
    pub(crate) fn holder_of(&self, port: u16) -> Result<Option<(AskId, u32)>> {
        let sql = "SELECT ask, number FROM ports WHERE port = ?";
        self.db.one(sql, params![port], |row| Ok((AskId(row.at(0)?), row.at(1)?)))
    }

    pub(crate) fn give_port(&self, port: u16, ask: AskId, attempt: u32) -> Result<()> {
        self.db.write("INSERT INTO ports VALUES (?1, ?2, ?3) ON CONFLICT (port) DO UPDATE SET (ask, number) = (?2, ?3)", params![port, ask.0, attempt])
    }
}
