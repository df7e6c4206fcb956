-- The materialized views that may have rows of the split tables $tables, as `views::View`. Each comes after those that it reads.
WITH RECURSIVE readers (relation, source, depth) AS (
    SELECT split, split, 0 FROM unnest($tables::oid[]) AS split
    UNION
    -- The catalog does not know which tables a function reads.
    SELECT ev_class, NULL, 1 FROM pg_rewrite r
    JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = r.oid AND refclassid = 'pg_proc'::regclass
    JOIN pg_proc p ON p.oid = refobjid AND p.oid >= 16384 AND provolatile <> 'i'
    WHERE ev_type = '1' AND cardinality($tables::oid[]) > 0
    UNION
    SELECT ev_class, source, depth + 1 FROM readers
    JOIN pg_depend ON refclassid = 'pg_class'::regclass AND refobjid = relation AND classid = 'pg_rewrite'::regclass
    JOIN pg_rewrite r ON r.oid = objid AND ev_type = '1' AND ev_class <> relation
    -- Views can be made to read each other in a circle.
    WHERE depth < 100
), settings (role, name, value, rank) AS (
    SELECT 0::oid, name, boot_val, 0 FROM pg_settings WHERE name = 'search_path'
    UNION ALL SELECT 0, name, setting, seqno FROM pg_file_settings WHERE error IS NULL
    UNION ALL SELECT setrole, split_part(line, '=', 1), substr(line, strpos(line, '=') + 1),
        1000000 + 2 * (setrole <> 0)::int + (setdatabase <> 0)::int
    FROM pg_db_role_setting LEFT JOIN pg_database d ON d.oid = setdatabase, unnest(setconfig) AS line
    WHERE coalesce(datname = current_database(), true)
)
SELECT coalesce(json_agg(json_build_object(
    'name', c.oid::regclass,
    'has_unique_index', EXISTS (
        SELECT FROM pg_index WHERE indrelid = c.oid AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL),
    'filtered_table', (
        SELECT min(t.oid)::regclass FROM pg_class t
        WHERE t.oid = ANY (sources) AND t.relrowsecurity AND NOT rolsuper AND NOT rolbypassrls
            AND (t.relforcerowsecurity OR NOT pg_has_role(c.relowner, t.relowner, 'USAGE'))),
    'settings', (
        SELECT json_agg(json_build_array(name, value) ORDER BY rank) FROM settings
        WHERE role IN (0, c.relowner) AND lower(name) IN ('search_path', 'timezone', 'datestyle', 'intervalstyle',
            'lc_monetary', 'lc_numeric', 'lc_time', 'extra_float_digits', 'bytea_output', 'default_text_search_config'))
    ) ORDER BY depth), '[]')
FROM (SELECT relation, array_agg(source) AS sources, max(depth) AS depth FROM readers GROUP BY relation) AS found
JOIN pg_class c ON c.oid = relation AND relkind = 'm' AND relispopulated
JOIN pg_roles r ON r.oid = c.relowner
