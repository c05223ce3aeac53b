//! One quantity over time, as the paths and labels of an SVG that stretches to any width.

use std::fmt::Write;

use heddle_describe::time_as;
use heddle_proto::Sample;
use jiff::tz::TimeZone;

use crate::figures::{Axis, percent};

/// Each gives the value under the pointer.
const COLUMNS: u64 = 50;

pub(crate) struct Quantity {
    pub(crate) title: &'static str,
    pub(crate) class: &'static str,
    pub(crate) value: fn(&Sample) -> f64,
    pub(crate) capacity: Option<fn(&Sample) -> f64>,
    pub(crate) show: fn(f64) -> String,
}

pub(crate) struct Plot {
    pub(crate) title: &'static str,
    pub(crate) class: &'static str,
    pub(crate) now: String,
    /// What follows that, as in "of 64".
    pub(crate) aside: String,
    pub(crate) top: String,
    pub(crate) line: String,
    pub(crate) area: String,
    pub(crate) capacity: String,
    /// Each column's left edge, and its words.
    pub(crate) readings: Vec<(f64, String)>,
}

/// The least of 1, 2 and 5 times a power of ten that leaves a little room above the value.
fn round_top(value: f64) -> f64 {
    let power = 10_f64.powf(value.max(1.0).log10().floor());
    [1.0, 2.0, 5.0, 10.0].map(|n| n * power).into_iter().find(|top| *top >= value).unwrap_or(value)
}

impl Plot {
    /// `samples` must end with the present.
    pub(crate) fn new(
        quantity: &Quantity,
        samples: &[Sample],
        axis: Axis,
        zone: &TimeZone,
    ) -> Self {
        let &Quantity { title, class, value, capacity, show } = quantity;
        let highest = |of: fn(&Sample) -> f64| samples.iter().map(of).fold(0.0, f64::max);
        let top = match capacity.map(highest).filter(|most| *most > 0.0) {
            Some(most) => most.max(highest(value)),
            None => round_top(highest(value)),
        };
        let steps = |of: fn(&Sample) -> f64| {
            let mut path = String::new();
            for sample in samples {
                let (x, y) = (axis.x(sample.at), 100.0 - percent(of(sample), top));
                let _ = if path.is_empty() {
                    write!(path, "M{x} {y:.1}")
                } else {
                    write!(path, "H{x}V{y:.1}")
                };
            }
            path
        };
        let reading = |column: u64| {
            let at = axis.from + axis.span * (2 * column + 1) / (2 * COLUMNS);
            let sample = samples[..samples.partition_point(|sample| sample.at <= at)].last()?;
            let words = format!("{}: {}", time_as("%b %-d %T", at, zone), show(value(sample)));
            Some((percent(column as f64, COLUMNS as f64), words))
        };
        let (line, now) = (steps(value), samples.last().copied().unwrap_or_default());
        let aside = match capacity.map(|capacity| capacity(&now)) {
            None => String::new(),
            Some(all) if all == 0.0 || all < value(&now) => {
                format!("booked; ready nodes have {}", show(all))
            }
            Some(all) => format!("of {} booked, {:.0}%", show(all), percent(value(&now), all)),
        };
        Self {
            title,
            class,
            now: show(value(&now)),
            aside,
            top: show(top),
            area: format!("{line}V100H{}Z", samples.first().map_or(0.0, |first| axis.x(first.at))),
            line,
            capacity: capacity.map(steps).unwrap_or_default(),
            readings: (0..COLUMNS).filter_map(reading).collect(),
        }
    }
}
