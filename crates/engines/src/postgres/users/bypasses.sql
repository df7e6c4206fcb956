-- Common table expressions, after `roles (me, ledger)` and `candidates (oid)`. `bypasses` has the privileges on each
-- candidate that would get a user around a policy or a revocation on another relation. Null stands for all of them.

-- A partition shows rows of its table, and a view those of whatever it reads.
sources (relation, source) AS (
    SELECT oid, oid FROM candidates
    UNION SELECT relation, next FROM sources, LATERAL (
        SELECT inhparent FROM pg_inherits WHERE inhrelid = source
        UNION ALL SELECT refobjid FROM pg_rewrite rule JOIN pg_depend ON (classid, objid) = ('pg_rewrite'::regclass, rule.oid)
            WHERE ev_class = source AND ev_type = '1' AND refclassid = 'pg_class'::regclass) read (next)
),
protected AS (SELECT oid FROM pg_class WHERE relrowsecurity),
-- A query on a parent returns its children's rows, under the parent's policies alone.
parents_of_protected (oid) AS (
    SELECT inhparent FROM pg_inherits WHERE inhrelid IN (TABLE protected)
    UNION SELECT inhparent FROM pg_inherits JOIN parents_of_protected ON inhrelid = oid
),
bypasses (me, relation, privilege) AS (
    SELECT me, relation, privilege
    FROM sources JOIN pg_class shown ON shown.oid = relation JOIN pg_class origin ON origin.oid = source, roles, LATERAL (
        SELECT NULL WHERE CASE WHEN origin.relrowsecurity THEN source <> relation
            ELSE source IN (TABLE parents_of_protected) AND (source = relation OR shown.relkind IN ('v', 'm')) END
        UNION ALL SELECT nullif(privilege_type, 'SELECT') FROM aclexplode(origin.relacl)
            WHERE source <> relation AND grantee = ledger
                AND NOT origin.relacl @> makeaclitem(me, grantor, privilege_type, false)) found (privilege)
    WHERE NOT EXISTS (
        SELECT FROM pg_options_to_table(shown.reloptions)
        WHERE CASE option_name WHEN 'security_invoker' THEN option_value::boolean END)
)
