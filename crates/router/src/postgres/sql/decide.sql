-- Decides against transaction $1 of role $2, unless it has been decided. It writes either way, so that a leader who has
-- been replaced cannot answer, and no answer is lost in a failover. It returns the decision, and the clock.
INSERT INTO shardwright_router.decisions AS d (gid, prepared_by, is_committed) VALUES ($1, $2, false)
ON CONFLICT (gid, prepared_by) DO UPDATE SET decided_at = clock_timestamp()
RETURNING json_build_array(is_committed, (extract(epoch FROM decided_at) * 1000000)::bigint)
