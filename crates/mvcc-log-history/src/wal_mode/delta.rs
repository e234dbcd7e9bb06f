//! A page as its difference from the version before.
//!
//! A delta is a run of steps, each a varint of a length times four plus a kind. What they leave out at the end is kept.
//! One that is as long as a page is the page itself.

use mvcc_log_format::varint;

const KEEP: u64 = 0;
/// The bytes follow.
const NEW: u64 = 1;
/// The old bytes from two places before, or after. A b-tree page's list of cells moves so for each that comes or goes.
const MOVED_ON: u64 = 2;
const MOVED_BACK: u64 = 3;
const MOVE: usize = 2;
/// A shorter match is not worth a step.
const WORD: usize = 8;

/// Writes the delta from `old` to `new` into `out`.
pub(super) fn encode(old: &[u8], new: &[u8], out: &mut Vec<u8>) {
    out.clear();
    let (mut at, mut new_from) = (0, 0);
    let step =
        |kind: u64, len: usize, out: &mut Vec<u8>| varint::encode((len as u64) << 2 | kind, out);
    while at < new.len() {
        let word = new.get(at..).and_then(<[u8]>::first_chunk::<WORD>);
        let is_at =
            |from: usize| word.is_some() && old.get(from..).and_then(<[u8]>::first_chunk) == word;
        let (kind, from) = match at.wrapping_sub(MOVE) {
            _ if is_at(at) => (KEEP, at),
            before if is_at(before) => (MOVED_ON, before),
            _ if is_at(at + MOVE) => (MOVED_BACK, at + MOVE),
            _ => {
                at += MOVE;
                continue;
            }
        };
        if new_from < at {
            step(NEW, at - new_from, out);
            out.extend_from_slice(&new[new_from..at]);
        }
        let len = common_len(&old[from..], &new[at..]);
        if kind != KEEP || at + len < new.len() {
            step(kind, len, out);
        }
        at += len;
        new_from = at;
    }
    if new_from < new.len() {
        step(NEW, new.len() - new_from, out);
        out.extend_from_slice(&new[new_from..]);
    }
    if out.len() >= new.len() {
        new.clone_into(out);
    }
}

fn common_len(first: &[u8], second: &[u8]) -> usize {
    fn in_blocks<const N: usize>(first: &[u8], second: &[u8]) -> usize {
        N * first
            .as_chunks::<N>()
            .0
            .iter()
            .zip(second.as_chunks::<N>().0)
            .take_while(|(a, b)| a == b)
            .count()
    }
    let mut len = in_blocks::<64>(first, second);
    len += in_blocks::<WORD>(&first[len..], &second[len..]);
    len + in_blocks::<1>(&first[len..], &second[len..])
}

/// Changes `page`, a copy of `old`, as the delta says; `None` if that is no delta for it.
pub(super) fn apply(old: &[u8], mut delta: &[u8], page: &mut [u8]) -> Option<()> {
    let mut at = 0usize;
    while !delta.is_empty() {
        let step;
        (step, delta) = varint::parse(delta)?;
        let len = usize::try_from(step >> 2).ok()?;
        let part = page.get_mut(at..at.checked_add(len)?)?;
        match step & 3 {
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
            encode(&old, &new, &mut delta);
            let mut page = old.clone();
            assert!(
                delta == new || (apply(&old, &delta, &mut page).is_some() && page == new),
                "{round}"
            );
        }
        let old = Vec::from_iter((0..4096).map(|_| random.u8(..)));
        let mut new = old.clone();
        new.copy_within(100..900, 102);
        encode(&old, &new, &mut delta);
        assert!(delta.len() < 12, "{delta:?}");
    }
}
