-- The tables that this transaction has made, altered or indexed, table $1, and all that they refer to or inherit from.
WITH RECURSIVE changed (relation) AS (
    SELECT relation FROM pg_locks
    WHERE pid = pg_backend_pid() AND relation >= 16384 AND mode IN ('ShareLock', 'ShareRowExclusiveLock', 'AccessExclusiveLock')
    UNION
    SELECT to_regclass(nullif($1, '')) WHERE $1 <> ''
    UNION
    SELECT other FROM changed JOIN (
        SELECT conrelid, confrelid FROM pg_constraint WHERE contype = 'f' UNION ALL SELECT inhrelid, inhparent FROM pg_inherits
    ) AS link (relation, other) USING (relation)
)
SELECT coalesce(json_agg(relation::int8), '[]') FROM changed
