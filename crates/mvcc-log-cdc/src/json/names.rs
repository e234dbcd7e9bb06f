//! A table's names as JSON, escaped once.

use super::plain_row::Template;
use super::text::{self, Sink};
use crate::Table;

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
}

#[derive(Debug)]
pub(crate) struct TableNames {
    pub(super) table: Padded,
    /// Each `"name":`.
    pub(super) columns: Vec<Padded>,
    pub(super) template: Option<Template>,
}

impl TableNames {
    #[inline(always)]
    pub(super) fn of(table: &Table) -> &Self {
        table.json_names.get_or_init(|| {
            let name = quoted(table.name());
            let columns = table.columns().unwrap_or_default().iter();
            let columns: Vec<String> = columns.map(|column| quoted(column.name()) + ":").collect();
            Self {
                table: Padded::new(&name),
                columns: columns.iter().map(|column| Padded::new(column)).collect(),
                template: Template::new(table, &name, &columns),
            }
        })
    }
}

fn quoted(name: &str) -> String {
    let mut out = Vec::new();
    text::string(name, &mut out);
    String::from_utf8_lossy(&out).into_owned()
}
