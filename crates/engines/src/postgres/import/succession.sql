-- The statements that put role $1 in the place of this database's owner.
WITH owner AS (
    SELECT rolname, rolsuper FROM pg_database JOIN pg_roles r ON r.oid = datdba WHERE datname = current_database()
),
-- Nobody may act as a superuser, so what they own changes hands.
predecessors AS (SELECT oid FROM pg_roles WHERE rolsuper AND (SELECT rolsuper FROM owner)),
schemas AS (SELECT tableoid, * FROM pg_namespace WHERE nspname !~ '^pg_' AND nspname <> 'information_schema'),
objects (class, id, owner) AS (
    SELECT tableoid, oid, relowner FROM pg_class WHERE relkind IN ('r', 'p', 'v', 'm', 'f', 'S') AND relpersistence <> 't'
    UNION ALL SELECT tableoid, oid, typowner FROM pg_type
    -- An event trigger's function runs for superusers too.
    UNION ALL SELECT tableoid, oid, proowner FROM pg_proc WHERE prorettype <> 'event_trigger'::regtype
    UNION ALL SELECT tableoid, oid, collowner FROM pg_collation
    UNION ALL SELECT tableoid, oid, oprowner FROM pg_operator
    UNION ALL SELECT tableoid, oid, cfgowner FROM pg_ts_config
    UNION ALL SELECT tableoid, oid, dictowner FROM pg_ts_dict
    UNION ALL SELECT tableoid, oid, stxowner FROM pg_statistic_ext
    UNION ALL SELECT tableoid, oid, pubowner FROM pg_publication WHERE NOT puballtables
    UNION ALL SELECT 'pg_largeobject'::regclass, oid, lomowner FROM pg_largeobject_metadata
),
handed_over AS (
    SELECT tableoid AS class, oid AS id FROM schemas WHERE nspowner IN (TABLE predecessors)
    UNION ALL
    SELECT class, id FROM objects WHERE owner IN (TABLE predecessors) AND (id >= 16384 OR class = 'pg_largeobject'::regclass)
),
defaults AS (
    SELECT *, format('ALTER DEFAULT PRIVILEGES FOR ROLE %I %s', $1::text, 'IN SCHEMA ' || nullif(defaclnamespace, 0)::regnamespace) AS head,
        '{"r": "TABLES", "S": "SEQUENCES", "f": "FUNCTIONS", "T": "TYPES", "n": "SCHEMAS", "L": "LARGE OBJECTS"}'::json ->> defaclobjtype::text AS kind
    FROM pg_default_acl WHERE defaclrole IN (TABLE predecessors)
)
SELECT statement FROM (
    -- Acting as a plain owner, the role makes objects that have that owner and its default privileges.
    SELECT 1, format('GRANT %1$I TO %2$I; ALTER ROLE %2$I IN DATABASE %3$I SET role = %1$L', rolname, $1::text, current_database())
    FROM owner WHERE NOT rolsuper
    UNION ALL
    -- Parts of an extension, of a table or of a type follow the whole.
    SELECT 2, format('ALTER %s %s OWNER TO %I', CASE WHEN class = 'pg_proc'::regclass THEN 'ROUTINE' ELSE replace(type, 'statistics object', 'STATISTICS') END, identity, $1::text)
    FROM handed_over, pg_identify_object(class, id, 0)
    WHERE NOT EXISTS (SELECT FROM pg_depend WHERE classid = class AND objid = id AND objsubid = 0
        AND (deptype IN ('e', 'i') OR deptype = 'a' AND type = 'sequence'))
    UNION ALL
    -- Routines are left out: most are open to all, and some of an extension's would make their caller a superuser.
    SELECT 3, format('GRANT ALL ON SCHEMA %1$I TO %2$I; GRANT ALL ON ALL TABLES IN SCHEMA %1$I TO %2$I; GRANT ALL ON ALL SEQUENCES IN SCHEMA %1$I TO %2$I', nspname, $1::text)
    FROM schemas, owner WHERE rolsuper
    UNION ALL
    SELECT 4, format('%s REVOKE ALL ON %s FROM PUBLIC', head, kind) FROM defaults WHERE defaclnamespace = 0
    UNION ALL
    SELECT 5, format('%s GRANT %s ON %s TO %s %s', head, privilege_type, kind, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'), CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END)
    FROM defaults, aclexplode(defaclacl) WHERE grantee <> defaclrole
) statements (step, statement)
ORDER BY step
