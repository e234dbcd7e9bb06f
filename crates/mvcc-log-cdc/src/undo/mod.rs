//! The SQL that reverses one commit.

mod later;
mod rules;
mod sql;

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};

use mvcc_log_format::{ObjectKind, TableId};

use self::later::Later;
use self::rules::{TableRules, Verb};
use crate::notice::listed;
use crate::old_rows::{RowIndex, no_room};
use crate::{
    CdcError, ChangeStream, ErrorKind, Position, Remedy, RowAction, RowChange, Rowid, SchemaObject,
    Source, Start, Step, StreamOptions, Transaction,
};

const INDEX_MEMORY: usize = 2 << 20;
/// Stands for the rowid where several rows have a key's digest.
const SEVERAL: u64 = i64::MIN as u64;

/// Why running the statements of [`undo`] may do more or less than reverse the commit.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are explained by their variant")]
pub enum UndoWarning {
    /// `count` of the commit's rows have changed again. `rowids` lists the first few.
    #[error(
        "in table {table:?}, {} changed since that commit (rowid {}{}); the statements may overwrite that, or fail",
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
    /// What followed the commit could not be read to its end.
    #[error(
        "rows may have changed since that commit, and not all that followed could be read: {cause}"
    )]
    #[non_exhaustive]
    LaterHistoryUnread { cause: String },
    /// A trigger fires on the statements.
    #[error(
        "trigger {name:?} on table {table:?} would fire, although the statements undo what triggers did too; drop it \
         for them"
    )]
    #[non_exhaustive]
    Trigger { name: String, table: String },
    /// With foreign keys on, statements on `parent` change `child`.
    #[error(
        "a foreign key would cascade from table {parent:?} to table {child:?}; run the statements with PRAGMA \
         foreign_keys = OFF"
    )]
    #[non_exhaustive]
    Cascade { child: String, parent: String },
    /// A name has a line break or another control character, which SQL cannot escape.
    #[error(
        "a name in table {table:?} has a control character, so its statements may span lines; do not run them line \
         by line"
    )]
    #[non_exhaustive]
    ControlInName { table: String },
    /// The commit set `user_version` or `application_id`, which stay as they are.
    #[error(
        "the commit set user_version or application_id, which the statements leave as they are"
    )]
    Header,
    /// The commit changed no row.
    #[error("the commit changed no row")]
    NothingToUndo,
}

/// Gives `emit` the statements of one SQL transaction that reverses the commit which gave `position`. Nothing is changed.
///
/// `COMMIT` comes last, after all checks, so output that ends in an error does nothing. Of `options`, the key, the limits
/// and the stop flag count.
pub fn undo<E: From<CdcError>>(
    source: &Source,
    position: Position,
    options: &StreamOptions,
    mut emit: impl FnMut(&str) -> Result<(), E>,
) -> Result<Vec<UndoWarning>, E> {
    let reading = StreamOptions {
        reader: options.reader.clone(),
        limits: options.limits,
        stop: options.stop.clone(),
        // `TableRules` refuses what cannot be put back, and other tables do not matter.
        as_stored: true,
        ..StreamOptions::new()
    };
    let start = start_before(source, position, &reading)?;
    let mut stream = ChangeStream::open(
        source,
        StreamOptions { start, before_images: true, ..reading.clone() },
    )?;
    let (mut warnings, later) = loop {
        match stream.next_step()? {
            Some(Step::Transaction(commit)) if commit.position().log() == position.log() => {
                break (write(source, &commit, &mut emit)?, Later::of(&commit)?);
            }
            Some(_) => {}
            None => return Err(no_commit(source).into()),
        }
    };
    drop(stream);
    warnings.extend(
        later.warnings(ChangeStream::open(source, reading.starting(Start::After(position)))),
    );
    emit("COMMIT;").map(|()| warnings)
}

/// The start right before the commit. Earlier ones may have old rows that the source lacks.
fn start_before(
    source: &Source,
    position: Position,
    reading: &StreamOptions,
) -> Result<Start, CdcError> {
    if source.kind() == crate::SourceKind::Pipe {
        return Err(CdcError::unsupported(
            source.path(),
            "a pipe cannot be searched for a commit",
            "give a file",
        ));
    }
    let log = position.log().ok_or_else(|| no_commit(source))?;
    let mut start = match position.boundary().filter(|_| source.has_snapshot()) {
        Some(boundary) => Start::After(Position::at_base(boundary, Some(log.salt))),
        None => Start::Log,
    };
    // The commit's own position gives the plainest error if the source does not have it.
    ChangeStream::open(source, StreamOptions { start: Start::After(position), ..reading.clone() })
        .map_err(|error| match error.kind() {
            ErrorKind::Gap => CdcError::new(
                ErrorKind::Gap,
                source.path(),
                format!("it no longer has that commit: {}", error.cause()),
                "give an archive that has it",
            ),
            _ => error,
        })?;
    let mut stream = ChangeStream::open(
        source,
        StreamOptions { start, until: Some(position), ..reading.clone() },
    )?;
    while let Some(step) = stream.next_step()? {
        let Step::Transaction(commit) = step else { continue };
        if commit.position().log() != position.log() {
            start = Start::After(commit.position());
        } else if let Some(change) = commit.schema_changes().first() {
            let (object, action) = (change.object(), change.action());
            let cause = format!(
                "commit {} changes the schema ({action} {} {:?}), which SQL cannot reverse exactly",
                commit.commit_ts(),
                object.kind(),
                object.name()
            );
            return Err(CdcError::unsupported(source.path(), cause, Remedy::RestoreBefore));
        } else {
            return Ok(start);
        }
    }
    Err(no_commit(source))
}

fn no_commit(source: &Source) -> CdcError {
    CdcError::unsupported(
        source.path(),
        "the position is not that of a commit here",
        "give the position of a commit event",
    )
}

fn row_index() -> RowIndex {
    RowIndex::new(INDEX_MEMORY)
}

/// One of the commit's tables.
struct Touched {
    /// In lower case.
    name: String,
    rules: TableRules,
    /// The number of its first unique constraint among those of all tables.
    first_unique: u64,
    verbs: BTreeSet<Verb>,
}

/// The commit's tables, and which updates cannot be undone by an UPDATE.
struct Undoing {
    tables: HashMap<TableId, Touched>,
    /// For each unique constraint, the keys that the commit's updates moved rows to, and the rowid that has each.
    taken: RowIndex,
}

impl Undoing {
    fn of(
        source: &Source,
        commit: &Transaction<'_>,
        objects: &[&SchemaObject],
    ) -> Result<Self, CdcError> {
        let (mut tables, mut taken, mut unique_count) = (HashMap::new(), row_index(), 0);
        commit.for_each_row(|row| {
            let table = row.table();
            let Touched { rules, first_unique, .. } = match tables.entry(table.id()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let rules = TableRules::new(table, objects).map_err(|cause| {
                        let remedy = if source.has_snapshot() {
                            Remedy::RestoreBefore
                        } else {
                            "give the database file".into()
                        };
                        CdcError::unsupported(source.path(), cause, remedy).in_table(table.name())
                    })?;
                    let (name, first_unique) = (table.name().to_ascii_lowercase(), unique_count);
                    unique_count += rules.uniques.len() as u64;
                    new.insert(Touched { name, rules, first_unique, verbs: BTreeSet::new() })
                }
            };
            for (number, unique) in (*first_unique..).zip(&rules.uniques) {
                if let Some([_, Some(new)]) = unique.moves(row)
                    && taken
                        .replace((number, new), row.rowid().0 as u64)
                        .map_err(no_room)?
                        .is_some()
                {
                    taken.replace((number, new), SEVERAL).map_err(no_room)?;
                }
            }
            Ok::<_, CdcError>(())
        })?;
        Ok(Self { tables, taken })
    }

    /// The statements that reverse a change. Where another row may have taken an update's old unique value, as in a
    /// swap, its row goes first and comes back last.
    fn verbs(&mut self, row: &RowChange<'_>) -> Result<&'static [Verb], CdcError> {
        let Touched { rules, first_unique, .. } = &self.tables[&row.table().id()];
        for (number, unique) in (*first_unique..).zip(&rules.uniques) {
            if let Some([Some(old), _]) = unique.moves(row)
                && self
                    .taken
                    .get((number, old))
                    .map_err(no_room)?
                    .is_some_and(|holder| holder == SEVERAL || holder != row.rowid().0 as u64)
            {
                return Ok(&[Verb::Delete, Verb::Insert]);
            }
        }
        Ok(match row.action() {
            RowAction::Update => &[Verb::Update],
            RowAction::Delete => &[Verb::Insert],
            RowAction::Insert | RowAction::Read => &[Verb::Delete],
        })
    }
}

/// Gives all but the last statement: deletes with children first, updates, and inserts with parents first.
fn write<E: From<CdcError>>(
    source: &Source,
    commit: &Transaction<'_>,
    emit: &mut impl FnMut(&str) -> Result<(), E>,
) -> Result<Vec<UndoWarning>, E> {
    let objects: Vec<_> = commit.objects().collect();
    let (mut undoing, references) =
        (Undoing::of(source, commit, &objects)?, rules::references(&objects));
    let depths = rules::depths(
        &Vec::from_iter(undoing.tables.values().map(|table| table.name.clone())),
        &references,
    );
    let levels = BTreeSet::from_iter(depths.values().copied());
    let deletes = levels.iter().rev().map(|&depth| (Verb::Delete, depth));
    let others = [Verb::Update, Verb::Insert]
        .into_iter()
        .flat_map(|verb| levels.iter().map(move |&depth| (verb, depth)));
    let mut unprintable = BTreeSet::new();
    emit("BEGIN;")?;
    for (verb, depth) in deletes.chain(others) {
        commit.for_each_row(|row| {
            let is_due = undoing.verbs(row)?.contains(&verb);
            let Some(table) = undoing
                .tables
                .get_mut(&row.table().id())
                .filter(|table| is_due && depths[&table.name] == depth)
            else {
                return Ok(());
            };
            let statement = match verb {
                Verb::Delete => Some(table.rules.spelling.delete(row)),
                Verb::Update => table.rules.spelling.update(row),
                Verb::Insert => Some(table.rules.spelling.insert(row)),
            };
            let Some(statement) = statement else { return Ok(()) };
            table.verbs.insert(verb);
            if statement.contains(sql::is_unprintable) {
                unprintable.insert(row.table().name().to_owned());
            }
            emit(&statement)
        })?;
    }
    let has = |table: &str, verb| {
        undoing.tables.values().any(|touched| {
            touched.name.eq_ignore_ascii_case(table) && touched.verbs.contains(&verb)
        })
    };
    let triggers = objects.iter().filter(|object| {
        object.kind() == ObjectKind::Trigger
            && rules::fires_on(object).is_some_and(|verb| has(object.table_name(), verb))
    });
    let mut warnings: Vec<_> = triggers
        .map(|trigger| UndoWarning::Trigger {
            name: trigger.name().to_owned(),
            table: trigger.table_name().to_owned(),
        })
        .collect();
    let cascades = references
        .iter()
        .filter(|reference| reference.acts_on.iter().any(|&verb| has(&reference.parent, verb)));
    let cascades = BTreeSet::from_iter(
        cascades.map(|reference| (reference.child.clone(), reference.parent.clone())),
    );
    warnings
        .extend(cascades.into_iter().map(|(child, parent)| UndoWarning::Cascade { child, parent }));
    warnings.extend(unprintable.into_iter().map(|table| UndoWarning::ControlInName { table }));
    warnings.extend(commit.header().map(|_| UndoWarning::Header));
    warnings.extend(
        undoing
            .tables
            .values()
            .all(|table| table.verbs.is_empty())
            .then_some(UndoWarning::NothingToUndo),
    );
    Ok(warnings)
}
