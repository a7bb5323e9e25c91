//! The states that `sinfo --states` takes.

use anyhow::ensure;

use crate::slurm::getopt::ParsedArgs;

const NODE_STATES: &str = "all alloc allocated blocked cloud comp completing down drain drained \
    draining drng fail future idle maint mix mixed no_respond planned power_down powered_down \
    powering_down powering_up reboot reserved resv unk unknown";

/// In lower case.
pub fn asked(given: &ParsedArgs) -> anyhow::Result<Vec<String>> {
    let states: Vec<_> =
        given.list::<String>("states")?.iter().map(|it| it.to_lowercase()).collect();
    for word in &states {
        let is_known = NODE_STATES.split(' ').any(|known| known == word);
        ensure!(is_known, "invalid --states {word:?}: write idle, mix, alloc, drain or down");
    }
    Ok(states)
}
