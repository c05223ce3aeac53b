//! Real components in the real sandbox.
#![allow(clippy::unwrap_used, clippy::panic, reason = "test helpers")]

mod faults;
mod fifo;
mod loading;
mod rig;
mod swapping;
