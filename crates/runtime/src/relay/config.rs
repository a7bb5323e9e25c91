//! Where the streams of a step's tasks come from and go to.

use crate::launch::Redirects;
use jobfence_types::OsText;

#[derive(Clone, PartialEq)]
pub enum Place {
    /// The step's own stream: its client's, or its job's file.
    Step,
    Nowhere,
    /// An absolute path.
    File(OsText),
}

pub struct Streams {
    pub input: Place,
    pub output: Place,
    pub error: Place,
}

pub struct RelayConfig {
    pub chdir: OsText,
    /// The job's files, which take the place of the client's descriptors.
    pub redirects: Redirects,
    /// Whether the client sends a pty, and the task that gets it as its controlling terminal.
    pub has_terminal: bool,
    pub terminal_task: Option<usize>,
    pub is_labelled: bool,
    pub is_unbuffered: bool,
    pub appends: bool,
    pub tasks: Vec<Streams>,
    /// Set if the tasks get PMI.
    pub world: Option<jobfence_pmi::World>,
}

impl Place {
    /// `None` for the step's own stream.
    pub fn path(&self) -> Option<OsText> {
        match self {
            Self::Step => None,
            Self::Nowhere => Some("/dev/null".into()),
            Self::File(path) => Some(path.clone()),
        }
    }
}
