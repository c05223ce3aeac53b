//! What runs: one main policy, and add-ons that may only start copies.

use heddle_core::{Cluster, Event, Instant, Topics};

use crate::{Fault, Instance, LoadError, Program, Settings};

/// A fault of the main policy is an error, after which the chain must be dropped. An add-on that
/// has one is taken out, and the rest go on.
pub struct Chain {
    pub main: Instance,
    add_ons: Vec<Instance>,
    faults: Vec<(String, Fault)>,
}

impl From<Instance> for Chain {
    fn from(main: Instance) -> Self {
        Self { main, add_ons: Vec::new(), faults: Vec::new() }
    }
}

impl Chain {
    /// An add-on's settings are those whose names begin with its own name and a dot.
    pub fn start(
        main: &Program,
        add_ons: &[Program],
        settings: &Settings,
    ) -> Result<Self, LoadError> {
        let (mut settings, mut started) = (settings.clone(), Vec::<Instance>::new());
        for program in add_ons {
            let name = program.manifest()?.name;
            if started.iter().any(|other| other.manifest().name == name)
                || program.sha256 == main.sha256
            {
                return Err(LoadError::Twice(name));
            }
            let prefix = format!("{name}.");
            let own = settings.extract_if(.., |key, _| key.starts_with(&prefix));
            let own = own.map(|(key, value)| (key[prefix.len()..].into(), value)).collect();
            let instance = program.start_as(&own, true);
            started.push(instance.map_err(|cause| LoadError::AddOn(name, cause.into()))?);
        }
        Ok(Self { add_ons: started, ..main.start(&settings)?.into() })
    }

    pub fn all(&self) -> impl Iterator<Item = &Instance> {
        [&self.main].into_iter().chain(&self.add_ons)
    }

    /// For policies that know nothing yet. They start again, since `configure` may draw numbers too.
    pub fn seeded(self, seed: u64) -> Result<Self, Fault> {
        if self.main.seed == seed {
            return Ok(self);
        }
        let add_ons =
            self.add_ons.iter().map(|old| old.successor(seed)).collect::<Result<_, _>>()?;
        Ok(Self { add_ons, ..self.main.successor(seed)?.into() })
    }

    /// The same policies, started afresh and taught the cluster as a swap would.
    pub fn successor(&self, cluster: &mut Cluster) -> Result<Self, Fault> {
        let mut teach = |old: &Instance| {
            let mut new = old.successor(old.seed)?;
            new.learn(cluster).map(|()| new)
        };
        let add_ons = self.add_ons.iter().map(&mut teach).collect::<Result<_, _>>()?;
        Ok(Self { add_ons, ..teach(&self.main)?.into() })
    }

    /// Every setting, in the form that [`Self::start`] takes.
    pub fn settings(&self) -> Settings {
        self.by_setting(|policy| policy.settings().clone())
    }

    /// What each of those means.
    pub fn help(&self) -> Settings {
        self.by_setting(|policy| {
            policy.manifest().settings.iter().map(|s| (s.name.clone(), s.help.clone())).collect()
        })
    }

    fn by_setting(&self, texts: impl Fn(&Instance) -> Settings) -> Settings {
        let prefixed = self.add_ons.iter().flat_map(|add_on| {
            texts(add_on)
                .into_iter()
                .map(|(key, text)| (format!("{}.{key}", add_on.manifest().name), text))
        });
        texts(&self.main).into_iter().chain(prefixed).collect()
    }

    pub fn topics(&self) -> Topics {
        self.all().map(|policy| policy.manifest().topics).fold(Topics::default(), Topics::or)
    }

    /// The add-ons that have been taken out since the last call, by name.
    pub fn take_faults(&mut self) -> Vec<(String, Fault)> {
        std::mem::take(&mut self.faults)
    }

    fn for_add_ons(&mut self, mut call: impl FnMut(&mut Instance) -> Result<(), Fault>) {
        self.add_ons.retain_mut(|add_on| {
            call(add_on)
                .map_err(|fault| self.faults.push((add_on.manifest().name.clone(), fault)))
                .is_ok()
        });
    }

    pub fn tell(&mut self, cluster: &Cluster, events: &[Event]) {
        self.main.tell(cluster, events);
        self.add_ons.iter_mut().for_each(|add_on| add_on.tell(cluster, events));
    }

    /// Lets a chain that is not yet in charge observe what is queued. Any fault refuses all of it.
    pub fn study(&mut self) -> Result<(), LoadError> {
        self.for_add_ons(Instance::catch_up);
        match self.faults.pop() {
            Some((name, fault)) => Err(LoadError::AddOn(name, Box::new(fault.into()))),
            None => Ok(self.main.catch_up()?),
        }
    }

    pub fn wake_at(&self) -> Option<Instant> {
        self.all().filter_map(Instance::wake_at).min()
    }

    pub fn is_due(&self, cluster: &Cluster) -> bool {
        self.all().any(|policy| policy.is_due(cluster))
    }

    /// Runs those that are due. The main policy's last reservations still bind the add-ons.
    pub fn run(&mut self, cluster: &mut Box<Cluster>) -> Result<(), Fault> {
        let has_round = self.main.is_due(cluster);
        // Reports of progress call for no round, and must not pile up.
        if has_round { self.main.schedule(cluster) } else { self.main.catch_up() }?;
        self.for_add_ons(|add_on| {
            match has_round || add_on.wake_at().is_some_and(|at| at <= cluster.now()) {
                true => add_on.schedule(cluster),
                false => add_on.catch_up(),
            }
        });
        Ok(())
    }
}
