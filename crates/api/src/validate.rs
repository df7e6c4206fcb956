//! The vocabulary of refusals: each names a field and says how to fix it.

use std::collections::BTreeSet;
use std::fmt::Display;

use serde::de::DeserializeOwned;
use serde_json::Value;

/// Part, pool and secret names. They end up in Service names and environment variables.
pub const NAME_PATTERN: &str = "^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$";

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{path}: {fix}")]
pub struct Invalid {
    pub path: String,
    pub fix: String,
}

impl Invalid {
    /// One refusal for all of the problems, so that a single edit can mend them.
    pub fn all(problems: impl IntoIterator<Item = Self>) -> Result<(), Self> {
        let joined =
            problems.into_iter().reduce(|first, next| Self { fix: format!("{}. Also {next}", first.fix), ..first });
        joined.map_or(Ok(()), Err)
    }
}

/// The position of a field, such as `spec.tablets[0].image`.
#[derive(Clone, Debug)]
pub struct Path(String);

impl Path {
    pub fn root(name: &str) -> Self {
        Self(name.into())
    }

    pub fn spec() -> Self {
        Self::root("spec")
    }

    pub fn field(&self, name: impl Display) -> Self {
        Self(format!("{}.{name}", self.0))
    }

    pub fn index(&self, index: usize) -> Self {
        Self(format!("{}[{index}]", self.0))
    }

    pub fn invalid(&self, fix: impl Into<String>) -> Invalid {
        Invalid { path: self.0.clone(), fix: fix.into() }
    }

    pub fn require(&self, holds: bool, fix: impl Into<String>) -> Result<(), Invalid> {
        if holds { Ok(()) } else { Err(self.invalid(fix)) }
    }

    /// Requires the `name` fields of this list to differ.
    pub fn require_unique<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Result<(), Invalid> {
        let mut seen = BTreeSet::new();
        match names.into_iter().enumerate().find(|(_, name)| !seen.insert(*name)) {
            Some((index, name)) => {
                Err(self.index(index).field("name").invalid(format!("{name} is taken; choose another name")))
            }
            None => Ok(()),
        }
    }

    fn below(&self, path: &serde_ignored::Path) -> Self {
        use serde_ignored::Path as Ignored;
        match path {
            Ignored::Root => self.clone(),
            Ignored::Seq { parent, index } => self.below(parent).index(*index),
            Ignored::Map { parent, key } => self.below(parent).field(key),
            Ignored::Some { parent } | Ignored::NewtypeStruct { parent } | Ignored::NewtypeVariant { parent } => {
                self.below(parent)
            }
        }
    }
}

/// Deserialises strictly: a field that the type does not know is an error.
pub fn parse<T: DeserializeOwned>(value: &Value, path: &Path) -> Result<T, Invalid> {
    let mut unknown = None;
    let mut note = |field: serde_ignored::Path| {
        unknown.get_or_insert_with(|| path.below(&field));
    };
    let parsed = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(value, &mut note));
    match (unknown, parsed) {
        (Some(field), _) => Err(field.invalid("unknown field; check its spelling and indentation")),
        (None, Ok(parsed)) => Ok(parsed),
        (None, Err(error)) => {
            let at = if error.path().iter().next().is_some() { path.field(error.path()) } else { path.clone() };
            let message = error.inner().to_string();
            // serde loses the path below a flattened field, so such a field begins its message with the rest.
            match message.strip_prefix('.').and_then(|rest| rest.split_once(": ")) {
                Some((below, fix)) => Err(at.field(below).invalid(fix)),
                None => Err(at.invalid(message)),
            }
        }
    }
}
