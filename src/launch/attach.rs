//! What an attached client and its step say to each other, a JSON line at a time.
//! `docs/api.md` gives the order.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::job::{Report, Signal, StepId, Verdict};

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
    /// The answer is one byte that carries stdin, stdout, stderr and, if agreed, the pty.
    SendDescriptors {
        /// Whether further descriptors may come before that.
        #[serde(default)]
        takes_further: bool,
    },
    Started,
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
    /// In place of `Ended`, for a relay.
    TaskEnded {
        verdict: Verdict,
    },
    Refused {
        reason: String,
    },
    /// Sent by a later release.
    #[serde(other)]
    Unknown,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum FromClient {
    /// Pass this on to the step's process group.
    Signal { signal: Signal },
    /// A key is about to make the pty send this.
    Typed { signal: Signal },
    #[serde(other)]
    Unknown,
}
