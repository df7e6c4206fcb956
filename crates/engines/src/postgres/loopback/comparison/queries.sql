-- All that can be read without changing anything: tables, views, and functions that take no arguments.
-- The second column says whether the rows belong to tenants.
WITH readable (class, id, name, of_tenants) AS (
    SELECT tableoid, oid, oid::regclass::text,
        relname = 'tenants' OR EXISTS (SELECT FROM pg_attribute WHERE attrelid = oid AND attname = 'tenant_id')
    FROM pg_class WHERE oid >= 16384 AND relkind IN ('r', 'p', 'v', 'm') AND relpersistence <> 't'
    UNION ALL
    SELECT tableoid, oid, oid::regprocedure::text, coalesce('tenant_id' = ANY (proargnames), false)
    FROM pg_proc WHERE oid >= 16384 AND pronargs = 0 AND prokind = 'f' AND provolatile <> 'v'
)
SELECT name, of_tenants::text FROM readable
WHERE NOT EXISTS (SELECT FROM pg_depend WHERE classid = class AND objid = id AND deptype = 'e')
