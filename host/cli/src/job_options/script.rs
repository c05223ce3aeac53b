//! A Slurm batch script as a job. Its directives become flags, which those on the command line override.

use std::{ffi::OsString, io::Write, os::unix::fs::PermissionsExt, path::Path};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use heddle_proto::{Indices, StagedFile};
use heddle_slurm::{Batch, MAX_SCRIPT_BYTES};

use super::{Draft, JobOptions};
use crate::{
    input,
    terminal::{plain, tell},
};

#[derive(Parser)]
#[command(no_binary_name = true)]
struct Flags {
    #[command(flatten)]
    options: JobOptions,
}

impl JobOptions {
    pub(crate) fn for_script(mut self, path: &Path, arguments: Vec<OsString>) -> Result<Draft> {
        let place = || path.display().to_string();
        ensure!(
            !self.defaults.has_copies(),
            "--tasks would run the whole script that many times; give --array for that, or write #SBATCH --ntasks"
        );
        let bytes = input::read_bytes(path, MAX_SCRIPT_BYTES)?;
        let Batch { text, flags, mut layout, notes } =
            heddle_slurm::read(&bytes, self.defaults.is_array()).with_context(place)?;
        notes.iter().for_each(|note| tell(plain(&format!("warning: {}: {note}", place()))));
        let parsed = Flags::try_parse_from(flags)
            .map_err(|error| anyhow::anyhow!(heddle_slurm::first_line(&error)));
        let mut script = parsed.with_context(place)?.options;
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        script.stage.push(super::StageOptions::running(
            [name.clone().into()].into_iter().chain(arguments).collect(),
        ));
        layout.warns_steps &= !self.defaults.has_signal();
        self.unchecked = true;
        let mut draft = self.over(script)?;

        // What is stored has plain line endings, so it is a copy that is sent.
        let mut copy = tempfile::NamedTempFile::new()?;
        copy.write_all(&text)?;
        copy.as_file().set_permissions(PermissionsExt::from_mode(0o700))?;
        draft.sources.push(copy.path().into());
        draft.copy = Some(copy);
        for stage in &mut draft.job.stages {
            let (tasks, indices) =
                (stage.tasks.unwrap_or(1), Indices::new(&stage.indices).unwrap_or_default());
            layout.nodes = if stage.gang { tasks } else { 1 };
            layout.signal = stage.warning.map(|warning| warning.signal);
            if !stage.gang && (tasks > 1 || !stage.indices.is_empty()) {
                let [first, second, last] =
                    [0, 1, tasks.saturating_sub(1)].map(|position| indices.at(position));
                ensure!(
                    u64::from(last) < heddle_slurm::INDEX_LIMIT,
                    "a script's indices must be below {}",
                    heddle_slurm::INDEX_LIMIT
                );
                layout.array = Some([first, last, if tasks > 1 { second - first } else { 1 }]);
            }
            let command = stage.command.get_or_insert_default();
            command.files.push(StagedFile { name: name.clone(), ..StagedFile::default() });
            command.env.push(layout.variable()?.into());
            (command.is_script, command.among_files) = (true, false);
        }
        Ok(draft)
    }
}
