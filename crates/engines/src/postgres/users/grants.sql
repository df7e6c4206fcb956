-- The statements that bring the privileges of user $1 in this database in line. $2 says whether it only reads, and $3
-- are the roles whose later objects it is to reach at once.
--
-- Role $4 is the user's ledger, and is granted whatever the user is. So a privilege that the ledger lacks has never
-- been granted, one that only the ledger has was revoked, and one that only the user has is somebody else's gift.
WITH RECURSIVE
{roles},
candidates AS (
    SELECT oid FROM pg_class WHERE relkind IN ('v', 'm') OR relhassubclass OR oid IN (SELECT inhrelid FROM pg_inherits)
),
{bypasses},
rights (kind, word, reads, writes) AS (VALUES
    ('d', 'DATABASE', '{CONNECT}'::text[], '{CONNECT,TEMPORARY,CREATE}'::text[]),
    ('n', 'SCHEMA', '{USAGE}', '{USAGE,CREATE}'),
    ('r', 'TABLE', '{SELECT}', '{SELECT,INSERT,UPDATE,DELETE,TRUNCATE,REFERENCES}'),
    ('S', 'SEQUENCE', '{SELECT}', '{SELECT,USAGE,UPDATE}')
),
extension_members AS (SELECT classid, objid FROM pg_depend WHERE deptype = 'e'),
schemas AS (
    SELECT * FROM pg_namespace
    WHERE nspname !~ '^pg_' AND nspname NOT IN ('information_schema', 'shardwright_access', 'shardwright_range_trigger', 'shardwright_router')
        AND ('pg_namespace'::regclass::oid, oid) NOT IN (TABLE extension_members)
),
relations AS (
    SELECT oid, relkind, relnamespace, relowner, relacl,
        ('pg_class'::regclass::oid, oid) IN (TABLE extension_members) AS is_extensions
    FROM pg_class WHERE relkind IN ('r', 'p', 'v', 'm', 'f', 'S')
),
creators AS (
    SELECT oid, rolname, rolsuper FROM pg_roles, roles
    WHERE oid <> me AND rolname !~ '^pg_' AND (
        rolname = ANY($3::text[])
        OR oid IN (SELECT relowner FROM relations WHERE relnamespace IN (SELECT oid FROM schemas))
        OR oid IN (SELECT defaclrole FROM pg_default_acl, aclexplode(defaclacl) WHERE grantee = ledger))
),
objects (kind, prefix, name, owner, acl, relation, is_extensions) AS (
    SELECT 'd', '', format(' %I', datname), datdba, datacl, 0::oid, false FROM pg_database WHERE datname = current_database()
    UNION ALL SELECT 'n', '', format(' %I', nspname), nspowner, nspacl, 0, false FROM schemas
    UNION ALL SELECT CASE relkind WHEN 'S' THEN 'S' ELSE 'r' END, '', ' ' || oid::regclass, relowner, relacl, oid, is_extensions
        FROM relations WHERE relnamespace IN (SELECT oid FROM schemas) OR is_extensions
    -- A superuser's new schema may be an extension's, in which nobody else may create.
    UNION ALL SELECT kind, format('ALTER DEFAULT PRIVILEGES FOR ROLE %I ', rolname), 'S', creators.oid, defaclacl, 0, false
        FROM creators JOIN rights ON kind IN ('r', 'S') OR (kind = 'n' AND NOT rolsuper)
        LEFT JOIN pg_default_acl ON (defaclrole, defaclnamespace, defaclobjtype::text) = (creators.oid, 0, kind)
),
privileges AS MATERIALIZED (
    SELECT objects.*, owner = me AS is_own,
        ARRAY(SELECT privilege_type FROM aclexplode(acl) WHERE grantee = me) AS held,
        ARRAY(SELECT privilege_type FROM aclexplode(acl) WHERE grantee = ledger) AS given
    FROM objects, roles
),
withheld AS (SELECT relation, array_agg(privilege) AS list FROM bypasses GROUP BY relation),
compared AS (
    SELECT privileges.*, word || name AS target, reads, ARRAY(
        SELECT p FROM unnest(CASE
            WHEN is_own OR is_extensions THEN '{}'
            WHEN $2 THEN reads
            -- No policy applies to TRUNCATE, or to the check of a foreign key.
            WHEN relation IN (TABLE protected) THEN '{SELECT,INSERT,UPDATE,DELETE}'
            ELSE writes END) p
        WHERE list IS NULL OR p <> ALL(list)) AS wanted
    FROM privileges JOIN rights USING (kind) LEFT JOIN withheld USING (relation)
),
changes AS (
    SELECT prefix, target, is_own,
        (SELECT string_agg(p, ', ') FROM unnest(wanted) p WHERE p <> ALL(given) AND held @> given) AS missing,
        (SELECT string_agg(DISTINCT p, ', ') FROM unnest(CASE WHEN is_own THEN given ELSE held END) p
            WHERE p <> ALL(wanted) AND (p = ANY(given) OR ($2 AND p <> ALL(reads) AND NOT is_extensions))) AS excess
    FROM compared WHERE NOT (held @> wanted AND held <@ wanted AND given @> wanted AND given <@ wanted)
)
SELECT concat(
    prefix || 'REVOKE ' || excess || format(' ON %s FROM %I%s CASCADE; ', target, $4::text,
        CASE WHEN NOT is_own THEN format(', %I', $1::text) END),
    prefix || 'GRANT ' || missing || format(' ON %s TO %I, %I', target, $4::text, $1::text))
FROM changes WHERE missing IS NOT NULL OR excess IS NOT NULL
