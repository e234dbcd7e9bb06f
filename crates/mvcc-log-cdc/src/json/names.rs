//! A table's names as JSON, escaped once.

use std::collections::HashMap;
use std::sync::Arc;

use super::connect_type::Type;
use super::short_row::Template;
use super::sink::{Buffer, Padded};
use super::text;
use crate::{Column, Table};

#[derive(Debug)]
pub(super) struct TableNames {
    pub(super) of: Arc<Table>,
    pub(super) table: Padded,
    /// Each `,"name":`.
    pub(super) columns: Vec<Padded>,
    /// Whether each is declared as a boolean; empty if none is.
    pub(super) booleans: Vec<bool>,
    pub(super) template: Option<Template>,
}

impl TableNames {
    fn new(table: &Arc<Table>) -> Self {
        let name = quoted(table.name());
        let columns = table.known_columns().iter();
        let columns: Vec<String> = columns.map(|column| quoted(column.name()) + ":").collect();
        let is_boolean = |column: &Column| Type::declared(column) == Type::Boolean;
        let mut booleans: Vec<bool> = table.known_columns().iter().map(is_boolean).collect();
        if !booleans.contains(&true) {
            booleans.clear();
        }
        Self {
            of: table.clone(),
            booleans,
            table: Padded::new(&name),
            columns: columns.iter().map(|column| Padded::new(&format!(",{column}"))).collect(),
            template: Template::new(table, &name, &columns),
        }
    }
}

/// The names of the tables that an encoder has met. A changed table is another `Arc`, so its address identifies it.
#[derive(Debug, Default)]
pub(super) struct NameCache {
    tables: Vec<TableNames>,
    by_address: HashMap<usize, usize>,
    /// The index of the table that was last asked for, by the low bits of its id.
    recent: [usize; 16],
}

impl NameCache {
    /// Altered and dropped tables would otherwise be held for ever.
    const CAPACITY: usize = 4096;

    #[inline(always)]
    pub(super) fn of(&mut self, table: &Arc<Table>) -> &TableNames {
        let slot = table.id().get() as usize % self.recent.len();
        if !self.tables.get(self.recent[slot]).is_some_and(|names| Arc::ptr_eq(&names.of, table)) {
            self.recent[slot] = self.find(table);
        }
        &self.tables[self.recent[slot]]
    }

    #[inline(never)]
    fn find(&mut self, table: &Arc<Table>) -> usize {
        if self.tables.len() >= Self::CAPACITY {
            *self = Self::default();
        }
        *self.by_address.entry(Arc::as_ptr(table).addr()).or_insert_with(|| {
            self.tables.push(TableNames::new(table));
            self.tables.len() - 1
        })
    }
}

fn quoted(name: &str) -> String {
    let mut out = Buffer::default();
    text::string(name, &mut out);
    String::from_utf8_lossy(out.as_bytes()).into_owned()
}
