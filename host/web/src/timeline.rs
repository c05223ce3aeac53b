//! A job's attempts as bars, in a row for each node.

use std::collections::BTreeMap;

use heddle_describe::{elapsed, job as words};
use heddle_proto::Attempt;
use jiff::{Timestamp, tz::TimeZone};

use crate::figures::{Axis, Tick};

/// In pixels: a lane's full height, and the most that one node's lanes take together.
const LANE: f64 = 18.0;
const ROW: f64 = 144.0;
/// In per cent, so that the shortest attempt still shows.
const NARROWEST: f64 = 0.3;

pub(crate) struct Bar {
    pub(crate) x: f64,
    pub(crate) width: f64,
    pub(crate) lane: f64,
    pub(crate) state: String,
    pub(crate) is_copy: bool,
    pub(crate) words: String,
    pub(crate) link: String,
}

pub(crate) struct Row {
    pub(crate) node: String,
    pub(crate) lane_height: f64,
    pub(crate) height: f64,
    pub(crate) bars: Vec<Bar>,
}

pub(crate) struct Timeline {
    pub(crate) rows: Vec<Row>,
    pub(crate) ticks: Vec<Tick>,
    /// Those that appear.
    pub(crate) states: Vec<String>,
    pub(crate) has_copies: bool,
}

fn row(node: &str, mut attempts: Vec<&Attempt>, axis: Axis) -> Row {
    attempts.sort_by_key(|attempt| attempt.started);
    // When each lane is free again.
    let mut lanes: Vec<u64> = Vec::new();
    let bar = |attempt: &Attempt| {
        let ended = attempt.ended.unwrap_or(u64::MAX);
        let lane = lanes.iter().position(|&free| free <= attempt.started).unwrap_or_else(|| {
            lanes.push(0);
            lanes.len() - 1
        });
        lanes[lane] = ended;
        let x = axis.x(attempt.started).min(100.0 - NARROWEST);
        let Attempt { stage, task, state, .. } = attempt;
        let (number, took) = (words::number(attempt), elapsed(attempt.started, attempt.ended));
        Bar {
            x,
            width: (axis.x(ended) - x).max(NARROWEST),
            lane: lane as f64,
            state: state.clone(),
            is_copy: attempt.copy,
            words: format!("{stage}, task {task}, attempt {number}: {state}, {took}"),
            link: crate::job::link(attempt),
        }
    };
    let bars = attempts.into_iter().map(bar).collect();
    let lane_height = LANE.min(ROW / lanes.len() as f64);
    Row { node: node.into(), lane_height, height: lane_height * lanes.len() as f64, bars }
}

impl Timeline {
    pub(crate) fn new(attempts: &[Attempt], zone: &TimeZone) -> Option<Self> {
        let now = Timestamp::now().as_millisecond() as u64;
        let from = attempts.iter().map(|attempt| attempt.started).min()?;
        let until = attempts.iter().map(|attempt| attempt.ended.unwrap_or(now)).max()?;
        let axis = Axis { from, span: until.saturating_sub(from).max(1) };
        let mut by_node = BTreeMap::<_, Vec<_>>::new();
        attempts
            .iter()
            .for_each(|attempt| by_node.entry(&*attempt.node).or_default().push(attempt));
        let states =
            std::collections::BTreeSet::from_iter(attempts.iter().map(|attempt| &attempt.state));
        Some(Self {
            rows: by_node.into_iter().map(|(node, attempts)| row(node, attempts, axis)).collect(),
            ticks: axis.ticks(zone),
            states: states.into_iter().cloned().collect(),
            has_copies: attempts.iter().any(|attempt| attempt.copy),
        })
    }
}
