//! Hands a task's command to Apptainer or enroot. This runs as the user, inside the fence.

use std::path::Path;

use nix::unistd::{AccessFlags, access};

use super::program::search_path;
use super::{Command, Environment, LaunchError};
use jobfence_gpu::mps;
use jobfence_types::{ContainerOptions, Mount, OsText, is_shell_name};

const APPTAINER: [&str; 2] = ["apptainer", "singularity"];
const ENROOT: &str = "enroot";
/// These describe the host's programs, so the image's values stand unless the job names them.
const HOST_VARIABLES: [&str; 9] = [
    "PATH",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "PYTHONHOME",
    "PYTHONPATH",
    "CUDA_HOME",
    "VIRTUAL_ENV",
    "LANG",
    "LC_ALL",
];

/// The words that go before the command. Adds the runtime's own variables to `env`.
pub fn container_wrapper(
    options: &ContainerOptions,
    command: &Command,
    env: &mut Environment,
) -> Result<Vec<OsText>, LaunchError> {
    let image = options.image.as_path();
    let refuse =
        |why: String| LaunchError::of_user(format!("use the image {}", options.image))(why);
    image.metadata().map_err(|error| refuse(error.to_string()))?;
    if command.script.is_some() && command.script_path.is_none() {
        return Err(refuse(
            "a script needs the node's daemon to reach a container; give it as the command".into(),
        ));
    }
    if let Some(name) = options.env.iter().find(|name| !env.contains_key(*name)) {
        return Err(refuse(format!("the job has no variable {name} to pass on")));
    }
    // Apptainer runs enroot's images too, but does not read their variables.
    let is_enroots = image.extension().is_some_and(|it| it == "sqsh" || it == "squashfs");
    let enroot = find_program(ENROOT, env).filter(|_| is_enroots);
    let mounts = mounts(options, command, env).map_err(refuse)?;
    let workdir = options.workdir.clone().unwrap_or_else(|| command.chdir.clone());
    match (enroot, APPTAINER.iter().find_map(|name| find_program(name, env))) {
        (Some(program), _) => Ok(enroot_words(program, options, &mounts, workdir, env)),
        (None, Some(program)) => Ok(apptainer_words(program, options, &mounts, workdir, env)),
        (None, None) => {
            Err(refuse("the job's PATH has no apptainer, nor enroot for a .sqsh file".into()))
        }
    }
}

fn find_program(name: &str, env: &Environment) -> Option<OsText> {
    let is_program = |path: &Path| path.is_file() && access(path, AccessFlags::X_OK).is_ok();
    search_path(env)
        .map(|directory| directory.join(name))
        .find(|path| is_program(path))
        .map(OsText::from)
}

/// The job's own directories at their own paths, and then the mounts that it asks for.
fn mounts(
    options: &ContainerOptions,
    command: &Command,
    env: &Environment,
) -> Result<Vec<Mount>, String> {
    let named = ["TMPDIR", mps::PIPE_VARIABLE].map(|name| env.get(name).map(OsText::as_path));
    let own = [
        options.workdir.is_none().then(|| command.chdir.as_path()),
        command.script.as_ref().and(command.script_path.as_deref()).and_then(Path::parent),
    ];
    let is_wanted = |path: &&Path| {
        path.is_absolute()
            && path.parent().is_some()
            && path.is_dir()
            && !options.mounts.iter().any(|mount| Path::new(&mount.destination) == *path)
    };
    let mut mounts = Vec::new();
    for path in own.into_iter().chain(named).flatten().filter(is_wanted) {
        let text = path.to_str().ok_or_else(|| format!("{} is not UTF-8", path.display()))?;
        mounts.push(Mount {
            source: text.to_owned(),
            destination: text.to_owned(),
            is_read_only: false,
        });
    }
    for mount in &options.mounts {
        let source =
            std::path::absolute(&mount.source).and_then(|path| path.metadata().map(|_| path));
        let source = source.map_err(|error| format!("the mount of {:?}: {error}", mount.source))?;
        mounts.push(Mount { source: source.to_string_lossy().into_owned(), ..mount.clone() });
    }
    Ok(mounts)
}

fn apptainer_words(
    program: OsText,
    options: &ContainerOptions,
    mounts: &[Mount],
    workdir: OsText,
    env: &mut Environment,
) -> Vec<OsText> {
    let prefix =
        if program.as_path().ends_with("apptainer") { "APPTAINERENV" } else { "SINGULARITYENV" };
    // In the environment and not on the command line, which other users can read.
    for name in &options.env {
        let value = env.get(name).cloned();
        env.extend(value.map(|value| (format!("{prefix}_{name}"), value)));
    }
    // Apptainer needs `PATH` itself, and keeps that out of the container.
    env.retain(|name, _| name == "PATH" || !HOST_VARIABLES.contains(&name.as_str()));
    // Without `--no-eval`, a shell would expand the variables' values.
    let mut words = Vec::from(["--silent", "exec", "--no-eval"].map(OsText::from));
    words.insert(0, program);
    words.extend(env.contains_key("JOBFENCE_GPUS").then(|| "--nv".into()));
    words.extend(options.workdir.is_some().then(|| "--no-mount=cwd".into()));
    // A share's variables mount this one already.
    let pipes = env.get(mps::PIPE_VARIABLE).map(OsText::as_path);
    for mount in mounts.iter().filter(|mount| Some(Path::new(&mount.source)) != pipes) {
        // `--mount` takes a line of CSV, so a path may hold any character.
        let [source, destination] =
            [&mount.source, &mount.destination].map(|path| path.replace('"', "\"\""));
        let mode = if mount.is_read_only { ",ro" } else { "" };
        let line = format!("type=bind,\"source={source}\",\"destination={destination}\"{mode}");
        words.extend(["--mount".into(), line.into()]);
    }
    words.extend(["--pwd".into(), workdir, options.image.clone()]);
    words
}

fn enroot_words(
    program: OsText,
    options: &ContainerOptions,
    mounts: &[Mount],
    workdir: OsText,
    env: &mut Environment,
) -> Vec<OsText> {
    // As under Apptainer, the home directory is there for caches, and no profile is read.
    let has_home = env.get("HOME").is_some_and(|home| home.as_path().is_dir());
    let defaults =
        [Some(("ENROOT_LOGIN_SHELL", "n")), has_home.then_some(("ENROOT_MOUNT_HOME", "y"))];
    for (name, value) in defaults.into_iter().flatten() {
        env.entry(name.to_owned()).or_insert_with(|| value.into());
    }
    let mut words = vec![program, "start".into()];
    // enroot turns a mount into a line of an fstab, which has octal escapes.
    let escaped =
        |path: &str| path.replace('\\', "\\134").replace(' ', "\\040").replace(':', "\\072");
    for Mount { source, destination, is_read_only } in mounts {
        let mode = if *is_read_only { "ro" } else { "rw" };
        let line =
            format!("{}:{}:none:x-create=auto,rbind,{mode}", escaped(source), escaped(destination));
        words.extend(["--mount".into(), line.into()]);
    }
    // enroot keeps variables in a file with one on each line.
    let is_passed = |(name, value): &(&String, &OsText)| {
        options.env.contains(name)
            || is_shell_name(name)
                && !HOST_VARIABLES.contains(&name.as_str())
                && !value.as_bytes().contains(&b'\n')
    };
    words.extend(env.iter().filter(is_passed).flat_map(|(name, _)| ["--env".into(), name.into()]));
    let in_workdir = ["/bin/sh", "-c", "cd \"$0\" && exec \"$@\""].map(OsText::from);
    [words, vec![options.image.clone()], in_workdir.into(), vec![workdir]].concat()
}
