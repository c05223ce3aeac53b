//! End to end: the real binary, real processes and real components.
#![allow(clippy::unwrap_used, clippy::panic, reason = "test helpers")]

mod applications;
mod authoring;
mod bad_input;
mod browser;
mod checkpoints;
mod containers;
mod dashboard;
mod deadlines;
mod failover;
mod faults;
mod gangs;
mod gpus;
mod interactive;
mod isolation;
mod jobs;
mod maintenance;
mod masters;
mod network;
mod output;
mod pipelines;
mod policies;
mod postgres;
mod queues;
mod reports;
mod restarts;
mod simulation;
mod site;
mod slurm;
mod spark;
mod staging;
mod stopping;
mod terminal;
mod users;
