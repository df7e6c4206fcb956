-- Resets the settings in $1. Also lets the account $2 write to database $3 again, and whoever it may succeed.
-- Any other role that is read-only stays so.
WITH writers AS (
    SELECT 0::oid UNION SELECT oid FROM pg_roles WHERE rolname IN ($2, current_user) UNION SELECT datdba FROM pg_database WHERE datname = $3
)
SELECT format('ALTER ROLE %s %s RESET %I', coalesce(quote_ident(rolname), 'ALL'), 'IN DATABASE ' || quote_ident(datname), name)
FROM pg_db_role_setting LEFT JOIN pg_roles r ON r.oid = setrole LEFT JOIN pg_database d ON d.oid = setdatabase,
    unnest(setconfig) item, split_part(item, '=', 1) name
WHERE name = ANY ($1::text[])
    OR name = 'default_transaction_read_only' AND coalesce(datname, $3) = $3 AND setrole IN (TABLE writers)
UNION ALL
SELECT format('ALTER DATABASE %I CONNECTION LIMIT -1', datname) FROM pg_database WHERE datname = $3 AND datconnlimit = 0
UNION ALL
SELECT format('ALTER ROLE %I CONNECTION LIMIT -1', rolname) FROM pg_roles WHERE rolname = $2 AND rolconnlimit = 0
