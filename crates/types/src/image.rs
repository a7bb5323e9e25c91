//! A container image in which a command runs, with the options that pyxis has for it.

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::value::{BadValue, text_value};
use super::{Invalid, OsText, check_path};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ContainerOptions {
    /// The absolute path of a file or directory on the node. Nothing is pulled.
    pub image: OsText,
    pub mounts: Vec<Mount>,
    /// Inside the container. Defaults to the job's working directory.
    pub workdir: Option<OsText>,
    /// The names of the job's variables that override the image's.
    pub env: Vec<String>,
}

/// `SOURCE[:DESTINATION[:ro]]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub source: String,
    pub destination: String,
    pub is_read_only: bool,
}

impl FromStr for Mount {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let fix = "write SOURCE[:DESTINATION[:ro]], with an absolute destination";
        let bad = || BadValue::new(text, "a mount", fix);
        let (source, destination, is_read_only) = match Vec::from_iter(text.split(':'))[..] {
            [both] => (both, both, false),
            [source, destination] | [source, destination, "rw"] => (source, destination, false),
            [source, destination, "ro"] => (source, destination, true),
            _ => return Err(bad()),
        };
        if source.is_empty() || !destination.starts_with('/') || text.contains(char::is_control) {
            return Err(bad());
        }
        Ok(Self { source: source.to_owned(), destination: destination.to_owned(), is_read_only })
    }
}

text_value!(Mount, "/data:/data:ro", "SOURCE[:DESTINATION[:ro]].", |mount: &Mount| {
    format!(
        "{}:{}:{}",
        mount.source,
        mount.destination,
        if mount.is_read_only { "ro" } else { "rw" }
    )
});

/// Whether a shell could set a variable of this name.
pub fn is_shell_name(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

impl ContainerOptions {
    pub fn validate(&self) -> Result<(), Invalid> {
        let paths =
            [("container.image", Some(&self.image)), ("container.workdir", self.workdir.as_ref())];
        for (field, path) in paths.into_iter().filter_map(|(field, path)| Some((field, path?))) {
            check_path(field, path)?;
            if path.as_path().is_relative() {
                return Err(Invalid::new(field, format!("\"{path}\" must be an absolute path")));
            }
        }
        self.env.iter().find(|name| !is_shell_name(name)).map_or(Ok(()), |name| {
            Err(Invalid::new("container.env", format!("{name:?} is not a variable's name")))
        })
    }
}
