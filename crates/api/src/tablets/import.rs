//! Checks `importFrom`.

use protocol::KeyRange;

use super::Tablets;
use crate::engine::Feature;
use crate::import::Method;
use crate::validate::{Invalid, Path};

impl Tablets {
    /// `ranges` are those of the shards that have this spec.
    pub fn validate_import(&self, path: &Path, ranges: &[KeyRange]) -> Result<(), Invalid> {
        let Some(from) = &self.import_from else { return Ok(()) };
        let keeps_locale = self.locale.is_none() || from.method == Method::Dump;
        path.field("locale")
            .require(keeps_locale, "Stream keeps the old server's locale; remove this field, or use Dump")?;
        let path = path.field("importFrom");
        path.field("cutOver")
            .require(!from.cut_over || from.method == Method::Stream, "is only for Stream; remove it")?;
        path.require(self.engine_has(Feature::Import), format!("{} cannot import; remove this field", self.engine))?;
        path.require(
            ranges.iter().all(KeyRange::is_full),
            "every shard would get every row; import into one shard, and remove this field before adding more",
        )
    }
}
