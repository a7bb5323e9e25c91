//! How the words of `scontrol` are matched, and read as `KEY=VALUE`.

use anyhow::Context;

pub type Pair<'a> = (&'a str, &'a str);

/// As in Slurm, keywords ignore case and may be abbreviated. Without an exact match, the first prefix match wins.
pub fn find<T: Copy>(known: &[(&str, T)], word: &str) -> Option<T> {
    let starts =
        |name: &str| name.get(..word.len()).is_some_and(|it| it.eq_ignore_ascii_case(word));
    let exact = known.iter().find(|(name, _)| name.eq_ignore_ascii_case(word));
    let cut = || known.iter().find(|(name, _)| word.len() >= 2 && starts(name));
    exact.or_else(cut).map(|(_, meaning)| *meaning)
}

/// Parses `KEY=VALUE` words. The first pair may be two words, as in `update job 12`.
pub fn pairs(words: &[String]) -> anyhow::Result<Vec<Pair<'_>>> {
    let (first, rest) = match words {
        [key, value, rest @ ..] if !key.contains('=') => (Some((&**key, &**value)), rest),
        _ => (None, words),
    };
    let rest = rest
        .iter()
        .map(|word| word.split_once('=').with_context(|| format!("write KEY=VALUE, not {word:?}")));
    first.map(Ok).into_iter().chain(rest).collect()
}
