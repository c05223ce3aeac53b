//! Sets of indices, as in `1-100:2,200%8`.

use anyhow::{Context, Result, ensure};
use heddle_proto::{IndexRange, Indices};

/// Ranges that interleave are taken apart index by index, up to this many.
const MOST_INTERLEAVED: u64 = 1_000_000;

#[derive(Default)]
pub(super) struct Array {
    pub(super) indices: Vec<IndexRange>,
    pub(super) count: Option<u32>,
    pub(super) at_once: Option<u32>,
}

fn number(text: &str) -> Result<u32> {
    text.trim().parse().ok().with_context(|| {
        format!("{text:?} is not a whole number; write a set as in 1-100, 0-20:5 or 1,4,7-9%2")
    })
}

fn range(text: &str) -> Result<IndexRange> {
    let (span, step) = text.split_once(':').unwrap_or((text, "1"));
    ensure!(
        span.contains('-') || !text.contains(':'),
        "{text:?} has a step but no range; write it as in 0-20:5"
    );
    let (first, last) = span.split_once('-').unwrap_or((span, span));
    let (first, last, step) = (number(first)?, number(last)?, number(step)?);
    ensure!(first <= last && step > 0, "{text:?} must go upwards, in steps of at least 1");
    Ok(IndexRange { first, last, step })
}

/// The same indices, each once, in ranges that follow each other.
fn untangled(ranges: &[IndexRange]) -> Result<Vec<IndexRange>> {
    let count: u64 =
        ranges.iter().map(|range| u64::from((range.last - range.first) / range.step) + 1).sum();
    ensure!(
        count <= MOST_INTERLEAVED,
        "a set of over {MOST_INTERLEAVED} indices must have ranges that do not overlap"
    );
    let all =
        ranges.iter().flat_map(|range| (range.first..=range.last).step_by(range.step as usize));
    let mut runs: Vec<IndexRange> = Vec::new();
    for index in std::collections::BTreeSet::from_iter(all) {
        match runs.last_mut() {
            Some(run) if run.first == run.last || index - run.last == run.step => {
                (run.step, run.last) = (index - run.last, index)
            }
            _ => runs.push(IndexRange { first: index, last: index, step: 1 }),
        }
    }
    Ok(runs)
}

pub(super) fn parse(text: &str) -> Result<Array> {
    let (set, at_once) = text.split_once('%').map_or((text, None), |(set, most)| (set, Some(most)));
    let mut indices =
        set.trim().trim_matches(['[', ']']).split(',').map(range).collect::<Result<Vec<_>>>()?;
    if Indices::new(&indices).is_none() {
        indices = untangled(&indices)?;
    }
    let count = Indices::new(&indices).map(|all| all.count());
    Ok(Array { indices, count, at_once: at_once.map(number).transpose()? })
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    #[test]
    fn any_set_gives_just_its_indices_in_order() {
        let mut random = StdRng::seed_from_u64(1);
        for _ in 0..500 {
            let mut part = || [(); 3].map(|()| random.random_range(1..20_u32));
            let parts =
                [part(), part(), part()].map(|[first, length, step]| (first, first + length, step));
            let text = parts.map(|(first, last, step)| format!("{first}-{last}:{step}")).join(", ");
            let expected = parts
                .into_iter()
                .flat_map(|(first, last, step)| (first..=last).step_by(step as usize));
            let indices = Indices::new(&parse(&text).unwrap().indices).unwrap();
            let found = (0..indices.count()).map(|position| indices.at(position));
            assert!(found.eq(std::collections::BTreeSet::from_iter(expected)), "{text}");
        }
        for wrong in ["", "5-1", "1-5:0", "1:5", "1..5", "1-5%", "-1", "0-4294967295"] {
            assert!(parse(wrong).is_err(), "{wrong}");
        }
    }
}
