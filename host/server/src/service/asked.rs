//! What has been asked of agents, by request number, until their streams arrive.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use crate::Error;

/// Each with the node that was asked.
pub(super) struct Asked<T>(Arc<Mutex<HashMap<u64, (String, T)>>>);

/// Dropping it withdraws the request.
pub(super) struct Pending<T> {
    pub(super) number: u64,
    table: Asked<T>,
}

impl<T> Clone for Asked<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Default for Asked<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T> Asked<T> {
    fn entries(&self) -> MutexGuard<'_, HashMap<u64, (String, T)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn open(&self, node: &str, waiter: T) -> Pending<T> {
        // A count would start afresh with the host, and a late answer could reach another user.
        let number = rand::random();
        self.entries().insert(number, (node.into(), waiter));
        Pending { number, table: self.clone() }
    }

    /// `from` is `None` for an agent of the host's own operator, who may speak for any node.
    pub(super) fn claim(&self, number: u64, from: Option<&str>) -> Result<Option<T>, Error> {
        match self.entries().entry(number) {
            Entry::Occupied(asked) if from.is_none_or(|node| asked.get().0 == node) => {
                Ok(Some(asked.remove().1))
            }
            Entry::Occupied(_) => Err(Error::Denied("that was asked of another node".into())),
            Entry::Vacant(_) => Ok(None),
        }
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        self.table.entries().remove(&self.number);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_node_that_was_asked_can_answer_and_only_once() {
        let asked = Asked::default();
        let pending = asked.open("n", 7);
        assert!(matches!(asked.claim(pending.number, Some("m")), Err(Error::Denied(_))));
        assert!(matches!(asked.claim(pending.number, Some("n")), Ok(Some(7))));
        assert!(matches!(asked.claim(pending.number, Some("n")), Ok(None)));
    }
}
