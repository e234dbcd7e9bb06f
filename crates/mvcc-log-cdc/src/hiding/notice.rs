use std::fmt;

/// What there is to tell of hidden columns.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are explained by their variant")]
pub enum HidingNotice {
    /// A pattern for hidden columns matches no table yet.
    #[non_exhaustive]
    ColumnPatternIdle { pattern: String },
    /// A column that no pattern names is hidden, since it was a hidden one or becomes one.
    #[non_exhaustive]
    ColumnFollowed { table: String, column: String },
    /// A column that was in plain sight has been renamed into a hidden one.
    #[non_exhaustive]
    ColumnHiddenLate { table: String, column: String },
    /// The source could not be read ahead, so a hidden column may pass under a name that it has until a later rename.
    #[non_exhaustive]
    RenamesUntraced { cause: String },
    /// A column is named like a hidden one, and is in plain sight.
    #[non_exhaustive]
    ColumnNotHidden { table: String, column: String },
    /// An index is left out, since it uses a hidden column.
    #[non_exhaustive]
    IndexHidden { name: String },
}

impl fmt::Display for HidingNotice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ColumnPatternIdle { pattern } => write!(
                f,
                "the pattern {pattern:?} matches no table yet, so it hides nothing for now"
            ),
            Self::ColumnFollowed { table, column } => write!(
                f,
                "column {column:?} of table {table:?} is hidden too, since a rename or a rebuild links it to a hidden one"
            ),
            Self::ColumnHiddenLate { table, column } => write!(
                f,
                "column {column:?} of table {table:?} is hidden from here on, but its values were passed on under an earlier name"
            ),
            Self::RenamesUntraced { cause } => write!(
                f,
                "a column that is renamed into a hidden one later may pass until then, since reading ahead failed: {cause}"
            ),
            Self::ColumnNotHidden { table, column } => write!(
                f,
                "column {column:?} of table {table:?} is named like a hidden one, and is not hidden; the pattern {:?} would hide it",
                format!("*.{column}")
            ),
            Self::IndexHidden { name } => {
                write!(f, "left out index {name:?}, which uses a hidden column")
            }
        }
    }
}
