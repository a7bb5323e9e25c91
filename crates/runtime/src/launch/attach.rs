//! The attach protocol: JSON lines between an attached client and its step.
//! `docs/api.md` gives the sequence of messages.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use jobfence_types::{Report, Signal, StepId, Verdict};

/// When a step that is given a pty gets its keyboard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Terminal {
    Foreground,
    /// When it first asks. In a pipeline the keyboard may be meant for a pager.
    OnDemand,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ToClient {
    /// The client replies with one byte that carries stdin, stdout, stderr and, if agreed, the pty.
    SendDescriptors {
        /// Whether the client may send extra descriptors (3 and up) before that byte.
        #[serde(default)]
        takes_further: bool,
    },
    Started,
    /// To a relay: its task has been executed, and is stopped for a debugger.
    Held {
        pid: i32,
    },
    WantsKeyboard,
    Stopped,
    /// For the client's stderr, from the TaskEpilog.
    Stderr {
        text: String,
    },
    Ended {
        step: StepId,
        report: Box<Report>,
    },
    /// Sent to a relay instead of `Ended`.
    TaskEnded {
        verdict: Verdict,
    },
    Refused {
        reason: String,
    },
    /// A message type from a later release.
    #[serde(other)]
    Unknown,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum FromClient {
    /// Forward this signal to the step's process group.
    Signal { signal: Signal },
    /// The user typed a key that is about to make the pty send this signal.
    Typed { signal: Signal },
    #[serde(other)]
    Unknown,
}
