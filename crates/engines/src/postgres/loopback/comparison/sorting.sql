-- How the database's collation, and each that users made, sorts and folds some telling words.
SELECT name, query_to_xml(format($$
    SELECT string_agg(word || '/' || upper(word COLLATE %1$s), ' ' ORDER BY word COLLATE %1$s, word COLLATE "C") AS words
    FROM unnest('{a,B,b,Z,ä,é,_c,a b,ab,a10,a9,ß,ch,i}'::text[]) word $$, name), false, true, '')::text
FROM (SELECT oid::regcollation::text FROM pg_collation WHERE oid >= 16384 OR collname = 'default') collations (name)
