roles AS (
    SELECT me.oid AS me, ledger.oid AS ledger FROM (VALUES {users}) users (name, ledger_name)
        JOIN pg_roles me ON me.rolname = name JOIN pg_roles ledger ON ledger.rolname = ledger_name
)
