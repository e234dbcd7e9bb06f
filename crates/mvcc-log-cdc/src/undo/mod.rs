//! The SQL that reverses a commit, or the net effect of several.

mod later;
mod net;
mod rules;
mod script;
mod sql;

use self::later::{Later, changes_table};
use self::net::Net;
use self::script::Script;
use crate::notice::listed;
use crate::state::{interrupted, start_before};
use crate::{
    CdcError, ChangeStream, Position, Remedy, Rowid, SchemaObject, Source, SourceKind, Start, Step,
    StreamOptions, TableFilter,
};

/// Why running the statements of [`undo`] may do less than reverse the commits.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are explained by their variant")]
pub enum UndoWarning {
    /// `count` rows are no longer as the commits left them, so the guards pass them over. `rowids` lists the first ones.
    #[error(
        "in table {table:?}, {} changed since (rowid {}{})",
        if *count == 1 { "1 row has".into() } else { format!("{count} rows have") },
        listed(rowids),
        if *count > rowids.len() as u64 { ", …" } else { "" }
    )]
    #[non_exhaustive]
    RowsChanged { table: String, count: u64, rowids: Vec<Rowid> },
    /// A table has been altered, renamed or dropped since.
    #[error(
        "table {table:?} has been altered, renamed or dropped since; the statements have the names of that time"
    )]
    #[non_exhaustive]
    TableChanged { table: String },
    /// What followed the commits could not be read to its end.
    #[error(
        "rows and triggers may have changed since, and not all that followed could be read: {cause}"
    )]
    #[non_exhaustive]
    LaterHistoryUnread { cause: String },
    /// Rows of `parent` are deleted or get another key while foreign keys are off.
    #[error(
        "foreign keys are off for the statements, so a row of table {child:?} stays even if its row in {parent:?} goes"
    )]
    #[non_exhaustive]
    Orphans { child: String, parent: String },
    /// The commits changed an index, a view or a trigger, which stays as it is.
    #[error("the statements change rows only, and do not reverse: {change}")]
    #[non_exhaustive]
    SchemaStays { change: String },
    /// A name or a trigger has a line break or another control character, which SQL cannot escape.
    #[error(
        "a name or a trigger has a control character, so statements may span lines; do not run them line by line"
    )]
    SpansLines,
    /// One of the filter's patterns may be mistyped.
    #[error("the pattern {pattern:?} matches no table")]
    #[non_exhaustive]
    PatternUnmatched { pattern: String },
    /// The commits set `user_version` or `application_id`, which stay as they are.
    #[error("a commit set user_version or application_id, which the statements leave as they are")]
    Header,
    /// All in all, the commits changed no row.
    #[error("the commits changed no row")]
    NothingToUndo,
}

/// The commits to reverse.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Commits {
    /// The one that gave this position.
    One(Position),
    /// Those after a start, up to a position or else the latest.
    Range(Start, Option<Position>),
}

/// How to reverse commits.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct UndoOptions {
    /// The tables to put back.
    pub filter: TableFilter,
    /// Change a row even if it is no longer as the commits left it.
    pub overwrite: bool,
    /// How to read the source. Only the key, the limits and the stop flag are used.
    pub reading: StreamOptions,
}

/// Gives `emit` the statements of one SQL transaction that reverses the net effect of some commits. Nothing is changed.
///
/// `COMMIT` comes after all checks, so output that ends in an error does nothing.
pub fn undo<E: From<CdcError>>(
    source: &Source,
    commits: Commits,
    options: &UndoOptions,
    emit: impl FnMut(&str) -> Result<(), E>,
) -> Result<Vec<UndoWarning>, E> {
    let path = source.path();
    if source.kind() == SourceKind::Pipe {
        return Err(
            CdcError::unsupported(path, "a pipe cannot be read twice", "give a file").into()
        );
    }
    // `Script` refuses what cannot be put back, and other tables do not matter.
    let reading = StreamOptions { as_stored: true, ..options.reading.for_reading() };
    let (start, until) = match commits {
        Commits::One(position) => (start_before(source, position, &reading)?, Some(position)),
        Commits::Range(start, until) => (start, until),
    };
    let filter = options.filter.clone();
    let range = StreamOptions { start, until, filter, before_images: true, ..reading.clone() };
    let Undone { mut net, objects, end, mut warnings } = Undone::read(source, range)?;
    let later = ChangeStream::open(source, reading.starting(end.map_or(Start::Now, Start::After)));
    let later = Later::read(&mut net, &objects, later)?;
    if options.reading.stopped() {
        return Err(interrupted(path).into());
    }
    let names = Vec::from_iter(objects.iter().chain(&later.objects).map(SchemaObject::name));
    let unmatched = options.filter.unmatched(&names).filter(|_| source.has_snapshot());
    warnings.extend(unmatched.map(|(it, _)| UndoWarning::PatternUnmatched { pattern: it.into() }));
    warnings.extend(later.warnings);
    let script = Script::new(source, net, [&objects, &later.objects], options.overwrite)?;
    warnings.extend(script.write(emit)?);
    Ok(warnings)
}

/// What the commits did.
struct Undone {
    net: Net,
    /// The whole schema after them.
    objects: Vec<SchemaObject>,
    end: Option<Position>,
    warnings: Vec<UndoWarning>,
}

impl Undone {
    fn read(source: &Source, range: StreamOptions) -> Result<Self, CdcError> {
        let (mut stream, path) = (ChangeStream::open(source, range)?, source.path());
        let (mut net, mut warnings) = (Net::new(), Vec::new());
        while let Some(step) = stream.next_step()? {
            let commit = match step {
                Step::Transaction(commit) => commit,
                Step::Notice(crate::Notice::FilterKeepsNothing) if net.tables.is_empty() => {
                    let cause = "no table matches the filter";
                    return Err(CdcError::unsupported(path, cause, "check the table's name"));
                }
                _ => continue,
            };
            for change in commit.schema_changes() {
                let object = change.object();
                let said = format!("{} {} {:?}", change.action(), object.kind(), object.name());
                if changes_table(change) {
                    let cause = format!(
                        "commit {} changes the schema ({said}), which SQL cannot reverse exactly. Its position is {}",
                        commit.commit_ts(),
                        commit.position()
                    );
                    return Err(CdcError::unsupported(path, cause, Remedy::RestoreBefore));
                }
                warnings.extend(
                    object.table().is_none().then_some(UndoWarning::SchemaStays { change: said }),
                );
            }
            // The engine logs the header with any DDL.
            let is_ddl = commit.frame().is_some_and(|frame| frame.has_schema_ops());
            if commit.header().is_some() && !is_ddl && !warnings.contains(&UndoWarning::Header) {
                warnings.push(UndoWarning::Header);
            }
            net.add(&commit, path)?;
        }
        let objects = stream.cursor.decoder.catalog.user_objects().cloned().collect();
        Ok(Self { net, objects, end: stream.position(), warnings })
    }
}
