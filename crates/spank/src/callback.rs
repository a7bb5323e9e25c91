//! The functions that a plugin may have.

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Callback {
    #[default]
    Init,
    InitPostOpt,
    UserInit,
    TaskInitPrivileged,
    TaskPostFork,
    TaskInit,
    TaskExit,
    Exit,
    JobProlog,
    JobEpilog,
    SlurmdExit,
}

impl Callback {
    pub fn name(self) -> &'static str {
        match self {
            Self::Init => "init",
            Self::InitPostOpt => "init_post_opt",
            Self::UserInit => "user_init",
            Self::TaskInitPrivileged => "task_init_privileged",
            Self::TaskPostFork => "task_post_fork",
            Self::TaskInit => "task_init",
            Self::TaskExit => "task_exit",
            Self::Exit => "exit",
            Self::JobProlog => "job_prolog",
            Self::JobEpilog => "job_epilog",
            Self::SlurmdExit => "slurmd_exit",
        }
    }

    pub(crate) fn symbol(self) -> String {
        format!("slurm_spank_{}", self.name())
    }

    /// Whether `spank_option_getopt` works in it.
    pub(crate) fn may_read_options(self) -> bool {
        !matches!(
            self,
            Self::Init | Self::InitPostOpt | Self::TaskPostFork | Self::Exit | Self::SlurmdExit
        )
    }
}
