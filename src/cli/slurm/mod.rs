//! Slurm's commands, for the local queue.

mod getopt;
