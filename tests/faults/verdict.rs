//! Judges a run by the marks that its tasks left.

use std::collections::{BTreeMap, BTreeSet};

/// A job that was submitted. Its name is its position in the list.
#[derive(Clone)]
pub(super) struct Order {
    pub(super) tasks: u32,
    pub(super) may_repeat: bool,
    /// `None` if the host never acknowledged it.
    pub(super) id: Option<u64>,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Tally {
    pub(super) finished: usize,
    pub(super) repeated: usize,
    /// Acknowledged tasks with no mark of having finished, by job and index.
    pub(super) unfinished: BTreeSet<(u64, u32)>,
}

/// Marks are `start|done|stopped ORDER TASK JOB ATTEMPT NODE CPUS`, or `died NODE`, in order of time.
pub(super) fn tally(marks: &str, orders: &[Order], node_cpus: u32) -> Result<Tally, String> {
    let (mut running, mut starts, mut jobs) = (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
    let (mut done, mut tally) = (BTreeSet::new(), Tally::default());
    for mark in marks.lines() {
        match Vec::from_iter(mark.split(' '))[..] {
            ["died", node] => running.retain(|_, (on, _)| *on != node),
            [event, order, task, job, attempt, node, cpus] => {
                let [order, task, job, attempt, cpus] =
                    [order, task, job, attempt, cpus].map(|n| n.parse::<u32>().unwrap());
                if event != "start" {
                    running.remove(&(job, task, attempt));
                    done.extend((event == "done").then_some((order, task)));
                    continue;
                }
                let Order { id, may_repeat, .. } = orders[order as usize];
                if *jobs.entry(order).or_insert(id.unwrap_or(job.into())) != u64::from(job) {
                    return Err(format!("one submission made two jobs: {mark}"));
                }
                let attempts: &mut BTreeSet<_> = starts.entry((order, task)).or_default();
                if !attempts.insert(attempt) || (attempts.len() > 1 && !may_repeat) {
                    return Err(format!("a task ran twice: {mark}"));
                }
                tally.repeated += usize::from(attempts.len() > 1);
                running.insert((job, task, attempt), (node, cpus));
                if running.values().filter(|(on, _)| *on == node).map(|(_, cpus)| cpus).sum::<u32>()
                    > node_cpus
                {
                    return Err(format!("a node was overbooked: {mark}"));
                }
            }
            _ => return Err(format!("a mark is garbled: {mark}")),
        }
    }
    for (number, order) in (0..).zip(orders) {
        let missing = (0..order.tasks).filter(|&task| !done.contains(&(number, task)));
        tally.unfinished.extend(missing.filter_map(|task| Some((order.id?, task))));
    }
    Ok(Tally { finished: done.len(), ..tally })
}

#[test]
fn each_kind_of_harm_is_noticed() {
    let orders = [false, true].map(|may_repeat| Order {
        tasks: 2,
        may_repeat,
        id: Some(7 + u64::from(may_repeat)),
    });
    let judge = |marks: &str| tally(&marks.replace(", ", "\n"), &orders, 2);
    for (marks, harm) in [
        ("start 0 0 7 1 a 1, died a, start 0 0 7 2 b 1", "ran twice"),
        ("start 1 0 8 1 a 1, start 1 0 8 1 b 1", "ran twice"),
        ("start 0 0 9 1 a 1", "two jobs"),
        ("start 0 0 7 1 a 1, start 1 0 8 1 a 2", "overbooked"),
    ] {
        assert!(judge(marks).unwrap_err().contains(harm), "{marks}");
    }
    let lawful = "start 1 0 8 1 a 2, died a, start 1 0 8 2 a 2, done 1 0 8 2 a 2, start 0 1 7 1 a 1, done 0 1 7 1 a 1";
    assert_eq!(
        judge(lawful),
        Ok(Tally { finished: 2, repeated: 1, unfinished: [(7, 0), (8, 1)].into() })
    );
}
