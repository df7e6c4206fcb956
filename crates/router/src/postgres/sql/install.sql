-- The table in which commits across shards are decided. A role can decide only for what it has prepared itself.
SELECT pg_advisory_xact_lock(1398231636, 2);
DO $$ BEGIN
    IF EXISTS (SELECT FROM pg_namespace JOIN pg_roles r ON r.oid = nspowner WHERE nspname = 'shardwright_router' AND NOT rolsuper) THEN
        RAISE 'the schema shardwright_router is the router''s; rename the one that this database has';
    END IF;
END $$;
CREATE SCHEMA IF NOT EXISTS shardwright_router;
CREATE TABLE IF NOT EXISTS shardwright_router.decisions (
    gid text COLLATE "C",
    prepared_by name DEFAULT current_user,
    is_committed boolean NOT NULL DEFAULT true,
    decided_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    PRIMARY KEY (gid, prepared_by));
-- It reads a cursor of its caller's. One statement may call it several times.
CREATE OR REPLACE FUNCTION shardwright_router.fetch_all(cursor_name text) RETURNS SETOF text STABLE ROWS 1 LANGUAGE plpgsql AS $$
    DECLARE found_rows refcursor := cursor_name; next_row text;
    BEGIN MOVE ABSOLUTE 0 IN found_rows; LOOP FETCH found_rows INTO next_row; EXIT WHEN NOT FOUND; RETURN NEXT next_row; END LOOP; END $$;
GRANT EXECUTE ON FUNCTION shardwright_router.fetch_all TO PUBLIC;
GRANT USAGE ON SCHEMA shardwright_router TO PUBLIC;
-- Without SELECT, pg_dump would fail for all but superusers.
GRANT SELECT, INSERT (gid) ON shardwright_router.decisions TO PUBLIC
