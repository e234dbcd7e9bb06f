//! What wide workloads add: table constraints, collations, STRICT, custom types, ALTER COLUMN and an ORM's rebuild.

use super::{Column, SHAPES, Table, VALUES, Workload};

/// In these lists a column's first name says what values it takes: see [`values_of`].
const CONSTRAINED: &[(&str, &[&str])] = &[
    (
        "k INT, word TEXT COLLATE NOCASE, b, UNIQUE(word COLLATE BINARY), CHECK (k IS NOT -1)",
        &["word", "b"],
    ),
    (
        "k TEXT COLLATE RTRIM, word COLLATE NOCASE, b, PRIMARY KEY(k COLLATE NOCASE DESC), CONSTRAINT one UNIQUE(word, k DESC)",
        &["word", "b"],
    ),
    (
        "k INT, u INT, a, PRIMARY KEY(k) ON CONFLICT REPLACE, UNIQUE(u) ON CONFLICT IGNORE, \
         FOREIGN KEY(u) REFERENCES t0(k) ON DELETE CASCADE DEFERRABLE INITIALLY DEFERRED",
        &["u", "a"],
    ),
    (
        "k INTEGER, word TEXT UNIQUE COLLATE NOCASE, b NOT NULL ON CONFLICT REPLACE DEFAULT 'd', PRIMARY KEY(k AUTOINCREMENT)",
        &["word", "b"],
    ),
    (
        "k INTEGER, word TEXT, b, UNIQUE(word COLLATE RTRIM, k), UNIQUE(k, word), PRIMARY KEY(k DESC)",
        &["word", "b"],
    ),
    ("k INT PRIMARY KEY AUTOINCREMENT, a, word TEXT COLLATE \"en-US\"", &["a", "word"]),
    ("k, p TEXT, a CHECK (octet_length(a) IS NOT 7), UNIQUE(k NULLS LAST, p)", &["p", "a"]),
];
/// ALTER reprints these with the key first.
const REORDERED: &[(&str, &[&str])] = &[
    ("k INT, u INT, a, UNIQUE(u), PRIMARY KEY(k)", &["u", "a"]),
    ("k TEXT, u INT UNIQUE, a, PRIMARY KEY(k)", &["u", "a"]),
    ("k INT, p TEXT, word, CONSTRAINT one UNIQUE(word, k DESC), PRIMARY KEY(k, p)", &["p", "word"]),
];
const STRICT: &[(&str, &[&str])] = &[
    (
        "k INTEGER PRIMARY KEY, a ANY, word TEXT, real REAL, count INT",
        &["a", "word", "real", "count"],
    ),
    (
        "k INT PRIMARY KEY, fee numeric(10, 2), id uuid UNIQUE, doc json, a ANY",
        &["fee", "id", "doc", "a"],
    ),
    (
        "k bigint PRIMARY KEY, flag boolean, doc jsonb, day date, word varchar(9)",
        &["flag", "doc", "day", "word"],
    ),
    (
        "k INT, counts INTEGER[], words TEXT[], count smallint, CHECK (k > -1)",
        &["counts", "words", "count"],
    ),
    (
        "id uuid PRIMARY KEY, k INT, fee numeric(6, 3) CHECK (fee > -99), day timestamp",
        &["id", "fee", "day"],
    ),
];
/// A type and its clauses, a default as SELECT returns it, and the kind of its values.
type Definition = (&'static str, &'static str, &'static str);
const ADDED: &[Definition] = &[
    ("TEXT COLLATE NOCASE", "DEFAULT 'a'", "word"),
    ("INT CHECK (k IS NOT -2)", "", "count"),
    ("REFERENCES t1(k)", "", "count"),
    ("BOOLEAN NOT NULL", "DEFAULT 1", "flag"),
];
const ADDED_IF_STRICT: &[Definition] = &[
    ("ANY", "DEFAULT '007'", "a"),
    ("TEXT", "", "word"),
    ("INT NOT NULL", "DEFAULT 4", "count"),
    ("numeric(8, 2)", "DEFAULT '1.25'", "fee"),
    ("boolean", "DEFAULT 1", "flag"),
    // With its own default, the engine could not open the database again.
    ("uuid", "DEFAULT NULL", "id"),
    ("jsonb", "DEFAULT '[1]'", "doc"),
    ("TEXT[]", "", "words"),
];
const RETYPED: &[&str] = &[
    "",
    "TEXT",
    "INT",
    "REAL",
    "BLOB",
    "BOOLEAN",
    "DECIMAL(10, 2)",
    "TEXT COLLATE NOCASE",
    "TEXT NOT NULL",
    "AS (k + 1)",
];
const RETYPED_IF_STRICT: &[&str] =
    &["ANY", "ANY NOT NULL", "TEXT", "INT", "REAL", "TEXT COLLATE RTRIM", "bigint"];

pub(super) fn values_of(kind: &str) -> &'static [&'static str] {
    match kind {
        "word" => &["NULL", "'a'", "'A'", "'a '", "'b'", "'B'", "'é'", "'007'", "'1.0'"],
        "count" => &["NULL", "0", "1", "5", "-129"],
        "real" => &["NULL", "2", "0.5", "-1e300"],
        "fee" => &["NULL", "0", "12.5", "'-0.07'", "999"],
        "flag" => &["NULL", "0", "1", "true"],
        "day" => &["NULL", "'2024-02-29'", "'1999-12-31 23:59:59'"],
        "doc" => &["NULL", "'1.0'", "'\"007\"'", "'{\"a\": [1, null]}'", "'[]'"],
        "counts" => &["NULL", "'{}'", "'{1,NULL,-3}'", "ARRAY[7]"],
        "words" => &["NULL", "ARRAY['a b', '']", "'{x}'"],
        "id" => &[
            "'00000000-0000-0000-0000-000000000001'",
            "'00000000000000000000000000000002'",
            "'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'",
            "'ffffffff-ffff-ffff-ffff-ffffffffffff'",
        ],
        _ => VALUES,
    }
}

impl Workload {
    /// A workload whose SQL is Turso's own, so that a target's schema may differ from the source's.
    pub fn wide(seed: u64) -> Self {
        Self { is_wide: true, mixes_indexes: seed % 5 == 4, ..Self::new(seed) }
    }

    /// A table's definition, its columns, and whether it is STRICT.
    pub(super) fn wide_shape(&mut self) -> ((&'static str, &'static [&'static str]), bool) {
        let (shapes, is_strict) = self.pick(&[
            (SHAPES, false),
            (CONSTRAINED, false),
            (if self.mixes_indexes { REORDERED } else { CONSTRAINED }, false),
            (STRICT, true),
            (STRICT, true),
        ]);
        (self.pick(shapes), is_strict)
    }

    pub(super) fn change_schema_widely(&mut self) -> String {
        self.serial += 1;
        let (index, serial) = (self.rng.usize(..self.tables.len()), self.serial);
        let Table { name, columns, is_strict } = self.tables[index].clone();
        let slot = self.rng.usize(..columns.len().max(1));
        match (self.rng.u32(..10), columns.get(slot)) {
            // It takes a column's UNIQUE or PRIMARY KEY away, and leaves the index.
            (0..4, Some(Column { name: old, default, kind }))
                if self.mixes_indexes || !["u", "id"].contains(kind) =>
            {
                let declared = self.pick(match (is_strict, *kind) {
                    (false, _) => RETYPED,
                    // Under ANY their stored forms would show without a frame, which only a warning can tell.
                    (true, "fee" | "id" | "doc" | "counts" | "words") => &RETYPED_IF_STRICT[2..],
                    (true, _) => RETYPED_IF_STRICT,
                });
                let columns = &mut self.tables[index].columns;
                if declared.starts_with("AS") {
                    columns.remove(slot);
                    return format!(
                        "ALTER TABLE {name} ALTER COLUMN {old} TO v{serial} {declared}"
                    );
                }
                columns[slot].name = format!("r{serial}");
                // Another default would change what old rows read, so it stays.
                format!("ALTER TABLE {name} ALTER COLUMN {old} TO r{serial} {declared} {default}")
            }
            (4, Some(Column { name: column, .. })) => {
                let unique = self.pick(&["", "UNIQUE "]);
                let order =
                    self.pick(&["COLLATE NOCASE", "DESC", "COLLATE RTRIM DESC", "NULLS LAST"]);
                format!("CREATE {unique}INDEX i{serial} ON {name}({column} {order}, k)")
            }
            (5 | 6, _) => self.rebuild(index),
            _ => {
                let (declared, default, kind) =
                    self.pick(if is_strict { ADDED_IF_STRICT } else { ADDED });
                self.tables[index].columns.push(Column {
                    name: format!("c{serial}"),
                    default,
                    kind,
                });
                format!("ALTER TABLE {name} ADD COLUMN c{serial} {declared} {default}")
            }
        }
    }

    /// Create, copy, drop and rename, as an ORM migrates. Outside a transaction, each commits by itself.
    fn rebuild(&mut self, index: usize) -> String {
        let key = self.pick(&["k", "k INT PRIMARY KEY", "k TEXT NOT NULL UNIQUE"]);
        let Table { name, columns, is_strict } = &mut self.tables[index];
        *is_strict = false;
        let listed: String = columns.iter().map(|column| format!(", {}", column.name)).collect();
        columns.iter_mut().for_each(|column| column.default = "");
        format!(
            "CREATE TABLE rebuilt({key}{listed})\nINSERT OR IGNORE INTO rebuilt SELECT k{listed} FROM {name}\n\
             DROP TABLE {name}\nALTER TABLE rebuilt RENAME TO {name}"
        )
    }
}
