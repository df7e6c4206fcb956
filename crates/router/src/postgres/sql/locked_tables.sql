-- The names of the tables that this transaction has written or altered.
SELECT coalesce(json_agg(DISTINCT format('%I.%I', nspname, relname)), '[]')
FROM pg_locks JOIN pg_class c ON c.oid = relation JOIN pg_namespace n ON n.oid = relnamespace
WHERE pid = pg_backend_pid() AND relation >= 16384 AND relkind = 'r' AND relpersistence <> 't'
    AND mode IN ('RowExclusiveLock', 'AccessExclusiveLock')
