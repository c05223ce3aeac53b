//! Means of the cluster's gauges over buckets of time, for the overview's plots.
//!
//! They are exact, since every batch reports its gauges. A steady cluster needs no timer and no write.

use heddle_core::{
    Gauges, Instant, Millis,
    units::{HOUR, MINUTE, SECOND},
};
use heddle_proto::Sample;

const WIDTHS: [Millis; 4] = [2 * SECOND, 20 * SECOND, 5 * MINUTE, 2 * HOUR];
/// How many buckets of each width are kept.
pub(crate) const BUCKETS: u64 = 400;

/// Thousandths, in the order of a sample's fields.
type Level = [u64; 8];

fn level(gauges: &Gauges) -> Level {
    let ([cpu, memory, gpu], [all_cpu, all_memory, all_gpu]) = (gauges.used, gauges.fleet.capacity);
    let [memory, all_memory, waiting, running] =
        [memory, all_memory, gauges.waiting_tasks, gauges.running_tasks]
            .map(|n| n.saturating_mul(1_000));
    [cpu, all_cpu, memory, all_memory, gpu, all_gpu, waiting, running]
}

fn sample(at: Instant, level: Level) -> Sample {
    let [
        cpus,
        cpu_capacity,
        memory_mib,
        memory_capacity_mib,
        gpus,
        gpu_capacity,
        waiting_tasks,
        running_tasks,
    ] = level.map(|thousandths| thousandths as f64 / 1e3);
    Sample {
        at,
        cpus,
        cpu_capacity,
        memory_mib,
        memory_capacity_mib,
        gpus,
        gpu_capacity,
        waiting_tasks,
        running_tasks,
    }
}

/// The narrowest buckets that are kept for that long.
pub(crate) fn width_for(span: Millis) -> Option<Millis> {
    WIDTHS.into_iter().find(|width| width * BUCKETS >= span)
}

/// The open bucket of one width.
struct Bucket {
    width: Millis,
    /// Its start, or the host's if that was later.
    from: Instant,
    sums: [u128; 8],
    /// The last that was given out.
    stored: Option<Level>,
    is_steady: bool,
}

impl Bucket {
    fn end(&self) -> Instant {
        (self.from / self.width + 1) * self.width
    }

    fn add(&mut self, level: Level, time: Millis) {
        self.sums
            .iter_mut()
            .zip(level)
            .for_each(|(sum, n)| *sum += u128::from(n) * u128::from(time));
    }

    fn mean(&self, until: Instant) -> Option<Level> {
        (until > self.from)
            .then(|| self.sums.map(|sum| (sum / u128::from(until - self.from)) as u64))
    }
}

pub(super) struct Sampler {
    buckets: [Bucket; 4],
    /// It has held since `at`.
    level: Level,
    at: Instant,
}

impl Sampler {
    pub(super) fn new(now: Instant, gauges: &Gauges) -> Self {
        let open =
            |width| Bucket { width, from: now, sums: [0; 8], stored: None, is_steady: false };
        Self { buckets: WIDTHS.map(open), level: level(gauges), at: now }
    }

    /// Gives the samples to store, each with its width.
    pub(super) fn observe(&mut self, now: Instant, gauges: &Gauges) -> Vec<(Millis, Sample)> {
        let (held, since, mut done) = (self.level, self.at, Vec::new());
        (self.level, self.at) = (level(gauges), now);
        for bucket in &mut self.buckets {
            let end = bucket.end();
            bucket.add(held, now.min(end) - since);
            if now >= end {
                let whole = (now >= end + bucket.width).then_some((end, held));
                for (at, mean) in
                    bucket.mean(end).map(|mean| (bucket.from, mean)).into_iter().chain(whole)
                {
                    if bucket.stored.replace(mean) != Some(mean) {
                        done.push((bucket.width, sample(at, mean)));
                    }
                }
                (bucket.from, bucket.sums) = (now - now % bucket.width, [0; 8]);
                bucket.add(held, now - bucket.from);
                bucket.is_steady = bucket.stored == Some(held);
            }
            bucket.is_steady &= self.level == held;
        }
        done
    }

    pub(super) fn next_timer(&self) -> Option<Instant> {
        self.buckets.iter().filter(|bucket| !bucket.is_steady).map(Bucket::end).min()
    }

    /// The open bucket so far, and the present.
    pub(super) fn latest(&self, width: Millis) -> (Option<Sample>, Sample) {
        let open = self.buckets.iter().find(|bucket| bucket.width == width);
        (open.and_then(|b| Some(sample(b.from, b.mean(self.at)?))), sample(self.at, self.level))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_averaged_and_a_steady_cluster_then_needs_nothing() {
        let running = |running_tasks| Gauges { running_tasks, ..Gauges::default() };
        let mut sampler = Sampler::new(0, &running(0));
        let mut stored = sampler.observe(500, &running(8));
        stored.extend(sampler.observe(1_000, &running(0)));
        while let Some(at) = sampler.next_timer() {
            stored.extend(sampler.observe(at, &running(0)));
        }
        let of = |wanted| {
            let own = stored.iter().filter(|(width, _)| *width == wanted);
            Vec::from_iter(own.map(|(_, sample)| (sample.at, sample.running_tasks)))
        };
        assert_eq!(of(2_000), [(0, 2.0), (2_000, 0.0)]);
        assert_eq!(of(20_000), [(0, 0.2), (20_000, 0.0)]);
        assert_eq!(sampler.observe(100 * HOUR, &running(0)), []);
    }
}
