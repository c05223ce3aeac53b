//! The queue tree: who may submit what, and how much each queue and user may hold.

mod admit;
mod amount;
mod booked;
mod file;
mod ledger;
mod limit;
mod masters;
mod quota;
mod tree;

pub use admit::AdmissionError;
pub use amount::Amounts;
pub(crate) use amount::amounts;
pub use file::{AmountText, QueueFile, QueueOrder, QueueTable, RuleTable};
pub(crate) use ledger::{Charge, Ledger, Seat};
pub use limit::Limit;
pub use quota::QueueView;
pub use tree::{DEFAULT_QUEUE, QueueError, QueueTree, ROOT_QUEUE};
