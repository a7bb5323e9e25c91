//! What other jobs must have done before a job may start.

use std::fmt;
use std::str::FromStr;

use super::JobRef;
use super::value::{BadValue, text_value};

const MAX_TERMS: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    /// The other job started, or was cancelled, at least this many minutes ago.
    Started {
        minutes: u32,
    },
    Ended,
    Completed,
    Failed,
    /// The other array's task with the same index as this job has completed (`aftercorr`).
    CorrespondingTaskCompleted,
}

const CONDITIONS: [(&str, Condition); 5] = [
    ("after", Condition::Started { minutes: 0 }),
    ("afterany", Condition::Ended),
    ("afterok", Condition::Completed),
    ("afternotok", Condition::Failed),
    ("aftercorr", Condition::CorrespondingTaskCompleted),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Term {
    On(Condition, JobRef),
    /// Every earlier job with this name and user has ended.
    Singleton,
}

/// Slurm's `--dependency`. With no terms, there is nothing to wait for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Dependency {
    pub terms: Vec<Term>,
    /// Whether one term is enough, as with `?`.
    pub needs_one: bool,
}

impl Dependency {
    pub fn targets(&self) -> impl Iterator<Item = JobRef> + '_ {
        self.terms.iter().filter_map(|term| match term {
            Term::On(_, target) => Some(*target),
            Term::Singleton => None,
        })
    }

    fn parse(text: &str) -> Option<Self> {
        let (text, mut terms) = (text.trim().to_ascii_lowercase(), Vec::new());
        // Check the length before parsing, which takes far more memory. A term has at most two separators.
        let separators = text.matches([':', ',', '?']).count();
        if separators > 2 * MAX_TERMS {
            return None;
        }
        let needs_one = text.contains('?');
        let separator = if needs_one { '?' } else { ',' };
        for part in text.split(separator).map(str::trim).filter(|_| !["", "0"].contains(&&*text)) {
            if part == "singleton" {
                terms.push(Term::Singleton);
                continue;
            }
            let has_kind = part.starts_with(char::is_alphabetic);
            let (kind, targets) = if has_kind { part.split_once(':')? } else { ("afterany", part) };
            let (_, condition) = CONDITIONS.into_iter().find(|(name, _)| *name == kind)?;
            // In `afterok:1,2` the second has the condition of the first.
            let condition = match terms.last() {
                Some(Term::On(last, _)) if !has_kind => *last,
                _ => condition,
            };
            for target in targets.split(':') {
                terms.push(match (condition, target.split_once('+')) {
                    (Condition::Started { .. }, delayed) => {
                        let (target, minutes) = delayed.unwrap_or((target, "0"));
                        let minutes = minutes.parse().ok()?;
                        Term::On(Condition::Started { minutes }, target.parse().ok()?)
                    }
                    _ => Term::On(condition, target.parse().ok()?),
                });
            }
        }
        (terms.len() <= MAX_TERMS).then_some(Self { terms, needs_one })
    }
}

impl FromStr for Dependency {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let fix = "write after, afterany, afterok, afternotok or aftercorr and then :ID[:ID…], \
                    or singleton; join them with either , (all) or ? (any)";
        Self::parse(text).ok_or_else(|| BadValue::new(text, "a dependency", fix))
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Singleton => f.write_str("singleton"),
            Self::On(Condition::Started { minutes: minutes @ 1.. }, target) => {
                write!(f, "after:{target}+{minutes}")
            }
            Self::On(condition, target) => {
                let name = CONDITIONS.iter().find(|(_, known)| known == condition);
                write!(f, "{}:{target}", name.map_or("after", |(name, _)| name))
            }
        }
    }
}

impl fmt::Display for Dependency {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let terms: Vec<String> = self.terms.iter().map(Term::to_string).collect();
        f.write_str(&terms.join(if self.needs_one { "?" } else { "," }))
    }
}

text_value!(
    Dependency,
    "afterok:12:13,singleton",
    "after, afterany, afterok, afternotok or aftercorr with :ID, or singleton; joined by , or ?.",
    Dependency::to_string
);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_slurms_forms() {
        let cases = [
            ("afterok:1:2_3,singleton", "afterok:1,afterok:2_3,singleton"),
            ("AfterAny:4_*?afternotok:5", "afterany:4?afternotok:5"),
            ("after:1+10:2", "after:1+10,after:2"),
            ("7", "afterany:7"),
            ("afterok:1,2", "afterok:1,afterok:2"),
            ("", ""),
        ];
        for (text, shown) in cases {
            assert_eq!(text.parse::<Dependency>().unwrap().to_string(), shown);
        }
        for text in ["afterok", "afterok:", "before:1", "afterok:1+2", "after:1,after:2?after:3"] {
            assert!(text.parse::<Dependency>().is_err(), "{text}");
        }
    }

    #[test]
    fn takes_the_most_terms_in_their_longest_form_and_no_more() {
        let reads = |count| vec!["afterok:1"; count].join(",").parse::<Dependency>().is_ok();
        assert_eq!([MAX_TERMS, MAX_TERMS + 1].map(reads), [true, false]);
    }
}
