-- What this transaction has done that every shard would have to: how many rows of each whole table it has written, and
-- which relations it has locked as DDL does. Table $2 counts under the empty name. $1 is the group's `sharding`.
WITH locked AS (
    SELECT c.oid, relkind, mode, coalesce(pg_partition_root(c.oid), c.oid) AS root
    FROM pg_locks JOIN pg_class c ON c.oid = relation
    WHERE pid = pg_backend_pid() AND relation >= 16384 AND relpersistence <> 't' AND relkind IN ('r', 'p', 'v', 'm')
), changes (name, count) AS (
    SELECT CASE WHEN root = to_regclass(nullif($2, '')) THEN '' ELSE 'written whole table ' || root::text END,
        sum(pg_stat_get_xact_tuples_inserted(oid) + pg_stat_get_xact_tuples_updated(oid) + pg_stat_get_xact_tuples_deleted(oid))
    FROM locked WHERE mode = 'RowExclusiveLock' AND relkind = 'r'
        AND NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = locked.oid AND starts_with(conname, 'shardwright_range_'))
        AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = locked.oid AND attname = $1::jsonb ->> 'column')
    GROUP BY 1
    UNION ALL
    SELECT 'changed ' || root::text, count(*) FROM locked
    WHERE mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock') GROUP BY 1
)
SELECT coalesce(json_object_agg(name, count), '{}') FROM changes WHERE count > 0
