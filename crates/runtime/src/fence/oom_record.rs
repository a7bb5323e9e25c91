//! Parses the kernel log's record of an OOM kill.

use nix::unistd::Pid;

use super::Process;

/// Reads `…;oom-kill:…,task_memcg=PATH,task=NAME,pid=N,uid=N`, from `mm/oom_kill.c`.
pub fn victim_in(record: &str) -> Option<(String, Process)> {
    let (header, text) = record.lines().next()?.split_once(';')?;
    // Accept only facility 0, which user space cannot write.
    header.split(',').next()?.parse::<u32>().ok().filter(|priority| *priority < 8)?;
    let (_, rest) = text.strip_prefix("oom-kill:")?.split_once(",task_memcg=")?;
    // The job controls the process name, so split at the first `,task=` and the last `,pid=`.
    let (cgroup, rest) = rest.split_once(",task=")?;
    let (name, rest) = rest.rsplit_once(",pid=")?;
    let pid = Pid::from_raw(rest.split(',').next()?.parse().ok()?);
    Some((unescape(cgroup), Process { pid, name: unescape(name) }))
}

/// The log writes each byte outside printable ASCII, and the backslash, as `\xNN`.
fn unescape(text: &str) -> String {
    let mut parts = text.split("\\x");
    let mut bytes = parts.next().unwrap_or_default().as_bytes().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(2)) {
        bytes.extend(u8::from_str_radix(digits, 16));
        bytes.extend(rest.bytes());
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(priority: u32, name: &str) -> String {
        format!(
            "{priority},812,9031,-;oom-kill:constraint=CONSTRAINT_MEMCG,nodemask=(null),cpuset=job_7,\
             mems_allowed=0,oom_memcg=/j/work,task_memcg=/j/work/step_0,task={name},pid=4242,uid=1001\n"
        )
    }

    #[test]
    fn a_name_cannot_forge_the_other_fields() {
        for (logged, name) in
            [("python", "python"), ("a,pid=1,task=b", "a,pid=1,task=b"), ("caf\\xc3\\xa9", "café")]
        {
            let victim = Process { pid: Pid::from_raw(4242), name: name.to_owned() };
            assert_eq!(victim_in(&record(6, logged)), Some(("/j/work/step_0".to_owned(), victim)));
        }
    }

    #[test]
    fn records_from_user_space_do_not_count() {
        assert_eq!(victim_in(&record(14, "python")), None);
    }
}
