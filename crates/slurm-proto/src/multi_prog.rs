//! Parses the file of `srun --multi-prog`, in which each line assigns a program to some ranks.

use anyhow::Context;

use jobfence_types::OsText;

/// The command of the first line that lists the rank. `%t` is the rank, and `%o` its offset in that list.
pub fn command_of(rank: u32, file: &str) -> anyhow::Result<Vec<OsText>> {
    for line in file
        .replace("\r\n", "\n")
        .replace("\\\n", "")
        .lines()
        .filter(|line| !line.trim_start().starts_with('#'))
    {
        let mut words = words(line).into_iter();
        let Some(offset) = words.next().and_then(|(ranks, _)| offset_in(&ranks, rank)) else {
            continue;
        };
        let expand = |(word, is_quoted): (String, bool)| {
            OsText::from(if is_quoted {
                word
            } else {
                word.replace("%t", &rank.to_string()).replace("%o", &offset.to_string())
            })
        };
        return Some(words.map(expand).collect::<Vec<_>>())
            .filter(|command| !command.is_empty())
            .context("a line of --multi-prog has no program");
    }
    anyhow::bail!("--multi-prog has no line for task {rank}")
}

fn offset_in(ranks: &str, rank: u32) -> Option<u32> {
    let mut before = 0u32;
    for range in ranks.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last) =
            if range == "*" { (0, rank) } else { (first.parse().ok()?, last.parse().ok()?) };
        if (first..=last).contains(&rank) {
            return before.checked_add(rank - first);
        }
        before = before.checked_add(last.checked_sub(first)?)?.checked_add(1)?;
    }
    None
}

/// Splits a line into words, each with whether it was quoted. Single quotes group, and a backslash escapes.
fn words(line: &str) -> Vec<(String, bool)> {
    let (mut words, mut word, mut is_inside) = (Vec::new(), None::<(String, bool)>, false);
    let mut characters = line.chars();
    while let Some(character) = characters.next() {
        match character {
            '\'' => (is_inside, word.get_or_insert_default().1) = (!is_inside, true),
            '\\' if !is_inside => word.get_or_insert_default().0.extend(characters.next()),
            _ if character.is_whitespace() && !is_inside => words.extend(word.take()),
            _ => word.get_or_insert_default().0.push(character),
        }
    }
    words.into_iter().chain(word).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_fitting_line_decides() {
        let file = "# ranks\r\n1,4-5  echo %t:%o 'a %t' b\\ c\r\n\n* hostname\n";
        let command = |rank| {
            command_of(rank, file).unwrap().iter().map(OsText::to_string).collect::<Vec<_>>()
        };
        assert_eq!(command(5), ["echo", "5:2", "a %t", "b c"]);
        assert_eq!(command(2), ["hostname"]);
        assert_eq!(command_of(0, "0 a\\\nb \\\nc").unwrap(), ["ab".into(), "c".into()]);
        assert!(command_of(2, "0-1 true").is_err());
    }
}
