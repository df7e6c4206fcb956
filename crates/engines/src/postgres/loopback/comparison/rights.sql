-- What each role may do to each object, by whatever route it has the right.
WITH roles AS (SELECT oid AS role, rolname FROM pg_roles WHERE rolname !~ '^(pg_|shardwright_|postgres$)'),
objects (class, id, owner, privileges) AS (
    SELECT tableoid, oid, datdba, '{CONNECT,CREATE,TEMPORARY}'::text[] FROM pg_database WHERE datname = current_database()
    UNION ALL SELECT tableoid, oid, nspowner, '{USAGE,CREATE}' FROM pg_namespace WHERE nspname !~ '^pg_' AND nspname <> 'information_schema'
    UNION ALL SELECT tableoid, oid, relowner, '{SELECT,INSERT,UPDATE,DELETE,TRUNCATE,REFERENCES,TRIGGER}' FROM pg_class
        WHERE oid >= 16384 AND relkind IN ('r', 'p', 'v', 'm', 'f') AND relpersistence <> 't'
    UNION ALL SELECT tableoid, oid, relowner, '{USAGE,SELECT,UPDATE}' FROM pg_class WHERE relkind = 'S' AND relpersistence <> 't'
    UNION ALL SELECT tableoid, oid, proowner, '{EXECUTE}' FROM pg_proc WHERE oid >= 16384
    UNION ALL SELECT tableoid, oid, typowner, '{USAGE}' FROM pg_type WHERE oid >= 16384 AND typtype IN ('d', 'e', 'r')
)
SELECT format('%s on %s', rolname, CASE type WHEN 'database' THEN type ELSE type || ' ' || identity END),
    concat_ws(' ', CASE WHEN pg_has_role(role, owner, 'USAGE') THEN 'ALTER' END, (
        SELECT string_agg(privilege, ' ') FROM unnest(privileges) privilege WHERE CASE
            WHEN type = 'database' THEN has_database_privilege(role, id, privilege)
            WHEN type = 'schema' THEN has_schema_privilege(role, id, privilege)
            WHEN type = 'sequence' THEN has_sequence_privilege(role, id, privilege)
            WHEN type = 'type' THEN has_type_privilege(role, id, privilege)
            WHEN privilege = 'EXECUTE' THEN has_function_privilege(role, id, privilege)
            ELSE has_table_privilege(role, id, privilege) END))
FROM roles, (
    SELECT * FROM objects, pg_identify_object(class, id, 0)
    WHERE NOT EXISTS (SELECT FROM pg_depend WHERE classid = class AND objid = id
        AND (deptype = 'e' OR class = 'pg_proc'::regclass)) OFFSET 0) made
