/// A notice about hidden columns.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are explained by their variant")]
pub enum HidingNotice {
    /// A pattern for hidden columns matches no column yet.
    #[error("the pattern {pattern:?} matches no table yet, so it hides nothing for now")]
    #[non_exhaustive]
    ColumnPatternIdle { pattern: String },
    /// A column that no pattern names is hidden, since it may hold the values of a hidden one.
    #[error(
        "column {column:?} of table {table:?} is hidden too, since a rename, a copy or a foreign key links it to a \
         hidden one"
    )]
    #[non_exhaustive]
    ColumnFollowed { table: String, column: String },
    /// A table that no pattern names is left out, since it may be a copy of something hidden.
    #[error(
        "table {table:?} is left out too, since it may be a copy of an excluded table or a hidden column"
    )]
    #[non_exhaustive]
    TableFollowed { table: String },
    /// A column that was in plain sight, in a table with rows, is hidden now.
    #[error(
        "column {column:?} of table {table:?} was in sight until now, and is hidden from here on"
    )]
    #[non_exhaustive]
    ColumnHiddenLate { table: String, column: String },
    /// An index is left out, since it uses a hidden column.
    #[error("left out index {name:?}, which uses a hidden column")]
    #[non_exhaustive]
    IndexHidden { name: String },
}
