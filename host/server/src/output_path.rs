//! Where a task's output goes.

use heddle_proto::OutputFile;

use crate::{Error, store::read::StageInJob};

pub(crate) enum Destination {
    /// On its node, by the agent.
    Kept,
    Discarded,
    /// If other tasks of the job may write to the same file, none of them may empty it.
    File {
        path: Vec<u8>,
        is_shared: bool,
    },
}

impl Destination {
    /// `is_first` says that no earlier attempt has written there.
    pub(crate) fn file(self, is_first: bool) -> OutputFile {
        let (path, truncate) = match self {
            Self::File { path, is_shared } => (path.into(), is_first && !is_shared),
            Self::Kept | Self::Discarded => ("/dev/null".into(), false),
        };
        OutputFile { path, truncate, error: None }
    }

    fn other_than_a_file(pattern: &str) -> Option<Self> {
        match pattern {
            // On the node, those would be the supervisor's streams.
            "" | "-" | "/dev/stdout" | "/dev/stderr" => Some(Self::Kept),
            "none" | "/dev/null" => Some(Self::Discarded),
            _ => None,
        }
    }

    pub(crate) fn of(found: &StageInJob, task: u32, node: &str) -> Self {
        Self::by(
            found.stage.command.as_ref().map_or("", |command| &command.output),
            found,
            task,
            node,
        )
    }

    /// For standard error, if that has a place of its own.
    pub(crate) fn of_errors(found: &StageInJob, task: u32, node: &str) -> Option<Self> {
        let pattern = &found.stage.command.as_ref()?.error;
        (!pattern.is_empty()).then(|| Self::by(pattern, found, task, node))
    }

    fn by(pattern: &str, found: &StageInJob, task: u32, node: &str) -> Self {
        let Some(command) = &found.stage.command else { return Self::Kept };
        // The other members only serve the script's `srun`, which brings their output to it.
        let is_led = command.is_script && found.stage.gang;
        if let Some(destination) =
            Self::other_than_a_file(if is_led && task > 0 { "" } else { pattern })
        {
            return destination;
        }
        let mut shared_by_tasks = found.stage.tasks > Some(1) && !is_led;
        let mut shared_by_stages = found.stages > 1;
        let text = expand(pattern, |letter| {
            shared_by_tasks &= letter != 'a';
            shared_by_stages &= letter != 's';
            match letter {
                'a' => found.indices.at(task).to_string(),
                's' => found.stage.name.replace('/', "_"),
                'x' => found.job_name.replace('/', "_"),
                'u' => found.user.clone(),
                'N' => node.into(),
                _ => found.ask.job().to_string(),
            }
        });
        // The pattern was checked at submission.
        let Ok(text) = text else { return Self::Kept };
        // A device or a descriptor is not the task's own to empty or to read back.
        shared_by_tasks |= text.starts_with("/proc/")
            || (text.starts_with("/dev/") && !text.starts_with("/dev/shm/"));
        let folder =
            if text.starts_with('/') { Vec::new() } else { [&command.cwd[..], b"/"].concat() };
        Self::File {
            path: [folder, text.into()].concat(),
            is_shared: shared_by_tasks || shared_by_stages,
        }
    }
}

pub(crate) fn check(command: &heddle_proto::Command, is_speculative: bool) -> Result<(), Error> {
    let is_kept =
        |pattern| matches!(Destination::other_than_a_file(pattern), Some(Destination::Kept));
    if !command.error.is_empty() && (is_kept(&command.output) || is_kept(&command.error)) {
        return Err(Error::Invalid(
            "--error needs --output, and each must be a file or `none`".into(),
        ));
    }
    if command.console.is_some_and(|console| console.terminal.is_some())
        && !is_kept(&command.output)
    {
        return Err(Error::Invalid(
            "with --pty, the output goes to the terminal, and not to --output".into(),
        ));
    }
    [&command.output, &command.error]
        .into_iter()
        .try_for_each(|one| check_pattern(one, is_speculative))
}

fn check_pattern(pattern: &str, is_speculative: bool) -> Result<(), Error> {
    let mut names_node = false;
    expand(pattern, |letter| {
        names_node |= letter == 'N';
        String::new()
    })?;
    if is_speculative && !names_node && Destination::other_than_a_file(pattern).is_none() {
        return Err(Error::Invalid(format!(
            "a speculative task and its copy would both write to {pattern:?}; put %N (node) in the \
             name, or leave the output to `heddle logs`"
        )));
    }
    Ok(())
}

fn expand(pattern: &str, mut fill: impl FnMut(char) -> String) -> Result<String, Error> {
    let mut text = String::new();
    let mut characters = pattern.chars().peekable();
    while let Some(character) = characters.next() {
        // As in %4a, for 0007.
        let width = characters.next_if(|digit| character == '%' && digit.is_ascii_digit());
        let width = width.and_then(|digit| digit.to_digit(10)).unwrap_or(0) as usize;
        match (character == '%').then(|| characters.next()) {
            None | Some(Some('%')) => text.push(character),
            Some(Some(letter @ ('j' | 'A' | 'a'))) => text += &format!("{:0>width$}", fill(letter)),
            Some(Some(letter @ ('s' | 'x' | 'u' | 'N'))) => text += &fill(letter),
            Some(_) => {
                return Err(Error::Invalid(format!(
                    "the output pattern {pattern:?} has an unknown placeholder; use %j (job), \
                     %a (task), %s (stage), %x (name), %u (user), %N (node) or %%"
                )));
            }
        }
    }
    Ok(text)
}
