//! Use of a limit over time, while tasks with hard deadlines have slots under it.

use super::{
    Charge, Ledger,
    ledger::{Scope, Tally},
};
use crate::{
    Instant,
    timeline::{Calendar, Timeline},
};

fn add(
    line: &mut Timeline<[i64; 3]>,
    charge: Charge,
    (from, until): (Instant, Instant),
    sign: i32,
) {
    line.change(from, until, |used| {
        *used = std::array::from_fn(|r| used[r] + i64::from(sign) * charge.each[r] as i64);
    });
}

impl Ledger {
    /// Whether slots count on any of the charge's limits.
    pub(crate) fn has_slots(&self, charge: Charge) -> bool {
        self.limits(charge).any(|scope| self.calendars.contains_key(&scope))
    }

    pub(crate) fn has_calendars(&self, charge: Charge) -> bool {
        self.limits(charge).all(|scope| self.calendars.contains_key(&scope))
    }

    /// Gives each of the charge's limits a calendar, from the running tasks and when each is gone.
    pub(crate) fn open_calendars(&mut self, charge: Charge, running: &[(Charge, Instant)]) {
        let missing = self.limits(charge).filter(|scope| !self.calendars.contains_key(scope));
        for scope in missing.collect::<Vec<_>>() {
            let under = running.iter().filter(|(other, _)| self.limits(*other).any(|s| s == scope));
            let mut ends: Vec<_> = under.map(|&(other, end)| (end, other)).collect();
            // Soonest first, so that each change touches only the last step.
            ends.sort_unstable_by_key(|(end, _)| *end);
            let mut line = Timeline::new([0; 3]);
            ends.iter().for_each(|&(_, other)| add(&mut line, other, (0, Instant::MAX), 1));
            ends.iter().for_each(|&(end, other)| add(&mut line, other, (end, Instant::MAX), -1));
            self.calendars.insert(scope, Calendar { line, slots: 0 });
        }
    }

    /// Enters a slot or a running task, or with a sign of -1, takes it out.
    pub(crate) fn mark(
        &mut self,
        charge: Charge,
        time: (Instant, Instant),
        sign: i32,
        is_slot: bool,
    ) {
        if self.calendars.is_empty() {
            return;
        }
        for scope in self.limits(charge).collect::<Vec<_>>() {
            if let Some(calendar) = self.calendars.get_mut(&scope) {
                add(&mut calendar.line, charge, time, sign);
                calendar.slots = calendar.slots.saturating_add_signed(sign * i32::from(is_slot));
            }
        }
    }

    pub(crate) fn tidy_calendars(&mut self, now: Instant) {
        self.calendars.retain(|_, calendar| calendar.slots > 0);
        self.calendars.values_mut().for_each(|calendar| calendar.line.forget_before(now));
    }

    pub(crate) fn next_change(&self, charge: Charge, after: Instant) -> Option<Instant> {
        self.limits(charge).filter_map(|s| self.calendars.get(&s)?.line.next_change(after)).min()
    }

    /// The most that the scope holds while the charge would run. An empty stretch means just now.
    pub(super) fn peak(&self, scope: Scope, charge: Charge) -> Tally {
        let (mut tally, (from, until)) = (self.tally(scope), charge.during);
        if let Some(calendar) = self.calendars.get(&scope).filter(|_| from < until) {
            let start = if charge.is_booked { [0; 3] } else { tally.used };
            tally.used = calendar.line.during(from, until).fold(start, |most, used| {
                std::array::from_fn(|r| most[r].max(used[r].max(0) as u64))
            });
        }
        tally
    }
}
