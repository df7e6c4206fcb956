-- Role $1 as `login::Role`, if it may log in. A database $2 that does not exist is left for the server to refuse.
SELECT coalesce((
    SELECT json_build_object(
        'password', CASE WHEN coalesce(rolvaliduntil > now(), true) THEN rolpassword END,
        'may_connect', NOT EXISTS (
            SELECT FROM pg_database d WHERE datname = $2::name AND NOT has_database_privilege(r.oid, d.oid, 'CONNECT')))
    FROM pg_authid r WHERE rolname = $1::name AND rolcanlogin), 'null')
