//! Parses `--mail-type` and checks `--mail-user`. The site's notify hook sends the mail.

use std::fmt;
use std::str::FromStr;

use super::Invalid;
use super::value::{BadValue, text_value};

const KINDS: [&str; 13] = [
    "NONE",
    "BEGIN",
    "END",
    "FAIL",
    "REQUEUE",
    "ALL",
    "INVALID_DEPEND",
    "STAGE_OUT",
    "TIME_LIMIT",
    "TIME_LIMIT_90",
    "TIME_LIMIT_80",
    "TIME_LIMIT_50",
    "ARRAY_TASKS",
];

/// Slurm's `--mail-type`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MailType(Vec<&'static str>);

impl FromStr for MailType {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let known =
            |word: &str| KINDS.into_iter().find(|kind| kind.eq_ignore_ascii_case(word.trim()));
        let mut kinds: Vec<_> =
            text.split(',').map(known).collect::<Option<_>>().ok_or_else(|| {
                BadValue::new(
                    text,
                    "a mail type",
                    "write END, FAIL, TIME_LIMIT or ALL, with commas between",
                )
            })?;
        kinds.sort_unstable();
        kinds.dedup();
        Ok(Self(kinds))
    }
}

impl fmt::Display for MailType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0.join(","))
    }
}

text_value!(MailType, "END,FAIL", "Slurm's mail types, with commas between.", ToString::to_string);

/// A root hook passes the address to a mail program, which takes `-x`, `|x` or `/x` as an option, pipe or file.
pub fn check_address(list: &str) -> Result<(), Invalid> {
    let is_plain = |address: &str| {
        address.starts_with(char::is_alphanumeric)
            && address.chars().all(|c| c.is_alphanumeric() || "@.+-_=".contains(c))
    };
    if list.split(',').all(is_plain) {
        return Ok(());
    }
    Err(Invalid::new(
        "mail_user",
        format!("{list:?} is not a plain address, or a list with commas between"),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_slurms_types_and_plain_addresses_only() {
        assert_eq!("fail, End,FAIL".parse::<MailType>().unwrap().to_string(), "END,FAIL");
        assert!("ENDE".parse::<MailType>().is_err());
        assert_eq!(check_address("a.b+c@example.org,root"), Ok(()));
        for address in ["-oQ/tmp", "a,|sh", "/etc/passwd", "a b", "a,"] {
            assert!(check_address(address).is_err(), "{address}");
        }
    }
}
