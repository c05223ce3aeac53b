//! Priority, then arrival. Later jobs use what the first cannot, without starving it.

use heddle_policy::{Basis, ByArrival, Event, Instant, JobId, Manifest, Policy, Setting, Settings};

struct Fifo {
    strict: bool,
    backlog: ByArrival,
}

impl Policy for Fifo {
    fn describe() -> Manifest {
        let help = "if true, nothing passes a job that is waiting for room";
        Manifest {
            settings: vec![Setting::new("strict", "false", help)],
            ..Manifest::new("fifo", "Priority, then arrival; later jobs use what the first cannot.")
        }
    }

    fn new(settings: &Settings) -> Result<Self, String> {
        Ok(Self { strict: settings.get("strict")?, backlog: ByArrival::default() })
    }

    fn observe(&mut self, _now: Instant, event: Event) {
        self.backlog.observe(event);
    }

    fn schedule(&mut self, _now: Instant) -> Option<Instant> {
        if self.strict {
            self.backlog.start_in_order();
        } else {
            self.backlog.start_all(true, Basis::Limits);
        }
        None
    }

    fn explain(&self, _job: JobId) -> Option<String> {
        let first = self.backlog.first_job().filter(|_| self.strict)?;
        Some(format!("nothing may pass job {first}, which is first in line (strict=true)"))
    }
}

heddle_policy::export_policy!(Fifo);
