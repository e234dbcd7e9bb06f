//! What CREATE TYPE and CREATE DOMAIN have defined, and so how a column of such a type is read.

use std::collections::HashMap;
use std::sync::Arc;

use turso_parser::ast::{CreateTypeBody, Expr, Stmt};

use super::parse::unquoted;
use super::{Affinity, CustomType, parse_statement};

/// The engine refuses a circle of types, but a damaged file may have one.
const MAX_DEPTH: usize = 1000;

/// Why only the engine can tell what a column's values are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Undecodable {
    /// The type, or one that it is based on, computes them with a DECODE expression.
    Computed,
    /// The source does not have the type's definition.
    Undefined,
}

/// What the engine makes of a column's default in rows older than the column.
///
/// Until a checkpoint and a reopening, it gives a domain's default the affinity of the domain's name instead.
/// This is the reading after the reopening.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum OlderRows {
    /// They read the default, under the affinity of the type at the bottom.
    Default(Affinity),
    /// They read NULL, since the type leaves its encoding to its base.
    Null,
    /// They read what an ENCODE expression computes.
    Computed,
}

/// How a column of a user-defined type is read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Reading {
    /// The built-in type whose decoding applies.
    pub(crate) built_in: Option<CustomType>,
    pub(crate) older_rows: OlderRows,
}

#[derive(Debug, Clone)]
struct Definition {
    base: String,
    /// Whether it has an ENCODE expression.
    encodes: bool,
    /// Whether it has a DECODE expression that is more than the stored value.
    is_computed: bool,
}

fn is_just_the_value(expression: &Expr) -> bool {
    match expression {
        Expr::Id(name) => name.as_str().eq_ignore_ascii_case("value"),
        Expr::Parenthesized(inner) => matches!(&inner[..], [only] if is_just_the_value(only)),
        _ => false,
    }
}

/// The latest definition of each name. A dropped type stays, since no column can have it until it is defined anew.
#[derive(Debug, Clone, Default)]
pub(crate) struct UserTypes(Arc<HashMap<String, Definition>>);

impl UserTypes {
    /// A statement that is not understood defines nothing, so its type's columns are refused.
    pub(crate) fn define(&mut self, sql: &str) {
        let plain = |base: &str| Definition { base: key(base), encodes: false, is_computed: false };
        let (name, definition) = match parse_statement(sql) {
            Ok(Stmt::CreateDomain { domain_name, base_type, .. }) => {
                (domain_name, plain(&base_type))
            }
            Ok(Stmt::CreateType {
                type_name,
                body: CreateTypeBody::CustomType { base, encode, decode, .. },
                ..
            }) => {
                let is_computed = decode.is_some_and(|decode| !is_just_the_value(&decode));
                (type_name, Definition { base: key(&base), encodes: encode.is_some(), is_computed })
            }
            // SELECT returns a struct or a union as the blob that is stored.
            Ok(Stmt::CreateType { type_name, .. }) => (type_name, plain("blob")),
            _ => return,
        };
        Arc::make_mut(&mut self.0).insert(key(&name), definition);
    }

    /// The type at the bottom of a user-defined one, whose values its columns give. `None` if a definition is missing.
    pub(crate) fn base(&self, name: &str) -> Option<&str> {
        let (mut definition, mut is_computed) = (self.0.get(&key(name))?, false);
        for _ in 0..MAX_DEPTH {
            is_computed |= definition.is_computed;
            match CustomType::named(&definition.base) {
                Some(CustomType::UserDefined) => definition = self.0.get(&definition.base)?,
                // A computed type's column comes as stored, which may differ from how its base type is selected.
                Some(_) if is_computed => return Some("any"),
                _ => return Some(&definition.base),
            }
        }
        None
    }

    pub(crate) fn reading(&self, name: &str, is_array: bool) -> Result<Reading, Undecodable> {
        let own = self.0.get(&key(name)).ok_or(Undecodable::Undefined)?;
        let (mut definition, mut base_encodes) = (own, false);
        for _ in 0..MAX_DEPTH {
            if definition.is_computed {
                return Err(Undecodable::Computed);
            }
            // For an array's elements the engine does not look at the type's base.
            let built_in = CustomType::named(&definition.base).filter(|_| !is_array);
            if built_in == Some(CustomType::UserDefined) {
                definition = self.0.get(&definition.base).ok_or(Undecodable::Undefined)?;
                base_encodes |= definition.encodes;
                continue;
            }
            base_encodes |= built_in
                .is_some_and(|base| !matches!(base, CustomType::Bigint | CustomType::Bytea));
            let older_rows = match (own.encodes, base_encodes) {
                (false, true) => OlderRows::Null,
                (false, false) if built_in == Some(CustomType::Bytea) => {
                    OlderRows::Default(Affinity::Blob)
                }
                (false, false) => OlderRows::Default(Affinity::of(&definition.base, false)),
                (true, _) => OlderRows::Computed,
            };
            return Ok(Reading { built_in, older_rows });
        }
        Err(Undecodable::Undefined)
    }
}

fn key(name: &str) -> String {
    unquoted(name).to_lowercase()
}
