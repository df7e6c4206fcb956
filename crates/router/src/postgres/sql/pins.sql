-- Whether the session has temporary objects, and whether it has anything else that only its own connection has.
SELECT json_build_array(
    EXISTS (SELECT FROM pg_depend WHERE refclassid = 'pg_namespace'::regclass AND refobjid = pg_my_temp_schema()),
    EXISTS (SELECT FROM pg_listening_channels())
        OR EXISTS (SELECT FROM pg_cursors WHERE is_holdable)
        OR EXISTS (SELECT FROM pg_prepared_statements WHERE from_sql)
        OR EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()))
