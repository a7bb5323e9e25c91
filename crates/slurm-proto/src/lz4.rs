//! Unpacks one LZ4 block as it is read. Libraries need room for the whole result, which for `sbcast` is up to 80 MiB.

use std::io::{self, BufRead, ErrorKind, Read, Write};

/// How far back a match can reach.
const WINDOW: usize = 1 << 16;
const MIN_MATCH: usize = 4;

struct Output<W> {
    to: W,
    /// The bytes that have not been written yet, which are at least the last `WINDOW`.
    recent: Vec<u8>,
    room: usize,
}

impl<W: Write> Output<W> {
    /// `add` appends at most the number of bytes that it is given, and at least one.
    fn fill(
        &mut self,
        mut length: usize,
        mut add: impl FnMut(&mut Vec<u8>, usize) -> io::Result<()>,
    ) -> io::Result<()> {
        self.room = self.room.checked_sub(length).ok_or(ErrorKind::InvalidData)?;
        while length > 0 {
            let before = self.recent.len();
            add(&mut self.recent, length.min(WINDOW))?;
            length -= self.recent.len() - before;
            if self.recent.len() >= 8 * WINDOW {
                let old = self.recent.len() - WINDOW;
                self.to.write_all(&self.recent[..old])?;
                self.recent.drain(..old);
            }
        }
        Ok(())
    }
}

/// Reads `from` to its end, which must give exactly `length` bytes.
pub fn unpack(mut from: impl BufRead, to: impl Write, length: usize) -> io::Result<()> {
    let mut output = Output { to, recent: Vec::new(), room: length };
    while !from.fill_buf()?.is_empty() {
        let [token] = read(&mut from)?;
        output.fill(read_length(&mut from, token >> 4)?, |recent, wanted| {
            let start = recent.len();
            recent.resize(start + wanted, 0);
            from.read_exact(&mut recent[start..])
        })?;
        if from.fill_buf()?.is_empty() {
            break;
        }
        let distance = usize::from(u16::from_le_bytes(read(&mut from)?));
        // A match may overlap its own result. What has been copied repeats too, so each copy can be twice as long.
        let mut span = distance;
        output.fill(
            read_length(&mut from, token & 0xf)?.saturating_add(MIN_MATCH),
            |recent, wanted| {
                let start = recent
                    .len()
                    .checked_sub(span)
                    .filter(|_| span > 0)
                    .ok_or(ErrorKind::InvalidData)?;
                recent.extend_from_within(start..start + wanted.min(span));
                span *= if span * 2 <= WINDOW { 2 } else { 1 };
                Ok(())
            },
        )?;
    }
    if output.room > 0 {
        return Err(ErrorKind::InvalidData.into());
    }
    output.to.write_all(&output.recent)
}

fn read<const COUNT: usize>(from: &mut impl Read) -> io::Result<[u8; COUNT]> {
    let mut bytes = [0; COUNT];
    from.read_exact(&mut bytes).map(|()| bytes)
}

/// A length of 15 goes on in further bytes, up to the first that is not 255.
fn read_length(from: &mut impl Read, start: u8) -> io::Result<usize> {
    let (mut length, mut goes_on) = (usize::from(start), start == 0xf);
    while goes_on {
        let [more] = read(from)?;
        (length, goes_on) = (length.saturating_add(more.into()), more == u8::MAX);
    }
    Ok(length)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unpacked(block: &[u8], length: usize) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        unpack(block, &mut bytes, length).ok().map(|()| bytes)
    }

    #[test]
    fn a_match_may_overlap_and_be_longer_than_the_window() {
        let block = [&b"\x3fabc\x03\x00"[..], &[255; 4000], b"\x02\x10!"].concat();
        let expected = [&b"abc".repeat(340_008)[..], b"!"].concat();
        assert_eq!(unpacked(&block, expected.len()), Some(expected));
    }

    #[test]
    fn a_wrong_length_or_distance_is_an_error() {
        assert_eq!(unpacked(b"\x10a\x01\x00\x10b", 6).unwrap(), b"aaaaab");
        for (block, length) in [
            (&b"\x10a\x01\x00\x10b"[..], 5),
            (b"\x10a", 2),
            (b"\x10a\x00\x00", 5),
            (b"\x10a\x02\x00", 5),
            (b"\x20a", 2),
        ] {
            assert_eq!(unpacked(block, length), None);
        }
    }
}
