//! Runs scheduling policies as WebAssembly components. This is the only crate that knows wasmtime.
//!
//! A [`Sandbox`] compiles a [`Source`] into a [`Program`], which starts as an [`Instance`]. An
//! instance learns the cluster from a [`heddle_core::Replay`] and then runs rounds. Whatever it
//! does, the worst result is a [`Fault`], after which it is thrown away.

mod bindings;
mod cache;
mod chain;
mod fault;
mod guest;
mod instance;
mod limits;
mod lineage;
mod lines;
mod output;
mod program;
mod ticker;
mod wasi;

pub use chain::Chain;
pub use fault::{Fault, FaultKind, LoadError, details};
pub use guest::thread_cpu_time;
pub use instance::{CallTimes, Instance, Rejection, Stats};
pub use limits::{Limits, MAX_COMPONENT_BYTES};
pub use lineage::{Choice, Lineage, Settings};
pub use program::{Manifest, Program, Sandbox, Setting, Source, make_component};
