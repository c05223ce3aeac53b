//! Schedules in order of arrival for a while, and then misbehaves in the way that it is told to.
//! The demo and the tests use it to show what the host contains.

use std::{cell::Cell, collections::BTreeSet, hint::black_box};

use heddle_policy::{
    Abilities, Ask, Backlog, Basis, Event, Instant, JobId, Manifest, Policy, Setting, Settings,
    Topics,
    cluster::{self, Pin, Target},
    log,
};

const FAULTS: &str = "trap, loop, host-loop, recurse, memory, idle, hold, illegal, chatter, spin, \
    trap-in-observe, loop-in-configure, small-first, trusts-nodes, trusts-asks, touchy, forgetful, hoard";

struct Faulty {
    fault: String,
    good_rounds: u32,
    backlog: Backlog<u64>,
    last_ask: u64,
    /// The asks that it last saw with tasks pending.
    waiting: BTreeSet<u64>,
    seen: BTreeSet<u64>,
    times_asked: Cell<u64>,
}

#[inline(never)]
fn loop_forever() {
    while black_box(true) {}
}

#[inline(never)]
fn recurse(depth: u64) -> u64 {
    if black_box(depth) == u64::MAX { 0 } else { black_box(recurse(depth + 1)) + 1 }
}

#[inline(never)]
#[expect(clippy::panic, reason = "this is the fault")]
fn give_up() {
    panic!("this policy is broken on purpose");
}

impl Faulty {
    fn learn(&mut self, ask: &Ask) {
        self.last_ask = ask.id;
        _ = if ask.pending > 0 {
            self.waiting.insert(ask.id)
        } else {
            self.waiting.remove(&ask.id)
        };
        let key = match self.fault.as_str() {
            // It takes for granted that it sees each ask before any of its tasks has started.
            "forgetful" if ask.running + ask.finished > 0 && !self.seen.contains(&ask.id) => return,
            "small-first" => ask.each.cpu_millis,
            "touchy" => (ask.job + self.times_asked.get()) % 2,
            _ => 0,
        };
        if self.seen.insert(ask.id) && self.fault == "hoard" {
            std::mem::forget(black_box(Vec::<u8>::with_capacity(64 << 10)));
        }
        self.backlog.update(key, ask);
    }

    fn act_illegally(&self) {
        let on = |node, gpus| Target::On(Pin { node, gpus });
        let _ = cluster::place(u64::MAX, &Target::Pack, u32::MAX, Some(u64::MAX));
        let _ = cluster::place(self.last_ask, &on(u32::MAX, vec![]), 1, None);
        let _ = cluster::place(self.last_ask, &on(0, vec![7, 7, u32::MAX]), 1, None);
        let _ = cluster::place(self.last_ask, &Target::Spread, 0, None);
        let _ = cluster::reserve(u64::MAX, false);
    }
}

impl Policy for Faulty {
    fn describe() -> Manifest {
        Manifest {
            settings: vec![
                Setting::new("fault", "trap", FAULTS),
                Setting::new("after", "0", "how many rounds with waiting work go well first"),
            ],
            topics: Topics::all(),
            abilities: Abilities::ADD_ON,
            ..Manifest::new("faulty", "Misbehaves on request.")
        }
    }

    fn new(settings: &Settings) -> Result<Self, String> {
        let fault: String = settings.get("fault")?;
        if !FAULTS.split(", ").any(|known| known == fault) {
            return Err(format!("fault={fault}: choose from {FAULTS}"));
        }
        if fault == "loop-in-configure" {
            loop_forever();
        }
        Ok(Self {
            fault,
            good_rounds: settings.get("after")?,
            backlog: Backlog::default(),
            last_ask: 0,
            waiting: BTreeSet::new(),
            seen: BTreeSet::new(),
            times_asked: Cell::new(0),
        })
    }

    fn observe(&mut self, _now: Instant, event: Event) {
        match event {
            Event::AskChanged(_) if self.fault == "trap-in-observe" => give_up(),
            Event::AskChanged(ask) => self.learn(&ask),
            Event::AskRemoved(ask)
                if self.fault == "trusts-asks" && self.waiting.contains(&ask) =>
            {
                give_up()
            }
            Event::AskRemoved(ask) => self.backlog.remove(ask),
            Event::NodeRemoved(_) if self.fault == "trusts-nodes" => give_up(),
            Event::LimitEased(account) => self.backlog.ease(account),
            _ => {}
        }
        if self.fault == "illegal" {
            // Acting is allowed only in `schedule`.
            self.act_illegally();
        }
    }

    fn schedule(&mut self, now: Instant) -> Option<Instant> {
        self.backlog.first_job()?;
        if self.good_rounds > 0 {
            self.good_rounds -= 1;
        } else {
            match self.fault.as_str() {
                "trap" => give_up(),
                "loop" => loop_forever(),
                "host-loop" => while black_box(cluster::openings().len()) < usize::MAX {},
                "recurse" => _ = black_box(recurse(0)),
                "memory" => loop {
                    std::mem::forget(black_box(Vec::<u8>::with_capacity(1 << 20)));
                },
                "idle" | "hold" => return None,
                "spin" => return Some(now),
                "illegal" => self.act_illegally(),
                "chatter" => {
                    (0..1_000).for_each(|n| log!("chatter {n} \x1b[2J\n{}", "x".repeat(200)))
                }
                _ => self.backlog.start_all(true, Basis::Limits),
            }
        }
        self.backlog.start_in_order();
        None
    }

    fn explain(&self, _job: JobId) -> Option<String> {
        self.times_asked.set(self.times_asked.get() + 1);
        matches!(self.fault.as_str(), "hold" | "spin").then(|| "held on purpose".into())
    }
}

heddle_policy::export_policy!(Faulty);
