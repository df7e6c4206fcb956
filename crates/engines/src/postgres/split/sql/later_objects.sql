-- The body of an event trigger, which does for a new table or sequence what the split did for the earlier ones. It runs
-- with the creator's own rights, in the creator's transaction.
DECLARE
    -- The shard's part of the key space, as fractions.
    low numeric := {low} / 2::numeric ^ 64;
    high numeric := {high} / 2::numeric ^ 64;
    condition text := {condition};
    sharding jsonb := {sharding};
    created oid[] := ARRAY(
        SELECT DISTINCT objid FROM pg_event_trigger_ddl_commands() JOIN pg_class c ON (c.tableoid, c.oid) = (classid, objid)
        WHERE command_tag ~ '^(CREATE|SELECT) ' AND NOT in_extension AND relpersistence <> 't');
    numbered regclass;
    statement text;
BEGIN
    -- ADD COLUMN fills the rows before this trigger can move the sequence.
    SELECT conrelid INTO numbered FROM pg_sequence
        JOIN pg_depend ON (classid, objid, refclassid) = ('pg_class'::regclass, seqrelid, 'pg_class'::regclass)
        JOIN pg_constraint ON starts_with(conname, 'shardwright_range_')
            AND refobjid IN (SELECT conrelid UNION ALL SELECT pg_partition_ancestors(conrelid))
    WHERE TG_TAG = 'ALTER TABLE' AND CASE WHEN seqrelid = ANY (created) THEN pg_sequence_last_value(seqrelid) IS NOT NULL END;
    IF FOUND THEN
        RAISE feature_not_supported USING
            MESSAGE = format('every shard would give its rows of %s the same numbers', numbered),
            HINT = 'Run CREATE SEQUENCE first, and add the column with DEFAULT nextval(...).';
    END IF;

    FOR statement IN
        WITH RECURSIVE lineage (relation, ancestor, depth) AS (
            SELECT oid, oid, 0 FROM pg_class WHERE oid = ANY (created) AND relkind = 'r'
            UNION SELECT relation, inhparent, depth + 1 FROM lineage JOIN pg_inherits ON inhrelid = ancestor
        ), keys (relation, name) AS (
            SELECT DISTINCT ON (relation) relation, coalesce(named, sharding ->> 'column')
            FROM lineage JOIN pg_class c ON c.oid = ancestor JOIN pg_namespace n ON n.oid = relnamespace,
                coalesce(sharding -> 'tables' ->> (nspname || '.' || relname), sharding -> 'tables' ->> relname) AS named
            ORDER BY relation, named IS NULL, depth
        )
        SELECT format('ALTER TABLE ONLY %s ADD CONSTRAINT {constraint} CHECK (%s) NO INHERIT NOT VALID',
            relation::regclass, format(condition, name))
        FROM keys JOIN pg_attribute ON (attrelid, attname::text) = (relation, name)
            JOIN pg_type t ON t.oid = atttypid LEFT JOIN pg_collation l ON l.oid = attcollation
        WHERE (coalesce(nullif(typbasetype, 0), t.oid) = ANY ('{int2, int4, int8, text, varchar, bpchar, uuid, bool}'::regtype[])
                OR typtype = 'e' OR format_type(atttypid, atttypmod) LIKE 'numeric(%,0)')
            AND coalesce(collisdeterministic, true)
            AND NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = relation AND conname = '{constraint}')
        UNION ALL
        SELECT format('ALTER SEQUENCE %s MINVALUE %s MAXVALUE %s START %s RESTART %s', seqrelid::regclass,
            CASE WHEN low = 0 AND direction > 0 THEN seqmin ELSE least(first, last) END,
            CASE WHEN low = 0 AND direction < 0 THEN seqmax ELSE greatest(first, last) END, first,
            direction * greatest(direction * first, direction * (pg_sequence_last_value(seqrelid)::numeric + seqincrement)))
        FROM pg_sequence,
            LATERAL (SELECT sign(seqincrement::numeric), CASE WHEN seqincrement > 0 THEN seqmax ELSE seqmin END) AS a (direction, bound),
            -- JavaScript rounds whole numbers from 2^53.
            LATERAL (SELECT CASE WHEN direction * seqstart < 2 ^ 52 THEN 9007199254740991 END) AS b (largest_in_json),
            LATERAL (SELECT div(least(direction * bound, largest_in_json) - direction * seqstart, abs(seqincrement)) + 1) AS c (room),
            LATERAL (SELECT seqstart + floor(room * low) * seqincrement,
                CASE WHEN high = 1 THEN bound ELSE seqstart + (floor(room * high) - 1) * seqincrement END) AS d (first, last)
        WHERE seqrelid = ANY (created) AND NOT seqcycle
    LOOP
        EXECUTE statement;
    END LOOP;
END
