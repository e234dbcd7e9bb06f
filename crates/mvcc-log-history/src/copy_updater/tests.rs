//! A copy that is updated while a simulated engine checkpoints equals the database at one boundary.

use std::path::Path;
use std::sync::Arc;

use mvcc_log_testkit::simulated::{Call, Checkpoint, PAGE_SIZE, Script};

use super::{CopyUpdater, lock};
use crate::capture::Capture;
use crate::database::LiveDatabase;
use crate::live::tests::{SharedEngine, commit, interleaved, random_script, script};
use crate::{Base, DatabaseImage, ErrorKind, HistoryError, HistoryOptions, TableChoice};

fn start(script: &Script, table: Option<&'static str>) -> (SharedEngine, CopyUpdater) {
    let engine = script.start();
    let database = LiveDatabase::new(&engine.db, &HistoryOptions::default()).unwrap();
    let tables = table.map(|wanted| TableChoice(Arc::new(move |name| name == wanted)));
    (SharedEngine::new(engine.into()), CopyUpdater::unwatched(database, tables).unwrap())
}

/// Catches up while the engine makes calls. The watcher sleeps through one call in `miss_rate`, or through none.
fn catch_up(
    engine: &SharedEngine,
    updater: &mut CopyUpdater,
    seed: u64,
    miss_rate: Option<usize>,
) -> Capture {
    let (engine, watcher, mut rng) =
        (engine.clone(), updater.watcher.clone(), fastrand::Rng::with_seed(seed));
    let rarity = rng.usize(1..4);
    let act = move || {
        let watcher = watcher.try_lock();
        if rng.usize(..rarity) > 0 || (watcher.is_err() && miss_rate.is_none()) {
            return;
        }
        let is_missed = miss_rate.is_some_and(|rate| rng.usize(..rate) == 0);
        engine.borrow_mut().advance(if is_missed { rng.usize(2..12) } else { 1 });
        watcher.map(|mut watcher| watcher.look().unwrap()).ok();
    };
    interleaved(act, || updater.catch_up().unwrap().0)
}

fn rows(image: &DatabaseImage, base: &Base, table: &str) -> Vec<(i64, Vec<u8>)> {
    let mut rows = Vec::new();
    let root = base.schema.iter().find(|entry| entry.name == table).unwrap().root_page;
    let walked = image.walk().for_each_record(root, |rowid, record| {
        rows.push((rowid.0, record.as_bytes().to_vec()));
        Ok::<_, HistoryError>(())
    });
    walked.map(|()| rows).unwrap()
}

fn images_at<'a>(
    script: &'a Script,
    capture: &Capture,
) -> impl Iterator<Item = &'a Vec<u8>> + use<'a> {
    let boundary = capture.base.boundary.0;
    script.images.iter().filter(move |(at, _)| *at == boundary).map(|(_, bytes)| bytes)
}

#[track_caller]
fn assert_has_table(script: &Script, capture: &Capture, table: &str) {
    let bytes = Arc::new(images_at(script, capture).next().unwrap().clone());
    let right =
        DatabaseImage::new(Path::new("right"), bytes, None, &HistoryOptions::default()).unwrap();
    assert!(
        rows(&capture.image, &capture.base, table) == rows(&right, &right.base().unwrap(), table)
    );
}

#[test]
fn a_whole_copy_is_exact_and_is_made_once_if_the_watcher_keeps_up() {
    let (mut updated, mut compared) = (0, 0);
    for seed in 0..60 {
        let script = random_script(seed, true);
        for miss_rate in [None, Some(2), Some(8)] {
            let (engine, mut updater) = start(&script, None);
            let (capture, mut copy) =
                (catch_up(&engine, &mut updater, seed, miss_rate), Vec::new());
            capture.image.copy_to(&mut copy).unwrap();
            assert!(
                images_at(&script, &capture).any(|image| copy.starts_with(image)),
                "{seed} {miss_rate:?}"
            );
            assert!(miss_rate.is_some() || updater.first_loss.is_none(), "{seed}");
            updated += usize::from(capture.base.boundary.0 > 0 && updater.first_loss.is_none());
            compared += usize::from(updater.first_loss.is_some());
        }
    }
    assert!(updated > 30 && compared > 30, "{updated} updated, {compared} compared");
}

#[test]
fn a_chosen_table_is_exact_whatever_checkpoints_do_to_the_pages_on_its_way() {
    for seed in 0..60 {
        let script = random_script(seed, true);
        for (table, miss_rate) in
            [("small", None), ("large", None), ("small", Some(3)), ("large", Some(9))]
        {
            let (engine, mut updater) = start(&script, Some(table));

            assert_has_table(&script, &catch_up(&engine, &mut updater, seed, miss_rate), table);
        }
    }
}

#[test]
fn only_the_schema_and_the_chosen_table_are_fetched() {
    let script = script();
    let (_engine, mut updater) = start(&script, Some("small"));
    assert_has_table(&script, &updater.catch_up().unwrap().0, "small");
    let (page_count, state) =
        ((script.images[0].1.len() / PAGE_SIZE) as u32, lock(&updater.copy.state));
    assert_eq!(
        (1..=page_count).filter(|&number| state.current.contains(number)).collect::<Vec<_>>(),
        [1, 5]
    );
}

#[test]
fn a_table_that_a_checkpoint_renames_into_the_choice_is_fetched_too() {
    let mut script = script();
    script.commit("ALTER TABLE large RENAME TO chosen", |_| {}).checkpoint(Checkpoint::Whole);
    let (engine, mut updater) = start(&script, Some("chosen"));
    updater.catch_up().unwrap();
    engine.borrow_mut().advance_through(Call::WalCommit);
    assert_has_table(&script, &updater.catch_up().unwrap().0, "chosen");
}

#[test]
fn a_database_that_is_replaced_during_the_copy_is_not_mixed_with_it() {
    let mut script = script();
    commit(&mut script).checkpoint(Checkpoint::Whole);
    let (engine, mut updater) = start(&script, None);
    let db = engine.borrow().db.clone();
    std::fs::remove_file(&db).and_then(|()| std::fs::write(&db, &script.images[1].1)).unwrap();
    assert_eq!(updater.catch_up().err().map(|error| error.kind()), Some(ErrorKind::Diverged));
}
