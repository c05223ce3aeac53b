//! The starters. Each folder here is one, as it is written out, but for two things that cargo would
//! not package: a name that ends in `.in` loses that, and `gitignore` gains a dot.

const FILES: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/files.rs"));
/// Stands for the policy's name.
const PLACEHOLDER: &str = "my-policy";

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, strum::EnumString, strum::IntoStaticStr, strum::VariantArray,
)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Language {
    Rust,
    Python,
    JavaScript,
    C,
}

impl Language {
    /// The file that its author edits.
    pub fn source(self) -> &'static str {
        match self {
            Self::Rust => "src/lib.rs",
            Self::Python => "policy.py",
            Self::JavaScript => "policy.js",
            Self::C => "main.c",
        }
    }

    /// Paths and contents. The name must be safe in any of the languages' strings.
    pub fn starter(self, name: &str) -> impl Iterator<Item = (String, Vec<u8>)> {
        FILES.iter().filter_map(move |(path, content)| {
            let path = path.strip_prefix(<&str>::from(self))?.strip_prefix('/')?;
            let content = str::from_utf8(content)
                .map_or(content.to_vec(), |text| text.replace(PLACEHOLDER, name).into());
            Some((path.trim_end_matches(".in").replace("gitignore", ".gitignore"), content))
        })
    }
}
