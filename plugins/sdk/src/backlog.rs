//! Waiting asks in an order of the policy's choosing, with the ways of serving them.

use std::cmp::Reverse;

use heddle_share::{
    backlog::{self, Room, Stop},
    lanes::{Entry, Length},
};

use crate::{
    AccountId, Ask, AskId, Basis, Event, JobId, Millis, ShapeId,
    cluster::{self, Refusal, Target},
};

pub(crate) fn entry<K>(key: K, ask: &Ask, expected: Option<Millis>) -> Entry<K> {
    let Ask { job, shape, account, pending, time_limit, .. } = *ask;
    Entry { key, job, shape, account, length: Length::new(time_limit, expected), pending }
}

struct Host;

impl Room for Host {
    fn place(&mut self, ask: AskId, expected: Option<Millis>) -> Result<u32, Stop> {
        match cluster::place(ask, &Target::Pack, u32::MAX, expected) {
            Ok(started) => Ok(started.len() as u32),
            Err(Refusal::OverLimit) => Err(Stop::OverLimit),
            Err(Refusal::Reserved) => Err(Stop::Reserved),
            Err(_) => Err(Stop::Other),
        }
    }

    fn reserve(&mut self, ask: AskId, patient: bool) {
        // A refusal means that there is nothing to hold, so there is nothing to protect.
        let _ = cluster::reserve(ask, patient);
    }

    fn openings(&mut self) -> impl Iterator<Item = (ShapeId, Option<Millis>)> {
        cluster::openings().into_iter().map(|opening| (opening.shape, opening.within))
    }
}

/// Lower keys go first, and equal keys in order of arrival. Asks that are over a limit of their
/// queue step aside until [`Self::ease`]. A round costs what it starts, and not what waits.
pub struct Backlog<K>(backlog::Backlog<K>);

impl<K> Default for Backlog<K> {
    fn default() -> Self {
        Self(Default::default())
    }
}

impl<K: Ord + Copy> Backlog<K> {
    /// Follows what an event says about asks and limits. `key` gives an ask its place.
    pub fn observe_by(&mut self, event: &Event, key: impl FnOnce(&Ask) -> K) {
        match event {
            Event::AskChanged(ask) => self.update(key(ask), ask),
            Event::AskRemoved(ask) => self.remove(*ask),
            Event::LimitEased(account) => self.ease(*account),
            _ => {}
        }
    }

    /// Adds or moves the ask, or drops it if none of its tasks is pending.
    pub fn update(&mut self, key: K, ask: &Ask) {
        self.update_expecting(key, ask, None);
    }

    /// Like [`Self::update`], with how long the policy expects each task to take.
    pub fn update_expecting(&mut self, key: K, ask: &Ask, expected: Option<Millis>) {
        self.0.set(ask.id, entry(key, ask, expected));
    }

    pub fn remove(&mut self, ask: AskId) {
        self.0.remove(ask);
    }

    /// Call for each [`Event::LimitEased`].
    pub fn ease(&mut self, account: AccountId) {
        self.0.ease(account);
    }

    /// The job at the head of the line.
    pub fn first_job(&self) -> Option<JobId> {
        self.0.first_job()
    }

    /// Starts as many of the ask's tasks as it can. Succeeds if that was all of them.
    pub fn start(&mut self, ask: AskId, basis: Basis) -> Result<(), Stop> {
        self.0.start(&mut Host, ask, basis)
    }

    /// Starts asks from the head of the line until one does not fit, and returns that one.
    pub fn start_in_order(&mut self) -> Option<AskId> {
        self.0.start_in_order(&mut Host)
    }

    /// Starts asks in order, reserves room for the first that does not fit, and fills the gaps.
    pub fn start_all(&mut self, patient: bool, basis: Basis) {
        self.0.start_all(&mut Host, patient, basis);
    }

    /// Starts, in order, everything that fits and that this round's reservations allow.
    pub fn fill_gaps(&mut self, basis: Basis) {
        self.0.fill_gaps(&mut Host, basis);
    }
}

/// A backlog in order of priority, then arrival.
pub type ByArrival = Backlog<Reverse<i32>>;

impl ByArrival {
    pub fn observe(&mut self, event: Event) {
        self.observe_by(&event, |ask| Reverse(ask.priority));
    }
}
