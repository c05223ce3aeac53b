//! An attempt's life: its start, the order to stop, its end, and whether its task runs again.

use super::Cluster;
use crate::{
    AskId, Attempt, AttemptId, Devices, Effect, Ending, Event, Instant, NodeId, Outcome, Report,
    Role, Run, Task, Verdict, node::Booking,
};

impl Cluster {
    /// Starts the ask's next task. The caller has checked that there is one, and room for it.
    pub(super) fn start(&mut self, ask: AskId, node: NodeId, gpus: Devices) -> Option<AttemptId> {
        let (id, started) = (AttemptId(self.last_attempt.0 + 1), self.now);
        let charge = self.stage(ask).map(|(job, stage)| job.charge(stage))?;
        if self.ledger.note_start(charge) {
            self.ease(Some(charge.seat));
            self.needs_round = true;
        }
        self.begin(ask.job());
        let job = self.jobs.get_mut(&ask.job())?;
        if !std::mem::replace(&mut job.has_started, true) {
            self.effects.push(Effect::JobStarted { job: ask.job(), submitted: job.view.submitted });
        }
        let stage = &mut job.stages[ask.stage() as usize];
        let task = stage.take_task();
        stage.progress.running += 1;
        stage.senior = None;
        let due = stage.spec.time_limit.map(|limit| started + limit);
        let attempt = Attempt {
            id,
            ask,
            task,
            node,
            gpus,
            started,
            due,
            stopping: None,
            is_copy: false,
            original_outcome: None,
            last_number: task.attempt,
        };
        self.effects.push(Effect::Started(attempt.clone()));
        self.book(attempt);
        self.note_grant(ask, id, node);
        self.progressed(ask);
        Some(id)
    }

    /// Enters a new or restored attempt in every index.
    pub(super) fn book(&mut self, attempt: Attempt) {
        let frees_at = match attempt.stopping {
            Some(cause) => self.now + self.time_to_stop(attempt.ask, cause),
            None => self.gone_by(&attempt),
        };
        let Some(job) = self.jobs.get_mut(&attempt.ask.job()) else { return };
        let charge = job.charge(&job.stages[attempt.ask.stage() as usize]);
        self.ledger.hold(charge, 1);
        self.booked = std::array::from_fn(|r| self.booked[r] + charge.each[r]);
        let stage = &mut job.stages[attempt.ask.stage() as usize];
        stage.running.insert(attempt.id);
        stage.stopping += u32::from(attempt.stopping.is_some());
        match attempt.stopping {
            None if stage.spec.requeue_on.preempt => {
                self.preemptions.marked.insert((job.seat.queue, attempt.id));
            }
            Some(Outcome::Preempted) => _ = self.preemptions.leaving.insert(attempt.id),
            _ => {}
        }
        self.shapes[stage.shape].count_presence(attempt.node, 1);
        self.fleet.change_room(attempt.node, |room| room.take(&stage.spec.each, &attempt.gpus));
        let booking =
            Booking { each: stage.spec.each.clone(), gpus: attempt.gpus.clone(), frees_at };
        let node = self.fleet.node_mut(attempt.node);
        node.mark(&booking, 1);
        node.attempts.insert(place_in_line(&attempt), booking);
        self.mark_running(charge, &attempt, 1);
        self.due.extend(attempt.due.map(|due| ((due, attempt.id), attempt.node)));
        self.last_attempt = self.last_attempt.max(attempt.id);
        self.tell(Event::AttemptRunning(attempt.clone()));
        self.attempts.insert(attempt.id, attempt);
    }

    fn unbook(&mut self, id: AttemptId) -> Option<Attempt> {
        let attempt = self.attempts.remove(&id)?;
        let job = self.jobs.get_mut(&attempt.ask.job())?;
        let seat = job.seat;
        let charge = job.charge(&job.stages[attempt.ask.stage() as usize]);
        self.ledger.hold(charge, -1);
        self.booked = std::array::from_fn(|r| self.booked[r] - charge.each[r]);
        self.preemptions.marked.remove(&(seat.queue, id));
        self.preemptions.leaving.remove(&id);
        let stage = &mut job.stages[attempt.ask.stage() as usize];
        stage.running.remove(&id);
        stage.stopping -= u32::from(attempt.stopping.is_some());
        self.shapes[stage.shape].count_presence(attempt.node, -1);
        self.fleet.change_room(attempt.node, |room| room.give(&stage.spec.each, &attempt.gpus));
        let node = self.fleet.node_mut(attempt.node);
        node.attempts.remove(&place_in_line(&attempt)).inspect(|booking| node.mark(booking, -1));
        node.shrunk = node.shrunk && node.free.is_overdrawn();
        if let Some(due) = attempt.due {
            self.due.remove(&(due, id));
        }
        self.mark_running(charge, &attempt, -1);
        self.ease(Some(seat));
        Some(attempt)
    }

    /// The first cause stands, except that nothing undoes a twin's success.
    pub(super) fn stop(&mut self, id: AttemptId, cause: Outcome) {
        let is_news =
            |attempt: &&mut Attempt| attempt.stopping.is_none() || cause == Outcome::Superseded;
        let Some(attempt) = self.attempts.get_mut(&id).filter(is_news) else { return };
        let (ask, before) = (attempt.ask, attempt.stopping.replace(cause));
        self.effects.push(Effect::Stopping(attempt.clone()));
        if cause == Outcome::Preempted {
            self.preemptions.leaving.insert(id);
        }
        if let Some(job) = self.jobs.get_mut(&ask.job()).filter(|_| before.is_none()) {
            job.stages[ask.stage() as usize].stopping += 1;
            self.preemptions.marked.remove(&(job.seat.queue, id));
            let gone_by = self.now + self.time_to_stop(ask, cause);
            self.set_frees_at(id, |_| gone_by);
        }
        self.touch(ask);
    }

    /// Changes when the attempt is taken to be gone, and gives what that was.
    pub(super) fn set_frees_at(
        &mut self,
        id: AttemptId,
        new: impl Fn(Instant) -> Instant,
    ) -> Instant {
        let Some(attempt) = self.attempts.get(&id) else { return Instant::MAX };
        let (node, place) = (self.fleet.node_mut(attempt.node), place_in_line(attempt));
        let Some(mut booking) = node.attempts.remove(&place) else { return Instant::MAX };
        let before = booking.frees_at;
        node.mark(&booking, -1);
        booking.frees_at = new(before);
        node.mark(&booking, 1);
        node.attempts.insert(place, booking);
        before
    }

    pub(super) fn stop_stage(&mut self, ask: AskId, cause: Outcome) {
        let running = self.stage(ask).map(|(_, stage)| stage.running.clone());
        running.into_iter().flatten().for_each(|attempt| self.stop(attempt, cause));
    }

    /// Frees the attempt's resources and decides what follows.
    /// A report on an attempt that has already ended changes nothing.
    pub fn attempt_ended(&mut self, id: AttemptId, report: Report) {
        let Some(attempt) = self.unbook(id) else { return };
        self.needs_round = true;
        let ask = attempt.ask;
        let at = self.now.saturating_sub(report.age).max(attempt.started);
        let spec =
            self.stage(ask).map(|(_, stage)| (stage.spec.role, stage.spec.requeue_on.timeout));
        let (role, carries_on) = spec.unwrap_or((Role::Plain, false));
        let mut ending = Ending::new(report, attempt.stopping, carries_on);
        let application = self.jobs.get(&ask.job()).and_then(|job| job.application.as_ref());
        if role.is_master() && application.is_some_and(|a| a.has_succeeded) {
            ending.outcome = Outcome::Succeeded;
        }
        self.tell(Event::AttemptEnded { attempt: id, ask, outcome: ending.outcome });
        self.effects.push(Effect::Ended { attempt: attempt.clone(), ending: ending.clone(), at });
        let (outcome, took) = (ending.outcome, at - attempt.started);
        self.note_pace(&attempt, outcome, took);
        if let Some(stage) = self.stage_mut(ask).filter(|_| outcome == Outcome::Succeeded) {
            stage.progress.run_millis += took;
        }
        let twin = self.leave_race(id, outcome);
        if twin.is_none() {
            self.count_ending(&attempt, ending);
        }
        self.remember(&attempt, at);
        if let Role::Master { keeps_containers } = role {
            self.drop_containers(ask.job(), keeps_containers);
        }
        self.settle(vec![ask]);
        if !self.preemptions.promises.is_empty() {
            self.keep_promises();
        }
        twin.into_iter().for_each(|twin| self.drop_absent_loser(twin));
    }

    fn count_ending(&mut self, attempt: &Attempt, ending: Ending) {
        let ask = attempt.ask;
        let Some(job) = self.jobs.get_mut(&ask.job()) else { return };
        let (is_cancelled, is_judged) = (job.is_cancelled(), job.verdict.is_some());
        let stage = &mut job.stages[ask.stage() as usize];
        // A copy's failure takes away no right that the original's end gave.
        let task = Task { attempt: attempt.last_number, ..attempt.task };
        let outcomes = [ending.outcome].into_iter().chain(attempt.original_outcome);
        let rerun =
            outcomes.filter_map(|o| stage.rerun(task, o)).min_by_key(|task| task.retries_used);
        let delay = stage.spec.pacing().retry_delay;
        let is_delayed =
            delay > 0 && rerun.is_some_and(|next| next.retries_used > task.retries_used);
        let not_before = is_delayed.then_some(self.now + delay);
        let (role, progress, mut again) = (stage.spec.role, &mut stage.progress, None);
        // A master that has given its verdict has nothing left to do.
        let rerun = rerun.filter(|_| !(role.is_master() && is_judged));
        progress.running -= 1;
        let is_gang = stage.spec.gang;
        // The first member to fail decides for its gang. The rest go down because of it.
        let is_bystander = is_gang && progress.failed + progress.cancelled > 0;
        let mut failed = false;
        match (ending.outcome, rerun) {
            (Outcome::Succeeded | Outcome::Superseded, _) => progress.succeeded += 1,
            _ if is_cancelled || is_bystander => progress.cancelled += 1,
            (Outcome::Cancelled, _) if role.is_containers() => progress.cancelled += 1,
            _ if role.is_containers() => progress.failed += 1,
            (_, Some(task)) if !is_gang => again = Some(task),
            (_, rerun) => {
                failed = true;
                progress.failed += 1;
                if let Some(task) = rerun {
                    progress.gang_restarting = true;
                    progress.gang_reruns += 1;
                    progress.released = not_before.or(progress.released);
                    progress.gang_retries_used = task.retries_used;
                }
            }
        }
        if progress.gang_restarting && progress.running == 0 {
            *progress = crate::Progress {
                released: progress.released,
                gang_reruns: progress.gang_reruns,
                gang_retries_used: progress.gang_retries_used,
                ..Default::default()
            };
            self.rest_gang(ask);
        }
        if let Some(task) = again {
            let not_before = not_before.unwrap_or(0);
            self.put_back(ask, task, not_before);
            self.effects.push(Effect::Requeued { ask, task, not_before });
        }
        if failed && is_gang {
            self.stop_stage(ask, Outcome::Cancelled);
        }
        if failed && rerun.is_none() && !is_judged {
            let (stage, task) = (ask.stage(), attempt.task.index);
            self.judge(ask.job(), Verdict::Failed { stage, task, ending });
        }
    }

    /// Adds the attempt to its owner's usage and, if it was its stage's last, to their past runs.
    fn remember(&mut self, attempt: &Attempt, ended: Instant) {
        let Some(job) = self.jobs.get(&attempt.ask.job()) else { return };
        let stage = &job.stages[attempt.ask.stage() as usize];
        let (user, each) = (&job.view.owner.user, &stage.spec.each);
        let account = (user.clone(), job.view.queue.clone());
        self.history.charge(account, each, (attempt.started, ended), |added, total| {
            self.effects.push(Effect::Used(added));
            self.notes.extend(total.map(|total| super::journal::Note::Event(Event::Used(total))));
        });
        if stage.is_over() && !job.is_cancelled() {
            let run = Run {
                user: user.clone(),
                number: self.history.next_run_number(user),
                tasks: stage.spec.tasks,
                cpu_millis: each.cpu_millis,
                gpu_millis: each.gpu_millis,
                time_limit: stage.spec.time_limit,
                took: stage.mean_run_time().unwrap_or(ended - attempt.started),
                ended,
            };
            self.history.add_run(run.clone());
            self.effects.push(Effect::Ran(run.clone()));
            self.tell(Event::Ran(run));
        }
    }
}

/// The attempt's key in its node's list.
pub(super) fn place_in_line(attempt: &Attempt) -> (Instant, AttemptId) {
    (attempt.due.unwrap_or(Instant::MAX), attempt.id)
}
