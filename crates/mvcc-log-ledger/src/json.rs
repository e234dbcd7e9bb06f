//! JSON kept as text. It is compared without `serde_json::Value`, which drops duplicate keys and rounds numbers.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{self, Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::error::{Error, Result};

/// The text of one JSON value. It is kept and compared byte for byte, white space included.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Json(String);

impl Json {
    /// Accepts any JSON text, or fails with [`Error::InvalidJson`].
    pub fn parse(text: &str) -> Result<Self> {
        match serde_json::from_str::<&RawValue>(text) {
            Ok(_) => Ok(Self(text.to_owned())),
            Err(error) => Err(Error::InvalidJson(error.to_string())),
        }
    }

    /// The JSON string that holds `value`.
    pub fn string(value: &str) -> Self {
        Self(serde_json::Value::from(value).to_string())
    }

    /// The JSON text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// An object's members, each still as text. A repeated key is an error.
pub(crate) struct Object<'a>(BTreeMap<String, &'a str>);

impl<'a> Object<'a> {
    pub(crate) fn parse(text: &'a str) -> serde_json::Result<Self> {
        serde_json::from_str(text)
    }

    pub(crate) fn get(&self, key: &str) -> Option<&'a str> {
        self.0.get(key).copied()
    }

    /// The values of `keys`, which must be all the keys there are.
    pub(crate) fn exactly<const N: usize>(
        text: &'a str,
        keys: [&str; N],
    ) -> Result<[&'a str; N], String> {
        let mut object = Self::parse(text)
            .map_err(|error| format!("is unreadable: {:.200}", error.to_string()))?;
        let mut values = [""; N];
        for (value, key) in values.iter_mut().zip(keys) {
            *value = object.0.remove(key).ok_or_else(|| format!("lacks the field {key}"))?;
        }
        match object.0.keys().next() {
            Some(unknown) => Err(format!("has the unknown field {unknown:.64}")),
            None => Ok(values),
        }
    }
}

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Object(BTreeMap::new()))
    }
}

impl<'de> Visitor<'de> for Object<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = members.next_entry::<String, &RawValue>()? {
            if self.0.contains_key(&key) {
                return Err(de::Error::custom(format_args!("duplicate field {key:.64}")));
            }
            self.0.insert(key, value.get());
        }
        Ok(self)
    }
}

pub(crate) fn as_string(text: &str) -> Option<String> {
    serde_json::from_str(text).ok()
}

/// Whether two JSON texts differ only in white space, member order and string escapes.
/// Numbers must be spelled alike: reading them as floats would equate different ones.
pub(crate) fn same(left: &str, right: &str) -> bool {
    const MAX_DEPTH: u32 = 64;
    same_within(left.trim(), right.trim(), MAX_DEPTH)
}

fn same_within(left: &str, right: &str, depth: u32) -> bool {
    if left == right {
        return true;
    }
    let Some(depth) = depth.checked_sub(1) else { return false };
    if let (Ok(left), Ok(right)) = (Object::parse(left), Object::parse(right)) {
        return left.0.keys().eq(right.0.keys())
            && left.0.values().zip(right.0.values()).all(|(l, r)| same_within(l, r, depth));
    }
    let array = serde_json::from_str::<Vec<&RawValue>>;
    if let (Ok(left), Ok(right)) = (array(left), array(right)) {
        return left.len() == right.len()
            && left.iter().zip(right).all(|(l, r)| same_within(l.get(), r.get(), depth));
    }
    as_string(left).is_some_and(|left| Some(left) == as_string(right))
}

#[cfg(test)]
mod tests {
    use super::same;

    #[test]
    fn only_spelling_is_ignored() {
        assert!(same(r#" {"a":[1, "\u00e9"], "b":null}"#, r#"{"b":null,"a":[1,"é"]}"#));
        let deep = |core| format!("{}{core}{}", "[".repeat(5000), "]".repeat(5000));
        for (left, right) in [
            ("1", "1.0"),
            ("1", r#""1""#),
            ("18446744073709551616", "18446744073709551617"),
            ("[1,2]", "[2,1]"),
            ("[1]", "[1,1]"),
            (r#"{"a":1}"#, r#"{"b":1}"#),
            (r#"{"a":1}"#, r#"{"a":2,"a":1}"#),
            (r#""\ud800""#, r#""\ud801""#),
            (&deep(1), &deep(2)),
        ] {
            assert!(!same(left, right), "{left:.40} and {right:.40}");
        }
    }
}
