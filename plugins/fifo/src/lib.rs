//! Priority, then arrival. Later jobs use what the first cannot, without starving it.

use std::cmp::Reverse;

use heddle_policy::{
    Backlog, Event, Instant, JobId, Manifest, Policy, Setting, Settings, Topics, cluster,
};

struct Fifo {
    strict: bool,
    backlog: Backlog<Reverse<i32>>,
}

impl Policy for Fifo {
    fn describe() -> Manifest {
        let help = "if true, nothing passes a job that is waiting for room";
        Manifest {
            name: "fifo".into(),
            summary: "Priority, then arrival; later jobs use what the first cannot.".into(),
            settings: vec![Setting::new("strict", "false", help)],
            topics: Topics::empty(),
        }
    }

    fn new(settings: &Settings) -> Result<Self, String> {
        Ok(Self { strict: settings.get("strict")?, backlog: Backlog::default() })
    }

    fn observe(&mut self, _now: Instant, event: Event) {
        match event {
            Event::AskChanged(ask) => self.backlog.update(Reverse(ask.priority), &ask),
            Event::AskRemoved(ask) => _ = self.backlog.remove(ask),
            _ => {}
        }
    }

    fn schedule(&mut self, _now: Instant) -> Option<Instant> {
        let head = self.backlog.start_in_order()?;
        if !self.strict && self.backlog.has_several_shapes() {
            // A refusal means that there is nothing to hold, so there is nothing to protect.
            let _ = cluster::reserve(head, true);
            self.backlog.fill_gaps();
        }
        None
    }

    fn explain(&self, _job: JobId) -> Option<String> {
        let first = self.backlog.first_job().filter(|_| self.strict)?;
        Some(format!("nothing may pass job {first}, which is first in line (strict=true)"))
    }
}

heddle_policy::export_policy!(Fifo);
