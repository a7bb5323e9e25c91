//! Signals by name or number, and the warning before a time limit.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::value::{BadValue, text_value};
use super::{Span, StepId};

/// A signal number, real-time signals included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signal(pub i32);

impl Signal {
    pub const CONT: Self = Self(libc::SIGCONT);
    pub const KILL: Self = Self(libc::SIGKILL);
    pub const STOP: Self = Self(libc::SIGSTOP);
    pub const TERM: Self = Self(libc::SIGTERM);
    pub const TSTP: Self = Self(libc::SIGTSTP);

    /// Whether a person or a terminal sends it to end a command.
    pub fn is_interrupt(self) -> bool {
        matches!(self.0, libc::SIGHUP | libc::SIGINT | libc::SIGQUIT | libc::SIGTERM)
    }
}

impl FromStr for Signal {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let upper = text.trim().to_ascii_uppercase();
        let name = upper.strip_prefix("SIG").unwrap_or(&upper);
        let named = || format!("SIG{name}").parse::<nix::sys::signal::Signal>().ok();
        name.parse()
            .ok()
            .or_else(|| named().map(|signal| signal as i32))
            .filter(|number| (1..=libc::SIGRTMAX()).contains(number))
            .map(Self)
            .ok_or_else(|| BadValue::new(text, "a signal", "write a name such as USR1, or 1 to 64"))
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match nix::sys::signal::Signal::try_from(self.0) {
            Ok(known) => f.write_str(known.as_str()),
            Err(_) => write!(f, "SIG{}", self.0),
        }
    }
}

text_value!(Signal, "USR1", "A signal's name or number.", |signal: &Signal| signal.0);

/// Which of a job's steps a signal is for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Steps {
    Main,
    /// All but a script's shell, which would die of most signals.
    Further,
    One(StepId),
}

/// Slurm's `--signal`: `[B:]SIGNAL[@SECONDS]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Warning {
    pub signal: Signal,
    pub before: Span,
    /// `B:`, which aims at the main step alone and is the only way to reach a script's shell.
    pub batch_only: bool,
}

impl FromStr for Warning {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let (head, before) = text.split_once('@').unwrap_or((text, "60"));
        let (prefix, signal) = head.split_once(':').unwrap_or(("", head));
        let batch_only = match prefix.trim() {
            "" => false,
            "B" | "b" => true,
            _ => {
                let fix = "write [B:]SIGNAL[@SECONDS], such as USR1@30";
                return Err(BadValue::new(text, "a warning signal", fix));
            }
        };
        Ok(Self { signal: signal.parse()?, before: before.parse()?, batch_only })
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{}@{}", if self.batch_only { "B:" } else { "" }, self.signal, self.before)
    }
}

text_value!(
    Warning,
    "B:USR1@30",
    "[B:]SIGNAL[@SECONDS]; 60 seconds by default.",
    Warning::to_string
);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_names_and_numbers() {
        for text in ["usr1", "SIGUSR1", "10"] {
            assert_eq!(text.parse(), Ok(Signal(libc::SIGUSR1)));
        }
        for text in ["0", "65", "-9", "SIG", "NOPE"] {
            assert!(text.parse::<Signal>().is_err(), "{text}");
        }
    }

    #[test]
    fn warnings_read_as_in_slurm_and_survive_a_round_trip() {
        for (text, shown) in
            [("B:USR1@5", "B:SIGUSR1@5s"), ("2", "SIGINT@1m"), ("40@1", "SIG40@1s")]
        {
            let warning: Warning = text.parse().unwrap();
            assert_eq!(warning.to_string(), shown);
            assert_eq!(shown.parse(), Ok(warning));
        }
        assert!("X:USR1".parse::<Warning>().is_err());
    }
}
