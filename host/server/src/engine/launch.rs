//! Builds the order that starts an attempt. Commands and environments live in the store only.

use std::sync::Arc;

use heddle_core::{AskId, Attempt};
use heddle_proto::{Command, Empty, Launch, OutputFile, launch::Output, push_variable};
use rustc_hash::FxHashMap;

use super::{Engine, gang::Gang};
use crate::{
    output_path::Destination,
    store::{
        self,
        read::{self, StageInJob},
    },
};

const STAGES_CACHED: usize = 64;

#[derive(Default)]
pub(super) struct Launcher {
    /// The stages that launched tasks lately, each with the environment that its tasks share.
    stages: FxHashMap<AskId, Arc<(StageInJob, Vec<u8>)>>,
    last_gang: Option<Gang>,
    pub(super) last_port: Option<u16>,
}

fn load(db: &store::Db, ask: AskId) -> store::Result<(StageInJob, Vec<u8>)> {
    let (mut found, mut source) = (read::stage(db, ask)?, ask);
    if found.stage.container_priority.is_some() {
        source = AskId::new(ask.job(), 0);
        let masters = read::stage(db, source)?.stage.command;
        found.stage.command = masters.map(|command| Command { output: String::new(), ..command });
    }
    let has_image = found.stage.command.as_ref().is_some_and(|command| command.container.is_some());
    let mut environment = if has_image { Vec::new() } else { read::environment(db, ask.job())? };
    if let Some(command) = &found.stage.command {
        push_variable(&mut environment, "PWD", &command.cwd);
    }
    environment.extend(read::variables(db, source)?);
    push_variable(&mut environment, "HEDDLE_JOB_ID", ask.job().to_string());
    push_variable(&mut environment, "HEDDLE_JOB_NAME", found.job_name.replace('\0', ""));
    push_variable(&mut environment, "HEDDLE_STAGE", &found.stage.name);
    if source == ask {
        let count = found.stage.tasks.unwrap_or(1);
        push_variable(&mut environment, "HEDDLE_TASK_COUNT", count.to_string());
    }
    Ok((found, environment))
}

impl Launcher {
    /// Call when a job's stages have changed.
    pub(super) fn forget(&mut self, job: heddle_core::JobId) {
        self.stages.retain(|ask, _| ask.job() != job);
    }
}

impl Engine {
    /// Queues the order. It is sent after the commit.
    pub(super) fn launch(&mut self, attempt: &Attempt) -> store::Result<()> {
        // The launch of an attempt that has ended already would only have to be stopped.
        let Some(role) = self.cluster.attempt(attempt.id).map(|_| self.cluster.role(attempt.ask))
        else {
            return Ok(());
        };
        let own = match role.is_containers() {
            true if !self.masters.has_started(attempt) => return Ok(()),
            true => self.store.command_of(attempt.id)?,
            false => None,
        };
        let cache = &mut self.launcher.stages;
        if !cache.contains_key(&attempt.ask) {
            if cache.len() == STAGES_CACHED {
                cache.clear();
            }
            cache.insert(attempt.ask, load(self.store.db(), attempt.ask)?.into());
        }
        let (found, shared) = &*cache[&attempt.ask].clone();
        if found.stage.gang && !self.launcher.last_gang.as_ref().is_some_and(|g| g.has(attempt)) {
            self.launcher.last_gang = Some(self.gang(attempt)?);
        }
        let secret =
            role.is_master().then(|| self.admit_master(attempt, &found.user)).transpose()?;
        let node = self.cluster.node(attempt.node).map_or("", |node| &node.spec().name);
        let mut environment = Vec::with_capacity(shared.len() + 256);
        environment.extend_from_slice(shared);
        for entry in own.iter().flat_map(|own| &own.env) {
            environment.extend(entry.iter().chain(&[0]));
        }
        push_variable(
            &mut environment,
            "HEDDLE_TASK_INDEX",
            found.indices.at(attempt.task.index).to_string(),
        );
        push_variable(&mut environment, "HEDDLE_ATTEMPT", attempt.task.attempt.to_string());
        push_variable(&mut environment, "HEDDLE_NODE", node);
        let queue = self.cluster.holding(attempt).map_or("", |(job, _)| &job.queue);
        push_variable(&mut environment, "HEDDLE_QUEUE", queue);
        let gang = self.launcher.last_gang.as_ref().filter(|_| found.stage.gang);
        let shared_gpus = gang.map(|gang| gang.introduce(attempt.task.index, &mut environment));
        let command = found.stage.command.as_ref();
        let is_first =
            (attempt.task.attempt == 1 || attempt.is_copy) && command.is_some_and(|c| !c.append);
        let errors = Destination::of_errors(found, attempt.task.index, node);
        let output = match (Destination::of(found, attempt.task.index, node), errors) {
            (Destination::Kept, _) => None,
            (Destination::Discarded, None) => Some(Output::Discard(Empty {})),
            (output, errors) => {
                let error = errors.map(|errors| errors.file(is_first).into());
                Some(Output::File(OutputFile { error, ..output.file(is_first) }))
            }
        };
        let launch = Launch {
            attempt: attempt.id.0,
            tells_output: own.is_some(),
            argv: own
                .map(|own| own.argv)
                .or_else(|| Some(command?.argv.clone()))
                .unwrap_or_default(),
            files: command.map(|command| command.files.clone()).unwrap_or_default(),
            among_files: command.is_some_and(|command| command.among_files),
            master_secret: secret.map(|secret| secret.to_string()).unwrap_or_default(),
            cwd: command.map(|command| command.cwd.clone()).unwrap_or_default(),
            environment: environment.into(),
            output,
            user: found.user.clone(),
            umask: command.and_then(|command| command.umask),
            gpus: attempt.gpus.iter().map(|&gpu| gpu.into()).collect(),
            shared_gpus: shared_gpus.unwrap_or_default(),
            grace_ms: self.cluster.grace(attempt.ask),
            warning_signal: found.stage.warning.map_or(0, |warning| warning.signal),
            warn_in_ms: self.cluster.time_to_warning(attempt),
            console: command.and_then(|command| command.console),
            is_script: command.is_some_and(|command| command.is_script),
            resources: found.stage.resources.clone(),
            container: command.and_then(|command| command.container.clone()),
        };
        self.agents.launch(attempt.node, launch);
        Ok(())
    }
}
