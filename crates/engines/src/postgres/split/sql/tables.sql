-- The tables whose OID is chosen, as `catalog::Table`.
WITH RECURSIVE domains (oid, base, modifier) AS (
    SELECT oid, typbasetype, typtypmod FROM pg_type WHERE typtype = 'd'
    UNION ALL
    SELECT d.oid, t.typbasetype, greatest(d.modifier, t.typtypmod)
    FROM domains d JOIN pg_type t ON t.oid = d.base AND t.typtype = 'd'
), bases AS (
    SELECT domains.* FROM domains JOIN pg_type t ON t.oid = base AND t.typtype <> 'd'
), draws (relation, number, sequences) AS (
    SELECT relation, number, array_agg(DISTINCT seqrelid::int8) FROM pg_sequence JOIN (
        SELECT adrelid, adnum, refobjid FROM pg_attrdef a
        JOIN pg_depend ON classid = 'pg_attrdef'::regclass AND objid = a.oid AND refclassid = 'pg_class'::regclass
        UNION ALL
        SELECT refobjid, refobjsubid, objid FROM pg_depend
        WHERE classid = 'pg_class'::regclass AND refclassid = classid AND deptype IN ('a', 'i')
    ) link (relation, number, sequence) ON sequence = seqrelid AND NOT seqcycle
    GROUP BY 1, 2
), users (relation, number, used_by) AS (
    SELECT refobjid, refobjsubid, array_agg(DISTINCT CASE WHEN ev_type = '1'
        THEN pg_describe_object('pg_class'::regclass, ev_class, 0) ELSE pg_describe_object(classid, objid, 0) END)
    FROM pg_depend LEFT JOIN pg_rewrite r ON classid = 'pg_rewrite'::regclass AND r.oid = objid
    WHERE refclassid = 'pg_class'::regclass AND refobjid >= 16384 AND refobjsubid > 0
        AND classid IN ('pg_rewrite'::regclass, 'pg_policy'::regclass, 'pg_trigger'::regclass, 'pg_proc'::regclass)
    GROUP BY 1, 2
), columns (relation, list) AS (
    SELECT attrelid, json_object_agg(attname, json_build_object(
        'sql_name', quote_ident(attname),
        'sql_type', format_type(atttypid, atttypmod),
        'is_required', attnotnull,
        'is_primary', coalesce(conkey = ARRAY[attnum], false),
        'is_inherited', attinhcount > 0,
        'as_key', CASE
            WHEN NOT collisdeterministic OR t.typname = 'citext' THEN 'CaseInsensitive'
            WHEN t.oid = 'numeric'::regtype AND (m < 0 OR m & 65535 > 0) THEN 'Decimal'
            WHEN t.oid = ANY ('{int2, int4, int8, numeric, text, varchar, bpchar, uuid, bool}'::regtype[]) THEN 'Exact'
            WHEN t.typtype = 'e' AND NOT EXISTS (SELECT FROM pg_cast WHERE castsource = t.oid AND casttarget = 'text'::regtype) THEN 'Exact'
            ELSE 'Unsupported' END,
        'largest', CASE
            WHEN sequences IS NOT NULL AND expression !~ '^nextval\(.*::regclass\)$' THEN NULL
            WHEN t.oid = 'int2'::regtype THEN 32767
            WHEN t.oid = 'int4'::regtype THEN 2147483647
            WHEN t.oid = 'numeric'::regtype AND m >= 0 AND (m >> 16) - (m & 65535) BETWEEN 0 AND 18
                THEN (10::numeric ^ ((m >> 16) - (m & 65535)))::int8 - 1
            WHEN t.oid IN ('int8'::regtype, 'numeric'::regtype) THEN 9223372036854775807 END,
        'used_by', coalesce(used_by, '{}'),
        'sequences', coalesce(sequences, '{}'),
        'is_random', coalesce(expression ~ '\m(gen_random_uuid|uuid_generate_v(1|1mc|4)|uuidv[47])\(', false)))
    FROM pg_attribute
    LEFT JOIN bases b ON b.oid = atttypid
    JOIN pg_type t ON t.oid = coalesce(base, atttypid)
    LEFT JOIN pg_collation l ON l.oid = attcollation
    LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    LEFT JOIN pg_constraint ON conrelid = attrelid AND contype = 'p'
    LEFT JOIN users u ON (u.relation, u.number) = (attrelid, attnum)
    LEFT JOIN draws d ON (d.relation, d.number) = (attrelid, attnum),
    -- A numeric's modifier holds its precision and its scale, in sixteen bits each.
    LATERAL (SELECT greatest(atttypmod, modifier) - 4, pg_get_expr(adbin, adrelid)) AS computed (m, expression)
    WHERE attrelid {chosen} AND attnum > 0 AND NOT attisdropped
    GROUP BY attrelid
), with_functions (relation) AS (
    -- The planner evaluates what it can of a table's index expressions, constraints, statistics and partition key.
    SELECT coalesce(indrelid, conrelid, stxrelid, objid) FROM pg_depend d
    LEFT JOIN pg_index ON classid = 'pg_class'::regclass AND indexrelid = objid
    LEFT JOIN pg_constraint k ON classid = 'pg_constraint'::regclass AND k.oid = objid
    LEFT JOIN pg_statistic_ext s ON classid = 'pg_statistic_ext'::regclass AND s.oid = objid
    WHERE classid IN ('pg_class'::regclass, 'pg_constraint'::regclass, 'pg_statistic_ext'::regclass)
        AND refclassid IN ('pg_proc'::regclass, 'pg_operator'::regclass) AND refobjid >= 16384
        AND NOT EXISTS (SELECT FROM pg_depend e WHERE (e.classid, e.objid, e.deptype) = (d.refclassid, d.refobjid, 'e'))
)
SELECT coalesce(json_agg(json_build_object(
    'oid', c.oid::int8,
    'schema', nspname,
    'bare_name', relname,
    'name', format('%I.%I', nspname, relname),
    'kind', CASE relkind WHEN 'r' THEN 'Plain' WHEN 'p' THEN 'Partitioned' ELSE 'Foreign' END,
    'owner', CASE WHEN NOT rolsuper THEN rolname END,
    'parents', ARRAY(SELECT inhparent::int8 FROM pg_inherits WHERE inhrelid = c.oid ORDER BY inhseqno),
    'partition_of', CASE WHEN relispartition THEN pg_partition_root(c.oid)::oid::int8 END,
    'columns', coalesce(list, '{}'),
    'range_constraints', (
        SELECT coalesce(json_object_agg(conname, attname), '{}') FROM pg_constraint
        JOIN pg_attribute ON (attrelid, attnum) = (conrelid, conkey[1])
        WHERE conrelid = c.oid AND contype = 'c' AND starts_with(conname, 'shardwright_range_')),
    'on_delete', ARRAY(
        SELECT format('trigger %I', tgname) FROM pg_trigger WHERE tgrelid = c.oid AND tgenabled IN ('A', 'R') AND tgtype & 8 > 0
        UNION ALL SELECT format('rule %I', rulename) FROM pg_rewrite WHERE ev_class = c.oid AND ev_enabled IN ('A', 'R') AND ev_type = '4'),
    'has_replica_identity', relreplident IN ('f', 'i')
        OR relreplident = 'd' AND EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary),
    'has_users_functions', c.oid IN (TABLE with_functions),
    'hides_rows', relrowsecurity AND (relforcerowsecurity OR rolsuper),
    'is_extensions', EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e'),
    'is_unlogged', relpersistence = 'u',
    'pages', coalesce(pg_relation_size(c.oid), 0) / current_setting('block_size')::int)), '[]')
FROM pg_class c
JOIN pg_namespace n ON n.oid = relnamespace
-- Nobody can be made a member of pg_database_owner.
JOIN pg_roles r ON r.oid = CASE relowner WHEN 'pg_database_owner'::regrole
    THEN (SELECT datdba FROM pg_database WHERE datname = current_database()) ELSE relowner END
LEFT JOIN columns ON relation = c.oid
WHERE c.oid {chosen} AND relkind IN ('r', 'p', 'f') AND relpersistence <> 't' AND nspname <> 'shardwright_router'
