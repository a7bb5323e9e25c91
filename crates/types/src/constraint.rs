//! Slurm's `--constraint`: an expression over a node's features.

use std::fmt;
use std::iter::Peekable;
use std::str::{Chars, FromStr};

use super::value::{BadValue, text_value};

/// This also bounds the depth of the parser's recursion.
const MAX_LENGTH: usize = 256;

/// Features joined by `&` or `,` (all) and `|` (any), with brackets. As in Slurm, it is read from left to right.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Constraint(String);

pub fn is_feature_name(name: &str) -> bool {
    !name.is_empty() && name.chars().all(is_in_name)
}

fn is_in_name(c: char) -> bool {
    c.is_alphanumeric() || "-_.:=+/".contains(c)
}

struct Reader<'a> {
    text: Peekable<Chars<'a>>,
    features: &'a [String],
}

impl Reader<'_> {
    fn word(&mut self) -> String {
        std::iter::from_fn(|| self.text.next_if(|c| is_in_name(*c))).collect()
    }

    fn operand(&mut self) -> Option<bool> {
        let is_met = match self.text.next_if(|c| "([".contains(*c)) {
            Some(open) => {
                let inner = self.expression()?;
                self.text.next_if_eq(if open == '(' { &')' } else { &']' }).map(|_| inner)?
            }
            None => self.word_is_feature()?,
        };
        // `*N` asks for N such nodes.
        let nodes: u32 =
            self.text.next_if_eq(&'*').map_or(Some(1), |_| self.word().parse().ok())?;
        Some(is_met && nodes <= 1)
    }

    fn word_is_feature(&mut self) -> Option<bool> {
        Some(self.word()).filter(|name| !name.is_empty()).map(|name| self.features.contains(&name))
    }

    fn expression(&mut self) -> Option<bool> {
        let mut is_met = self.operand()?;
        while let Some(operator) = self.text.next_if(|c| "&,|".contains(*c)) {
            let next = self.operand()?;
            is_met = if operator == '|' { is_met || next } else { is_met && next };
        }
        Some(is_met)
    }
}

impl Constraint {
    /// `None` if the text is no expression.
    fn evaluate(&self, features: &[String]) -> Option<bool> {
        let mut reader = Reader { text: self.0.chars().peekable(), features };
        reader.expression().filter(|_| reader.text.peek().is_none())
    }

    pub fn is_met_by(&self, features: &[String]) -> bool {
        self.evaluate(features) == Some(true)
    }
}

impl FromStr for Constraint {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let fix =
            "write up to 256 bytes of features, as in a100, a100&nvlink or (a100|h100)&nvlink";
        Some(Self(text.trim().to_owned()))
            .filter(|read| read.0.len() <= MAX_LENGTH && read.evaluate(&[]).is_some())
            .ok_or_else(|| BadValue::new(text, "a constraint", fix))
    }
}

impl fmt::Display for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

text_value!(Constraint, "a100&nvlink", "Features, joined by & and |.", Constraint::to_string);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_from_left_to_right() {
        let features = ["a".to_owned(), "b-1".to_owned()];
        let is_met = |text: &str| text.parse::<Constraint>().unwrap().is_met_by(&features);
        assert_eq!(["a", "a&b-1", "a,b-1", "x|a", "a|(x&y)", "[a*1|x]"].map(is_met), [true; 6]);
        assert_eq!(["x", "A", "a&x", "a|x&y", "a*2"].map(is_met), [false; 5]);
        for text in ["", "a&", "(a", "a)", "[a)", "a b", "a*", &"(".repeat(100_000)] {
            assert!(text.parse::<Constraint>().is_err(), "{text}");
        }
    }
}
