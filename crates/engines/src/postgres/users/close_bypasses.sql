-- The body of an event trigger. Default privileges cannot tell a new partition or view from a table, so this takes
-- them back in the transaction that makes it. It runs with the creator's own rights.
DECLARE
    created oid[] := ARRAY(
        SELECT objid FROM pg_event_trigger_ddl_commands() WHERE classid = 'pg_class'::regclass
            AND (object_type IN ('view', 'materialized view') OR objid IN (SELECT inhrelid FROM pg_inherits)));
    revocation text;
BEGIN
    IF created = '{}' THEN
        RETURN;
    END IF;
    FOR revocation IN
        WITH RECURSIVE
        {roles},
        candidates (oid) AS (SELECT unnest(created)),
        {bypasses}
        SELECT format('REVOKE %s ON %s FROM %s, %s', string_agg(DISTINCT privilege_type, ', '), oid::regclass,
            ledger::regrole, me::regrole)
        FROM bypasses JOIN roles USING (me) JOIN pg_class ON oid = relation, aclexplode(relacl)
        WHERE grantee = ledger AND privilege_type = coalesce(privilege, privilege_type)
            AND me <> relowner AND pg_has_role(relowner, 'USAGE')
        GROUP BY oid, ledger, me
    LOOP
        EXECUTE revocation;
    END LOOP;
END
