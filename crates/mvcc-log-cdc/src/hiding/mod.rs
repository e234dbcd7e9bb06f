//! Columns and tables that stay private: left out, or replaced by a keyed hash.
//!
//! It happens before a consumer sees anything. To the consumer, a table has no excluded column, and a hashed one is text.
//! The `tracker` decides what is hidden, and the `view` shows the rest.
//!
//! A pattern is a numbered *rule*, and a *mark* says that a rule hides a table or a column. A mark is *spelled* if the
//! pattern matches that name, and *followed* if it came through a rename, a copy or a foreign key. What has no mark is
//! *in sight*. Where two tables are compared, a `slot` is a column of the older one and a `place` is one of the newer.

mod filter;
mod foresight;
mod imprint;
mod kinship;
mod late;
mod likeness;
mod lineage;
mod mask;
mod memory;
mod notice;
mod outset;
mod references;
mod rules;
mod samples;
mod sql;
mod tracked;
mod tracker;
mod verdict;
mod view;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use mvcc_log_history::History;

use self::filter::Treatment;
pub use self::filter::{ColumnFilter, HashKey, HiddenColumn, HiddenColumns};
use self::lineage::Lineage;
pub(crate) use self::memory::Memory;
pub use self::memory::TaggedPosition;
pub use self::notice::HidingNotice;
pub(crate) use self::outset::Outset;
use self::rules::{RuleSet, Rules};
use self::tracked::Tracked;
use self::tracker::{News, Tracker};
use self::view::View;
use crate::decoder::Decoder;
use crate::{
    CdcError, ChangeStream, ErrorKind, Notice, Position, Remedy, RowChange, SchemaChange,
    SchemaObject, StreamOptions, Table,
};

pub(crate) struct Hiding {
    tracker: Tracker,
    view: View,
    /// The patterns, in the form to store.
    asked: HiddenColumns,
    /// The patterns that have matched a column, or will.
    matched: RuleSet,
    /// What the consumer had hidden at its position, until the stream gets there.
    resumed_with: Option<Arc<Memory>>,
    /// What the consumer had hidden when the stream began.
    initial_memory: Option<Arc<Memory>>,
    /// Whether the latest frame had been read ahead.
    was_foreseen: bool,
    /// Whether `view` is still what the resumed consumer last saw, and has to be refreshed at the next frame.
    is_stale: bool,
    has_archive: bool,
    restarts: bool,
    /// The latest frame's schema changes, as the consumer sees them.
    pub(crate) changes: Vec<SchemaChange>,
    /// Whether the latest frame hides a column of rows that the consumer has.
    pub(crate) is_late: bool,
    /// Whether the latest frame may have changed what there is to remember.
    pub(crate) has_news: bool,
    remembered: std::sync::OnceLock<(HiddenColumns, String)>,
    told: NoticeQueue,
}

/// Notices, of which each is given once.
#[derive(Default)]
pub(crate) struct NoticeQueue {
    texts: BTreeSet<String>,
    waiting: Vec<Notice>,
}

impl NoticeQueue {
    fn tell(&mut self, notice: HidingNotice) {
        if self.texts.insert(notice.to_string()) {
            self.waiting.push(Notice::Hiding(notice));
        }
    }
}

impl Hiding {
    /// `None` if the options hide nothing. `memory` is what was hidden at the consumer's position, and `ahead` opens a
    /// stream of every table from the same start.
    pub(crate) fn new(
        (history, options): (&History, &StreamOptions),
        (outset, mut memory): (Outset<'_>, Option<Memory>),
        ahead: impl Fn() -> Option<Result<ChangeStream, CdcError>>,
        told: NoticeQueue,
    ) -> Result<Option<Box<Self>>, CdcError> {
        let (rules, source) = (Arc::new(Rules::new(options)), &history.source);
        if rules.all.is_empty() {
            return Ok(None);
        }
        let (path, Outset { decoder, snapshot, .. }) = (source.path(), outset);
        options.columns.check_key().map_err(|cause| {
            CdcError::new(ErrorKind::Key, path, cause, "make one with `openssl rand -hex 32`")
        })?;
        memory.iter_mut().for_each(|memory| memory.yields_to_shown |= snapshot.is_some());
        let memory = memory.map(Arc::new);
        let (tracker, foresight) = outset.prepare((history, options), &rules, &memory, ahead)?;
        let mut matched =
            memory.as_ref().map(|memory| memory.matched(&tracker.lineage)).unwrap_or_default();
        matched.extend(foresight::matching(foresight.versions.iter(), &rules));
        let mut hiding = Self {
            tracker,
            view: View::default(),
            asked: options.columns.to_hidden_columns(),
            matched,
            resumed_with: memory.clone().filter(|_| snapshot.is_none()),
            initial_memory: memory.clone(),
            was_foreseen: false,
            is_stale: false,
            has_archive: source.archive().is_some(),
            restarts: options.restarts,
            changes: Vec::new(),
            is_late: false,
            has_news: true,
            remembered: Default::default(),
            told,
        };
        // A follower may be watching a database whose tables are still being created, so it waits for rows.
        let is_urgent = |tracked: &&Tracked| !options.follow || foresight.has_rows(tracked);
        hiding.check_patterns(foresight.versions.iter().filter(is_urgent), true, decoder)?;
        if let Some(memory) = memory.filter(|_| snapshot.is_some()) {
            memory.check_patterns(&foresight.lineage).map_err(|cause| refused(path, cause))?;
        }
        for (_, pattern) in rules.patterns().filter(|(number, _)| !hiding.matched.contains(number))
        {
            hiding.told.tell(HidingNotice::ColumnPatternIdle { pattern: pattern.text.clone() });
        }
        hiding.enter(decoder)?;
        Ok(Some(hiding.into()))
    }

    /// The memory and the notices for a stream that begins again at `position`.
    pub(crate) fn hand_over(self, position: Option<Position>) -> (Option<Memory>, NoticeQueue) {
        let own =
            || position.map(|position| Memory::of_state(self.to_remember(), position.commit_ts()));
        // What reading ahead has found is found again, and must not pass for something that the consumer had hidden.
        let initial_memory =
            self.initial_memory.as_deref().filter(|_| self.is_late && self.was_foreseen);
        let pending =
            self.tracker.pending_memory().or(self.resumed_with.as_deref()).or(initial_memory);
        (pending.cloned().or_else(own), self.told)
    }

    /// The memory and the notices for a stream that begins again, and has given nothing since this began.
    pub(crate) fn rewind(self) -> (Option<Memory>, NoticeQueue) {
        (self.initial_memory.as_deref().cloned(), self.told)
    }

    /// Refuses a pattern that matches nothing, where one of these tables shows it to be mistyped.
    fn check_patterns<'t>(
        &self,
        tables: impl Iterator<Item = &'t Tracked> + Clone,
        is_start: bool,
        decoder: &Decoder,
    ) -> Result<(), CdcError> {
        let rules = &self.tracker.lineage.rules;
        // While a database is being created, `*.ssn` matches nothing for a time.
        let mut idle = rules.patterns().filter(|(number, pattern)| {
            !self.matched.contains(number) && (is_start || !pattern.is_for_any_table())
        });
        let mistake = idle.find_map(|(_, pattern)| {
            tables.clone().find_map(|tracked| foresight::mistake(pattern, tracked))
        });
        mistake.map_or(Ok(()), |cause| Err(refused(&decoder.path, cause)))
    }

    /// Goes on with another decoder's catalog, which has the same tables under other ids.
    pub(crate) fn enter(&mut self, decoder: &Decoder) -> Result<(), CdcError> {
        let (objects, lineage) = (decoder.catalog.objects.iter(), &self.tracker.lineage);
        let tell = &mut |notice| self.told.tell(notice);
        self.view = View::new(objects, lineage, decoder, &self.view, tell)?;
        let shown = decoder
            .schema_changes
            .iter()
            .filter_map(|change| self.view.object(change.after()?).cloned());
        (self.changes, self.is_late) = (shown.map(SchemaChange::Create).collect(), false);
        Ok(())
    }

    /// Takes a resumed consumer's view, once. Call this before the decoder has a frame that the consumer gets.
    #[inline]
    pub(crate) fn approach(&mut self, decoder: &Decoder) -> Result<(), CdcError> {
        self.resumed_with.take().map_or(Ok(()), |memory| self.resume(&memory, decoder))
    }

    /// Takes the consumer's view, so that the next frame tells it of anything more that is hidden now.
    #[cold]
    fn resume(&mut self, memory: &Memory, decoder: &Decoder) -> Result<(), CdcError> {
        self.tracker.recall();
        memory
            .check_patterns(&self.tracker.lineage)
            .map_err(|cause| refused(&decoder.path, cause))?;
        let objects = || decoder.catalog.objects.iter();
        let mut known = Lineage::new(self.tracker.lineage.rules.clone(), objects(), true);
        memory.mark(&mut known);
        self.view = View::new(objects(), &known, decoder, &self.view, &mut drop)?;
        self.is_stale = true;
        Ok(())
    }

    /// Follows a frame, whose schema changes the decoder has applied. `position` is the one before it.
    #[inline]
    pub(crate) fn follow(
        &mut self,
        frame: &mvcc_log_reader::Transaction<'_>,
        (decoder, position): (&Decoder, Position),
        is_delivered: bool,
    ) -> Result<(), CdcError> {
        self.changes.clear();
        self.was_foreseen = self.tracker.foreseen_frames > 0;
        let news = self.tracker.take(frame, decoder, position)?;
        (self.has_news, self.is_late) =
            (news.has_changes | std::mem::take(&mut self.is_stale), false);
        self.view.forget_old_masks();
        if self.has_news { self.refresh(&news, decoder, is_delivered) } else { Ok(()) }
    }

    /// Makes the view anew after a frame that may have changed what is hidden.
    #[cold]
    fn refresh(
        &mut self,
        news: &News,
        decoder: &Decoder,
        is_delivered: bool,
    ) -> Result<(), CdcError> {
        self.remembered.take();
        let lineage = &self.tracker.lineage;
        if lineage.rules.patterns().any(|(number, _)| !self.matched.contains(&number)) {
            self.matched.extend(foresight::matching(lineage.tables.values(), &lineage.rules));
            let filled = news.first_filled.iter().filter_map(|name| lineage.tables.get(name));
            self.check_patterns(filled, false, decoder)?;
        }
        let mut before = std::mem::take(&mut self.view);
        let olds = || decoder.schema_changes.iter().filter_map(SchemaChange::before);
        if !decoder.catalog.is_complete {
            // A log by itself shows a table for the first time when it alters it.
            let unmet = lineage.with_only(news.ended.iter().cloned());
            before.complete_with(View::new(olds(), &unmet, decoder, &before, &mut drop)?);
        }
        let tell = &mut |notice| self.told.tell(notice);
        self.view = View::new(decoder.catalog.objects.iter(), lineage, decoder, &before, tell)?;
        self.changes = self.view.changes_since(&before, decoder);
        // A log by itself may show a table for the first time here. That alone is no change to pass on.
        let is_only_met = |change: &SchemaChange| {
            let is_met =
                |old: &SchemaObject| news.met.contains(&old.table_name().to_ascii_lowercase());
            let mut logged = decoder.schema_changes.iter().map(|it| it.object().rowid());
            change.before().is_some_and(is_met) && !logged.any(|it| it == change.object().rowid())
        };
        self.changes.retain(|change| !is_only_met(change));
        self.view.mask_old_rows(&before, decoder, &news.links, lineage);
        if is_delivered { self.check_late(&before, news, decoder) } else { Ok(()) }
    }

    #[inline]
    pub(crate) fn give_notices(&mut self, to: &mut Vec<Notice>) {
        to.append(&mut self.told.waiting);
    }

    fn remembered(&self) -> &(HiddenColumns, String) {
        self.remembered.get_or_init(|| {
            let contents = self.has_archive.then_some(&self.tracker.contents);
            let mut lineage = std::borrow::Cow::Borrowed(&self.tracker.lineage);
            // Until the consumer gets a frame, it hides only what it hid when it resumed.
            if let Some(memory) = &self.resumed_with {
                let mut known = lineage.with_only(lineage.tables.values().map(Tracked::as_spelled));
                memory.mark(&mut known);
                lineage = std::borrow::Cow::Owned(known);
            }
            let stored = memory::remember(self.asked.clone(), &lineage, &self.matched, contents);
            let tag = memory::tag(&stored);
            (stored, tag)
        })
    }

    /// What a later run needs in order to hide the same columns.
    pub(crate) fn to_remember(&self) -> &HiddenColumns {
        &self.remembered().0
    }

    /// What is hidden, as the text that follows a position.
    pub(crate) fn tag(&self) -> &str {
        &self.remembered().1
    }

    /// An object of the catalog as the consumer sees it; `None` if it is left out.
    pub(crate) fn object<'a>(&'a self, object: &'a SchemaObject) -> Option<&'a SchemaObject> {
        self.view.object(object)
    }

    /// A table as the consumer sees it; `None` if it is left out.
    pub(crate) fn table<'a>(&'a self, table: &'a Arc<Table>) -> Option<&'a Arc<Table>> {
        (!self.view.omits(table))
            .then(|| self.view.mask_of(table).map_or(table, |mask| &mask.shown))
    }

    /// Wraps `visit`, so that it gets rows with their hidden columns removed or hashed.
    pub(crate) fn masking<'v, E: From<CdcError>>(
        &'v self,
        path: &'v Path,
        visit: impl FnMut(&RowChange<'_>) -> Result<(), E> + 'v,
    ) -> impl FnMut(&RowChange<'_>) -> Result<(), E> + 'v {
        self.view.masking((&self.tracker.lineage, path), visit)
    }
}

fn refused(path: &Path, cause: String) -> CdcError {
    CdcError::unsupported(path, cause, Remedy::NameHiddenColumn)
}
