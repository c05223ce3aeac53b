//! The core through its public interface, with its invariants checked after every step.
#![allow(clippy::unwrap_used, clippy::panic, reason = "test helpers")]

mod applications;
mod fitting;
mod histories;
mod lifecycle;
mod packing;
mod queues;
mod reservations;
mod rig;
