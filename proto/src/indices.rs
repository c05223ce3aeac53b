//! The numbers that a stage's tasks go by. The scheduler knows only their positions, from 0.

use crate::IndexRange;

#[derive(Debug, Clone, Default)]
pub struct Indices {
    /// Each with the position of its first task. With none, an index is a position.
    ranges: Vec<(u32, IndexRange)>,
    count: u32,
}

impl Indices {
    /// `None` unless the ranges rise without overlapping.
    pub fn new(ranges: &[IndexRange]) -> Option<Self> {
        let mut all = Self::default();
        for &IndexRange { first, last, step } in ranges {
            let step = step.max(1);
            let steps = last.checked_sub(first)? / step;
            if all.ranges.last().is_some_and(|(_, earlier)| earlier.last >= first) {
                return None;
            }
            all.ranges.push((all.count, IndexRange { first, last: first + steps * step, step }));
            all.count = all.count.checked_add(steps)?.checked_add(1)?;
        }
        Some(all)
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    pub fn at(&self, position: u32) -> u32 {
        let passed = &self.ranges[..self.ranges.partition_point(|(start, _)| *start <= position)];
        passed.last().map_or(position, |(start, range)| {
            range.first.saturating_add((position - start).saturating_mul(range.step))
        })
    }

    /// Without ranges, it may be past the stage's end.
    pub fn position_of(&self, index: u32) -> Option<u32> {
        if self.ranges.is_empty() {
            return Some(index);
        }
        let (start, range) =
            self.ranges.get(self.ranges.partition_point(|(_, r)| r.last < index))?;
        let past = index.checked_sub(range.first).filter(|past| past % range.step == 0)?;
        Some(start + past / range.step)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_and_indices_lead_to_each_other() {
        let range = |first, last, step| IndexRange { first, last, step };
        let indices = Indices::new(&[range(1, 3, 0), range(5, 12, 3), range(12, 12, 1)]).unwrap();
        let all = [1, 2, 3, 5, 8, 11, 12];
        assert_eq!(Vec::from_iter((0..indices.count()).map(|position| indices.at(position))), all);
        for index in 0..20 {
            assert_eq!(
                indices.position_of(index).map(|p| p as usize),
                all.iter().position(|&i| i == index)
            );
        }
        for wrong in
            [&[range(2, 1, 1)][..], &[range(1, 5, 1), range(5, 6, 1)], &[range(0, u32::MAX, 1)]]
        {
            assert!(Indices::new(wrong).is_none());
        }
    }
}
