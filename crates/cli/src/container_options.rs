//! `--container-image` and its kin, for our commands and Slurm's.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::Args;

use jobfence_runtime::launch::Environment;
use jobfence_types::{ContainerOptions, Mount};

#[derive(Args)]
pub struct ContainerArgs {
    /// Run in this local image, through Apptainer or enroot
    #[arg(long, value_name = "FILE", help_heading = "Container")]
    pub container_image: Option<PathBuf>,
    /// Mounts, beside the working directory and $TMPDIR
    #[arg(
        long,
        value_name = "SRC[:DST[:ro]],…",
        value_delimiter = ',',
        help_heading = "Container"
    )]
    pub container_mounts: Vec<String>,
    /// Work here, and do not mount the working directory
    #[arg(long, value_name = "DIR", help_heading = "Container")]
    pub container_workdir: Option<PathBuf>,
    /// Variables that override the image's
    #[arg(long, value_name = "NAME[=VALUE],…", value_delimiter = ',', help_heading = "Container")]
    pub container_env: Vec<String>,
}

impl ContainerArgs {
    /// Each option replaces that part of `base`, a spec file's. A variable's value goes into `env`.
    pub fn apply(
        self,
        base: Option<ContainerOptions>,
        env: &mut Environment,
    ) -> anyhow::Result<Option<ContainerOptions>> {
        let image = self.container_image.or(base.as_ref().map(|it| it.image.as_path().to_owned()));
        let Some(image) = image else {
            ensure!(
                self.container_mounts.is_empty()
                    && self.container_env.is_empty()
                    && self.container_workdir.is_none(),
                "the other --container options need --container-image"
            );
            return Ok(None);
        };
        image.metadata().with_context(|| {
            format!("--container-image: nothing is pulled, so give a local file, as `apptainer pull` or `enroot import` makes; {image:?}")
        })?;
        let mut options = ContainerOptions {
            image: std::path::absolute(image)?.into(),
            ..base.unwrap_or_default()
        };
        options.workdir = self.container_workdir.map(Into::into).or(options.workdir);
        if !self.container_mounts.is_empty() {
            options.mounts = self
                .container_mounts
                .iter()
                .map(|text| mount(text))
                .collect::<anyhow::Result<_>>()
                .context("--container-mounts")?;
        }
        if !self.container_env.is_empty() {
            options.env.clear();
        }
        for item in self.container_env {
            let (name, value) = item
                .split_once('=')
                .map_or((&*item, None), |(name, value)| (name, Some(value.into())));
            let value = value.or(env.get(name).cloned()).or(std::env::var_os(name).map(Into::into));
            env.extend(value.map(|value| (name.to_owned(), value)));
            options.env.push(name.to_owned());
        }
        Ok(Some(options))
    }
}

/// The source is taken from the caller's directory, where the job's may be another.
fn mount(text: &str) -> anyhow::Result<Mount> {
    let (source, rest) = text.split_at(text.find(':').unwrap_or(text.len()));
    let source = Path::new(source)
        .metadata()
        .and_then(|_| std::path::absolute(source))
        .with_context(|| format!("{source:?}"))?;
    Ok(format!("{}{rest}", source.to_str().with_context(|| format!("{source:?} is not UTF-8"))?)
        .parse()?)
}
