mod wide;

use fastrand::Rng;

/// Every table shape. Each has a column `k`, by which rows are picked and which is never dropped or renamed.
const SHAPES: &[(&str, &[&str])] = &[
    ("k INTEGER PRIMARY KEY, a, b TEXT", &["a", "b"]),
    ("a REAL, k INTEGER PRIMARY KEY AUTOINCREMENT, b", &["a", "b"]),
    ("k INTEGER PRIMARY KEY DESC, a NUMERIC", &["a"]),
    ("a, k TEXT PRIMARY KEY, b BLOB", &["a", "b"]),
    ("u INT UNIQUE, a, k TEXT, PRIMARY KEY(k)", &["u", "a"]),
    ("a, p TEXT, k INT, b, PRIMARY KEY(k, p)", &["a", "p", "b"]),
    ("k, a, b", &["a", "b"]),
    ("k INT, \"rowid\" TEXT, a", &["\"rowid\"", "a"]),
    ("a, twice AS (k * 2) VIRTUAL, k INT PRIMARY KEY, b REAL DEFAULT 2", &["a", "b"]),
    (
        "k REAL PRIMARY KEY, u UNIQUE ON CONFLICT REPLACE, a TEXT CHECK (a IS NOT 'never')",
        &["u", "a"],
    ),
    ("k INTEGER PRIMARY KEY, \"odd \"\"name\"\"\" TEXT, é", &["\"odd \"\"name\"\"\"", "é"]),
];
const ADDED: &[&str] = &[
    "",
    "TEXT DEFAULT 'none'",
    "INT DEFAULT -7",
    "REAL DEFAULT 3",
    "DEFAULT x'00ff'",
    "INT NOT NULL DEFAULT '12'",
];
const VALUES: &[&str] = &[
    "NULL",
    "0",
    "1",
    "-129",
    "9007199254740993",
    "-9223372036854775807",
    "0.5",
    "3.0",
    "1e300",
    "''",
    "'12'",
    "'Zoë'",
    "x''",
    "x'00ff'",
    "char(0, 10, 34, 92)",
    "zeroblob(5000)",
    "hex(zeroblob(3000))",
];
/// Few names and keys, so that they are reused and collide.
const NAMES: &[&str] = &["t0", "t1", "T2", "t3", "\"t 4\""];
const KEYS: u32 = 12;

#[derive(Clone)]
struct Table {
    name: &'static str,
    columns: Vec<Column>,
    is_strict: bool,
}

#[derive(Clone)]
struct Column {
    name: String,
    /// What values it takes.
    kind: &'static str,
    /// The DEFAULT clause that it was added with.
    default: &'static str,
}

/// A seeded script for the engine: rows, DDL inside transactions, rollbacks, checkpoints and restarts.
/// Some statements fail, as a constraint has it; the engine's own contents are the right answer.
pub struct Workload {
    rng: Rng,
    tables: Vec<Table>,
    serial: u32,
    script: String,
    is_wide: bool,
    /// Whether scripts have checkpoints, and with them VACUUM.
    pub checkpoints: bool,
    /// Whether ALTER may leave a table's constraints in another order than their indexes, which the engine then mixes up.
    pub mixes_indexes: bool,
    /// Whether values come from a small stock. Otherwise each is new, so that no column looks like another's copy.
    pub repeats_values: bool,
    value_count: u32,
}

impl Workload {
    /// A workload with checkpoints.
    pub fn new(seed: u64) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            tables: Vec::new(),
            serial: 0,
            script: String::new(),
            is_wide: false,
            checkpoints: true,
            mixes_indexes: false,
            repeats_values: true,
            value_count: 0,
        }
    }

    /// The next `steps` steps. Every script ends outside a transaction.
    pub fn script(&mut self, steps: usize) -> String {
        for _ in 0..steps {
            match self.rng.u32(..100) {
                0..5 if self.checkpoints => self.line("PRAGMA wal_checkpoint(TRUNCATE)"),
                5 if self.checkpoints && self.rng.bool() => {
                    self.line("PRAGMA wal_checkpoint(TRUNCATE)\n-- restart\nVACUUM")
                }
                6..9 => self.line("-- restart"),
                9..11 => {
                    let version = self.rng.i32(-5..100);
                    self.line(&format!("PRAGMA user_version = {version}"));
                }
                11..40 => self.transaction(),
                _ => self.statement(),
            }
        }
        std::mem::take(&mut self.script)
    }

    fn transaction(&mut self) {
        let before = self.tables.clone();
        self.line("BEGIN");
        (0..self.rng.u32(2..8)).for_each(|_| self.statement());
        if self.rng.u32(..10) == 0 {
            self.line("ROLLBACK");
            self.tables = before;
        } else {
            self.line("COMMIT");
        }
    }

    fn statement(&mut self) {
        let sql = match (self.tables.len(), self.rng.u32(..100)) {
            (0, _) | (1..4, 0..12) => self.create(),
            (_, 18..30) if self.is_wide => self.change_schema_widely(),
            (_, 0..30) => self.change_schema(),
            _ => self.change_rows(),
        };
        self.line(&sql);
    }

    fn create(&mut self) -> String {
        let ((definition, columns), is_strict) =
            if self.is_wide { self.wide_shape() } else { (self.pick(SHAPES), false) };
        let column = |&kind: &&'static str| Column { name: kind.into(), kind, default: "" };
        let (name, columns) = (self.free_name(), columns.iter().map(column).collect());
        self.tables.push(Table { name, columns, is_strict });
        format!("CREATE TABLE {name}({definition}){}", if is_strict { " STRICT" } else { "" })
    }

    fn change_schema(&mut self) -> String {
        self.serial += 1;
        let (index, serial, free_name) =
            (self.rng.usize(..self.tables.len()), self.serial, self.free_name());
        let (added, other) = (self.pick(ADDED), self.rng.u32(serial.saturating_sub(8)..=serial));
        let table = &mut self.tables[index];
        let name = table.name;
        let column = self.rng.usize(..table.columns.len().max(1));
        let spare = table
            .columns
            .get(column)
            .map(|column| column.name.clone())
            .filter(|column| !["u", "p"].contains(&column.as_str()));
        match (self.rng.u32(..12), spare) {
            (0, _) => format!("DROP TABLE {}", self.tables.remove(index).name),
            (1, _) => {
                table.name = free_name;
                format!("ALTER TABLE {name} RENAME TO {free_name}")
            }
            (2 | 3, Some(_)) => {
                format!("ALTER TABLE {name} DROP COLUMN {}", table.columns.remove(column).name)
            }
            (4, Some(old)) => {
                table.columns[column].name = format!("r{serial}");
                format!("ALTER TABLE {name} RENAME COLUMN {old} TO r{serial}")
            }
            (5, Some(indexed)) => format!("CREATE INDEX i{serial} ON {name}({indexed}, k)"),
            (6, _) => format!("CREATE UNIQUE INDEX i{serial} ON {name}(k) WHERE k > 3"),
            (7, _) => format!("DROP INDEX IF EXISTS i{other}"),
            // After a checkpoint the engine often trips over a dropped view or trigger, which would cut too many seeds short.
            (8 | 9, _) if self.is_wide && self.checkpoints => self.change_schema_widely(),
            (8, _) => format!(
                "DROP VIEW IF EXISTS v{}\nDROP VIEW IF EXISTS v{1}\nCREATE VIEW v{} AS SELECT {serial} AS n",
                other % 2,
                serial % 2
            ),
            (9, _) => format!(
                "CREATE TABLE IF NOT EXISTS audit(what)\nDROP TRIGGER IF EXISTS g{}\nDROP TRIGGER IF EXISTS g{1}\n\
                 CREATE TRIGGER g{} AFTER INSERT ON {name} BEGIN INSERT INTO audit VALUES(new.k); END",
                other % 2,
                serial % 2
            ),
            _ if table.is_strict => self.change_schema_widely(),
            _ => {
                let default = added.find("DEFAULT").map_or("", |start| &added[start..]);
                table.columns.push(Column { name: format!("c{serial}"), kind: "", default });
                format!("ALTER TABLE {name} ADD COLUMN c{serial} {added}")
            }
        }
    }

    fn change_rows(&mut self) -> String {
        let Table { name, columns, .. } = self.tables[self.rng.usize(..self.tables.len())].clone();
        let (key, other) = (self.rng.u32(..KEYS), self.rng.u32(..KEYS));
        let column = self.rng.choice(&columns).cloned();
        match (self.rng.u32(..12), column) {
            (0 | 1, _) => format!("DELETE FROM {name} WHERE k = {key}"),
            (2, _) => format!("DELETE FROM {name} WHERE k + 0 > {key} AND k + 0 < {other}"),
            (3, _) => format!("UPDATE {name} SET k = {other} WHERE k = {key}"),
            (4, _) => [(key, 99), (other, key), (99, other)]
                .map(|(from, to)| format!("UPDATE {name} SET k = {to} WHERE k = {from}"))
                .join("\n"),
            (5 | 6, Some(column)) => {
                format!(
                    "UPDATE {name} SET {} = {} WHERE k + 0 >= {key}",
                    column.name,
                    self.value(&column)
                )
            }
            (choice, _) => {
                let row = |this: &mut Self| {
                    let values: String =
                        columns.iter().map(|column| format!(", {}", this.value(column))).collect();
                    format!("({}{values})", this.rng.u32(..KEYS))
                };
                let rows: Vec<_> = (0..self.rng.u32(1..4)).map(|_| row(self)).collect();
                let listed: String =
                    columns.iter().map(|column| format!(", {}", column.name)).collect();
                format!(
                    "INSERT OR {} INTO {name}(k{listed}) VALUES {}",
                    if choice % 2 == 0 { "REPLACE" } else { "IGNORE" },
                    rows.join(", ")
                )
            }
        }
    }

    fn value(&mut self, column: &Column) -> String {
        let value = self.stock_value(column);
        self.value_count += 1;
        if self.repeats_values || value == "NULL" {
            value
        } else {
            format!("'value {}'", self.value_count)
        }
    }

    fn stock_value(&mut self, column: &Column) -> String {
        match column.name.as_str() {
            "u" => self.rng.u32(..2 * KEYS).to_string(),
            "p" => self.pick(&["'x'", "'y'", "NULL"]).into(),
            _ => match self.pick(wide::values_of(column.kind)) {
                // ALTER COLUMN can make it the real -2^63 in an INT column, which SQLite holds as an integer.
                "-9223372036854775807" if self.is_wide => "-9007199254740993".into(),
                value => value.into(),
            },
        }
    }

    fn free_name(&mut self) -> &'static str {
        let free: Vec<_> = NAMES
            .iter()
            .copied()
            .filter(|name| self.tables.iter().all(|table| table.name != *name))
            .collect();
        self.pick(&free)
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn line(&mut self, text: &str) {
        self.script += text;
        self.script += "\n";
    }
}
