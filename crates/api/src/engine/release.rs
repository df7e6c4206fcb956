//! Releases of etcd, Redis and Valkey, and the changes from one to another that the data would not survive.

use std::collections::BTreeMap;
use std::fmt;

/// The first of etcd 3.5 that repairs the list of members which etcd 3.6 goes by.
const ETCD_REPAIRING_PATCH: u32 = 26;
/// From here on Redis writes a format that neither Valkey nor an earlier Redis reads.
const REDIS_OWN_FORMAT: [u32; 2] = [7, 4];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Product {
    Etcd,
    Redis,
    Valkey,
}

impl Product {
    const ALL: [Self; 3] = [Self::Etcd, Self::Redis, Self::Valkey];

    fn name(self) -> &'static str {
        match self {
            Self::Etcd => "etcd",
            Self::Redis => "Redis",
            Self::Valkey => "Valkey",
        }
    }

    fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|product| product.name().eq_ignore_ascii_case(name))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Release {
    product: Product,
    /// Major, minor and patch, as far as they are known.
    numbers: Vec<u32>,
}

impl Release {
    /// Goes by the last part of the image's name, and by its tag.
    pub fn of_image(image: &str) -> Option<Self> {
        let last = image.split('@').next()?.rsplit('/').next()?;
        let (name, tag) = last.split_once(':').unwrap_or((last, ""));
        let version = tag.trim_start_matches('v').split('-').next()?;
        Some(Self { product: Product::named(name)?, numbers: numbers(version) })
    }

    /// Reads what a server prints for `--version`, or a release as it is displayed.
    pub fn parse(text: &str) -> Option<Self> {
        let product = Product::named(text.split_whitespace().next()?)?;
        let version = text.split(|c: char| !c.is_ascii_digit() && c != '.').find(|word| word.contains('.'))?;
        Some(Self { product, numbers: numbers(version) })
    }

    /// Why `next`, with these settings, cannot take over the data of this release, and what to do instead.
    pub fn refusal_of(&self, next: &Self, config: &BTreeMap<String, String>) -> Option<String> {
        let (from, to) = (self.numbers.as_slice(), next.numbers.as_slice());
        let can_read = match (self.product, next.product) {
            (Product::Etcd, Product::Etcd) => {
                let step = etcd_step(from, to)?;
                return Some(format!("{self} cannot be upgraded straight to {next}; roll out etcd {step} first"));
            }
            (Product::Redis, Product::Valkey) => config.get("rdb-version-check").is_some_and(|it| it == "relaxed"),
            (Product::Redis, Product::Redis) => to.len() < 2 || to >= REDIS_OWN_FORMAT.as_slice(),
            _ => true,
        };
        (!can_read && from >= REDIS_OWN_FORMAT.as_slice()).then(|| {
            format!("{next} cannot open the data of Redis 7.4 or later; keep {self}, or copy the keys into a new group")
        })
    }
}

/// The release that an upgrade of etcd has to pass through, if there is one.
fn etcd_step(from: &[u32], to: &[u32]) -> Option<String> {
    let ([3, old, patch @ ..], [3, new, ..]) = (from, to) else { return None };
    let is_unrepaired = *old < 5 || (*old == 5 && patch.first().is_some_and(|patch| *patch < ETCD_REPAIRING_PATCH));
    if is_unrepaired && *new > 5 {
        Some(format!("3.5.{ETCD_REPAIRING_PATCH} or a later 3.5"))
    } else {
        (*new > old + 1).then(|| format!("3.{}", old + 1))
    }
}

/// A tag with a larger number is a date or a build's, and says nothing of the version.
fn numbers(version: &str) -> Vec<u32> {
    version.split('.').map_while(|number| number.parse().ok().filter(|number| *number < 100)).collect()
}

impl fmt::Display for Release {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let version: Vec<String> = self.numbers.iter().map(u32::to_string).collect();
        out.write_str(format!("{} {}", self.product.name(), version.join(".")).trim_end())
    }
}

/// The number that an image's tag begins with.
pub fn major_in_tag(image: &str) -> Option<u32> {
    let (_, tag) = image.split('@').next()?.rsplit('/').next()?.split_once(':')?;
    tag.trim_start_matches('v').split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_changes_that_the_data_would_not_survive_are_refused() {
        for (from, to, is_refused) in [
            ("etcd Version: 3.5.25\nGo Version: go1.24.1", "etcd:v3.6.0", true),
            ("etcd Version: 3.5.26", "etcd:v3.6.0", false),
            ("etcd Version: 3.5.28", "etcd:v3.7.0", true),
            ("etcd Version: 3.4.23", "etcd:v3.5.19", false),
            ("etcd Version: 3.5.19", "etcd:latest", false),
            ("Redis server v=7.2.5 sha=0", "valkey/valkey:9", false),
            ("Redis server v=7.4.1 sha=0", "valkey/valkey:9@sha256:1", true),
            ("Redis server v=7.4.1 sha=0", "redis:7.2-alpine", true),
            ("Redis server v=7.4.1 sha=0", "redis:7", false),
            ("Valkey server v=8.1.0 sha=0", "localhost:5000/valkey:9", false),
        ] {
            let (old, new) = (Release::parse(from).unwrap(), Release::of_image(to).unwrap());
            assert_eq!(old.refusal_of(&new, &BTreeMap::new()).is_some(), is_refused, "{from} to {to}");
            assert_eq!(Release::parse(&old.to_string()), Some(old));
        }
    }
}
