-- Unique indexes, and those of exclusion constraints, as `unique::Index`. A constraint has the name of its index.
SELECT coalesce(json_agg(json_build_object(
    'oid', indexrelid::int8,
    'name', relname,
    'table', indrelid::int8,
    'equal_columns', ARRAY(
        SELECT attname
        FROM unnest(indkey::int2[], indcollation::oid[], conexclop) WITH ORDINALITY AS part (number, collation_id, operator, place)
        JOIN pg_attribute ON (attrelid, attnum) = (indrelid, number)
        LEFT JOIN pg_collation l ON l.oid = collation_id
        LEFT JOIN pg_operator o ON o.oid = operator
        WHERE place <= indnkeyatts AND coalesce(collisdeterministic, true) AND coalesce(oprname, '=') = '='),
    -- The column exists from version 15.
    'nulls_are_equal', coalesce((to_jsonb(i) -> 'indnullsnotdistinct')::bool, false)) ORDER BY indexrelid), '[]')
FROM pg_index i
JOIN pg_class c ON c.oid = indexrelid
LEFT JOIN pg_constraint ON (conrelid, conindid) = (indrelid, indexrelid) AND conexclop IS NOT NULL
WHERE indexrelid >= 16384 AND (indisunique OR indisexclusion) AND NOT relispartition AND relnamespace <> 'pg_toast'::regnamespace
