//! A page as its difference from the version before.
//!
//! A delta is a run of steps, each a varint of a length times four plus a kind. What they leave out at the end is kept.
//! One that is as long as a page is the page itself.

use mvcc_log_format::varint;

use super::pages::Page;

const KEEP: u64 = 0;
/// The bytes follow.
const NEW: u64 = 1;
/// The old bytes from two places before, or after. A b-tree page's list of cells moves so for each that comes or goes.
const MOVED_ON: u64 = 2;
const MOVED_BACK: u64 = 3;
/// A whole step, in place of keeping nothing. A length, a page's number and an offset follow: bytes that this page had
/// before the commit. Cells move so between neighbours when a b-tree is balanced.
const COPIED: u64 = 0;
const MOVE: usize = 2;
/// A shorter match is not worth a step.
const WORD: usize = 8;

/// Writes the delta from `old` to `new` into `out`; `false` once that has more than `most_new` new bytes.
pub(super) fn encode(old: &[u8], new: &[u8], most_new: usize, out: &mut Vec<u8>) -> bool {
    out.clear();
    let (mut at, mut new_from) = (0, 0);
    while at < new.len() {
        let word = word_at(new, at);
        let is_at = |from: usize| word.is_some() && word_at(old, from) == word;
        let (kind, from) = match at.wrapping_sub(MOVE) {
            _ if is_at(at) => (KEEP, at),
            before if is_at(before) => (MOVED_ON, before),
            _ if is_at(at + MOVE) => (MOVED_BACK, at + MOVE),
            _ if out.len() + at - new_from > most_new => return false,
            _ => {
                at += MOVE;
                continue;
            }
        };
        push_new(&new[new_from..at], out);
        let len = common_len(&old[from..], &new[at..]);
        if kind != KEEP || at + len < new.len() {
            varint::encode((len as u64) << 2 | kind, out);
        }
        at += len;
        new_from = at;
    }
    finish(new, new_from, out);
    true
}

/// The old versions of a commit's pages, in which any eight bytes at a multiple of eight can be found.
#[derive(Default)]
pub(super) struct Sources {
    pages: Vec<(u32, Page)>,
    /// By a word's hash, the index of a page and of a word in it. Entries from earlier commits just fail to match.
    places: Vec<(u16, u16)>,
}

impl Sources {
    const HASH_BITS: u32 = 13;

    fn slot(word: u64) -> usize {
        (word.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - Self::HASH_BITS)) as usize
    }

    pub(super) fn add(&mut self, number: u32, page: Page) {
        self.places.resize(1 << Self::HASH_BITS, (0, 0));
        for (index, word) in (0..=u16::MAX).zip(page.as_chunks().0) {
            self.places[Self::slot(u64::from_le_bytes(*word))] = (self.pages.len() as u16, index);
        }
        self.pages.push((number, page));
    }

    pub(super) fn clear(&mut self) {
        self.pages.clear();
    }

    /// Writes into `out` a delta that gives `new` whatever that page had before.
    pub(super) fn encode(&self, new: &[u8], out: &mut Vec<u8>) {
        out.clear();
        let (mut at, mut new_from) = (0, 0);
        while let Some(word) = word_at(new, at).filter(|_| !self.pages.is_empty()) {
            let (page, index) = self.places[Self::slot(word)];
            let (source, from) = (self.pages.get(usize::from(page)), usize::from(index) * WORD);
            let Some((number, old)) = source.filter(|(_, old)| word_at(old, from) == Some(word))
            else {
                at += 1;
                continue;
            };
            let earlier = old[..from].iter().rev().zip(new[new_from..at].iter().rev());
            let back = earlier.take_while(|(old, new)| old == new).count();
            let len = back + common_len(&old[from..], &new[at..]);
            push_new(&new[new_from..at - back], out);
            for value in [COPIED, len as u64, u64::from(*number), (from - back) as u64] {
                varint::encode(value, out);
            }
            at += len - back;
            new_from = at;
        }
        finish(new, new_from, out);
    }
}

fn word_at(page: &[u8], at: usize) -> Option<u64> {
    page.get(at..)?.first_chunk().copied().map(u64::from_le_bytes)
}

fn push_new(bytes: &[u8], out: &mut Vec<u8>) {
    if !bytes.is_empty() {
        varint::encode((bytes.len() as u64) << 2 | NEW, out);
        out.extend_from_slice(bytes);
    }
}

fn finish(new: &[u8], new_from: usize, out: &mut Vec<u8>) {
    push_new(&new[new_from..], out);
    if out.len() >= new.len() {
        new.clone_into(out);
    }
}

/// Whether two blocks differ. Unlike `!=`, this becomes a few vector instructions and no call.
#[inline]
pub(super) fn differ(first: &[u8], second: &[u8]) -> bool {
    first.iter().zip(second).fold(0, |bits, (a, b)| bits | (a ^ b)) != 0
}

fn common_len(first: &[u8], second: &[u8]) -> usize {
    fn in_blocks<const N: usize>(first: &[u8], second: &[u8]) -> usize {
        N * first
            .as_chunks::<N>()
            .0
            .iter()
            .zip(second.as_chunks::<N>().0)
            .take_while(|(a, b)| !differ(*a, *b))
            .count()
    }
    let mut len = in_blocks::<64>(first, second);
    len += in_blocks::<WORD>(&first[len..], &second[len..]);
    len + in_blocks::<1>(&first[len..], &second[len..])
}

/// Changes `page`, a copy of `old`, as the delta says; `None` if that is no delta for it. `source` gives any page as it
/// was before the commit.
pub(super) fn apply(
    old: &[u8],
    mut delta: &[u8],
    page: &mut [u8],
    mut source: impl FnMut(u32) -> Option<Page>,
) -> Option<()> {
    fn take<T: TryFrom<u64>>(delta: &mut &[u8]) -> Option<T> {
        let value;
        (value, *delta) = varint::parse(delta)?;
        value.try_into().ok()
    }
    let mut at = 0usize;
    while !delta.is_empty() {
        let step: u64 = take(&mut delta)?;
        let len =
            if step == COPIED { take(&mut delta)? } else { usize::try_from(step >> 2).ok()? };
        let part = page.get_mut(at..at.checked_add(len)?)?;
        match step & 3 {
            _ if step == COPIED => {
                let (other, from) = (source(take(&mut delta)?)?, take::<usize>(&mut delta)?);
                part.copy_from_slice(other.get(from..)?.get(..len)?);
            }
            KEEP => {}
            NEW => part.copy_from_slice(delta.split_off(..len)?),
            MOVED_ON => part.copy_from_slice(old.get(at.checked_sub(MOVE)?..)?.get(..len)?),
            _ => part.copy_from_slice(old.get(at + MOVE..)?.get(..len)?),
        }
        at += len;
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_change_comes_back_and_a_moved_list_is_short() {
        let (mut random, mut delta) = (fastrand::Rng::with_seed(1), Vec::new());
        let mut sources = Sources::default();
        for round in 0..2000 {
            let old = Vec::from_iter(
                (0..512).map(|_| if round % 2 == 0 { random.u8(..) } else { random.u8(..2) }),
            );
            let mut new = old.clone();
            for _ in 0..random.usize(..5) {
                let (at, len) = (random.usize(2..400), random.usize(..110));
                match random.u8(..3) {
                    0 => new[at..at + len].fill_with(|| random.u8(..)),
                    1 => new.copy_within(at..at + len, at + 2),
                    _ => new.copy_within(at..at + len, at - 2),
                }
            }
            assert!(encode(&old, &new, 1024, &mut delta));
            let mut page = old.clone();
            assert!(
                delta == new || (apply(&old, &delta, &mut page, |_| None).is_some() && page == new),
                "{round}"
            );
            sources.clear();
            sources.add(7, old[..].into());
            sources.encode(&new, &mut delta);
            let (unknown, source) = ([9; 512], |number| (number == 7).then(|| old[..].into()));
            page.fill(9);
            assert!(
                delta == new
                    || (apply(&unknown, &delta, &mut page, source).is_some() && page == new),
                "{round}"
            );
        }
        let old = Vec::from_iter((0..4096).map(|_| random.u8(..)));
        let mut new = old.clone();
        new.copy_within(100..900, 102);
        assert!(encode(&old, &new, 12, &mut delta) && delta.len() < 12, "{delta:?}");
        new.rotate_left(1001);
        assert!(!encode(&old, &new, 512, &mut delta));
        sources.add(8, old[..].into());
        sources.encode(&new, &mut delta);
        assert!(delta.len() < 40, "{delta:?}");
    }
}
