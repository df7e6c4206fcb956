-- The filled materialized views that read a table under its policies, directly or through views.
WITH RECURSIVE uses (name, reader, id) AS (
    SELECT oid::regclass, relowner, oid FROM pg_class WHERE relkind = 'm' AND relispopulated
    UNION
    SELECT name, c.relowner, refobjid FROM uses
    JOIN pg_class c ON c.oid = id AND (relkind = 'v' OR c.oid = name)
    JOIN pg_rewrite rule ON ev_class = id
    JOIN pg_depend ON classid = rule.tableoid AND objid = rule.oid AND refclassid = c.tableoid
)
SELECT DISTINCT name FROM uses JOIN pg_class used ON used.oid = id JOIN pg_roles r ON r.oid = reader
WHERE relrowsecurity AND NOT rolsuper AND NOT rolbypassrls AND (relforcerowsecurity OR NOT pg_has_role(reader, relowner, 'USAGE'))
