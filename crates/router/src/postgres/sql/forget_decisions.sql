-- Deletes the decisions that are older than $1 seconds, but for those in the JSON array $2. Says whether there were any at all.
WITH forgotten AS (
    DELETE FROM shardwright_router.decisions
    WHERE decided_at < now() - $1::interval AND gid NOT IN (SELECT json_array_elements_text($2::json))
)
SELECT EXISTS (SELECT FROM shardwright_router.decisions)
