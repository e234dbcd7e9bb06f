//! Resolves a commit's table ids and encodes its string table, object map and metadata.

use std::ops::Range;

use mvcc_log_format::portable::Field;
use mvcc_log_format::{TableId, is_reserved_name};

use crate::{Commit, SchemaContext, WriteError};

/// Up to this many strings, interning scans; beyond, it searches a sorted index.
const FEW_STRINGS: usize = 8;

/// Where an id's name comes from. The lowest wins.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Naming {
    NewSchemaRow(usize),
    OldSchemaRow(usize),
    Context,
}

#[derive(Debug, Default)]
pub(crate) struct MetadataEncoder {
    tables: Vec<(TableId, Naming)>,
    /// The encoded fields. Strings come first, and are written here as they are interned.
    fields: Vec<u8>,
    /// Each string's range in `fields` and its reference. Sorted by string once there are more than a few.
    strings: Vec<(Range<usize>, u64)>,
    meta: Vec<(u64, u64)>,
    objects: Vec<(TableId, u64)>,
    /// What `fields` were made from, so that a later commit with equal inputs can reuse them.
    inputs: Inputs,
}

/// Consecutive commits mostly have the same metadata and tables, and comparing is cheaper than encoding.
#[derive(Debug, Default)]
struct Inputs {
    is_valid: bool,
    text: String,
    meta: Vec<(Range<usize>, Range<usize>)>,
    /// The commit's row tables, each with the range of its name in `names`.
    tables: Vec<(TableId, Range<usize>)>,
    names: String,
}

impl Inputs {
    #[inline(always)]
    fn are_those_of(&self, commit: &Commit, schema: &(impl SchemaContext + ?Sized)) -> bool {
        let is_same_table = |((known, name), &id): (&(TableId, Range<usize>), &TableId)| {
            *known == id
                && schema.table(id).map(|table| table.name.as_bytes())
                    == self.names.as_bytes().get(name.clone())
        };
        self.is_valid
            && commit.named_tables.is_empty()
            && self.tables.len() == commit.row_tables.len()
            && self.tables.iter().zip(&commit.row_tables).all(is_same_table)
            && self.meta == commit.meta
            && self.text == commit.text
    }

    /// `None` for a commit that its own schema rows name, or whose tables the schema lacks.
    fn remember(&mut self, commit: &Commit, schema: &(impl SchemaContext + ?Sized)) -> Option<()> {
        commit.named_tables.is_empty().then_some(())?;
        self.text.clone_from(&commit.text);
        self.meta.clone_from(&commit.meta);
        self.tables.clear();
        self.names.clear();
        for &id in &commit.row_tables {
            let start = self.names.len();
            self.names.push_str(schema.table(id)?.name);
            self.tables.push((id, start..self.names.len()));
        }
        Some(())
    }
}

impl MetadataEncoder {
    /// The fields of the commit's `PortableTxn` that follow its stamp.
    #[inline(always)]
    pub(crate) fn encode(
        &mut self,
        commit: &Commit,
        schema: &(impl SchemaContext + ?Sized),
    ) -> Result<&[u8], WriteError> {
        if !self.inputs.are_those_of(commit, schema) {
            self.inputs.is_valid = false;
            self.encode_afresh(commit, schema)?;
            self.inputs.is_valid = self.inputs.remember(commit, schema).is_some();
        }
        Ok(&self.fields)
    }

    #[inline(never)]
    fn encode_afresh(
        &mut self,
        commit: &Commit,
        schema: &(impl SchemaContext + ?Sized),
    ) -> Result<(), WriteError> {
        self.fields.clear();
        self.strings.clear();
        self.meta.clear();
        self.objects.clear();
        for (key, value) in commit.meta() {
            let entry = (self.intern(key), self.intern(value));
            self.meta.push(entry);
        }
        self.list_tables(commit);
        for index in 0..self.tables.len() {
            let (id, naming) = self.tables[index];
            let name = match naming {
                Naming::NewSchemaRow(row) | Naming::OldSchemaRow(row) => {
                    &commit.text[commit.named_tables[row].name.clone()]
                }
                Naming::Context => match schema.table(id) {
                    Some(table) => table.name,
                    None => return Err(WriteError::UnresolvedTable(id)),
                },
            };
            if !is_reserved_name(name) {
                let entry = (id, self.intern(name));
                self.objects.push(entry);
            }
        }
        for &(id, name_ref) in &self.objects {
            Field::Object { id: id.get().into(), name_ref }.encode(&mut self.fields);
        }
        for &(key_ref, value_ref) in &self.meta {
            Field::Meta { key_ref, value_ref }.encode(&mut self.fields);
        }
        Ok(())
    }

    #[inline]
    fn list_tables(&mut self, commit: &Commit) {
        self.tables.clear();
        self.tables.extend(commit.row_tables.iter().map(|&id| (id, Naming::Context)));
        self.tables.extend(commit.named_tables.iter().enumerate().map(|(row, table)| {
            (
                table.id,
                if table.is_old { Naming::OldSchemaRow(row) } else { Naming::NewSchemaRow(row) },
            )
        }));
        if self.tables.len() > 1 {
            self.tables.sort_unstable();
            self.tables.dedup_by_key(|&mut (id, _)| id);
        }
    }

    #[inline]
    fn intern(&mut self, string: &str) -> u64 {
        let (bytes, fields, count) = (string.as_bytes(), &self.fields, self.strings.len());
        if count == FEW_STRINGS {
            self.strings.sort_unstable_by_key(|(range, _)| &fields[range.clone()]);
        }
        let found = if count < FEW_STRINGS {
            self.strings.iter().position(|(range, _)| fields[range.clone()] == *bytes).ok_or(count)
        } else {
            self.strings.binary_search_by_key(&bytes, |(range, _)| &fields[range.clone()])
        };
        match found {
            Ok(index) => self.strings[index].1,
            Err(index) => {
                Field::String(bytes).encode(&mut self.fields);
                let range = self.fields.len() - bytes.len()..self.fields.len();
                self.strings.insert(index, (range, count as u64));
                count as u64
            }
        }
    }
}
