-- The statements that make, renew or remove the event trigger whose body is $1. Only a database with row security or
-- a revocation has it.
--
-- Superusers' commands run the function, so one that anybody else could change is replaced.
WITH {roles},
state AS (
    SELECT EXISTS (
            SELECT FROM pg_class
            WHERE oid NOT IN (SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass AND deptype = 'e')
                AND (relrowsecurity OR EXISTS (
                    SELECT FROM aclexplode(relacl) JOIN roles ON grantee = ledger
                    WHERE NOT relacl @> makeaclitem(me, grantor, privilege_type, false)))) AS is_wanted,
        EXISTS (SELECT FROM pg_event_trigger WHERE evtname = 'shardwright_access') AS is_there,
        EXISTS (
            SELECT FROM pg_event_trigger
                JOIN pg_proc function ON function.oid = evtfoid JOIN pg_namespace schema ON schema.oid = pronamespace
            WHERE evtname = 'shardwright_access' AND evtenabled = 'O' AND prosrc = $1
                AND pg_get_userbyid(proowner) = current_user AND nspowner = proowner) AS is_current
)
SELECT 'DROP EVENT TRIGGER IF EXISTS shardwright_access; DROP SCHEMA IF EXISTS shardwright_access CASCADE;' || CASE
    WHEN is_wanted THEN format($$
        CREATE SCHEMA shardwright_access;
        CREATE FUNCTION shardwright_access.close_bypasses() RETURNS event_trigger LANGUAGE plpgsql
            SET search_path = pg_catalog, pg_temp SET jit = off AS %L;
        CREATE EVENT TRIGGER shardwright_access ON ddl_command_end
            WHEN TAG IN ('CREATE TABLE', 'CREATE FOREIGN TABLE', 'CREATE VIEW', 'CREATE MATERIALIZED VIEW', 'CREATE SCHEMA')
            EXECUTE FUNCTION shardwright_access.close_bypasses()$$, $1::text)
    ELSE '' END
FROM state WHERE CASE WHEN is_wanted THEN NOT is_current ELSE is_there END
