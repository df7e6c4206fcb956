//! How many rows and bytes of each table a split's children would get.

use std::collections::BTreeMap;

use agent::{During, Result};
use protocol::KeyRange;
use protocol::split_preview::{Size, TablePreview};

use super::catalog::{Database, Oid, Table, TableKind};
use super::owners::Owners;

/// An aggregate over the rows of table `t`, whatever their order.
pub const CHECKSUM: &str = r#"coalesce(sum(hashtextextended(CAST(t.* AS text) COLLATE "C", 0) & 4294967295), 0)"#;

/// Partitions count towards their table.
pub async fn measure(database: &Database, children: &[KeyRange]) -> Result<Vec<TablePreview>> {
    let mut tables: Vec<&Table> = database.schema.tables.values().collect();
    tables.retain(|table| !table.is_extensions && table.kind != TableKind::Foreign);
    let preview = |table: &Table| TablePreview {
        database: database.name.clone(),
        name: table.name.clone(),
        key: table.key.clone(),
        sizes: children.iter().map(|child| (child.clone(), Size::default())).collect(),
        checksum: table.key.is_none().then_some(0),
    };
    let roots = tables.iter().filter(|table| table.partition_of.is_none());
    let mut previews: BTreeMap<Oid, TablePreview> = roots.map(|table| (table.oid, preview(table))).collect();
    let mut owners = Owners::of(database);
    for table in tables.into_iter().filter(|table| table.kind == TableKind::Plain) {
        let (sizes, checksum) = sizes_of(table, &mut owners, children).await.during(&table.name)?;
        let Some(preview) = previews.get_mut(&table.partition_of.unwrap_or(table.oid)) else { continue };
        preview.sizes.values_mut().zip(sizes).for_each(|(total, size)| *total += size);
        preview.checksum = preview.checksum.map(|sum| sum.wrapping_add(checksum));
    }
    Ok(previews.into_values().collect())
}

/// The rows are counted. The bytes, with those of indexes, are shared out as the rows are. A whole table's
/// checksum comes with them.
async fn sizes_of(table: &Table, owners: &mut Owners<'_>, children: &[KeyRange]) -> Result<(Vec<Size>, u64)> {
    let (session, name) = (owners.reading(&[table]).await?, &table.name);
    let [bytes] = session.numbers(&format!("SELECT pg_total_relation_size({})", table.oid)).await?;
    let Some(key) = table.key_column() else {
        let [rows, checksum] = session.numbers(&format!("SELECT count(*), {CHECKSUM} FROM ONLY {name} t")).await?;
        return Ok((vec![Size { rows, bytes }; children.len()], checksum));
    };
    // Each key is hashed once, however many rows it has.
    let query = format!(
        "WITH keys AS (SELECT {0}::text COLLATE \"C\" AS {0}, count(*) AS shardwright_rows FROM ONLY {name} GROUP BY 1)
         SELECT coalesce(json_object_agg(place, rows), '{{}}')
         FROM (SELECT {1} AS place, sum(shardwright_rows) AS rows FROM keys GROUP BY 1) AS places",
        key.sql_name,
        key.place_among("", children)
    );
    let counts: BTreeMap<usize, u64> = session.json(&query).await?;
    let all = counts.values().sum::<u64>().max(1) as f64;
    let size = |place| {
        let rows = counts.get(&place).copied().unwrap_or(0);
        Size { rows, bytes: (bytes as f64 * rows as f64 / all) as u64 }
    };
    Ok(((1..=children.len()).map(size).collect(), 0))
}
