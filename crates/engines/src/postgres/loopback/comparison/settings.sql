-- The settings in force that an application can notice, where they are not PostgreSQL's built-in defaults. Those
-- defaults, and which settings exist, vary with the version.
SELECT name, setting FROM pg_catalog.pg_settings
WHERE source IN ('global', 'database', 'user', 'database user')
    OR category ~ '^(Client Connection Defaults / (Statement|Locale)|Version and Platform)'
        AND setting IS DISTINCT FROM boot_val AND name !~ '^(transaction_(isolation|read_only|deferrable)|client_encoding)$'
UNION ALL
SELECT name, current_setting(name, true) FROM unnest($1::text[]) name WHERE current_setting(name, true) <> ''
UNION ALL
VALUES ('current_user', current_user::text), ('synchronous_commit in force', current_setting('synchronous_commit')),
    ('printing', concat_ws(' ', timestamptz '2024-07-01 12:00+00', interval '1 day 2 hours', 1234.5::money, 0.1::float8 / 3, bytea 'a'))
