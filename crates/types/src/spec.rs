//! A job as its submitter describes it.

use std::collections::BTreeMap;
use std::str::FromStr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};
use utoipa::ToSchema;

use super::checks::{
    Invalid, at_most_one, check_comment, check_label, check_path, check_process, check_program,
    check_script, first_directive,
};
use super::mail::check_address;
use super::value::{BadValue, Count, optional_count, text_value};
use super::{
    Array, Bytes, Constraint, ContainerOptions, CpuSet, CpuShare, Dependency, GpuRequest, Gres,
    JobId, Level, Licences, MAX_PORTS, MailType, OsText, Ranks, Span, TimeLimit, Warning,
    printable,
};

/// Fields have the names and the syntax of the command-line options.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Spec {
    /// The program and its arguments. No shell reads them.
    pub command: Vec<OsText>,
    /// A script that starts with `#!`. `command` then holds its arguments.
    pub script: Option<OsText>,
    /// Where the script came from, for the report. It is never opened.
    pub script_path: Option<OsText>,
    /// The words of the command that submitted it, for its owner to see.
    pub submit_line: Vec<OsText>,
    /// Run the command or script in this image.
    pub container: Option<ContainerOptions>,
    /// Defaults to the program's file name.
    #[serde(alias = "job_name")]
    pub name: Option<String>,
    /// A user's name or number. Only root may name another user.
    pub user: Option<String>,
    /// A second submission under one key, for one user, returns the first job.
    pub key: Option<String>,
    /// Added to `PATH`, `HOME`, `USER`, `LOGNAME` and `SHELL`.
    pub env: BTreeMap<String, OsText>,
    /// An absolute path. Defaults to the user's home.
    pub chdir: Option<OsText>,
    pub input: Option<OsText>,
    /// Defaults to `jobfence-%j.out` in the working directory.
    pub output: Option<OsText>,
    /// Defaults to the output file.
    pub error: Option<OsText>,
    /// Append to the output files instead of emptying them.
    pub append: bool,
    /// Empty them even when the job runs again, or shares them with the rest of its array.
    pub truncate: bool,
    /// Wait for a client to attach, and use its descriptors where no file is named.
    pub attach: bool,
    pub umask: Option<Umask>,
    /// Soft limits, in the kernel's units; null is unlimited.
    pub rlimits: BTreeMap<Rlimit, Option<u64>>,

    /// 0 is all the memory that the node gives to jobs.
    pub mem: Option<Bytes>,
    pub mem_per_cpu: Option<Bytes>,
    /// Swap on top of `mem`. Defaults to none.
    pub swap: Option<Bytes>,
    /// Kill the whole job at its first out-of-memory kill.
    pub oom_kill_job: bool,
    /// CPUs for this job alone, rounded up to whole cores.
    #[serde(deserialize_with = "optional_count")]
    #[schema(value_type = Option<Count>)]
    pub cpus_per_task: Option<u32>,
    /// The job gets `cpus_per_task` this many times, for the tasks of its steps.
    #[serde(deserialize_with = "optional_count")]
    #[schema(value_type = Option<Count>)]
    pub ntasks: Option<u32>,
    /// These CPUs, and their sibling threads, for this job alone.
    pub cpu_list: Option<CpuSet>,
    /// A quota on the cores that no job holds for itself.
    pub cpus: Option<CpuShare>,
    /// Every core of the node.
    pub exclusive: bool,
    /// Whole GPUs or MIG slices, for this job alone.
    pub gpus: Option<GpuRequest>,
    /// Whole GPUs, MIG slices or a share of one GPU, in the syntax of Slurm's `--gres`.
    pub gres: Option<Gres>,
    /// These cards or lasting slices, by UUID or minor number. With a share, one card.
    pub gpu_list: Vec<String>,
    /// A share or a slice of one GPU, with this much memory.
    pub gpu_mem: Option<Bytes>,
    /// The weakest acceptable enforcement level for a share.
    pub gpu_isolation: Option<Level>,
    /// Run a share without MPS, under which dynamic parallelism does not work.
    pub no_mps: bool,
    /// Processes and threads at one time.
    #[serde(deserialize_with = "optional_count")]
    #[schema(value_type = Option<Count>)]
    pub pids: Option<u32>,
    /// How many free TCP ports the node chooses for it.
    #[serde(deserialize_with = "optional_count")]
    #[schema(value_type = Option<Count>)]
    pub ports: Option<u32>,
    pub io_read_bps: Option<Bytes>,
    pub io_write_bps: Option<Bytes>,
    #[serde(deserialize_with = "optional_count")]
    #[schema(value_type = Option<Count>)]
    pub io_read_iops: Option<u32>,
    #[serde(deserialize_with = "optional_count")]
    #[schema(value_type = Option<Count>)]
    pub io_write_iops: Option<u32>,
    pub time: Option<TimeLimit>,
    pub signal: Option<Warning>,
    /// The grace between SIGTERM and SIGKILL.
    pub kill_wait: Option<Span>,
    /// Give the job its own `/tmp` and `/var/tmp` on disk, with this much room.
    pub tmp: Option<Bytes>,
    /// Let the job see and signal only its own processes.
    pub isolate_pids: bool,
    /// Let the job signal and trace its user's processes outside it.
    pub share_signals: bool,
    /// Whether to queue it again after NODE_FAIL. If unset, only when its Prolog has failed.
    pub requeue: Option<bool>,
    /// For the site's notify hook, as in `END,FAIL`.
    pub mail_type: Option<MailType>,
    pub mail_user: Option<String>,

    pub partition: Option<String>,
    pub account: Option<String>,
    pub qos: Option<String>,
    pub comment: Option<String>,
    /// Lowers the priority. Only root may give one below 0.
    pub nice: Option<i32>,
    /// Wait for `release`.
    pub hold: bool,
    /// Start no earlier than this.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub begin: Option<Timestamp>,
    pub dependency: Option<Dependency>,
    /// Cancel it once its dependency can never be met.
    pub kill_on_invalid_dep: bool,
    /// Make one job for each index. The answer is the job that has the array's id.
    pub array: Option<Array>,
    pub licenses: Option<Licences>,
    /// Start it now, or refuse it.
    pub now: bool,
    /// Refuse it unless the node has these features.
    pub constraint: Option<Constraint>,
    /// The running job that waits for this one. It is refused if it could start only after that job.
    pub parent: Option<JobId>,

    /// Run it as `sbatch` and `srun` do: `env` is the whole environment, a missing directory falls
    /// back to `/tmp`, and the reason for ending the job is written to its stderr.
    pub slurm_style: bool,
    /// Put `env` on top of what the user's login shell sets.
    pub login: bool,
    /// Run the command as several tasks.
    pub ranks: Option<Ranks>,
}

/// A further command to run inside a job's fence, on an attached client's descriptors.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct StepSpec {
    pub command: Vec<OsText>,
    /// Added to the job's environment.
    pub env: BTreeMap<String, OsText>,
    /// Whether the step inherits only those variables that describe the job.
    pub replaces_env: bool,
    /// An absolute path. Defaults to the job's working directory.
    pub chdir: Option<OsText>,
    /// Defaults to the program's file name.
    pub name: Option<String>,
    /// These two default to the job's.
    pub umask: Option<Umask>,
    pub rlimits: BTreeMap<Rlimit, Option<u64>>,
    /// Run the command as several tasks.
    pub ranks: Option<Ranks>,
    /// The step's own limits, within the job's. A `mem` of 0 is none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mem: Option<Bytes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<TimeLimit>,
    /// Run the command in this image. A step does not inherit its job's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container: Option<ContainerOptions>,
}

/// What a job runs. Only its owner and root may see this.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Submitted {
    /// For a script, its arguments.
    pub command: Vec<OsText>,
    pub script: Option<OsText>,
    pub container: Option<ContainerOptions>,
    /// Empty unless the submitter gave it.
    pub submit_line: Vec<OsText>,
}

impl From<Spec> for Submitted {
    fn from(Spec { command, script, container, submit_line, .. }: Spec) -> Self {
        Self { command, script, container, submit_line }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Rlimit {
    As,
    Core,
    Cpu,
    Data,
    Fsize,
    Memlock,
    Nofile,
    Nproc,
    Rss,
    Stack,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Umask(pub u32);

impl FromStr for Umask {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        u32::from_str_radix(text.trim(), 8).ok().filter(|mask| *mask <= 0o777).map(Self).ok_or_else(
            || BadValue::new(text, "a umask", "write three octal digits, such as \"022\""),
        )
    }
}

text_value!(Umask, "022", "Octal digits.", |mask: &Umask| format!("{:03o}", mask.0));

impl Spec {
    /// Checks what can be checked without knowing the node.
    pub fn validate(&self) -> Result<(), Invalid> {
        match &self.script {
            Some(script) => check_script(script)?,
            None => check_program(&self.command)?,
        }
        check_process(&self.command, &self.env, self.chdir.as_ref())?;
        for (field, path) in
            [("input", &self.input), ("output", &self.output), ("error", &self.error)]
        {
            path.iter().try_for_each(|path| check_path(field, path))?;
        }
        for (field, label) in [
            ("name", &self.name),
            ("key", &self.key),
            ("user", &self.user),
            ("mail_user", &self.mail_user),
            ("partition", &self.partition),
            ("account", &self.account),
            ("qos", &self.qos),
        ] {
            label.iter().try_for_each(|label| check_label(field, label))?;
        }
        self.script_path.iter().try_for_each(|path| check_path("script_path", path))?;
        self.comment.iter().try_for_each(|comment| check_comment(comment))?;
        self.gpu_list.iter().try_for_each(|name| check_label("gpu_list", name))?;
        self.ranks.iter().try_for_each(Ranks::validate)?;
        self.container.iter().try_for_each(ContainerOptions::validate)?;
        if self.ports.is_some_and(|count| count > MAX_PORTS) {
            return Err(Invalid::new(
                "ports",
                format!("ask for at most {MAX_PORTS}; the node chooses their numbers"),
            ));
        }
        if let Some(address) = &self.mail_user {
            check_address(address)?;
        }
        if self.attach && self.requeue == Some(true) {
            return Err(Invalid::new(
                "requeue",
                "a job in the foreground cannot be queued again; submit it",
            ));
        }
        at_most_one(&[("append", self.append), ("truncate", self.truncate)])?;
        at_most_one(&[("mem", self.mem.is_some()), ("mem_per_cpu", self.mem_per_cpu.is_some())])?;
        at_most_one(&[
            ("cpus_per_task", self.cpus_per_task.is_some()),
            ("cpu_list", self.cpu_list.is_some()),
            ("cpus", self.cpus.is_some()),
        ])?;
        at_most_one(&[("gpus", self.gpus.is_some()), ("gres", self.gres.is_some())])?;
        at_most_one(&[("gpus", self.gpus.is_some()), ("gpu_list", !self.gpu_list.is_empty())])?;
        at_most_one(&[("script", self.script.is_some()), ("ranks", self.ranks.is_some())])?;
        at_most_one(&[("attach", self.attach), ("array", self.array.is_some())])?;
        at_most_one(&[("attach", self.attach), ("hold", self.hold)])?;
        at_most_one(&[("now", self.now), ("hold", self.hold)])?;
        at_most_one(&[("now", self.now), ("array", self.array.is_some())])?;
        at_most_one(&[("exclusive", self.exclusive), ("cpus", self.cpus.is_some())])?;
        at_most_one(&[("exclusive", self.exclusive), ("cpu_list", self.cpu_list.is_some())])
    }

    /// Whether the job wants GPUs, and no field sets or depends on its CPU count.
    pub fn takes_cpus_from_gpus(&self) -> bool {
        let counts_cpus = self.cpus_per_task.or(self.ntasks).is_some()
            || self.cpu_list.is_some()
            || self.cpus.is_some()
            || self.mem_per_cpu.is_some()
            || self.exclusive;
        self.wants_gpus() && !counts_cpus
    }

    pub fn wants_gpus(&self) -> bool {
        let asked = self.gpus.as_ref().or(self.gres.as_ref().map(|gres| &gres.request));
        self.gpu_mem.is_some()
            || !self.gpu_list.is_empty()
            || asked.is_some_and(|gpus| gpus.count > 0)
    }

    pub fn display_name(&self) -> String {
        match (&self.name, &self.script) {
            (Some(name), _) => name.clone(),
            (None, Some(_)) => "script".to_owned(),
            (None, None) => program_name(&self.command),
        }
    }

    /// The hash that a retry under the same key must match. It omits what is inherited from the submitter's shell.
    pub fn digest(&self) -> serde_json::Result<Vec<u8>> {
        let mut fields: BTreeMap<String, Value> =
            serde_json::from_value(serde_json::to_value(self)?)?;
        // Unset fields are left out, so that adding a field in a later release does not change existing digests.
        fields.retain(|name, value| {
            !["env", "umask", "rlimits", "submit_line", "parent"].contains(&name.as_str())
                && !matches!(value, Value::Null | Value::Bool(false))
                && value.as_array().is_none_or(|items| !items.is_empty())
        });
        Ok(Sha256::digest(serde_json::to_vec(&fields)?).to_vec())
    }

    /// Things that will work as written, but probably not as meant.
    pub fn warnings(&self) -> Vec<String> {
        self.signal_warning().into_iter().chain(self.shared_file_warning()).collect()
    }

    fn signal_warning(&self) -> Option<String> {
        let warning = self.signal?;
        let text = match self.time.unwrap_or_default().0 {
            None => "comes only before preemption or idle reclaim, since the job has no time limit"
                .to_owned(),
            Some(limit) if warning.before >= limit => {
                format!(
                    "is not sent before the time limit, since that is only {limit}; give a shorter lead after the @"
                )
            }
            // A shell dies of a signal that it does not trap, so `B:` alone would be bad advice.
            Some(_) if !warning.batch_only && self.script.as_ref().is_some_and(starts_no_step) => {
                format!(
                    "goes to steps and not to the script, which seems to start none; run the program \
                     with srun, or have the script trap the signal and only then write B:{warning}"
                )
            }
            Some(_) => return None,
        };
        Some(format!("signal {warning} {text}"))
    }
}

fn starts_no_step(script: &OsText) -> bool {
    let text = script.0.to_string_lossy();
    let mut commands = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    !commands.any(|line| {
        line.contains("jobfence exec")
            || line
                .split(|c: char| !c.is_alphanumeric())
                .any(|word| word.eq_ignore_ascii_case("srun"))
    })
}

impl StepSpec {
    pub fn validate(&self) -> Result<(), Invalid> {
        check_program(&self.command)?;
        self.name.iter().try_for_each(|name| check_label("name", name))?;
        self.ranks.iter().try_for_each(Ranks::validate)?;
        self.container.iter().try_for_each(ContainerOptions::validate)?;
        if self.mem.is_some_and(|mem| mem.0 > 0 && mem < Bytes::mib(1)) {
            return Err(Invalid::new("mem", "give at least 1 MiB, or 0 for the job's limit"));
        }
        check_process(&self.command, &self.env, self.chdir.as_ref())
    }

    pub fn display_name(&self) -> String {
        self.name.clone().unwrap_or_else(|| program_name(&self.command))
    }
}

pub fn program_name(command: &[OsText]) -> String {
    let file = command.first().and_then(|program| program.as_path().file_name());
    printable(&file.unwrap_or_default().to_string_lossy()).chars().take(64).collect()
}

/// Rejects a script with directives unless it comes from `sbatch`, since they would be silently ignored.
pub fn check_no_directives(spec: &Spec) -> Result<(), Invalid> {
    let script = spec.script.as_ref().filter(|_| !spec.slurm_style);
    let Some((number, prefix)) = script.and_then(|script| first_directive(script.as_bytes()))
    else {
        return Ok(());
    };
    let problem = format!(
        "line {number} is a {prefix} directive, which only sbatch reads; submit the script with \
         `jobfence sbatch`, or to ignore such lines give it as the command"
    );
    Err(Invalid::new("script", problem))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spec(json: &str) -> Spec {
        serde_json::from_str(json).unwrap()
    }

    #[test]
    fn names_the_field_at_fault() {
        let cases = [
            (r#"{}"#, "command"),
            (r#"{"command": ["a", "b\u0000"]}"#, "command[1]"),
            (r#"{"command": ["a"], "env": {"A=B": ""}}"#, "env"),
            (r#"{"command": ["a"], "chdir": "here"}"#, "chdir"),
            (r#"{"command": ["a"], "name": "x\ny"}"#, "name"),
            (r#"{"command": ["a"], "cpus": 1, "cpus_per_task": 1}"#, "cpus"),
            (r#"{"script": "echo"}"#, "script"),
        ];
        for (json, field) in cases {
            assert_eq!(spec(json).validate().unwrap_err().field, field, "{json}");
        }
    }

    #[test]
    fn the_digest_covers_what_was_set_but_for_the_shells_part() {
        let digest = spec(r#"{"command": ["a"], "mem": 64, "env": {"A": "1"}}"#).digest().unwrap();
        assert_eq!(digest, Sha256::digest(r#"{"command":["a"],"mem":"64M"}"#).to_vec());
    }

    #[test]
    fn warns_of_a_signal_that_will_not_arrive() {
        let warnings = |json| spec(json).warnings().join("");
        assert!(warnings(r#"{"signal": "USR1@5"}"#).contains("no time limit"));
        assert!(warnings(r#"{"signal": "USR1", "time": "30s"}"#).contains("shorter lead"));
        assert!(
            warnings(r#"{"signal": "USR1@5", "time": 1, "script": "a\n#srun"}"#).contains("trap")
        );
        assert_eq!(warnings(r#"{"signal": "USR1@5", "time": 1, "script": "/bin/srun a"}"#), "");
        assert_eq!(warnings(r#"{"signal": "USR1@5", "time": 1}"#), "");
    }
}
