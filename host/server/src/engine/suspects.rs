//! Drains a node on which launches keep failing, before it eats the queue.
//!
//! A mistyped command fails to start anywhere, and must drain nothing. So the node is blamed only if
//! the same program starts on another, or if several users' launches fail on it.

use std::collections::{BTreeSet, VecDeque};

use heddle_core::{
    AskId, Exit, Instant, Millis, NodeId,
    units::{self, MINUTE, SECOND},
};
use rustc_hash::FxHashMap;

use super::Engine;
use crate::store::{self, read};

const FAILURES: u32 = 5;
const USERS: usize = 3;
/// One user's folder may be missing from a sound node, so the drain does not last.
const DRAINED_FOR: Millis = 10 * MINUTE;
/// By now, its node would have said that it could not start, unless that is holding failures back.
const SURELY_STARTED: Millis = 2 * SECOND;
const WITNESSES: usize = 32;

#[derive(Default)]
struct Streak {
    failures: u32,
    users: BTreeSet<String>,
    next_look: Instant,
}

#[derive(Default)]
pub(super) struct Suspects {
    streaks: FxHashMap<NodeId, Streak>,
    /// The latest stages of which a task has started and ended, with where and when.
    started: VecDeque<(AskId, NodeId, Instant)>,
    /// In order of when each comes back.
    drained: VecDeque<(Instant, NodeId)>,
}

impl Suspects {
    pub(super) fn next_timer(&self) -> Option<Instant> {
        self.drained.front().map(|(until, _)| *until)
    }

    pub(super) fn clear(&mut self, node: NodeId) {
        self.drained.retain(|(_, drained)| *drained != node);
    }
}

impl Engine {
    /// All that decides whether a task of the stage can start.
    fn launch_key(&self, ask: AskId) -> store::Result<impl PartialEq + use<>> {
        let found = read::stage(self.store.db(), ask)?;
        let command = found.stage.command.unwrap_or_default();
        Ok((
            found.user,
            command.argv.first().cloned(),
            command.cwd,
            command.container,
            command.output,
            command.error,
        ))
    }

    fn starts_elsewhere(&self, ask: AskId, node: NodeId) -> store::Result<bool> {
        let (now, owner) = (self.now(), self.cluster.owner(ask.job()));
        let is_sound = |other| other != node && !self.suspects.streaks.contains_key(&other);
        let settled =
            self.cluster.attempts().rev().skip_while(|a| a.started + SURELY_STARTED > now);
        let running =
            settled.filter(|a| is_sound(a.node) && self.cluster.owner(a.ask.job()) == owner);
        let ended =
            self.suspects.started.iter().filter(|(_, on, at)| is_sound(*on) && at + MINUTE > now);
        let witnesses =
            BTreeSet::from_iter(running.map(|a| a.ask).chain(ended.map(|(ask, ..)| *ask)));
        if witnesses.contains(&ask) {
            return Ok(true);
        }
        let key = self.launch_key(ask)?;
        for other in witnesses.into_iter().rev().take(WITNESSES) {
            match self.launch_key(other) {
                Ok(theirs) if theirs == key => return Ok(true),
                // One that has ended may have been deleted.
                Ok(_) | Err(store::SqlError::Content(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(false)
    }

    /// Call for each attempt that ends by itself, before the core hears of that.
    pub(super) fn judge_launch(
        &mut self,
        node: NodeId,
        ask: AskId,
        exit: &Exit,
    ) -> store::Result<()> {
        let (now, Suspects { streaks, started, drained }) =
            (self.cluster.now(), &mut self.suspects);
        let Exit::NotStarted(cause) = exit else {
            streaks.remove(&node);
            if started
                .back()
                .is_none_or(|&(last, on, at)| (last, on) != (ask, node) || at + SECOND < now)
            {
                started.push_back((ask, node, now));
                started.drain(..started.len().saturating_sub(WITNESSES));
            }
            return Ok(());
        };
        let streak = streaks.entry(node).or_default();
        streak.failures += 1;
        streak.users.extend(self.cluster.owner(ask.job()).map(|user| user.to_string()));
        let ready = self.cluster.gauges().fleet.ready as usize;
        let can_spare = ready > 1 && drained.len() < (ready + drained.len()).div_ceil(4);
        let is_new = drained.iter().all(|(_, known)| *known != node);
        if streak.failures < FAILURES || now < streak.next_look || !can_spare || !is_new {
            return Ok(());
        }
        streak.next_look = now + SECOND / 10;
        let (failures, is_widespread) = (streak.failures, streak.users.len() >= USERS);
        // A master chooses its containers' programs, so their stage says nothing of those.
        if is_widespread
            || (!self.cluster.role(ask).is_containers() && self.starts_elsewhere(ask, node)?)
        {
            self.suspects.drained.push_back((now + DRAINED_FOR, node));
            let time = units::duration(DRAINED_FOR);
            let note = format!(
                "drained for {time}, since {failures} launches in a row failed; job {} could not start: {cause}",
                ask.job()
            );
            self.set_suspicion(node, Some(note));
        }
        Ok(())
    }

    fn set_suspicion(&mut self, node: NodeId, note: Option<String>) {
        self.suspects.streaks.remove(&node);
        let Some(record) = self.agents.records.get_mut(&node) else { return };
        note.iter()
            .for_each(|note| tracing::warn!(node = record.spec.name, note, "the node is drained"));
        record.suspicion = note;
        self.cluster.set_drained(node, record.note().is_some());
    }

    pub(super) fn resume_suspects(&mut self) {
        let now = self.now();
        while let Some((_, node)) = self.suspects.drained.pop_front_if(|(until, _)| *until <= now) {
            self.set_suspicion(node, None);
        }
    }
}
