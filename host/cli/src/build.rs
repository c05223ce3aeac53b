//! `heddle policy new` and `heddle policy build`.

use std::{
    env, fs,
    io::{self, Write},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use cargo_metadata::Message;
use heddle_sandbox::{Limits, Settings, Source};
use heddle_templates::Language;
use strum::VariantArray;

use crate::policy;

const TARGET: &str = "wasm32-unknown-unknown";

/// The policy is named after the folder.
pub(crate) fn write_starter(dir: &Path, language: Language) -> Result<()> {
    let cannot_write = || format!("cannot write to {}", dir.display());
    fs::create_dir_all(dir).with_context(cannot_write)?;
    let folder =
        dir.canonicalize()?.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let name = Vec::from_iter(
        folder.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()),
    )
    .join("-");
    // Cargo takes no package whose name begins with a digit.
    let name = if name.starts_with(char::is_alphabetic) { name } else { format!("policy{name}") };
    ensure!(
        heddle_builtin::named(&name).is_none(),
        "{name} is the name of a built-in policy; choose another folder"
    );
    let files =
        Vec::from_iter(language.starter(&name).map(|(path, content)| (dir.join(path), content)));
    if let Some((path, _)) = files.iter().find(|(path, _)| path.symlink_metadata().is_ok()) {
        bail!("{} is there already, so nothing was written; choose a new folder", path.display());
    }
    let write = |(path, content): &(PathBuf, Vec<u8>)| {
        fs::create_dir_all(path.parent().unwrap_or(dir))?;
        fs::File::create_new(path)?.write_all(content)
    };
    files.iter().try_for_each(write).with_context(cannot_write)
}

/// Builds the policy in `dir`, and checks that a host would start it.
pub(crate) fn build(dir: &Path) -> Result<PathBuf> {
    let dir =
        dir.canonicalize().with_context(|| format!("there is no folder {}", dir.display()))?;
    let mark = |language: &Language| {
        if *language == Language::Rust { "Cargo.toml" } else { language.source() }
    };
    let found = Vec::from_iter(
        Language::VARIANTS.iter().filter(|language| dir.join(mark(language)).exists()),
    );
    let names = |languages: &mut dyn Iterator<Item = &Language>| {
        Vec::from_iter(languages.map(mark)).join(", ")
    };
    let (scratch, mut path) = (tempfile::tempdir()?, dir.join("policy.wasm"));
    let out = scratch.path().join("policy.wasm");
    let component = match found[..] {
        [] => bail!(
            "there is no {} in {}; `heddle policy new` makes a policy",
            names(&mut Language::VARIANTS.iter()),
            dir.display()
        ),
        [Language::Rust] => {
            let module = rust(&dir)?;
            path = module.with_extension("component.wasm");
            heddle_sandbox::make_component(&fs::read(module)?)?
        }
        [Language::Python] => python(&dir, &out).and_then(|()| Ok(fs::read(&out)?))?,
        [Language::JavaScript] => javascript(&dir, &out).and_then(|()| Ok(fs::read(&out)?))?,
        [Language::C] => {
            heddle_sandbox::make_component(&c(&dir, &out).and_then(|()| Ok(fs::read(&out)?))?)?
        }
        _ => bail!(
            "{} has several policies ({}); give each a folder",
            dir.display(),
            names(&mut found.into_iter())
        ),
    };
    // A build that would be refused leaves the last good one in place.
    policy::sandbox(Limits::default())?
        .compile(Source::Component(&component))?
        .start(&Settings::new())?;
    fs::write(&path, component).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}

/// The project's own copy, or else the one on the `PATH`.
fn tool(own: &[PathBuf], name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    own.iter()
        .cloned()
        .chain(env::split_paths(&path))
        .map(|folder| folder.join(name))
        .find(|file| file.is_file())
}

/// Standard output is for the component's path alone.
fn run(command: &mut Command, dir: &Path) -> Result<()> {
    let status = command.current_dir(dir).stdin(Stdio::null()).stdout(io::stderr()).status();
    let program = Path::new(command.get_program()).display();
    ensure!(status.with_context(|| format!("cannot run {program}"))?.success(), "the build failed");
    Ok(())
}

/// Gives the module's path.
fn rust(dir: &Path) -> Result<PathBuf> {
    let run = |program: &str, args: &[&str]| {
        let output =
            Command::new(program).args(args).current_dir(dir).stderr(Stdio::inherit()).output();
        output.with_context(|| format!("cannot run {program}; install Rust from https://rustup.rs"))
    };
    let libraries = run("rustc", &["--print", "target-libdir", "--target", TARGET])?.stdout;
    let has_target = Path::new(String::from_utf8_lossy(&libraries).trim()).is_dir();
    ensure!(has_target, "Rust lacks its WebAssembly target; run `rustup target add {TARGET}`");

    let format = "--message-format=json-render-diagnostics";
    let built = run("cargo", &["build", "--release", "--lib", "--target", TARGET, format])?;
    ensure!(built.status.success(), "the build failed");
    let files =
        Message::parse_stream(&built.stdout[..]).flatten().filter_map(|message| match message {
            Message::CompilerArtifact(built) if built.manifest_path == dir.join("Cargo.toml") => {
                Some(built.filenames)
            }
            _ => None,
        });
    let module = files.flatten().find(|file| file.extension() == Some("wasm"));
    Ok(module
        .context("the build made no .wasm file; under [lib], set crate-type = [\"cdylib\"]")?
        .into())
}

fn python(dir: &Path, out: &Path) -> Result<()> {
    let own = dir.join(".venv");
    let tool = tool(&[own.join("bin")], "componentize-py");
    let mut command = Command::new(
        tool.context("Python policies need componentize-py; run `pip install componentize-py`")?,
    );
    // It looks there for the packages that the policy imports.
    command.envs(own.is_dir().then_some(("VIRTUAL_ENV", own)));
    run(
        command.args(["-q", "-d", "wit", "-w", "policy", "componentize", "policy", "-o"]).arg(out),
        dir,
    )
}

fn javascript(dir: &Path, out: &Path) -> Result<()> {
    let own = Vec::from_iter(dir.ancestors().map(|folder| folder.join("node_modules/.bin")));
    let advice =
        || format!("JavaScript policies need Node and jco; run `npm install` in {}", dir.display());
    let mut command = Command::new(tool(&own, "jco").with_context(advice)?);
    command.args([
        "componentize",
        "policy.js",
        "--wit",
        "wit",
        "--world-name",
        "policy",
        "--disable",
        "http",
        "fetch-event",
        "-o",
    ]);
    run(command.arg(out), dir)
}

fn c_compiler() -> Result<Command> {
    if let Some(sdk) = env::var_os("WASI_SDK_PATH").filter(|sdk| !sdk.is_empty()) {
        let mut clang = Command::new(Path::new(&sdk).join("bin/clang"));
        clang.arg("--target=wasm32-wasip1");
        return Ok(clang);
    }
    let zig = tool(&[], "zig").or_else(|| tool(&[], "python-zig"));
    let mut zig = Command::new(zig.context(
        "C policies need Zig or the WASI SDK; run `pip install ziglang`, or set WASI_SDK_PATH",
    )?);
    zig.args(["cc", "--target=wasm32-wasi"]);
    Ok(zig)
}

fn c(dir: &Path, out: &Path) -> Result<()> {
    let mut sources = Vec::new();
    for folder in [dir.into(), dir.join("bindings")] {
        let files = fs::read_dir(&folder)
            .with_context(|| format!("cannot read {}", folder.display()))?
            .flatten();
        sources.extend(
            files
                .map(|file| file.path())
                .filter(|file| file.extension().is_some_and(|end| end == "c" || end == "o")),
        );
    }
    sources.sort();
    run(
        c_compiler()?.args(["-O2", "-Wall", "-mexec-model=reactor", "-o"]).arg(out).args(sources),
        dir,
    )
}
