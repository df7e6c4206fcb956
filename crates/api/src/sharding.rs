//! What the spec alone says against a split.

use protocol::{KeyRange, Sharding, bytes};

use crate::engine::{Coordination, Description, Feature};
use crate::tablets::{MAX_TABLETS, Tablets};
use crate::validate::{Invalid, Path};

pub fn validate(sharding: &Sharding, path: &Path, name: &str, engine: &Description) -> Result<(), Invalid> {
    let consensus = engine.coordination == Coordination::Consensus;
    path.require(!consensus, format!("{name} elects its own leader, and cannot be split; remove this field"))?;
    if let Some(definition) = &engine.definition {
        let lacking = engine.lacks(Feature::Switchover);
        lacking.map_or(Ok(()), |why| Err(path.invalid(format!("{why}; add that, or remove this field"))))?;
        let fix = format!("Engine {name} has no commands.trim; add that, or remove this field");
        path.require(definition.commands.trim.is_some(), fix)?;
    }
    let names_columns = sharding.column.is_some() || !sharding.tables.is_empty();
    let fix = format!("{name} has no constraints that a split knows of; remove this field");
    path.field("uniquePerShard")
        .require(engine.has(Feature::SplitByColumn) || sharding.unique_per_shard.is_empty(), fix)?;
    path.require(!engine.has(Feature::SplitByColumn) || names_columns, "set column to the one that holds the key")?;
    path.require(
        !engine.has(Feature::SplitByKey) || !names_columns,
        format!("{name} is split by its keys; write sharding: {{}}"),
    )?;
    let tables = sharding.tables.iter().flat_map(|(table, column)| [table, column]);
    let mut names = sharding.column.iter().chain(tables).chain(&sharding.unique_per_shard);
    let is_name = |name: &String| !name.is_empty() && !name.contains(char::is_control);
    path.require(names.all(is_name), "a name is empty, or has a control character; correct it")
}

/// Why a shard cannot be split into so many at once. Each tablet needs a replication slot and a sender on the leader.
pub fn too_many_followers(tablets: &Tablets, children: usize) -> Option<String> {
    let all = tablets.all_pools().iter().map(|pool| pool.replicas as usize).sum::<usize>() * (children + 1);
    (all > MAX_TABLETS as usize).then(|| {
        format!("it and its children would have {all} tablets, and {MAX_TABLETS} can follow one leader; split in steps")
    })
}

/// Why the volumes are too small for a split of data of this size. Deleting rows takes room too, for its log.
pub fn lack_of_room(tablets: &Tablets, size: u64) -> Option<String> {
    let (needed, pools) = (size.saturating_add(size / 4), tablets.all_pools());
    let mut sizes = pools.iter().filter_map(|pool| pool.storage.grow_to.as_ref().or(pool.storage.size.as_ref()));
    let small = sizes.find(|it| it.amount() < needed as f64)?;
    Some(format!(
        "each new tablet starts with all of the data, and needs {} for it; raise storage.size from {}",
        bytes(needed),
        small.as_str()
    ))
}

/// What an earlier shard has left may be the only copy of its rows, so the new one steps aside.
pub fn name_in_use(shard: &str, range: &KeyRange) -> String {
    format!(
        "an earlier shard had the name {shard}, and its data is kept; list the ranges in keyRanges and write {range} \
         as {}, which has the same keys under another name",
        range.respelt()
    )
}

pub fn unreachable(range: &KeyRange) -> String {
    format!("the shard with range {range} can only be split within that range, and never merged; put the ranges back")
}
