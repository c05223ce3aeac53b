//! Replays a workload through the same core and the same components as the live host, in virtual
//! time. The same workload, policy and seed always give the same result.

pub mod check;
mod fill;
mod metrics;
mod page;
mod plot;
pub mod read;
mod run;
mod timing;
mod workload;

pub use fill::{Filled, fill};
pub use metrics::{Summary, TABLE_HEADER, Totals, write_attempts};
pub use page::html_report;
pub use run::{AttemptRecord, JobRecord, Outcomes, RunError, simulate, simulate_within};
pub use workload::{Job, Machines, Model, Node, Outage, Skipped, Work, Workload};
