-- Whether `install.sql` has run, and the event trigger for new tables has the body $1.
SELECT to_regclass('shardwright_router.decisions') IS NOT NULL AND to_regproc('shardwright_router.fetch_all') IS NOT NULL
    AND EXISTS (SELECT FROM pg_event_trigger JOIN pg_proc p ON p.oid = evtfoid
        WHERE evtname = 'shardwright_range_trigger' AND prosrc = $1)
