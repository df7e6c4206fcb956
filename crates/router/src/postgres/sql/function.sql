-- The users' code that runs when a function called $1 is called, or with $3 when a table called $1 is written, as one
-- `catalog::Function`. $2 is the group's `sharding`.
WITH RECURSIVE own (name, body) AS NOT MATERIALIZED (
    SELECT proname, lower(concat(prosrc, pg_get_function_sqlbody(p.oid))) FROM pg_proc p
    WHERE p.oid >= 16384 AND prolang NOT IN (SELECT oid FROM pg_language WHERE lanname IN ('c', 'internal'))
        AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (p.tableoid, p.oid, 'e'))
), caused (relation, name, is_table) AS NOT MATERIALIZED (
    SELECT tgrelid, proname, false FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid WHERE NOT tgisinternal
    UNION ALL
    SELECT adrelid, proname, false FROM pg_attrdef d JOIN pg_depend ON (classid, objid) = (d.tableoid, d.oid)
    JOIN pg_proc p ON (p.tableoid, p.oid) = (refclassid, refobjid)
    UNION ALL
    SELECT inhparent, relname, true FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid
    UNION ALL
    SELECT confrelid, relname, true FROM pg_constraint JOIN pg_class c ON c.oid = conrelid
    WHERE contype = 'f' AND concat(confupdtype, confdeltype) ~ '[cnd]'
), called (name, is_table) AS (
    SELECT $1::name, $3::bool
    UNION
    SELECT next.* FROM called, LATERAL (
        SELECT named.* FROM own, regexp_split_to_table(body, '\W+') word, LATERAL (
            SELECT proname, false FROM pg_proc WHERE lower(proname) = word COLLATE "C" AND oid >= 16384
            UNION ALL
            SELECT relname, true FROM pg_class
            WHERE body ~ '\m(insert|update|delete|merge)\M' AND lower(relname) = word COLLATE "C" AND oid >= 16384) named
        WHERE NOT called.is_table AND own.name = called.name
        UNION ALL
        SELECT caused.name, caused.is_table FROM pg_class c JOIN caused ON relation = c.oid
        WHERE called.is_table AND relname = called.name) next
), source (text) AS MATERIALIZED (
    SELECT string_agg(body, E'\n;') FROM called JOIN own USING (name) WHERE NOT is_table
), tables (is_view, is_split) AS (
    SELECT relkind IN ('v', 'm'),
        $2::jsonb -> 'tables' ?| ARRAY[relname, nspname || '.' || relname]::text[]
        OR EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attname = $2::jsonb ->> 'column')
        OR EXISTS (SELECT FROM pg_constraint WHERE conrelid = c.oid AND starts_with(conname, 'shardwright_range_'))
    FROM source, pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE text IS NOT NULL AND c.oid >= 16384 AND relkind IN ('r', 'p', 'v', 'm') AND strpos(text, lower(relname)) > 0
        AND (relname !~ '^\w+$' OR text ~ ('\m' || lower(relname) || '\M'))
)
SELECT json_build_object(
    'exists', $3 OR count(*) > 0,
    'is_aggregate', coalesce(bool_or(prokind = 'a'), false),
    'is_built_in', coalesce(bool_and(oid < 16384 OR EXISTS (
        SELECT FROM pg_depend WHERE (classid, objid, deptype) = (pg_proc.tableoid, pg_proc.oid, 'e'))), false),
    'is_immutable', coalesce(bool_and(provolatile = 'i'), false),
    'is_volatile', coalesce(bool_or(provolatile = 'v'), true),
    'source', coalesce((TABLE source), ''),
    'names_split_table', EXISTS (SELECT FROM tables WHERE is_view OR is_split),
    'names_whole_table', EXISTS (SELECT FROM tables WHERE is_view OR is_split IS NOT TRUE))
FROM pg_proc WHERE proname = $1::name
