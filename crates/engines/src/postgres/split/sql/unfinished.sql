-- What only one server can go on with, as `Blocker`s.
SELECT coalesce(json_agg(json_build_object('database', database, 'message', message, 'statements', statements)), '[]') FROM (
    SELECT database, format('transaction %L is prepared; commit it or roll it back', gid), '{}'::text[] FROM pg_prepared_xacts
    -- The routers finish their own, on each child.
    WHERE NOT starts_with(gid, 'shardwright:')
    UNION ALL
    SELECT datname, format('every new shard would take all rows of subscription %I; disable it', subname),
        ARRAY[format('ALTER SUBSCRIPTION %I DISABLE;', subname)]
    FROM pg_subscription JOIN pg_database d ON d.oid = subdbid WHERE subenabled
) AS found (database, message, statements)
