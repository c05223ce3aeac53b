//! Collects changes for policies and for the store. An ask that changes often is sent once.

use super::Cluster;
use crate::{
    AskId, AskView, Effect, Event, JobId,
    job::{Job, Stage},
    queue::Charge,
};

pub(super) enum Note {
    /// These two are filled in when they are taken, so that they carry the latest state.
    Job(JobId),
    Ask(AskId),
    Event(Event),
}

impl Cluster {
    /// What policies have not yet been told, in order.
    pub fn take_events(&mut self) -> Vec<Event> {
        self.relocate();
        self.review_shapes();
        let mut notes = std::mem::take(&mut self.notes);
        let events = notes.drain(..).filter_map(|note| self.event_for(note)).collect();
        notes.shrink_to(1_024);
        self.notes = notes;
        events
    }

    fn event_for(&mut self, note: Note) -> Option<Event> {
        match note {
            Note::Job(id) => {
                let job = self.jobs.get_mut(&id)?;
                job.announced = true;
                Some(Event::JobChanged(job.view.clone()))
            }
            Note::Ask(ask) => {
                self.stage_mut(ask)?.untold = false;
                let (job, stage) = self.stage(ask)?;
                Some(Event::AskChanged(self.ask_view(ask, job, stage)))
            }
            Note::Event(event) => Some(event),
        }
    }

    /// What has not yet been stored and acted on, in order.
    pub fn take_effects(&mut self) -> Vec<Effect> {
        while let Some(ask) = self.unsaved.pop() {
            if let Some(stage) = self.stage_mut(ask) {
                stage.unsaved = false;
                let progress = stage.progress;
                self.effects.push(Effect::Progressed { ask, progress });
                if self.is_located(ask) {
                    self.save_wish(ask);
                }
            }
        }
        std::mem::take(&mut self.effects)
    }

    /// The nodes whose state or description has changed since the last call.
    pub fn take_changed_nodes(&mut self) -> std::collections::BTreeSet<crate::NodeId> {
        std::mem::take(&mut self.changed_nodes)
    }

    pub(super) fn tell(&mut self, event: Event) {
        self.notes.push(Note::Event(event));
    }

    /// Call after any change to what policies know of an ask.
    pub(super) fn touch(&mut self, ask: AskId) {
        self.touch_and(ask, false);
    }

    /// Call after any change to a stage's progress.
    pub(super) fn progressed(&mut self, ask: AskId) {
        self.touch_and(ask, true);
    }

    fn touch_and(&mut self, ask: AskId, save: bool) {
        let Some(job) = self.jobs.get_mut(&ask.job()) else { return };
        let stage = &job.stages[ask.stage() as usize];
        if stage.closed {
            return;
        }
        let (ready, charge) = (job.ready(stage), job.charge(stage));
        let stage = &mut job.stages[ask.stage() as usize];
        let before = std::mem::replace(&mut stage.wanted, ready);
        if before != ready {
            self.ledger.want(charge, i64::from(ready) - i64::from(before));
            self.waiting_tasks = self.waiting_tasks + u64::from(ready) - u64::from(before);
        }
        if before == 0 && ready > 0 {
            self.shapes[stage.shape].waiting.insert(ask);
            self.waiting_asks += 1;
        } else if before > 0 && ready == 0 {
            let shape = &mut self.shapes[stage.shape];
            shape.waiting.remove(&ask);
            shape.skipping.take_if(|_| shape.waiting.is_empty());
            self.waiting_asks -= 1;
        }
        if !std::mem::replace(&mut stage.untold, true) {
            self.notes.push(Note::Ask(ask));
        }
        if save && !std::mem::replace(&mut stage.unsaved, true) {
            self.unsaved.push(ask);
        }
        let can_start = ready > 0 && self.shapes[stage.shape].holdable;
        if !can_start && self.ledger.forget(ask, charge.seat) {
            self.ease(Some(charge.seat));
            self.needs_round = true;
        }
    }

    pub(super) fn ask_view(&self, id: AskId, job: &Job, stage: &Stage) -> AskView {
        let is_policys = self.shapes[stage.shape].holdable && !self.plans.slots.contains_key(&id);
        let pending = if is_policys { job.ready(stage) } else { 0 };
        let earlier = if stage.waits_for > 0 { &*stage.spec.after } else { &[] };
        let unfinished = earlier.iter().filter(|&&s| !job.stages[s as usize].closed);
        let charge = job.charge(stage);
        let [account, account_once_begun] =
            [charge, Charge { is_first: false, ..charge }].map(|c| self.ledger.account(c));
        AskView {
            id,
            shape: stage.shape,
            account,
            account_once_begun,
            each: stage.spec.each.clone(),
            priority: job.view.priority,
            after: unfinished.map(|&s| AskId::new(id.job(), s)).collect(),
            waiting_since: stage.progress.released.unwrap_or(job.view.submitted),
            pending,
            blocked: stage.unstarted() - pending - stage.promised,
            promised: stage.promised,
            running: stage.progress.running,
            copies: stage.running.len() as u32 - stage.progress.running,
            stopping: stage.stopping,
            finished: stage.progress.ended(),
            gang: stage.spec.gang,
            preemptible: stage.spec.requeue_on.preempt,
            speculative: job.may_speculate(stage),
            time_limit: stage.spec.time_limit,
            expected_duration: stage.mean_run_time().or(stage.spec.estimate),
        }
    }
}
