//! What both the host and policies use. It builds for WebAssembly, and knows neither's types.

pub mod backlog;
mod division;
pub mod lanes;

pub use division::{Claim, divide};

type AccountId = u64;
type AskId = u64;
type JobId = u64;
type Millis = u64;
type ShapeId = u64;
