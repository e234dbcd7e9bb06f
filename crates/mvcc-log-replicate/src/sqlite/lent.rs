//! Runs a statement on values that SQLite borrows. A copy of each would hold a long value three times, not twice.

use std::marker::PhantomData;

use mvcc_log_cdc::Value;
use rusqlite::types::Assign;
use rusqlite::{Statement, ToSql, ffi};

/// A statement that may point to values which live for `'v`. It lets go of them when it is dropped.
pub(super) struct Lending<'v, 's, 'c> {
    statement: &'s mut Statement<'c>,
    values: PhantomData<&'v [u8]>,
}

impl<'v, 'c> Lending<'v, '_, 'c> {
    /// Runs the statement with what `bind` lends it, and returns how many rows it changed.
    #[inline]
    pub(super) fn execute(
        statement: &mut Statement<'c>,
        bind: impl FnOnce(&mut Lending<'v, '_, 'c>) -> rusqlite::Result<()>,
    ) -> rusqlite::Result<usize> {
        let mut lending = Lending { statement, values: PhantomData };
        bind(&mut lending)?;
        lending.statement.raw_execute()
    }

    #[inline(always)]
    pub(super) fn bind(&mut self, index: usize, value: Value<'v>) -> rusqlite::Result<()> {
        self.statement.raw_bind_parameter(index, Lent(value))
    }
}

impl Drop for Lending<'_, '_, '_> {
    #[inline]
    fn drop(&mut self) {
        self.statement.clear_bindings();
    }
}

/// Only [`Lending::bind`] makes one.
struct Lent<'v>(Value<'v>);

impl ToSql for Lent<'_> {
    #[inline(always)]
    #[allow(unsafe_code, reason = "see the module")]
    fn to_sql(&self, to: Assign) -> rusqlite::Result<()> {
        match self.0 {
            Value::Null => to.assign_null(),
            Value::Integer(integer) => to.assign_int(integer),
            Value::Real(real) => to.assign_real(real),
            // SAFETY: the bytes outlive `Lending::execute`, which clears the bindings before it returns or unwinds.
            Value::Text(bytes) => unsafe { to.assign_text_slice(bytes, ffi::SQLITE_STATIC()) },
            // SAFETY: the bytes outlive `Lending::execute`, which clears the bindings before it ends.
            Value::Blob(bytes) => unsafe { to.assign_blob(bytes, ffi::SQLITE_STATIC()) },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::rows::to_sqlite;
    use super::*;

    #[test]
    fn a_lent_value_is_stored_as_a_copied_one_is_and_is_then_let_go() {
        let db = rusqlite::Connection::open_in_memory().unwrap();
        db.execute_batch("CREATE TABLE t(lent, copied)").unwrap();
        let mut insert = db.prepare("INSERT INTO t(lent) VALUES(?)").unwrap();
        let long = vec![b'x'; 100_000];
        let strings = [&b""[..], b"a\0b", b"\xff", &long];
        let others = [Value::Null, Value::Integer(i64::MIN), Value::Real(-0.5)];
        for value in
            strings.map(Value::Text).into_iter().chain(strings.map(Value::Blob)).chain(others)
        {
            assert_eq!(Lending::execute(&mut insert, |lending| lending.bind(1, value)), Ok(1));
            assert_eq!(insert.expanded_sql().unwrap(), "INSERT INTO t(lent) VALUES(NULL)");
            db.execute(
                "UPDATE t SET copied = ? WHERE rowid = last_insert_rowid()",
                [to_sqlite(value)],
            )
            .unwrap();
        }
        let equal = "SELECT count(*) FROM t WHERE lent IS copied AND typeof(lent) = typeof(copied)";
        assert_eq!(db.query_row(equal, [], |row| row.get(0)), Ok(11));
    }
}
