//! A master's requests for containers, and what its own end does to them.

use std::collections::BTreeMap;

use super::Cluster;
use crate::{
    Amounts, AskId, AttemptId, Effect, Ending, Exit, JobId, Level, NodeId, Outcome, RequestChange,
    RequestKey, Role, SpecError, StageSpec, Verdict, Wish,
    application::Application,
    job::{Job, Stage},
    limits,
    resources::Room,
};

impl Cluster {
    fn application(&mut self, job: JobId) -> Option<&mut Application> {
        self.jobs.get_mut(&job)?.application.as_deref_mut()
    }

    pub fn stage_spec(&self, ask: AskId) -> Option<&StageSpec> {
        self.stage(ask).map(|(_, stage)| &stage.spec)
    }

    pub fn role(&self, ask: AskId) -> Role {
        self.stage_spec(ask).map_or(Role::Plain, |spec| spec.role)
    }

    /// Whether its master may still ask for containers.
    pub fn takes_requests(&self, job: JobId) -> bool {
        self.stage(AskId::new(job, 0)).is_some_and(|(job, master)| {
            let is_undecided = job.application.as_ref().is_some_and(|a| !a.has_succeeded);
            is_undecided && job.verdict.is_none() && master.stopping == 0
        })
    }

    /// Gives a container the defaults of its application's queue, or refuses it.
    pub fn admit_container(
        &self,
        job: JobId,
        spec: &mut StageSpec,
    ) -> Result<(), crate::AdmissionError> {
        self.size_gpu_shares(std::slice::from_mut(spec));
        self.jobs.get(&job).map_or(Ok(()), |job| self.ledger.queue(job.seat).complete(spec))
    }

    /// How much more the application could hold, given its queue's limits and what is free.
    pub fn headroom(&self, job: JobId) -> Amounts {
        self.jobs.get(&job).map_or([0; 3], |job| self.ledger.spare(job.seat, true))
    }

    /// The most of each resource that one of its containers could have.
    pub fn largest_container(&self, job: JobId) -> Amounts {
        let Some(job) = self.jobs.get(&job) else { return [0; 3] };
        let own = &self.ledger.queue(job.seat).settings.nodes;
        let usable = self.nodes().iter().filter(|node| {
            node.state == crate::NodeState::Ready
                && node.spec.users.include(&job.view.owner.user)
                && own.iter().all(|constraint| node.spec.meets(constraint))
        });
        let most = self.ledger.spare(job.seat, false);
        usable
            .map(|node| crate::queue::amounts(&self.room_beside_master(job, node.id).total()))
            .fold([0; 3], |best, size| std::array::from_fn(|r| best[r].max(size[r].min(most[r]))))
    }

    /// Makes all of the changes or none. A request lasts while its total is above 0.
    pub fn request_containers(
        &mut self,
        id: JobId,
        changes: BTreeMap<RequestKey, RequestChange>,
    ) -> Result<(), SpecError> {
        let job = self.jobs.get(&id).filter(|_| self.takes_requests(id));
        let Some(application) = job.and_then(|job| job.application.as_ref()) else { return Ok(()) };
        let mut stages = self.stage_count(id) - 1;
        let mut idle = application.idle.clone();
        for (key, change) in &changes {
            let position = application.requests.get(key);
            let known = position.and_then(|position| application.wishes.get(position));
            let is_new = |place: &&_| known.is_none_or(|wish| !wish.places.contains_key(*place));
            let places = known.map_or(0, |wish| wish.places.len())
                + change.places.keys().filter(is_new).count();
            SpecError::count("places in one request", places, 0, limits::PLACES)?;
            let Some((level, spec)) = change.total.as_ref().filter(|t| t.0.count > 0) else {
                continue;
            };
            SpecError::count("containers in one request", level.count as usize, 0, limits::ASKED)?;
            spec.check(0)?;
            let fits = |position: &u32| self.serves(AskId::new(id, *position), spec);
            if !position.is_some_and(fits) {
                let reused = idle.iter().copied().find(fits);
                stages += usize::from(reused.is_none_or(|position| !idle.remove(&position)));
            }
        }
        SpecError::count("requests at once, and kinds of container", stages, 0, limits::REQUESTS)?;
        changes.into_iter().for_each(|(key, change)| _ = self.change_request(id, key, change));
        self.rank_requests(id);
        Ok(())
    }

    fn serves(&self, ask: AskId, wanted: &StageSpec) -> bool {
        self.stage(ask).is_some_and(|(_, Stage { spec, .. })| {
            (spec.role, &spec.each) == (wanted.role, &wanted.each)
                && *spec
                    == StageSpec { name: spec.name.clone(), tasks: spec.tasks, ..wanted.clone() }
        })
    }

    fn change_request(&mut self, id: JobId, key: RequestKey, change: RequestChange) -> Option<()> {
        let application = self.application(id)?;
        let known = application.requests.get(&key).map(|&position| AskId::new(id, position));
        let wish = known.and_then(|ask| application.wishes.get(&ask.stage()).cloned());
        let mut wish = wish.unwrap_or(Wish { request: key.1, ..Wish::default() });
        for (place, level) in change.places {
            match level.count {
                0 => wish.places.remove(&place),
                _ => wish.places.insert(place, level),
            };
        }
        let Some((Level { count, relax }, spec)) = change.total else {
            let count = self.stage(known?)?.1.unstarted();
            return self.set_wish(known?, count, Some(wish));
        };
        let kept = known.filter(|&ask| count > 0 && self.serves(ask, &spec));
        if let Some(old) = known.filter(|_| kept.is_none()) {
            self.set_wish(old, 0, None);
        }
        (count > 0).then_some(())?;
        let ask = kept.or_else(|| self.stage_for(id, spec))?;
        self.set_wish(ask, count, Some(Wish { relax, ..wish }))
    }

    /// One that is idle, or else a new one.
    fn stage_for(&mut self, id: JobId, spec: StageSpec) -> Option<AskId> {
        let idle = self.jobs.get(&id)?.application.as_ref()?.idle.iter();
        let mut idle = idle.map(|&position| AskId::new(id, position));
        if let Some(ask) = idle.find(|&ask| self.serves(ask, &spec)) {
            return Some(ask);
        }
        let job = self.jobs.get_mut(&id)?;
        let ask = AskId::new(id, job.stages.len() as u32);
        let spec =
            StageSpec { name: format!("containers-{}", ask.stage()).into(), tasks: 0, ..spec };
        let (nodes, user) = (&self.ledger.queue(job.seat).settings.nodes, &job.view.owner.user);
        let shape = self.shapes.acquire(ask, &spec, nodes, user, &mut self.fleet);
        self.fleet.mix.learn(&StageSpec { tasks: 1, ..spec.clone() });
        job.stages.push(Stage { is_growing: true, ..Stage::new(spec, shape, Default::default()) });
        job.unfinished_stages += 1;
        self.stage_count += 1;
        Some(ask)
    }

    /// Has the stage want `count` more containers than it has been granted.
    fn set_wish(&mut self, ask: AskId, count: u32, wish: Option<Wish>) -> Option<()> {
        if self.stage(ask)?.1.promised > count {
            self.break_promises(|promise| promise.ask == ask);
        }
        let job = self.jobs.get_mut(&ask.job())?;
        let (stage, application) =
            (&mut job.stages[ask.stage() as usize], job.application.as_mut()?);
        let tasks = (stage.progress.next_task + count).min(limits::TASKS_IN_STAGE);
        if stage.unstarted() == 0 {
            stage.progress.released = Some(self.now);
        }
        application.tasks = application.tasks + u64::from(tasks) - u64::from(stage.spec.tasks);
        stage.spec.tasks = tasks;
        self.index_wish(ask, wish);
        self.save_wish(ask);
        self.reshape_stage(ask);
        self.progressed(ask);
        self.needs_round = true;
        Some(())
    }

    pub(super) fn index_wish(&mut self, ask: AskId, wish: Option<Wish>) -> Option<()> {
        let (_, stage) = self.stage(ask)?;
        let Role::Containers { priority } = stage.spec.role else { return None };
        let (wish, position) = (wish.filter(|_| stage.unstarted() > 0), ask.stage());
        let application = self.application(ask.job())?;
        if let Some(old) = application.wishes.remove(&position) {
            application.requests.remove(&(priority, old.request));
        }
        application.idle.insert(position);
        let wish = wish?;
        application.idle.remove(&position);
        application.requests.insert((priority, wish.request), position);
        application.wishes.insert(position, wish);
        Some(())
    }

    fn wish(&self, ask: AskId) -> Option<&Wish> {
        self.jobs.get(&ask.job())?.application.as_ref()?.wishes.get(&ask.stage())
    }

    /// Whether each grant changes where the next should go.
    pub(super) fn is_located(&self, ask: AskId) -> bool {
        self.wish(ask).is_some_and(|wish| !wish.places.is_empty())
    }

    pub(super) fn save_wish(&mut self, ask: AskId) -> Option<()> {
        let (job, stage) = self.stage(ask)?;
        let (spec, job_tasks) = (stage.spec.clone().into(), job.application.as_ref()?.tasks);
        self.effects.push(Effect::Requested {
            ask,
            spec,
            job_tasks,
            wish: self.wish(ask).cloned(),
        });
        Some(())
    }

    /// What the node would have free if nothing but the application's master ran.
    fn room_beside_master(&self, job: &Job, node: NodeId) -> Room {
        let (mut room, master) = (Room::empty_node(&self.fleet[node].spec), &job.stages[0]);
        let here =
            master.running.iter().filter_map(|&id| self.attempt(id)).filter(|a| a.node == node);
        here.for_each(|attempt| room.take(&master.spec.each, &attempt.gpus));
        room
    }

    pub(super) fn fits_beside_master(&self, job: &Job, stage: &Stage) -> bool {
        let shape = &self.shapes[stage.shape];
        let fits = |node| shape.need.slots(&self.room_beside_master(job, node), 0) > 0;
        shape.holdable && self.fleet.pools[shape.pool.0].nodes().any(fits)
    }

    /// Holds back what is less urgent than the first request that any node could serve.
    pub(super) fn rank_requests(&mut self, id: JobId) -> Option<()> {
        let job = self.jobs.get(&id)?;
        let application = job.application.as_ref()?;
        let leads = |position: &u32| {
            application.wishes.get(position).is_some_and(|wish| wish.relax)
                && self.fits_beside_master(job, &job.stages[*position as usize])
        };
        let first = application.requests.iter().find(|(_, position)| leads(position));
        let urgency = first.map(|((priority, _), _)| *priority);
        let application = self.jobs.get_mut(&id)?.application.as_mut()?;
        let before = std::mem::replace(&mut application.urgency, urgency);
        let [before, now] = [before, urgency].map(|priority| priority.unwrap_or(i32::MAX));
        let between = (before.min(now), u64::MAX)..=(before.max(now), u64::MAX);
        let moved = Vec::from_iter(application.requests.range(between).map(|(_, at)| *at));
        self.needs_round |= before != now;
        moved.into_iter().for_each(|position| self.touch(AskId::new(id, position)));
        Some(())
    }

    /// Call when a container has been booked, and [`Self::relocate`] once shapes may change.
    pub(super) fn note_grant(
        &mut self,
        ask: AskId,
        attempt: AttemptId,
        node: NodeId,
    ) -> Option<()> {
        let application = self.jobs.get_mut(&ask.job())?.application.as_mut()?;
        let met = application.wishes.get_mut(&ask.stage())?.meet(&self.fleet[node].spec);
        let is_met = self.stage(ask)?.1.unstarted() == 0;
        if is_met || !met.places.is_empty() {
            self.relocated.push(ask);
        }
        if is_met {
            self.index_wish(ask, None);
        }
        self.effects.push(Effect::Granted { attempt, met });
        Some(())
    }

    pub(super) fn relocate(&mut self) {
        while let Some(ask) = self.relocated.pop() {
            self.reshape_stage(ask);
            self.touch(ask);
            self.rank_requests(ask.job());
            self.needs_round |= self.is_located(ask);
        }
    }

    /// Asks again for a container that was lost before its master heard of it.
    pub fn ask_again(&mut self, ask: AskId, met: Wish) -> Option<()> {
        let (job, stage) = self.stage(ask)?;
        let Role::Containers { priority } = stage.spec.role else { return None };
        let key = (priority, met.request);
        let now = job.application.as_ref()?.requests.get(&key).map(|&at| AskId::new(ask.job(), at));
        let (stage, wish) = (self.stage(now.unwrap_or(ask))?.1, now.and_then(|now| self.wish(now)));
        let mut places = met.places;
        for (place, level) in &mut places {
            level.count += wish.and_then(|wish| wish.places.get(place)).map_or(0, |now| now.count);
        }
        let count = wish.map_or(0, |_| stage.unstarted()) + 1;
        let level = Level { count, relax: wish.map_or(met.relax, |wish| wish.relax) };
        let total = Some((level, StageSpec { tasks: 1, ..stage.spec.clone() }));
        self.request_containers(ask.job(), [(key, RequestChange { total, places })].into()).ok()
    }

    fn requests_of(&mut self, id: JobId) -> Vec<AskId> {
        let positions = self.application(id).into_iter().flat_map(|a| a.wishes.keys());
        positions.map(|&position| AskId::new(id, position)).collect()
    }

    /// Names nodes, and racks after a slash, that get no more of its containers.
    pub fn set_blacklist<'a>(&mut self, id: JobId, places: impl Iterator<Item = &'a str>) {
        let Some(application) = self.application(id) else { return };
        application.set_blacklist(places);
        self.relocated = self.requests_of(id).into_iter().chain(self.relocated.drain(..)).collect();
        self.relocate();
        self.needs_round = true;
    }

    pub fn clear_requests(&mut self, id: JobId) {
        self.requests_of(id).into_iter().for_each(|ask| _ = self.set_wish(ask, 0, None));
        self.set_blacklist(id, std::iter::empty());
        self.rank_requests(id);
    }

    /// Stops a container for its master.
    pub fn release(&mut self, container: AttemptId) {
        if self.attempt(container).is_some_and(|found| self.role(found.ask).is_containers()) {
            self.stop(container, Outcome::Cancelled);
        }
    }

    /// Stops a master that has been silent for too long. That uses up one of its attempts.
    pub fn dismiss(&mut self, master: AttemptId) {
        self.stop(master, Outcome::Failed);
    }

    /// Takes the master's word for the result. The job ends when the master has exited.
    pub fn finish_application(&mut self, id: JobId, result: Result<(), String>) {
        let is_open = |job: &&mut Box<Job>| job.verdict.is_none();
        let application =
            self.jobs.get_mut(&id).filter(is_open).and_then(|j| j.application.as_mut());
        let Some(application) = application.filter(|a| !a.has_succeeded) else { return };
        application.has_succeeded = result.is_ok();
        if let Err(cause) = result {
            let ending = Ending { outcome: Outcome::Failed, exit: Exit::GaveUp(cause) };
            self.judge(id, Verdict::Failed { stage: 0, task: 0, ending });
        }
        self.drop_containers(id, false);
    }

    pub(super) fn drop_containers(&mut self, id: JobId, keep_running: bool) {
        self.clear_requests(id);
        for ask in self.asks_of(id).skip(1).filter(|_| !keep_running) {
            self.stop_stage(ask, Outcome::Cancelled);
        }
    }

    /// Call when the master is over for good. Its containers' stages can then close.
    pub(super) fn wind_up(&mut self, id: JobId, changed: &mut Vec<AskId>) {
        self.drop_containers(id, false);
        for ask in self.asks_of(id).skip(1) {
            self.stage_mut(ask).into_iter().for_each(|stage| stage.is_growing = false);
            changed.push(ask);
        }
    }
}
