//! Parses command lines as `getopt_long` does, which scripts written for Slurm rely on: a long name
//! may be abbreviated, a value may start with a dash, and the last of a repeated option wins.

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;
use std::str::FromStr;

use anyhow::{Context, bail, ensure};
use lexopt::Arg;

use crate::render::table;

/// One option. Its `form` is `[S|]long`, then `=NAME` if it takes a value or `[=NAME]` if it may.
#[derive(Clone, Copy)]
pub struct Opt {
    pub form: &'static str,
    /// Empty for an option that `--help` leaves out.
    pub help: &'static str,
}

pub const fn opt(form: &'static str, help: &'static str) -> Opt {
    Opt { form, help }
}

impl Opt {
    fn short(self) -> Option<u8> {
        if let [short, b'|', ..] = self.form.as_bytes() { Some(*short) } else { None }
    }

    fn long_with_value(self) -> &'static str {
        if self.short().is_some() { &self.form[2..] } else { self.form }
    }

    pub fn long(self) -> &'static str {
        self.long_with_value().split(['=', '[']).next().unwrap_or_default()
    }

    pub fn takes_value(self) -> bool {
        self.form.contains('=')
    }

    fn needs_value(self) -> bool {
        self.takes_value() && !self.form.contains("[=")
    }
}

/// Whether options may follow the first positional argument.
#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    Mixed,
    OptionsFirst,
}

#[derive(Default)]
pub struct ParsedArgs {
    /// Long names and values, in command-line order. The value is empty if none was given.
    pub options: Vec<(&'static str, OsString)>,
    pub words: Vec<OsString>,
}

pub fn parse(known: &[Opt], order: Order, args: Vec<OsString>) -> anyhow::Result<ParsedArgs> {
    let (mut given, mut parser) = (ParsedArgs::default(), lexopt::Parser::from_args(args));
    // `getopt` takes the value of `-J=x` to be `=x`.
    parser.set_short_equals(false);
    while let Some(arg) = parser.next()? {
        let (option, is_long) = match arg {
            Arg::Long(name) => (find_long(known, name)?, true),
            Arg::Short(letter) => (find_short(known, letter)?, false),
            Arg::Value(word) => {
                given.words.push(word);
                if order == Order::OptionsFirst {
                    given.words.extend(parser.raw_args()?);
                }
                continue;
            }
        };
        let long = option.long();
        let value = if option.needs_value() {
            Some(parser.value().ok().with_context(|| format!("--{long} needs a value"))?)
        } else {
            (is_long || option.takes_value()).then(|| parser.optional_value()).flatten()
        };
        ensure!(option.takes_value() || value.is_none(), "--{long} takes no value");
        given.options.push((long, value.unwrap_or_default()));
    }
    Ok(given)
}

fn find_short(known: &[Opt], letter: char) -> anyhow::Result<Opt> {
    let found = known.iter().find(|option| option.short().map(char::from) == Some(letter));
    found
        .copied()
        .with_context(|| format!("unrecognized option '-{}'; see --help", letter.escape_debug()))
}

fn find_long(known: &[Opt], name: &str) -> anyhow::Result<Opt> {
    let fitting: Vec<Opt> =
        known.iter().copied().filter(|option| option.long().starts_with(name)).collect();
    match (fitting.iter().find(|option| option.long() == name), &fitting[..]) {
        (Some(option), _) | (None, [option]) => Ok(*option),
        (None, []) => {
            let likeness = |option: &&Opt| strsim::jaro_winkler(name, option.long());
            let best = known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
            match best.filter(|best| likeness(best) > 0.85) {
                Some(best) => {
                    bail!("unrecognized option '--{name}'; did you mean --{}?", best.long())
                }
                None => bail!("unrecognized option '--{name}'; see --help"),
            }
        }
        (None, several) => {
            let names: Vec<_> =
                several.iter().map(|option| format!("--{}", option.long())).collect();
            bail!("option '--{name}' is ambiguous; write one of {}", names.join(", "))
        }
    }
}

impl ParsedArgs {
    pub fn has(&self, long: &str) -> bool {
        self.raw(long).is_some()
    }

    pub fn raw(&self, long: &str) -> Option<&OsStr> {
        self.last_of(&[long]).map(|(_, value)| value)
    }

    /// The last given of `longs`, for options that override each other.
    pub fn last_of(&self, longs: &[&str]) -> Option<(&'static str, &OsStr)> {
        let last = self.options.iter().rfind(|(name, _)| longs.contains(name));
        last.map(|(name, value)| (*name, &**value))
    }

    pub fn value<T: FromStr<Err: Display>>(&self, long: &str) -> anyhow::Result<Option<T>> {
        self.raw(long).map(|value| read(long, value)).transpose()
    }

    /// The comma-separated items of every occurrence of the option.
    pub fn list<T: FromStr<Err: Display>>(&self, long: &str) -> anyhow::Result<Vec<T>> {
        let values = self.options.iter().filter(|(name, _)| *name == long);
        let items = values.flat_map(|(_, value)| value.as_bytes().split(|byte| *byte == b','));
        items
            .filter(|item| !item.is_empty())
            .map(|item| read(long, OsStr::from_bytes(item)))
            .collect()
    }
}

fn read<T: FromStr<Err: Display>>(long: &str, value: &OsStr) -> anyhow::Result<T> {
    let text = value.to_str().with_context(|| format!("--{long}: {value:?} is not UTF-8"))?;
    text.parse().map_err(|error| anyhow::anyhow!("invalid --{long} {text:?}: {error}"))
}

pub fn help(usage: &str, known: &[Opt]) -> String {
    let row = |option: &Opt| {
        let short =
            option.short().map_or("   ".to_owned(), |short| format!("-{},", char::from(short)));
        [format!("  {short} --{}", option.long_with_value()), option.help.to_owned()]
    };
    format!("{usage}\n\n{}", table(known.iter().filter(|option| !option.help.is_empty()).map(row)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const KNOWN: [Opt; 5] = [
        opt("n|ntasks=N", ""),
        opt("ntasks-per-node=N", ""),
        opt("l|label", ""),
        opt("I|immediate[=SECONDS]", ""),
        opt("nice[=N]", ""),
    ];

    fn read(order: Order, line: &str) -> String {
        match parse(&KNOWN, order, line.split(' ').map(Into::into).collect()) {
            Ok(ParsedArgs { options, words }) => format!("{options:?} {words:?}").replace('"', ""),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn reads_as_getopt_does() {
        let cases = [
            ("-ln2 --ntasks -3 a -l", "[(label, ), (ntasks, 2), (ntasks, -3)] [a, -l]"),
            (
                "--ntasks-p=1=2 -I5 --nice 7",
                "[(ntasks-per-node, 1=2), (immediate, 5), (nice, )] [7]",
            ),
            ("--la -- -n --", "[(label, )] [-n, --]"),
            ("-n=2 -I a -- b", "[(ntasks, =2), (immediate, )] [a, --, b]"),
            ("--ntasks= -lx", "unrecognized option '-x'; see --help"),
            ("--nt=1", "option '--nt' is ambiguous; write one of --ntasks, --ntasks-per-node"),
            ("--lable", "unrecognized option '--lable'; did you mean --label?"),
            ("--label=1", "--label takes no value"),
            ("-n", "--ntasks needs a value"),
        ];
        for (line, expected) in cases {
            assert_eq!(read(Order::OptionsFirst, line), expected);
        }
        assert_eq!(read(Order::Mixed, "a -l -"), "[(label, )] [a, -]");
    }
}
