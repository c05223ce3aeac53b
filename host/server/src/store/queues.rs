//! Stores the queue tree.

use heddle_core::{QueueFile, QueueTree};

use super::{
    Store,
    db::{Result, SqlError, params},
    value::Json,
};

impl Store {
    pub(crate) fn save_queues(&self, tree: &QueueTree) -> Result<()> {
        let row = params![Json(tree.file()), Json(tree.removed())];
        self.db.write("UPDATE queues SET file = ?, removed = ?", row)
    }

    pub(super) fn queue_tree(&self) -> Result<QueueTree> {
        let Json(file) = self.db.value("SELECT file FROM queues", &[])?;
        let Json(removed) = self.db.value("SELECT removed FROM queues", &[])?;
        QueueTree::with_removed(file, removed).map_err(SqlError::content)
    }

    pub(crate) fn start_queues(&self) -> Result<QueueFile> {
        Ok(self.db.value::<Json<_>>("SELECT start_file FROM queues", &[])?.0)
    }

    pub(crate) fn set_start_queues(&self, file: &QueueFile) -> Result<()> {
        self.db.write("UPDATE queues SET start_file = ?", params![Json(file)])
    }
}
