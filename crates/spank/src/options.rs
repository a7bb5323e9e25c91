//! How the user's options for plugins reach a step: in its launch, or in variables.

use std::collections::BTreeMap;

use anyhow::bail;

use jobfence_types::{OsText, PluginOption, printable};

pub const PREFIX: &str = "_SLURM_SPANK_OPTION_";

pub fn variable(plugin: &str, option: &str) -> String {
    format!("{PREFIX}{plugin}_{option}").replace(|it: char| !it.is_ascii_alphanumeric(), "_")
}

/// Fails if the user has given an option of a plugin other than those `loaded`. Without pyxis, say, the command
/// would run outside its container.
pub fn ensure_claimed(
    options: &[PluginOption],
    env: &BTreeMap<String, OsText>,
    loaded: &[&str],
) -> anyhow::Result<()> {
    if let Some(PluginOption { plugin, name, .. }) =
        options.iter().find(|it| !loaded.contains(&&*it.plugin))
    {
        bail!(
            "--{} needs the SPANK plugin {}, which this node has not loaded",
            printable(name),
            printable(plugin)
        );
    }
    let is_claimed =
        |name: &str| loaded.iter().any(|plugin| name.starts_with(&variable(plugin, "")));
    match env.keys().filter(|name| !is_claimed(name)).find_map(|name| name.strip_prefix(PREFIX)) {
        Some(name) => bail!(
            "the option {} needs a SPANK plugin that this node has not loaded",
            printable(name)
        ),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_option_in_a_variable_needs_its_plugin() {
        let env = [(variable("my-box", "image-file"), "x".into())].into();
        assert!(ensure_claimed(&[], &env, &["other", "my-box"]).is_ok());
        let error = ensure_claimed(&[], &env, &["other"]).unwrap_err().to_string();
        assert!(error.starts_with("the option my_box_image_file needs"), "{error}");
    }
}
