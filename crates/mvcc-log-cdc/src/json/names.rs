//! A table's names as JSON, escaped once.

use std::collections::HashMap;
use std::sync::Arc;

use super::connect::Type;
use super::short_row::Template;
use super::sink::{Buffer, Sink};
use super::text;
use crate::{Column, Table};

/// Bytes whose start is copied as one block of fixed size, which needs no call.
#[derive(Debug)]
pub(super) struct Padded<const BLOCK: usize = 32> {
    block: [u8; BLOCK],
    used: usize,
    rest: Box<[u8]>,
}

impl<const BLOCK: usize> Padded<BLOCK> {
    pub(super) fn new(text: &str) -> Self {
        let (mut block, used) = ([0; BLOCK], text.len().min(BLOCK));
        let (start, rest) = text.as_bytes().split_at(used);
        block[..used].copy_from_slice(start);
        Self { block, used, rest: rest.into() }
    }

    pub(super) fn len(&self) -> usize {
        self.used + self.rest.len()
    }

    #[inline(always)]
    pub(super) fn write(&self, out: &mut impl Sink) {
        out.put_block(&self.block, self.used);
        if !self.rest.is_empty() {
            out.put(&self.rest);
        }
    }

    /// Writes it with another first byte.
    #[inline(always)]
    pub(super) fn write_starting(&self, first: u8, out: &mut impl Sink) {
        let mut block = self.block;
        block[0] = first;
        out.put_block(&block, self.used);
        if !self.rest.is_empty() {
            out.put(&self.rest);
        }
    }
}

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
        let columns = table.columns().unwrap_or_default().iter();
        let columns: Vec<String> = columns.map(|column| quoted(column.name()) + ":").collect();
        let is_boolean = |column: &Column| Type::declared(column) == Type::Boolean;
        let mut booleans: Vec<bool> =
            table.columns().unwrap_or_default().iter().map(is_boolean).collect();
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
