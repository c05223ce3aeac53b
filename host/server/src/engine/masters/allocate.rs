//! A request is applied once, and has one answer. That is made after a round and stored with it, so
//! an ask and its grant cost one commit together.

use heddle_core::{Amounts, AttemptId, JobId, Millis, Node, units::MINUTE};
use heddle_proto::{AllocateRequest, AllocateResponse, NodeReport, Order, Preemption, Resources};
use tokio::sync::oneshot;

use super::{Application, asks};
use crate::{Error, engine::Engine, spec, store};

const LONGEST_WAIT: Millis = MINUTE;
/// More wait for the next answer, so that each is small enough to store and to send.
const NEWS_IN_ANSWER: usize = 1_000;

pub(super) fn resources([cpu_millis, memory_mib, gpu_millis]: Amounts) -> Resources {
    Resources { cpu_millis, memory_mib, gpu_millis, ..Resources::default() }
}

pub(super) fn node_report(node: &Node) -> NodeReport {
    NodeReport {
        name: node.spec().name.to_string(),
        rack: node.spec().rack.to_string(),
        state: <&str>::from(node.state()).into(),
        capacity: Some(spec::resources_to_proto(&node.spec().capacity)),
    }
}

impl Application {
    fn response_id(&self) -> u64 {
        self.record.answer.as_ref().map_or(0, |answer| answer.response_id)
    }

    fn has_news(&self) -> bool {
        !(self.news.is_empty() && self.preempted.is_empty() && self.changed_nodes.is_empty())
    }
}

impl Engine {
    pub(crate) fn allocate(
        &mut self,
        job: JobId,
        request: AllocateRequest,
    ) -> Result<oneshot::Receiver<AllocateResponse>, Error> {
        let (caller, answer) = oneshot::channel();
        let application = self.masters.calling(job)?;
        let (due, given) = (application.response_id(), request.response_id);
        let at_once = match &application.record.answer {
            _ if application.record.status.is_none() => {
                Some(AllocateResponse { order: Order::Resync.into(), ..Default::default() })
            }
            _ if given == due => None,
            Some(last) if given == due - 1 => Some(last.clone()),
            _ => {
                return Err(Error::Invalid(format!(
                    "the response id is {given}, and {due} is due"
                )));
            }
        };
        if let Some(at_once) = at_once {
            let _ = caller.send(at_once);
            return Ok(answer);
        }
        let wait = request.wait_ms.min(LONGEST_WAIT).min(self.config.master_silent_after / 2);
        if !application.record.is_applied {
            self.apply(job, request)?;
        }
        let application = self.masters.calling(job)?;
        application.answer_by = self.cluster.now() + wait;
        application.callers.retain(|caller| !caller.is_closed());
        application.callers.push(caller);
        Ok(answer)
    }

    /// After an error, nothing has changed.
    fn apply(&mut self, job: JobId, request: AllocateRequest) -> Result<(), Error> {
        let AllocateRequest { asks, release, blacklist_add, blacklist_remove, progress, .. } =
            request;
        if progress.is_some_and(|done| !(0.0..=1.0).contains(&done)) {
            return Err(Error::Invalid("progress must be from 0 to 1".into()));
        }
        let changes = self.read_asks(job, asks)?;
        let record = &mut self.masters.calling(job)?.record;
        let blacklist = asks::new_blacklist(&record.blacklist, blacklist_add, &blacklist_remove)?;
        self.cluster.request_containers(job, changes)?;
        if let Some(places) = blacklist {
            self.cluster.set_blacklist(job, places.iter().map(String::as_str));
            record.blacklist = places;
        }
        if let Some((status, done)) = record.status.as_mut().zip(progress)
            && status.progress.replace(done) != Some(done)
        {
            self.cluster.report_progress(AttemptId(record.attempt), done, 0);
        }
        record.is_applied = true;
        self.store.save_master(job, record)?;
        self.release_own(job, &release)
    }

    /// Call last in a batch.
    pub(in crate::engine) fn answer_masters(
        &mut self,
        changed: &std::collections::BTreeSet<heddle_core::NodeId>,
    ) -> store::Result<()> {
        if !changed.is_empty() {
            for (job, application) in &mut self.masters.applications {
                application.changed_nodes.extend(changed);
                self.masters.stirred.insert(*job);
            }
        }
        for job in std::mem::take(&mut self.masters.stirred) {
            self.answer(job)?;
            self.set_master_timer(job);
        }
        Ok(())
    }

    fn answer(&mut self, job: JobId) -> store::Result<()> {
        let Some(application) = self.masters.applications.get_mut(&job) else { return Ok(()) };
        let (now, carries_on) = (self.cluster.now(), self.cluster.takes_requests(job));
        let is_due = application.has_news() || !carries_on || application.answer_by <= now;
        if application.callers.is_empty() || !is_due {
            return Ok(());
        }
        let grace_ms = self.cluster.grace(heddle_core::AskId::new(job, 0));
        let nodes =
            std::iter::from_fn(|| application.changed_nodes.pop_first()).take(NEWS_IN_ANSWER);
        let changed_nodes = nodes.filter_map(|id| self.cluster.node(id)).map(node_report).collect();
        let preempted = std::mem::take(&mut application.preempted).into_iter();
        let mut answer = AllocateResponse {
            response_id: application.response_id() + 1,
            order: if carries_on { Order::CarryOn } else { Order::ShutDown }.into(),
            headroom: Some(resources(self.cluster.headroom(job))),
            changed_nodes,
            preempted: preempted.map(|container| Preemption { container, grace_ms }).collect(),
            ..AllocateResponse::default()
        };
        for id in std::iter::from_fn(|| application.news.pop_first()).take(NEWS_IN_ANSWER) {
            let Some(held) = application.containers.get_mut(&id) else { continue };
            if let Some(completion) = held.allocation.completion.take() {
                answer.completed.push(completion);
                application.containers.remove(&id);
                self.store.delete_container(id)?;
            } else {
                held.is_known = true;
                answer.granted.push(held.allocation.clone());
                application.delivered.push_back((now, id));
                self.store.save_container(job, held)?;
            }
        }
        (application.record.answer, application.record.is_applied) = (Some(answer.clone()), false);
        application.heard = now;
        let callers = std::mem::take(&mut application.callers);
        self.replies.push(Box::new(move |failure| {
            for caller in callers.into_iter().filter(|_| failure.is_none()) {
                let _ = caller.send(answer.clone());
            }
        }));
        self.store.save_master(job, &application.record)
    }
}
