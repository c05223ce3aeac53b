//! Staged files. Each is fetched once into a cache, and put from there into a folder for each task.

use std::{
    collections::{HashMap, HashSet},
    fs,
    io::{self, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, PermissionsExt, chown},
    },
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use heddle_proto::{
    FetchRequest, Launch, Mount, StagedFile,
    agents_client::AgentsClient,
    folder::{create_private, private_file},
    is_file_name, push_variable, route,
};
use sha2::{Digest, Sha256};
use tokio::{
    io::AsyncWriteExt,
    sync::Mutex,
    task::{AbortHandle, JoinSet},
};

use crate::{SCRIPT_COMMAND, area::Area, link::SideLink, users::Users};

const VARIABLE: &str = "HEDDLE_FILES";
const CACHE: &str = "cache";
/// Beside each task's folder, a file with this ending lists what was staged there.
const LIST: &str = "staged";
const RETRY: Duration = Duration::from_millis(200);
const CACHED_FOR: Duration = Duration::from_secs(24 * 3_600);
/// Every checked file has this time, 2000-01-01, so one that a task has written to stands out.
const STAMP: Duration = Duration::from_secs(946_684_800);

fn is_untouched(about: &fs::Metadata) -> bool {
    about.is_file() && about.modified().is_ok_and(|time| time == SystemTime::UNIX_EPOCH + STAMP)
}

fn entries(folder: &Path) -> impl Iterator<Item = (PathBuf, fs::Metadata)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)))
}

fn attempt_of(folder: &Path) -> Option<u64> {
    u64::from_str_radix(folder.file_stem()?.to_str()?, 16).ok()
}

struct Shelf {
    area: Area,
    /// By the first byte of a hash, so that tasks which need one file wait for one fetch.
    locks: [Mutex<()>; 256],
}

pub(crate) struct Stager {
    shelf: Arc<Shelf>,
    fetches: JoinSet<(u64, Result<Launch, String>)>,
    under_way: HashMap<u64, AbortHandle>,
    /// The attempts that have folders, so that the others' ends cost no system call.
    with_folders: HashSet<u64>,
}

impl Stager {
    pub(crate) fn new(area: Area) -> Self {
        let with_folders = area
            .folders()
            .flat_map(|folder| entries(folder))
            .filter_map(|(path, _)| attempt_of(&path))
            .collect();
        let shelf = Shelf { area, locks: std::array::from_fn(|_| Mutex::new(())) }.into();
        Self { shelf, fetches: JoinSet::new(), under_way: HashMap::new(), with_folders }
    }

    pub(crate) fn begin(&mut self, launch: Launch, users: Users, host: SideLink) {
        let (attempt, shelf) = (launch.attempt, self.shelf.clone());
        let fetch = async move { (attempt, shelf.stage(launch, &users, &host).await) };
        self.with_folders.insert(attempt);
        self.under_way.insert(attempt, self.fetches.spawn(fetch));
    }

    /// Returns whether the attempt was still waiting for its files.
    pub(crate) fn abandon(&mut self, attempt: u64) -> bool {
        self.under_way.remove(&attempt).map(|fetch| fetch.abort()).is_some()
    }

    /// The next launch that has its files, or why it never will. Safe to cancel.
    pub(crate) async fn next(&mut self) -> Option<(u64, Result<Launch, String>)> {
        loop {
            let staged = self.fetches.join_next().await?.ok();
            if let Some(staged) = staged.filter(|(id, _)| self.under_way.remove(id).is_some()) {
                return Some(staged);
            }
        }
    }

    /// Leaves whatever the task wrote, and the folder with it.
    pub(crate) fn clear(&mut self, attempt: u64) {
        if !self.with_folders.remove(&attempt) {
            return;
        }
        for folder in self.shelf.area.folders().map(|folder| folder.join(format!("{attempt:x}"))) {
            let list = folder.with_extension(LIST);
            for name in fs::read_to_string(&list).unwrap_or_default().split('/') {
                if fs::symlink_metadata(folder.join(name)).is_ok_and(|about| is_untouched(&about)) {
                    let _ = fs::remove_file(folder.join(name));
                }
            }
            let _ = fs::remove_file(list);
            let _ = fs::remove_dir(folder);
        }
    }

    /// Deletes files that no task has used for a day, and what tasks left longer ago than `keep`.
    pub(crate) fn sweep(&self, keep: Duration, running: Vec<u64>) -> impl FnOnce() + use<> {
        let shelf = self.shelf.clone();
        let age = |about: &fs::Metadata| {
            let changed = SystemTime::UNIX_EPOCH + Duration::from_secs(about.ctime().max(0) as u64);
            changed.elapsed().unwrap_or_default()
        };
        move || {
            for folder in shelf.area.folders() {
                let cache = folder.join(CACHE);
                let unused = entries(&cache).filter(|(_, f)| f.nlink() == 1 && age(f) > CACHED_FOR);
                unused.for_each(|(path, _)| _ = fs::remove_file(path));
                for (path, about) in entries(folder) {
                    if attempt_of(&path).is_some_and(|id| !running.contains(&id))
                        && age(&about) > keep
                    {
                        let _ = fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path));
                    }
                }
            }
        }
    }
}

impl Shelf {
    async fn stage(
        &self,
        mut launch: Launch,
        users: &Users,
        host: &SideLink,
    ) -> Result<Launch, String> {
        let (began, guest) = (Instant::now(), users.admit(&launch.user).await?);
        let no_folder = |cause| format!("cannot make a folder for its files: {cause}");
        let root = self.area.folder(guest.is_some()).map_err(no_folder)?;
        let (cache, folder) = (root.join(CACHE), root.join(format!("{:x}", launch.attempt)));
        // An agent that stopped half way may have left it.
        let _ = fs::remove_dir_all(&folder);
        create_private(&cache).and_then(|()| create_private(&folder)).map_err(no_folder)?;
        let names = Vec::from_iter(launch.files.iter().map(|file| &*file.name)).join("/");
        let list = private_file().truncate(true).open(folder.with_extension(LIST));
        list.and_then(|mut list| list.write_all(names.as_bytes())).map_err(no_folder)?;
        for file in &launch.files {
            let provided = async {
                let cached = self.cached(launch.attempt, file, &cache, host).await?;
                hand_out(cached, folder.join(&file.name), guest.is_some()).await
            };
            let provided = provided.await;
            provided.map_err(|cause| format!("cannot stage {:?}: {cause}", file.name))?;
        }
        guest
            .iter()
            .try_for_each(|to| chown(&folder, Some(to.uid), Some(to.gid)))
            .map_err(no_folder)?;
        let (path, mut environment) =
            (folder.as_os_str().as_bytes(), Vec::from(launch.environment));
        push_variable(&mut environment, VARIABLE, path);
        // Its time limit has been running meanwhile.
        launch.warn_in_ms =
            launch.warn_in_ms.map(|time| time.saturating_sub(began.elapsed().as_millis() as u64));
        if let Some(name) = launch.argv.first_mut().filter(|_| launch.is_script) {
            *name = [path, b"/", name].concat().into();
            // In the supervisor's child, this path needs no right to the folders that the program is in.
            launch.argv.splice(..0, ["/proc/self/exe", SCRIPT_COMMAND].map(Into::into));
        }
        if launch.among_files {
            push_variable(&mut environment, "PWD", path);
            launch.cwd = path.to_vec().into();
        } else if let Some(container) = &mut launch.container {
            let path = folder.display().to_string();
            container.mounts.push(Mount { source: path.clone(), target: path, read_only: false });
        }
        Ok(Launch { environment: environment.into(), ..launch })
    }

    async fn cached(
        &self,
        attempt: u64,
        file: &StagedFile,
        cache: &Path,
        host: &SideLink,
    ) -> io::Result<PathBuf> {
        let first = file.sha256.first().filter(|_| is_file_name(&file.name));
        let _turn =
            self.locks[usize::from(*first.ok_or(io::ErrorKind::InvalidInput)?)].lock().await;
        let mode = if file.executable { 0o555 } else { 0o444 };
        let cached = cache.join(format!("{}-{mode:o}", hex::encode(&file.sha256)));
        let is_sound = |about: fs::Metadata| {
            is_untouched(&about) && (about.len(), about.mode() & 0o7777) == (file.size, mode)
        };
        if !fs::metadata(&cached).is_ok_and(is_sound) {
            // It is deleted if the fetch fails, or is abandoned.
            let draft = tempfile::NamedTempFile::new_in(cache)?;
            let fetched = draft.as_file();
            fetch(attempt, file, fetched.try_clone()?.into(), host).await?;
            fetched.set_permissions(PermissionsExt::from_mode(mode))?;
            fetched.set_modified(SystemTime::UNIX_EPOCH + STAMP)?;
            draft.persist(&cached)?;
        }
        Ok(cached)
    }
}

/// A guest cannot change the agent's file, so a link will do. The agent's own user could.
async fn hand_out(cached: PathBuf, to: PathBuf, is_for_guest: bool) -> io::Result<()> {
    if is_for_guest {
        return fs::hard_link(cached, to);
    }
    tokio::fs::copy(&cached, &to).await?;
    // On the cached file too, where it counts as a use.
    [cached, to]
        .iter()
        .try_for_each(|path| fs::File::open(path)?.set_modified(SystemTime::UNIX_EPOCH + STAMP))
}

/// It rides out the host's absence.
async fn fetch(
    attempt: u64,
    file: &StagedFile,
    mut copy: tokio::fs::File,
    host: &SideLink,
) -> io::Result<()> {
    let (mut hash, mut offset) = (Sha256::new(), 0);
    while offset < file.size {
        let request = FetchRequest { attempt, sha256: file.sha256.clone(), offset };
        match async { AgentsClient::new(host.get().await?).fetch(request).await }.await {
            Ok(part) if part.get_ref().data.is_empty() => break,
            Ok(part) => {
                let data = part.into_inner().data;
                hash.update(&data);
                copy.write_all(&data).await?;
                offset += data.len() as u64;
            }
            Err(status) if route::is_disconnection(&status) => tokio::time::sleep(RETRY).await,
            Err(status) => return Err(io::Error::other(route::explain(&status))),
        }
    }
    if hash.finalize()[..] != file.sha256[..] {
        return Err(io::Error::other("the host's copy does not match its hash"));
    }
    // The cache outlives a crash of the machine.
    copy.flush().await?;
    copy.sync_all().await
}
