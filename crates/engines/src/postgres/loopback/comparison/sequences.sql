-- Each sequence's next value and increment, and its limits.
SELECT seqrelid::regclass::text, json_build_object(
    'increment', seqincrement,
    'limits', format('from %s to %s, cache %s, cycle %s', seqmin, seqmax, seqcache, seqcycle),
    'next', (xpath('//next/text()', query_to_xml(format(
        'SELECT last_value::numeric + is_called::int * %s AS next FROM %s', seqincrement, seqrelid::regclass), false, true, '')))[1]::text::numeric
)::text
FROM pg_sequence
