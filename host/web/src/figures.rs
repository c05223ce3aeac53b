//! Numbers and shapes that several pages draw.

use heddle_core::{
    Instant, Millis,
    units::{self, DAY, HOUR, MINUTE, SECOND},
};
use heddle_describe::{number, time_as};
use heddle_proto::Resources;
use jiff::{Timestamp, tz::TimeZone};

const MOST_TICKS: u64 = 6;

pub(crate) fn percent(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { ((part / whole).clamp(0.0, 1.0) * 1e4).round() / 100.0 } else { 0.0 }
}

pub(crate) fn share(part: u64, whole: u64) -> f64 {
    percent(part as f64, whole as f64)
}

pub(crate) fn count(count: impl Into<u64>) -> String {
    number(count.into() as f64)
}

#[derive(Clone, Copy)]
pub(crate) struct Resource {
    pub(crate) title: &'static str,
    pub(crate) amount: fn(&Resources) -> u64,
    pub(crate) show: fn(u64) -> String,
}

fn thousandths(amount: u64) -> String {
    number(amount as f64 / 1e3)
}

pub(crate) const CPUS: Resource =
    Resource { title: "CPUs", amount: |r| r.cpu_millis, show: thousandths };
pub(crate) const MEMORY: Resource =
    Resource { title: "Memory", amount: |r| r.memory_mib, show: units::size };
pub(crate) const GPUS: Resource =
    Resource { title: "GPUs", amount: |r| r.gpu_millis, show: thousandths };

/// A stretch of time, across a figure's width.
#[derive(Clone, Copy)]
pub(crate) struct Axis {
    pub(crate) from: Instant,
    pub(crate) span: Millis,
}

pub(crate) struct Tick {
    pub(crate) x: f64,
    pub(crate) label: String,
}

impl Axis {
    /// In per cent.
    pub(crate) fn x(self, at: Instant) -> f64 {
        share(at.saturating_sub(self.from), self.span)
    }

    /// At round times on the viewer's clock, and not so near an edge that a label would be cut.
    pub(crate) fn ticks(self, zone: &TimeZone) -> Vec<Tick> {
        let small = [1, 2, 5, 10, 15, 30];
        let steps = [
            small.map(|n| n * SECOND),
            small.map(|n| n * MINUTE),
            [1, 2, 3, 6, 12, 24].map(|n| n * HOUR),
        ];
        let step = steps.as_flattened().iter().copied().find(|step| self.span / step < MOST_TICKS);
        let step = step.unwrap_or((self.span / MOST_TICKS).next_multiple_of(DAY));
        let format = match step {
            ..MINUTE => "%T",
            DAY.. => "%b %-d",
            _ => "%R",
        };
        let start = Timestamp::from_millisecond(self.from as i64).unwrap_or_default();
        let offset = i64::from(zone.to_offset(start).seconds()) * 1_000;
        let first = self
            .from
            .saturating_add_signed(offset)
            .next_multiple_of(step)
            .saturating_add_signed(-offset);
        let times = (0..=MOST_TICKS)
            .map(|n| first + n * step)
            .filter(|&at| (4.0..96.0).contains(&self.x(at)));
        times.map(|at| Tick { x: self.x(at), label: time_as(format, at, zone) }).collect()
    }
}
