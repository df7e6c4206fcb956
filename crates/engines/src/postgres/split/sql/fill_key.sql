DECLARE query text; key record; BEGIN
FOR query IN SELECT format('SELECT t.%I AS value FROM %s t WHERE %s', k.attname, confrelid::regclass,
    (SELECT string_agg(format('t.%I = ($1).%I', t.attname, f.attname), ' AND ') FROM unnest(conkey, confkey) pair (own, other)
    JOIN pg_attribute f ON (f.attrelid, f.attnum) = (conrelid, own) JOIN pg_attribute t ON (t.attrelid, t.attnum) = (confrelid, other)))
    FROM pg_constraint JOIN pg_attribute k ON k.attrelid = confrelid
    AND k.attname = CASE WHEN confrelid = to_regclass(TG_ARGV[1]) THEN TG_ARGV[2] ELSE TG_ARGV[0] END
    WHERE conrelid = TG_RELID AND contype = 'f' ORDER BY confrelid = to_regclass(TG_ARGV[1]) DESC, confrelid = conrelid, conname
LOOP EXECUTE query INTO key USING NEW;
    IF key.value IS NOT NULL THEN RETURN jsonb_populate_record(NEW, jsonb_build_object(TG_ARGV[0], key.value)); END IF;
END LOOP; RETURN NEW; END
