//! Writes dcgm-exporter's job mapping files, which list the jobs on each GPU.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jobfence_node::{self as node, JobsByGpu, Node};

/// Delay after a change, so that a burst of job changes causes only one write.
const PAUSE: Duration = Duration::from_millis(200);
const RETRY: Duration = Duration::from_secs(10);

/// Keeps the mapping files up to date until the node stops.
pub async fn keep_mapping(node: Node, directory: PathBuf) -> node::Result<()> {
    let (mut changes, mut written) = (node.changes(), None);
    loop {
        changes.mark_unchanged();
        let jobs_by_gpu = node.jobs_by_gpu().await?;
        if written.as_ref() != Some(&jobs_by_gpu) {
            if let Err(error) = write(&directory, &jobs_by_gpu) {
                tracing::warn!(
                    "cannot write dcgm-exporter's job mapping in {}: {error}",
                    directory.display()
                );
                tokio::time::sleep(RETRY).await;
                continue;
            }
            written = Some(jobs_by_gpu);
        }
        if changes.changed().await.is_err() {
            return Ok(());
        }
        tokio::time::sleep(PAUSE).await;
    }
}

fn name_of((index, instance): &(u32, Option<u32>)) -> String {
    instance.map_or_else(|| index.to_string(), |instance| format!("{index}.{instance}"))
}

/// Writes one file for each GPU or slice in use, and removes stale ones. Files not named like a GPU are left alone.
fn write(directory: &Path, jobs_by_gpu: &JobsByGpu) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    for (place, jobs) in jobs_by_gpu {
        let mut file = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o644))
            .tempfile_in(directory)?;
        jobs.iter().try_for_each(|id| writeln!(file, "{id}"))?;
        file.persist(directory.join(name_of(place)))?;
    }
    for entry in fs::read_dir(directory)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        let is_a_gpus = name.splitn(2, '.').all(|part| part.parse::<u32>().is_ok());
        if is_a_gpus && !jobs_by_gpu.keys().any(|place| name_of(place) == name) {
            fs::remove_file(directory.join(name))?;
        }
    }
    Ok(())
}
