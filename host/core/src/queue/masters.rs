//! The cap on application masters, which could otherwise fill a queue and then wait for each other.

use super::{
    Amounts, Charge, Ledger, Limit,
    ledger::{Scope, Seat, Whose},
    limit::Kind,
};

impl Seat {
    pub(super) fn master_scopes(self) -> [Scope; 2] {
        [Whose::MastersOf(self.user), Whose::Masters].map(|whose| (self.queue as usize, whose))
    }
}

impl Ledger {
    /// What the scope's masters may hold together.
    fn master_cap(&self, (queue, whose): Scope) -> Amounts {
        let (view, used) = (&self.views[queue], self.tallies[queue].used);
        let share = self.tree.queues[queue].settings.master_percent / 100.0;
        std::array::from_fn(|r| {
            let free = self.views[0].maximum[r].saturating_sub(self.tallies[0].used[r]);
            let mut whole = view.maximum[r].min(used[r] + free).max(view.guarantee[r]);
            if whose != Whose::Masters && self.tree.queues[queue].user_caps.maximum[r].is_some() {
                whole = whole.min(view.user_maximum[r]);
            }
            (whole as f64 * share).round() as u64
        })
    }

    /// The first master of a queue may always start, and so may a user's if the queue has room.
    pub(super) fn check_master(&self, charge: Charge) -> Result<(), Limit> {
        for scope in charge.seat.master_scopes().into_iter().rev().filter(|_| charge.is_master) {
            let (used, cap) = (self.tally(scope).used, self.master_cap(scope));
            let is_over = |&r: &usize| charge.each[r] > 0 && used[r] + charge.each[r] > cap[r];
            if let Some(resource) = (0..3).find(is_over).filter(|_| used != [0; 3]) {
                let [used, needed, allowed] = [used, charge.each, cap].map(|all| all[resource]);
                let kind = Kind::Amount { resource, used, needed, allowed, held_for: None };
                return Err(self.limit(scope, kind));
            }
        }
        Ok(())
    }
}
