//! Streams a job's output from its nodes to a client, task by task.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use heddle_core::{AskId, JobId};
use heddle_proto::{LogChunk, LogCursor, LogsRequest, OutputPart, ReadOutput};
use tokio::sync::{mpsc, watch};
use tonic::{Status, Streaming};

use super::Call;
use crate::{
    Error,
    output_path::Destination,
    store::read::{self, LoggedAttempt, StageInJob, StageOutline},
};

const AGENT_PATIENCE: Duration = Duration::from_secs(30);
const QUIET_WAIT: Duration = Duration::from_secs(2);
const AGENT_RETRY: Duration = Duration::from_millis(200);

pub(super) type Requests = super::asked::Asked<mpsc::Sender<OutputPart>>;

impl Requests {
    pub(super) async fn relay(
        &self,
        from: Option<&str>,
        mut parts: Streaming<OutputPart>,
    ) -> Result<(), Status> {
        let Some(first) = parts.message().await? else { return Ok(()) };
        let Some(sender) = self.claim(first.request, from)? else { return Ok(()) };
        let mut next = Some(first);
        while let Some(part) = next {
            let _ = sender.send(part).await;
            next = tokio::select! {
                part = parts.message() => part?,
                () = sender.closed() => None,
            };
        }
        Ok(())
    }
}

struct Reader {
    call: Call,
    outputs: Requests,
    request: LogsRequest,
    to: mpsc::Sender<Result<LogChunk, Status>>,
    changes: Option<watch::Receiver<()>>,
    at: LogCursor,
    last_remark: String,
    away_since: Option<Instant>,
}

impl Requests {
    pub(super) fn stream(
        &self,
        call: Call,
        request: LogsRequest,
    ) -> mpsc::Receiver<Result<LogChunk, Status>> {
        let (to, chunks) = mpsc::channel(2);
        let (at, last_remark) = (request.resume.unwrap_or_default(), String::new());
        let mut reader = Reader {
            call,
            outputs: self.clone(),
            request,
            to: to.clone(),
            changes: None,
            at,
            last_remark,
            away_since: None,
        };
        tokio::spawn(async move {
            tokio::select! {
                result = reader.read_job() => if let Err(error) = result {
                    let _ = to.send(Err(error.into())).await;
                },
                () = to.closed() => {}
            }
        });
        chunks
    }
}

impl Reader {
    async fn read_job(&mut self) -> Result<(), Error> {
        let job = JobId(self.request.id);
        if self.request.follow {
            self.changes = self.call.engine.read(move |engine| Ok(engine.follow(job))).await?;
        }
        let outline =
            self.call.readers.read(move |db| Ok((read::owner(db, job)?, read::outline(db, job)?)));
        let (owner, outline) = outline.await?;
        self.call.by.check_owns(&owner, "read the output of", job)?;
        let (resume, mut found) = (self.at, false);
        let mut selected = VecDeque::from(self.select(&outline)?);
        selected.retain(|(position, _)| *position >= resume.stage);
        while let Some((position, tasks)) = selected.pop_front() {
            let ask = AskId::new(job, position);
            let stage =
                Arc::new(self.call.readers.read(move |db| Ok(read::stage(db, ask)?)).await?);
            let first = if position == resume.stage { resume.task } else { 0 };
            for task in tasks.start.max(first)..tasks.end {
                if (position, task) != (resume.stage, resume.task) {
                    self.at = LogCursor { stage: position, task, attempt: 0, offset: 0 };
                }
                // Tasks start in order, so none after an unstarted one has started either.
                let Some(had_attempt) = self.read_task(&stage).await? else { break };
                found |= had_attempt;
            }
            // A master adds stages and tasks for as long as it runs.
            if stage.stage.master.is_some() && self.request.follow {
                let outline = self.call.readers.read(move |db| read::outline(db, job)).await?;
                selected = self.select(&outline)?.into_iter().filter(|(at, _)| *at > 0).collect();
            }
        }
        match self.request.attempt {
            Some(number) if !found => Err(Error::Invalid(format!("there is no attempt {number}"))),
            _ => Ok(()),
        }
    }

    /// The stages and tasks that were asked for.
    fn select(&self, outline: &[StageOutline]) -> Result<Vec<(u32, Range<u32>)>, Error> {
        let LogsRequest { id, stage, task, .. } = &self.request;
        let is_named = |(_, found): &(u32, &StageOutline)| {
            stage.as_ref().is_none_or(|name| *name == found.name)
        };
        let mut stages: Vec<_> = (0..).zip(outline).filter(is_named).collect();
        let Some((_, largest)) = stages.iter().max_by_key(|(_, found)| found.tasks) else {
            let names: Vec<_> = outline.iter().map(|found| &*found.name).take(20).collect();
            let (stage, names) = (stage.as_deref().unwrap_or_default(), names.join(", "));
            return Err(Error::Invalid(format!("job {id} has no stage {stage:?}, only {names}")));
        };
        if let Some(task) =
            task.filter(|&task| stages.iter().all(|(_, s)| s.position_of(task).is_none()))
        {
            let [first, last] =
                [0, largest.tasks.saturating_sub(1)].map(|at| largest.indices.at(at));
            let some = if last - first >= largest.tasks { "some from " } else { "" };
            return Err(Error::Invalid(format!(
                "there is no task {task}, only {some}{first} to {last}"
            )));
        }
        stages.retain(|(_, found)| !found.was_skipped);
        let range = |found: &StageOutline| match task {
            Some(task) => found.position_of(*task).map_or(0..0, |at| at..at + 1),
            None => 0..found.tasks,
        };
        Ok(stages.into_iter().map(|(position, found)| (position, range(found))).collect())
    }

    /// Whether the task had the attempt that was asked for. `None` if it never started.
    async fn read_task(&mut self, stage: &Arc<StageInJob>) -> Result<Option<bool>, Error> {
        let mut found = false;
        loop {
            let (shared, task) = (stage.clone(), self.at.task);
            let log = self.call.readers.read(move |db| Ok(read::task_log(db, &shared, task)?));
            let (attempts, may_run_again) = log.await?;
            let is_race = stage.stage.speculative && self.request.attempt.is_none();
            // Output that has been passed on could not be taken back if its attempt lost.
            if is_race && self.request.follow && may_run_again {
                let note = "a speculative task's output comes when it ends; `heddle logs --attempt N --follow` streams one attempt";
                self.remark(note.into(), false).await;
                self.wait_for_change().await?;
                continue;
            }
            if self.at.attempt == 0 {
                let chosen = match is_race {
                    true => {
                        attempts.iter().max_by_key(|a| (a.has_succeeded, !a.has_ended, !a.is_copy))
                    }
                    false => attempts.last().filter(|_| !self.request.every_attempt),
                };
                self.at.attempt = self.request.attempt.or(chosen.map(|a| a.number)).unwrap_or(1);
            }
            let Some(attempt) = attempts.iter().find(|attempt| attempt.number == self.at.attempt)
            else {
                if !(self.request.follow && may_run_again) {
                    return Ok((!attempts.is_empty()).then_some(found));
                }
                self.wait_for_change().await?;
                continue;
            };
            found = true;
            let destination = Destination::of(stage, task, &attempt.node);
            if !self.read_attempt(stage, attempt, &destination).await? {
                tokio::time::sleep(AGENT_RETRY).await;
                continue;
            }
            let is_final =
                attempt.has_ended && !may_run_again && attempt.number as usize == attempts.len();
            if is_final
                || is_race
                || self.request.attempt.is_some()
                || !(self.request.follow || self.request.every_attempt)
            {
                return Ok(Some(true));
            }
            self.at.attempt += 1;
            // A later attempt appends to the task's own file.
            if !matches!(destination, Destination::File { .. }) {
                self.at.offset = 0;
            }
        }
    }

    async fn wait_for_change(&mut self) -> Result<(), Error> {
        // With nothing left to watch, the engine has reloaded. The client will ask again.
        let changes = self.changes.as_mut().ok_or(Error::Stopped)?;
        if changes.changed().await.is_err() {
            self.changes = None;
        }
        Ok(())
    }

    /// Returns false if it should be tried again, because the node is away for now.
    async fn read_attempt(
        &mut self,
        stage: &StageInJob,
        attempt: &LoggedAttempt,
        destination: &Destination,
    ) -> Result<bool, Error> {
        let (who, node) = (stage.name_of_task(self.at.task), &attempt.node);
        let file = match destination {
            Destination::Kept => None,
            Destination::File { path, is_shared: false } => Some(path.clone().into()),
            Destination::File { path, .. } => {
                let path = String::from_utf8_lossy(path);
                self.remark(
                    format!("the output is in {path}, which others may write to too"),
                    false,
                )
                .await;
                return Ok(true);
            }
            Destination::Discarded => {
                self.remark("the output was discarded (--output none)".into(), false).await;
                return Ok(true);
            }
        };
        if let Some(error) = &attempt.output_error {
            self.remark(format!("node {node} could not keep all output of {who}: {error}"), true)
                .await;
        }
        if attempt.silent {
            return Ok(true);
        }
        let is_kept = file.is_none();
        let problem = match self.fetch(attempt, file, &stage.user, &who).await? {
            None if self.request.follow && self.keeps_waiting(attempt).await => return Ok(false),
            None => Some("it is unreachable".into()),
            Some(None)
                if is_kept && self.at.offset == 0 && attempt.has_ended && !attempt.was_lost =>
            {
                Some("it no longer has the file".into())
            }
            Some(error) => error,
        };
        if let Some(problem) = problem {
            self.remark(
                format!("cannot get the output of {who} from node {node}: {problem}"),
                true,
            )
            .await;
            if let Some(data) = attempt.last_output.clone().filter(|_| self.at.offset == 0) {
                self.remark(format!("the host kept the end of the output of {who}:"), true).await;
                let _ =
                    self.to.send(Ok(LogChunk { data: data.into(), ..LogChunk::default() })).await;
            }
        }
        Ok(true)
    }

    /// A follower waits for an absent node while the task runs, and then for a while longer.
    async fn keeps_waiting(&mut self, attempt: &LoggedAttempt) -> bool {
        let away = self.away_since.get_or_insert_with(Instant::now).elapsed();
        if away > QUIET_WAIT {
            self.remark(format!("waiting for node {}, which is unreachable", attempt.node), false)
                .await;
        }
        !attempt.has_ended || (away < AGENT_PATIENCE && !attempt.was_lost)
    }

    /// Passes on what the node has. Gives the node's error if it had one, or `None` if it is away.
    async fn fetch(
        &mut self,
        attempt: &LoggedAttempt,
        file: Option<bytes::Bytes>,
        owner: &str,
        who: &str,
    ) -> Result<Option<Option<String>>, Error> {
        let (sender, mut parts) = mpsc::channel(2);
        let pending = self.outputs.open(&attempt.node, sender);
        let request = pending.number;
        let (offset, follow, node) = (self.at.offset, self.request.follow, attempt.node.clone());
        let (recent, user) = (self.request.recent && offset == 0, owner.into());
        let read =
            ReadOutput { request, attempt: attempt.id.0, offset, follow, file, user, recent };
        let asked = self
            .call
            .engine
            .call(move |engine| Ok(engine.ask_node(&node, |message| message.read.push(read))));
        if !asked.await.unwrap_or(false)
            || tokio::time::timeout(AGENT_PATIENCE, parts.recv()).await.is_err()
        {
            return Ok(None);
        }
        self.away_since = None;
        while let Some(part) = parts.recv().await {
            if part.is_last {
                return Ok(Some(part.error));
            }
            self.at.offset = part.next_offset;
            if part.skipped > 0 {
                self.remark(format!("this is only the recent output of {who}"), false).await;
            }
            if part.omitted > 0 {
                let size = heddle_core::units::size(part.omitted.div_ceil(1 << 20));
                let cause = "its log passed the node's --max-log";
                self.last_remark.clear();
                self.remark(
                    format!("about {size} of the output of {who} is left out here: {cause}"),
                    true,
                )
                .await;
            }
            let chunk =
                LogChunk { data: part.data, is_stderr: part.is_stderr, ..LogChunk::default() };
            let _ = self.to.send(Ok(LogChunk { next: Some(self.at), ..chunk })).await;
        }
        Ok(None)
    }

    async fn remark(&mut self, text: String, is_missing: bool) {
        if text != self.last_remark {
            self.last_remark.clone_from(&text);
            let _ = self
                .to
                .send(Ok(LogChunk { remark: Some(text), is_missing, ..LogChunk::default() }))
                .await;
        }
    }
}
