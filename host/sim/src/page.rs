//! The report: one HTML page that loads nothing.

use std::error::Error;

use askama::Template;
use heddle_core::{
    Instant, Resources,
    units::{self, DAY, HOUR, MINUTE, SECOND},
};
use plotters::coord::combinators::{BindKeyPoints, IntoLogRange};

use crate::{
    Outcomes, Summary, Workload,
    plot::{self, Axis},
};

const PERIODS: usize = 160;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

struct Figure {
    title: &'static str,
    caption: String,
    svg: String,
}

struct Row {
    colour: String,
    settings: String,
    cells: [String; 11],
}

#[derive(Template)]
#[template(path = "report.html")]
struct Page<'a> {
    source: &'a str,
    seed: u64,
    description: Vec<String>,
    rows: Vec<Row>,
    figures: Vec<Figure>,
}

/// The stretch of time that the plots cover.
struct Span {
    start: Instant,
    length: f64,
}

impl Span {
    /// The mean, in each period, of the total weight of the intervals that cover it.
    fn profile(&self, intervals: impl Iterator<Item = (Instant, Instant, f64)>) -> Vec<f64> {
        // An edge adds part of its weight to its own period, and the rest from the next one on.
        let mut steps = vec![0.0; PERIODS + 2];
        for (at, weight) in intervals.flat_map(|(from, to, weight)| [(from, weight), (to, -weight)])
        {
            let position = (at - self.start) as f64 / self.length * PERIODS as f64;
            steps[position as usize] += weight * (1.0 - position.fract());
            steps[position as usize + 1] += weight * position.fract();
        }
        let totals = steps.into_iter().take(PERIODS).scan(0.0, |total, step| {
            *total += step;
            Some(f64::max(*total, 0.0))
        });
        totals.collect()
    }

    fn plot(&self, title: &str, top: f64, profiles: Vec<Vec<f64>>) -> Result<String> {
        let units = [(DAY, "days"), (HOUR, "hours"), (MINUTE, "minutes")];
        let (unit, name) = units
            .into_iter()
            .find(|(unit, _)| self.length > 3.0 * *unit as f64)
            .unwrap_or((SECOND, "seconds"));
        let end = self.length / unit as f64;
        let points = |values: Vec<f64>| {
            (0..)
                .zip(values)
                .map(|(n, y)| ((f64::from(n) + 0.5) * end / PERIODS as f64, y))
                .collect()
        };
        let label = &|value: &f64| ((value * 1e3).round() / 1e3).to_string();
        let x =
            Axis { title: &format!("{name} since the first submission"), range: 0.0..end, label };
        plot::lines(
            x,
            Axis { title, range: 0.0..top, label },
            profiles.into_iter().map(points).collect(),
        )
    }
}

/// The share of jobs that had started within each time, on a logarithmic scale.
fn wait_plot(runs: &[&Outcomes]) -> Result<String> {
    let waits: Vec<_> = runs.iter().map(|run| run.waits()).collect();
    let longest =
        waits.iter().flat_map(|waits| waits.last()).copied().fold(MINUTE, u64::max) as f64;
    let curve = |waits: &Vec<u64>| {
        let times =
            (0..=400).map(|n| SECOND as f64 * (longest / SECOND as f64).powf(f64::from(n) / 400.0));
        let within = |time: f64| waits.partition_point(|&wait| wait as f64 <= time + 0.5) as f64;
        times.map(|time| (time, 100.0 * within(time) / waits.len().max(1) as f64)).collect()
    };
    let ticks = [
        SECOND,
        10 * SECOND,
        MINUTE,
        10 * MINUTE,
        HOUR,
        6 * HOUR,
        DAY,
        7 * DAY,
        30 * DAY,
        365 * DAY,
    ];
    let ticks = ticks.into_iter().map(|tick| tick as f64).filter(|tick| *tick <= longest).collect();
    let range = (SECOND as f64..longest).log_scale().with_key_points(ticks);
    let x = Axis { title: "wait", range, label: &|time| units::duration(*time as u64) };
    let y = Axis { title: "% of jobs", range: 0.0..100.0, label: &f64::to_string };
    plot::lines(x, y, waits.iter().map(curve).collect())
}

fn figures(workload: &Workload, runs: &[&Outcomes]) -> Result<Vec<Figure>> {
    let start = workload.first_submit();
    let end = runs.iter().map(|run| run.last_end()).fold(start + 1, Instant::max);
    let span = Span { start, length: (end - start) as f64 };
    let period =
        format!("Each point is the mean over {}.", units::duration((end - start) / PERIODS as u64));
    let mut figures = Vec::new();
    let mut add_use = |title, amount: fn(&Resources) -> u64| -> Result<()> {
        let capacity = workload.capacity(amount);
        let share = |a: &crate::AttemptRecord| {
            (a.started, a.ended, 100.0 * amount(workload.each(a)) as f64 / capacity)
        };
        if capacity > 0.0 {
            let profiles =
                runs.iter().map(|run| span.profile(run.attempts.iter().map(share))).collect();
            figures.push(Figure {
                title,
                caption: period.clone(),
                svg: span.plot("% booked", 100.0, profiles)?,
            });
        }
        Ok(())
    };
    add_use("CPU utilisation", |amounts| amounts.cpu_millis)?;
    add_use("GPU utilisation", |amounts| amounts.gpu_millis)?;

    let waiting = |job: &crate::JobRecord| Some((job.ready, job.started?, 1.0));
    let profiles: Vec<_> =
        runs.iter().map(|run| span.profile(run.jobs.iter().filter_map(waiting))).collect();
    let top = 1.05 * profiles.iter().flatten().copied().fold(1.0, f64::max);
    let caption = format!("Jobs that are ready and have not started. {period}");
    figures.push(Figure {
        title: "Queue length",
        caption,
        svg: span.plot("jobs waiting", top, profiles)?,
    });
    let caption = "The share of jobs that started within each time. Higher is better.".into();
    figures.push(Figure { title: "Distribution of waits", caption, svg: wait_plot(runs)? });
    Ok(figures)
}

pub fn html_report(
    source: &str,
    workload: &Workload,
    runs: &[(Summary, Outcomes)],
) -> Result<String> {
    let row = |(line, (summary, _)): (usize, &(Summary, Outcomes))| {
        let (red, green, blue) = plot::colour(line);
        let settings: Vec<_> =
            summary.settings.iter().map(|(key, value)| format!("{key}={value}")).collect();
        Row {
            colour: format!("#{red:02x}{green:02x}{blue:02x}"),
            settings: settings.join(", "),
            cells: summary.row(),
        }
    };
    let outcomes: Vec<_> = runs.iter().map(|(_, outcomes)| outcomes).collect();
    let page = Page {
        source,
        seed: outcomes.first().map_or(0, |run| run.seed),
        description: workload.describe(),
        rows: runs.iter().enumerate().map(row).collect(),
        figures: figures(workload, &outcomes)?,
    };
    Ok(page.render()?)
}
