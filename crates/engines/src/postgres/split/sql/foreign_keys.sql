-- As `catalog::ForeignKey`. Partitions have copies of their table's, which are left out.
SELECT coalesce(json_agg(json_build_object(
    'name', quote_ident(conname),
    'from', conrelid::int8,
    'to', confrelid::int8,
    'index', conindid::int8,
    'is_valid', convalidated,
    'definition', pg_get_constraintdef(c.oid),
    'pairs', (
        SELECT json_agg(json_build_object('from', f.attname, 'to', t.attname, 'operator', CASE
            WHEN oprnamespace = 'pg_catalog'::regnamespace THEN oprname::text
            ELSE format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname) END))
        FROM unnest(conkey, confkey, conpfeqop) AS pair (own, other, operator)
        JOIN pg_operator o ON o.oid = operator
        JOIN pg_attribute f ON (f.attrelid, f.attnum) = (conrelid, own)
        JOIN pg_attribute t ON (t.attrelid, t.attnum) = (confrelid, other))) ORDER BY c.oid), '[]')
FROM pg_constraint c WHERE contype = 'f' AND conparentid = 0
