-- What in this database keeps it from being upgraded to version :new unchanged, as [kind, name] pairs.
WITH RECURSIVE versions AS (SELECT current_setting('server_version_num')::int / 10000 AS old, :new AS new),
-- Types whose stored values mean something else in the new version, and all that contain one.
unstable (oid) AS (
    SELECT oid FROM pg_type, versions WHERE oid < 16384 AND (
        typtype = 'c'
        OR typname IN ('regcollation', 'regconfig', 'regdictionary', 'regnamespace', 'regoper', 'regoperator', 'regproc', 'regprocedure')
        OR (typname = 'aclitem' AND old < 16 AND new >= 16))
    UNION
    SELECT containers.oid FROM unstable JOIN (
        SELECT oid, typbasetype FROM pg_type WHERE typtype = 'd'
        UNION ALL SELECT oid, typelem FROM pg_type WHERE typtype = 'b' AND typelem <> 0
        UNION ALL SELECT rngtypid, rngsubtype FROM pg_range
        UNION ALL SELECT reltype, atttypid FROM pg_class JOIN pg_attribute ON attrelid = oid WHERE reltype <> 0 AND NOT attisdropped
    ) containers (oid, element) ON element = unstable.oid),
relations AS (SELECT * FROM pg_class WHERE oid >= 16384 AND relpersistence <> 't'),
subscriptions AS (
    SELECT s.oid, subname, subenabled FROM pg_subscription s JOIN pg_database d ON d.oid = subdbid WHERE datname = current_database()),
found (kind, name) AS (
    -- A sequence that a column owns follows its table, and an extension expects to lose its own unlogged rows.
    SELECT 'Unlogged', oid::regclass::text FROM relations WHERE relpersistence = 'u' AND relkind IN ('r', 'S')
        AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = oid AND (deptype = 'e'
            OR (relkind = 'S' AND refclassid = classid AND refobjid IN (SELECT oid FROM relations WHERE relpersistence = 'u'))))
    UNION ALL SELECT 'Column', format('%s.%I', attrelid::regclass, attname) FROM relations JOIN pg_attribute ON attrelid = oid
        WHERE relkind IN ('r', 'm', 'i') AND NOT attisdropped AND atttypid IN (TABLE unstable)
    UNION ALL SELECT 'Subscription', quote_ident(subname) FROM subscriptions, versions WHERE old < 17
    UNION ALL SELECT 'SubscriptionCopying', quote_ident(subname) FROM subscriptions, versions WHERE old >= 17
        AND EXISTS (SELECT FROM pg_subscription_rel WHERE srsubid = oid AND srsubstate NOT IN ('i', 'r'))
    UNION ALL SELECT 'PreparedTransaction', quote_literal(gid) FROM pg_prepared_xacts WHERE database = current_database())
SELECT coalesce(json_agg(json_build_array(kind, format('%s in %I', name, current_database())) ORDER BY name), '[]') FROM found
