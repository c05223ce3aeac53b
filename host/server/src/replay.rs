//! The cluster's own past, as a workload to simulate.

use std::collections::{HashMap, HashSet};

use heddle_core::{JobId, JobSpec, Millis, Owner};
use heddle_proto::{JobState, NodeSpec, PastJob, PastStage};
use heddle_sim::{Job, Machines, Node, Work, Workload};

use crate::{Error, spec};

/// `past` has the newest first. The workload has yet to get its queues, and to be prepared.
pub fn workload(past: Vec<PastJob>, machines: Machines) -> Result<Workload, Error> {
    let mut workload = Workload { machines, ..Workload::default() };
    let (mut new_ids, mut unsuccessful) = (HashMap::new(), 0);
    for PastJob { job, groups, stages } in past.into_iter().rev() {
        let job = job.unwrap_or_default();
        let stages = that_ran(stages);
        if job.ended.is_none() || stages.is_empty() {
            let reason = if job.ended.is_none() { "it has not ended" } else { "it never started" };
            workload.skipped.add(reason, || format!("job {}", job.id));
            continue;
        }
        unsuccessful += usize::from(job.state() != JobState::Succeeded);
        let (stages, work): (Vec<_>, _) = stages.into_iter().unzip();
        let spec = JobSpec {
            owner: Owner {
                user: job.user.into(),
                groups: groups.into_iter().map(Into::into).collect(),
            }
            .into(),
            queue: job.queue.into(),
            priority: job.priority,
            deadline: job.deadline,
            hard: job.hard,
            labels: spec::labels(&job.labels),
            // A parent from before the period is left out.
            after: job.after.iter().filter_map(|parent| new_ids.get(parent).copied()).collect(),
            after_any: job
                .after_any
                .iter()
                .chain(&job.after_failed)
                .filter_map(|parent| new_ids.get(parent).copied())
                .collect(),
            not_before: job.not_before,
            stages: spec::stages(&stages)?,
            ..JobSpec::default()
        };
        workload.jobs.push(Job {
            name: job.id.to_string().into(),
            line: 0,
            submit: job.submitted,
            spec,
            work,
            phases: Vec::new(),
        });
        new_ids.insert(job.id, JobId(workload.jobs.len() as u64));
    }
    if unsuccessful > 0 {
        let how = "each replays as a success, with just the tasks that ran";
        workload.notes.push(format!("{unsuccessful} of the jobs failed or were cancelled; {how}"));
    }
    workload.origin = workload.jobs.first().map_or(0, |job| job.submit);
    Ok(workload)
}

pub fn machines(nodes: Vec<heddle_proto::Node>) -> Machines {
    let nodes = nodes.into_iter().filter(|node| node.state != "lost").map(|node| {
        let spec = NodeSpec {
            name: node.name,
            rack: node.rack,
            labels: node.labels,
            capacity: node.capacity,
            gpus: node.gpus,
            ..NodeSpec::default()
        };
        Node { spec: spec::node(&spec), speed: 1.0 }
    });
    Machines { nodes: nodes.collect(), outages: Vec::new() }
}

/// Each stage with just the tasks that ran. However one ended, it replays as a success of that length.
fn that_ran(stages: Vec<PastStage>) -> Vec<(heddle_proto::Stage, Work)> {
    let ran = stages.into_iter().filter(|past| !past.task_ms.is_empty());
    let ran: Vec<_> = ran.filter_map(|past| Some((past.stage?, past.task_ms))).collect();
    let names: HashSet<_> = ran.iter().map(|(stage, _)| stage.name.clone()).collect();
    let trim = |(mut stage, mut times): (heddle_proto::Stage, Vec<Millis>)| {
        stage.tasks = Some(times.len() as u32);
        stage.after.retain(|name| names.contains(name));
        times.iter_mut().for_each(|time| *time = stage.time_limit_ms.unwrap_or(*time).min(*time));
        (stage, Work::Each(times))
    };
    ran.into_iter().map(trim).collect()
}
