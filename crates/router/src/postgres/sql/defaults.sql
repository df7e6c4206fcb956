-- As `catalog::Defaults`.
SELECT json_build_object(
    'isolation', current_setting('default_transaction_isolation'),
    'rounds_floats', current_setting('extra_float_digits')::int < 1,
    'idle_timeout', (extract(epoch FROM current_setting('idle_in_transaction_session_timeout')::interval) * 1000)::bigint,
    'is_standard', current_setting('standard_conforming_strings')::bool
        AND current_setting('client_encoding') IN ('UTF8', 'UNICODE', 'SQL_ASCII'))
