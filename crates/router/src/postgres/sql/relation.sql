-- What the name or OID $1 stands for in this session, as `catalog::Relation`. $2 is the group's `sharding`.
SELECT coalesce((
    SELECT CASE
        WHEN relpersistence = 't' THEN '"Temporary"'
        WHEN c.oid < 16384 OR nspname = 'information_schema' THEN '"System"'
        WHEN relkind IN ('v', 'm') THEN json_build_object('View', json_build_object(
            'definition', pg_get_viewdef(c.oid),
            'is_materialized', relkind = 'm',
            'reads_as_client', pg_get_userbyid(relowner) = current_user OR EXISTS (
                SELECT FROM pg_options_to_table(reloptions) WHERE CASE option_name WHEN 'security_invoker' THEN option_value::bool END),
            'columns', ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 ORDER BY attnum)))
        WHEN relkind NOT IN ('r', 'p') THEN '"Single"'
        ELSE json_build_object('Table', json_build_object(
            'name', format('%I.%I', nspname, relname),
            'key', (
                SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND attname = coalesce((
                    WITH RECURSIVE lineage (ancestor, depth) AS (
                        SELECT c.oid, 0 UNION ALL SELECT inhparent, depth + 1 FROM lineage JOIN pg_inherits ON inhrelid = ancestor)
                    SELECT named FROM (
                        SELECT depth, (
                            SELECT coalesce($2::jsonb -> 'tables' ->> (s.nspname || '.' || a.relname), $2::jsonb -> 'tables' ->> a.relname)
                            FROM pg_class a JOIN pg_namespace s ON s.oid = a.relnamespace WHERE a.oid = ancestor) AS named
                        FROM lineage) candidates
                    WHERE named IS NOT NULL ORDER BY depth LIMIT 1), $2::jsonb ->> 'column')
                AND (EXISTS (SELECT FROM pg_inherits WHERE inhrelid = c.oid)
                    OR NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (c.tableoid, c.oid, 'e')))),
            'columns', ARRAY(
                SELECT json_build_object(
                    'name', attname,
                    'sql_type', CASE WHEN atttypid = 1700 THEN format_type(atttypid, atttypmod) ELSE format_type(atttypid, -1) END,
                    'key_type', CASE
                        WHEN attcollation IN (SELECT oid FROM pg_collation WHERE NOT collisdeterministic) THEN NULL
                        WHEN base IN (20, 21, 23) THEN 'Integer'
                        WHEN base = 1700 THEN 'Numeric'
                        WHEN base IN (25, 1043) THEN 'Text'
                        WHEN base = 1042 THEN 'Padded'
                        WHEN base = 2950 THEN 'Uuid'
                        WHEN base = 16 THEN 'Boolean'
                        WHEN (SELECT typtype FROM pg_type WHERE oid = base) = 'e' THEN 'Enum' END,
                    'default', expression,
                    'default_varies', attgenerated = '' AND coalesce(expression ~ '\w\(|CURRENT_|LOCALTIME', false),
                    'is_generated', attgenerated <> '')
                FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
                LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum),
                LATERAL (SELECT coalesce(nullif(typbasetype, 0), t.oid), CASE
                    WHEN attidentity = '' THEN coalesce(pg_get_expr(adbin, adrelid), typdefault)
                    ELSE format('nextval(%L)', pg_get_serial_sequence(coalesce(pg_partition_root(c.oid), c.oid)::text, attname))
                    END) AS computed (base, expression)
                WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
            'primary_key', ARRAY(
                SELECT attname FROM pg_constraint JOIN pg_attribute ON attrelid = conrelid AND attnum = ANY (conkey)
                WHERE conrelid = c.oid AND contype = 'p'),
            'references', ARRAY(
                SELECT json_build_object('from', f.attname, 'table', format('%I.%I', s.nspname, o.relname), 'to', r.attname)
                FROM pg_constraint JOIN pg_class o ON o.oid = confrelid JOIN pg_namespace s ON s.oid = o.relnamespace
                JOIN pg_attribute f ON (f.attrelid, f.attnum) = (conrelid, conkey[1])
                JOIN pg_attribute r ON (r.attrelid, r.attnum) = (confrelid, confkey[1])
                -- A foreign key does not hold for the rows of tables that inherit.
                WHERE conrelid = c.oid AND contype = 'f' AND convalidated AND cardinality(conkey) = 1
                    AND (relkind = 'p' OR NOT relhassubclass)),
            'is_guarded', relkind = 'p'
                OR EXISTS (SELECT FROM pg_constraint WHERE conrelid = c.oid AND starts_with(conname, 'shardwright_range_')),
            'triggers', ARRAY(
                SELECT DISTINCT proname FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid WHERE tgrelid = c.oid AND NOT tgisinternal),
            'policies', ARRAY(
                SELECT condition FROM pg_policy,
                    unnest(ARRAY[pg_get_expr(polqual, polrelid), pg_get_expr(polwithcheck, polrelid)]) condition
                WHERE polrelid = c.oid AND condition IS NOT NULL AND row_security_active(c.oid)),
            'is_unreadable', NOT has_table_privilege(c.oid, 'SELECT'),
            'is_partitioned', relkind = 'p',
            'has_split_descendants', relhassubclass AND EXISTS (
                WITH RECURSIVE family (member) AS (SELECT c.oid UNION SELECT inhrelid FROM family JOIN pg_inherits ON inhparent = member)
                SELECT FROM family JOIN pg_constraint ON conrelid = member WHERE starts_with(conname, 'shardwright_range_')),
            'has_row_security', relrowsecurity,
            'has_rules', relhasrules))
        END
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE c.oid = (SELECT CASE WHEN name ~ '^[0-9]+$' THEN name::oid ELSE to_regclass(name)::oid END FROM (SELECT $1::text OFFSET 0) AS given (name))
), '"Unknown"')
