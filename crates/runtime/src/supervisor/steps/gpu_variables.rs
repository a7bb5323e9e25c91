//! Sets the environment variables that keep programs within a GPU share, including inside a container.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use crate::fence::{FencePlan, MPS_MOUNT_POINT};
use crate::launch::{Environment, set_variables, text};
use crate::supervisor::mps::client_variables;
use jobfence_gpu::mps;
use jobfence_types::{Allocation, Bytes, OsText, Slice};

const MEMORY: &str = "JOBFENCE_GPU_MEMORY_BYTES";
const FRACTION: &str = "JOBFENCE_GPU_MEMORY_FRACTION";
/// Lists, as `NAME=VALUE`, the defaults that we set where the user had no value, so that a job
/// submitted from this one can tell our values from the user's.
const DEFAULTS: &str = "JOBFENCE_GPU_DEFAULTS";
const JAX_FRACTION: &str = "XLA_PYTHON_CLIENT_MEM_FRACTION";
/// JAX refuses to start if this is set beside `JAX_FRACTION`.
const JAX_OTHER_FRACTION: &str = "XLA_CLIENT_MEM_FRACTION";
const TENSORFLOW_GROWTH: &str = "TF_FORCE_GPU_ALLOW_GROWTH";
/// Used instead of `APPTAINER_BINDPATH`, which sites and scripts commonly overwrite.
const APPTAINER_MOUNTS: &str = "APPTAINER_MOUNT";
/// Apptainer reads this only while `APPTAINER_MOUNTS` is unset.
const SINGULARITY_MOUNTS: &str = "SINGULARITY_MOUNT";
/// GPU memory to leave free for a CUDA context and the libraries' kernels.
const MIN_LEFT: Bytes = Bytes::mib(512);

pub fn describe_gpu_memory(env: &mut Environment, plan: &FencePlan) {
    forget_earlier_share(env);
    let memory = plan.gpu_memory().or(Slice::memory_of(&plan.slices));
    let share = plan.gpu_memory().zip(plan.gpus.first().map(|gpu| gpu.memory_bytes));
    // vLLM's own default is 90 % of a card, and JAX's 75 %.
    let fraction = |percent| share.map(|(limit, card)| fraction_of_card(limit, percent, card));
    let own =
        [(MEMORY, memory.and_then(|bytes| text(bytes.0))), (FRACTION, fraction(90).and_then(text))];
    set_variables(env, own);
    let Some(for_jax) = fraction(75) else { return };
    set_variables(env, client_variables(plan).into_iter().map(|(name, value)| (name, Some(value))));

    let mut defaults = Vec::new();
    let mut set_default = |env: &mut Environment, name: &str, value: &str| {
        if !env.contains_key(name) {
            env.insert(name.to_owned(), value.into());
            defaults.push(format!("{name}={value}"));
        }
    };
    if !env.contains_key(JAX_OTHER_FRACTION) {
        set_default(env, JAX_FRACTION, &for_jax);
    }
    set_default(env, TENSORFLOW_GROWTH, "true");
    // Apptainer passes these on even with `--cleanenv`.
    for name in [MEMORY, FRACTION, JAX_FRACTION, TENSORFLOW_GROWTH, mps::PIPE_VARIABLE] {
        if let Some(value) = env.get(name).map(ToString::to_string) {
            set_default(env, &format!("APPTAINERENV_{name}"), &value);
        }
    }
    env.insert(DEFAULTS.to_owned(), defaults.join(" ").into());
    if let Some(ours) = mps_mount(env).filter(|_| plan.mps.is_some()) {
        let theirs = env.get(APPTAINER_MOUNTS).or(env.get(SINGULARITY_MOUNTS));
        let mut all = lines(theirs);
        all.push(ours.into_bytes());
        set_lines(env, APPTAINER_MOUNTS, &all);
    }
}

/// For a container that the job borrows. They replace the container's own, so none is a mere default.
pub fn container_variables(got: &Allocation) -> Vec<(&'static str, String)> {
    let share = got.gpu_memory_bytes.map(Bytes).zip(got.gpus.first());
    let fraction =
        share.map(|(limit, card)| (FRACTION, fraction_of_card(limit, 90, card.memory_bytes)));
    let for_mps = share.filter(|_| got.mps).into_iter().flat_map(|(limit, _)| {
        let pipes = (mps::PIPE_VARIABLE, MPS_MOUNT_POINT.to_owned());
        mps::Settings::for_share(limit, 100).variables().into_iter().chain([pipes])
    });
    let memory = got.gpu_memory_limit().map(|bytes| (MEMORY, bytes.0.to_string()));
    memory.into_iter().chain(fraction).chain(for_mps).collect()
}

/// `percent` of `limit`, as a fraction of the whole GPU, whose size CUDA reports inside a share. Rounded down.
fn fraction_of_card(limit: Bytes, percent: u64, card: Bytes) -> String {
    let part = (limit.0 * percent / 100).min(limit.0.saturating_sub(MIN_LEFT.0)).max(limit.0 / 4);
    format!("0.{:04}", (part * 10_000 / card.0.max(1)).clamp(1, 9999))
}

/// A bind mount for the MPS pipe directory, since Apptainer does not mount `/run` in a container.
fn mps_mount(env: &Environment) -> Option<String> {
    let directory = env.get(mps::PIPE_VARIABLE)?;
    Some(format!("type=bind,source={directory},destination={directory}"))
}

/// A job or a step that was started from inside a share must not carry that share's settings.
fn forget_earlier_share(env: &mut Environment) {
    let defaults = env.remove(DEFAULTS).map(|list| list.to_string()).unwrap_or_default();
    for (name, value) in defaults.split(' ').filter_map(|line| line.split_once('=')) {
        if env.get(name).is_some_and(|found| found.as_bytes() == value.as_bytes()) {
            env.remove(name);
        }
    }
    if !env.contains_key(MEMORY) {
        return;
    }
    if let Some(ours) = mps_mount(env) {
        let mut mounts = lines(env.get(APPTAINER_MOUNTS));
        mounts.retain(|line| line != ours.as_bytes());
        set_lines(env, APPTAINER_MOUNTS, &mounts);
    }
    for name in [mps::PIPE_VARIABLE, mps::LIMIT_VARIABLE, mps::THREADS_VARIABLE] {
        env.remove(name);
    }
}

fn lines(value: Option<&OsText>) -> Vec<Vec<u8>> {
    let all = value.into_iter().flat_map(|value| value.as_bytes().split(|byte| *byte == b'\n'));
    all.filter(|line| !line.is_empty()).map(<[u8]>::to_vec).collect()
}

fn set_lines(env: &mut Environment, name: &'static str, lines: &[Vec<u8>]) {
    let value = OsText(OsString::from_vec(lines.join(&b'\n')));
    set_variables(env, [(name, (!lines.is_empty()).then_some(value))]);
}
