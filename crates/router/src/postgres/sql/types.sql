-- The OID of each of the users' types, by name. Tables' row types are left out, since there may be very many.
SELECT coalesce(json_object_agg(format('%s.%I', t.typnamespace::regnamespace, t.typname), t.oid::int8), '{}')
FROM pg_type t
LEFT JOIN pg_type element ON element.oid = t.typelem
LEFT JOIN pg_class c ON c.oid = coalesce(element.typrelid, t.typrelid)
WHERE t.oid >= 16384 AND coalesce(relkind, 'c') = 'c'
