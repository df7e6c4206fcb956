-- The transactions whose id begins with $1 and that have been prepared for $2 seconds, as `recovery::Prepared`.
SELECT coalesce(json_agg(p), '[]') FROM pg_prepared_xacts p WHERE starts_with(gid, $1) AND prepared <= now() - $2::interval
