//! The options of `scontrol`.

use crate::slurm::getopt::opt;
use crate::slurm::view::tool::Tool;

pub const SCONTROL: Tool = Tool {
    name: "scontrol",
    usage: "[OPTIONS] COMMAND

  show job [ID] | node [NAME] | partition [NAME] | licenses [NAME] | config | hostnames [LIST]
  hold | uhold | release | requeue | requeuehold | suspend | resume ID...
  update JobId=ID KEY=VALUE...
  update NodeName=NAME State=DRAIN|DOWN|RESUME [Reason=TEXT]
  write batch_script ID [FILE|-]
  ping | version",
    options: &[
        opt("o|oneliner", "Print each record on one line"),
        opt("d|details", "Add a job's CPUs and GPUs"),
        opt("h|help", "Print this"),
        // No-ops: nothing is hidden, and only errors are printed anyway.
        opt("a|all", ""),
        opt("hide", ""),
        opt("F|future", ""),
        opt("sibling", ""),
        opt("Q|quiet", ""),
    ],
    ignored_options: &[opt("v|verbose", "there is nothing more to tell")],
    variables: &[],
};
