-- As `sequences::Sequence`. One that cycles repeats its values anyway, and an extension's are its own business.
WITH formatters AS MATERIALIZED (
    SELECT p.oid::regprocedure AS name, body FROM pg_proc p, concat(prosrc, pg_get_function_sqlbody(p.oid)) AS body
    WHERE p.oid >= 16384 AND body ~* 'nextval' AND body ~* '\m(lpad|rpad|to_char|substr|substring|left|right)\s*\(|<<'
)
SELECT coalesce(json_agg(json_build_object(
    'oid', seqrelid::int8,
    'name', seqrelid::regclass,
    'formatted_by', (SELECT name FROM formatters WHERE strpos(lower(body), lower(relname)) > 0 LIMIT 1),
    'increment', seqincrement,
    'start', seqstart,
    'bound', CASE WHEN seqincrement > 0 THEN seqmax ELSE seqmin END) ORDER BY seqrelid), '[]')
FROM pg_sequence JOIN pg_class c ON c.oid = seqrelid
WHERE NOT seqcycle AND relpersistence <> 't'
    AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = seqrelid AND deptype = 'e')
