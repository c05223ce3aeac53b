//! Strict FIFO and EASY against a plain rendering of their definitions, on seeded random logs.

use proptest::{prelude::*, test_runner::RngSeed};

use crate::rig::*;

const PROCESSORS: u64 = 16;

/// Tries every second, and works everything out afresh from the starts so far.
fn reference(rows: &[Row], backfills: bool) -> Vec<u64> {
    let mut starts: Vec<Option<u64>> = vec![None; rows.len()];
    for now in 0.. {
        let ends = |(row, start): (&Row, &Option<u64>)| {
            start.is_some_and(|s| s + row.run.min(row.limit) == now)
        };
        if !rows.iter().zip(&starts).any(|job| ends(job) || job.0.submit == now) {
            continue;
        }
        let mut head = None;
        for (job, row) in rows.iter().enumerate().filter(|(_, row)| row.submit <= now) {
            if starts[job].is_some() {
                continue;
            }
            let running =
                rows.iter().zip(&starts).filter_map(|(row, start)| Some((row, (*start)?)));
            let running: Vec<_> =
                running.filter(|(row, start)| start + row.run.min(row.limit) > now).collect();
            let free_at = |time: u64| {
                PROCESSORS
                    - running
                        .iter()
                        .filter(|(row, start)| start + row.limit > time)
                        .map(|(row, _)| row.size)
                        .sum::<u64>()
            };
            let is_harmless = head.is_none_or(|(size, shadow)| {
                backfills && (now + row.limit <= shadow || free_at(shadow) >= size + row.size)
            });
            if row.size <= free_at(now) && is_harmless {
                starts[job] = Some(now);
            } else if head.is_none() {
                head = Some((row.size, (now..).find(|&time| free_at(time) >= row.size).unwrap()));
            }
        }
        if let Some(starts) = starts.iter().copied().collect() {
            return starts;
        }
    }
    unreachable!()
}

fn log() -> impl Strategy<Value = Vec<Row>> {
    // Small numbers make ties common, and ties are where implementations differ.
    let row = (0..120_u64, 1..25_u64, 1..=PROCESSORS, 1..=3_u64, 1..30_u64).prop_map(
        |(submit, run, size, divisor, limit)| Row {
            submit,
            run,
            size: size.div_ceil(divisor),
            limit,
            user: 1,
        },
    );
    prop::collection::vec(row, 1..60).prop_map(|mut rows| {
        rows.sort_by_key(|row| row.submit);
        rows
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 150, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_job_starts_when_the_definition_says(rows in log()) {
        let workload = swf(PROCESSORS, &rows);
        prop_assert_eq!(starts(&workload, &FIFO, "strict=true"), reference(&rows, false));
        prop_assert_eq!(starts(&workload, &BACKFILL, "mode=easy"), reference(&rows, true));
    }
}
