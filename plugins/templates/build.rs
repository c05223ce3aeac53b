//! Lists the starters' files for embedding, and generates the bindings for C.

use std::{
    error::Error,
    fmt::Write,
    fs,
    path::{Path, PathBuf},
};

use wit_bindgen_core::{Files, wit_parser::Resolve};

fn walk(path: &Path, found: &mut Vec<PathBuf>) -> std::io::Result<()> {
    if path.is_file() {
        found.push(path.into());
        return Ok(());
    }
    fs::read_dir(path)?.try_for_each(|entry| walk(&entry?.path(), found))
}

fn main() -> Result<(), Box<dyn Error>> {
    let (out, mut paths) = (PathBuf::from(std::env::var("OUT_DIR")?), Vec::new());
    for folder in ["c", "javascript", "python", "rust"] {
        println!("cargo::rerun-if-changed={folder}");
        walk(Path::new(folder), &mut paths)?;
    }
    let mut files = paths
        .into_iter()
        .map(|path| Ok((path.display().to_string(), path.canonicalize()?)))
        .collect::<std::io::Result<Vec<_>>>()?;

    let (mut resolve, mut generated) = (Resolve::default(), Files::default());
    let (package, _) = resolve.push_path("c/wit")?;
    let world = resolve.select_world(&[package], Some("policy"))?;
    let short = |interface: &str| (format!("heddle:scheduler/{interface}@0.1.0"), interface.into());
    let rename = ["types", "cluster", "lines", "log", "units"].map(short).into();
    wit_bindgen_c::Opts { rename, ..Default::default() }.build().generate(
        &mut resolve,
        world,
        &mut generated,
    )?;
    for (name, content) in generated.iter() {
        fs::write(out.join(name), content)?;
        files.push((format!("c/bindings/{name}"), out.join(name)));
    }

    files.sort();
    let mut list = String::new();
    files
        .iter()
        .try_for_each(|(name, path)| writeln!(list, "({name:?}, include_bytes!({path:?})),"))?;
    Ok(fs::write(out.join("files.rs"), format!("&[{list}]"))?)
}
