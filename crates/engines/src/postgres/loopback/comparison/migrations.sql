-- Each role that can log in makes one object of each kind wherever it may, as its next migration would.
DO $$
DECLARE
    maker record;
BEGIN
    FOR maker IN
        SELECT rolname, nspname, format('%I.%I', nspname, 'later by ' || rolname) AS name FROM pg_roles, pg_namespace n
        WHERE rolcanlogin AND rolname !~ '^shardwright_' AND nspname !~ '^pg_' AND nspname <> 'information_schema'
            AND has_schema_privilege(rolname, n.oid, 'CREATE')
    LOOP
        EXECUTE format('SET LOCAL ROLE %I', maker.rolname);
        EXECUTE format('CREATE TABLE %s (id serial)', maker.name);
        EXECUTE format('CREATE FUNCTION %s() RETURNS int LANGUAGE sql RETURN 1', maker.name);
        RESET ROLE;
    END LOOP;
END $$
