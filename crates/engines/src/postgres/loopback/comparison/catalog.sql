-- Every object that users made, with its definition, owner, grants and comment. The text is the same in every
-- major version, and has neither OIDs nor the database's name.
WITH objects (class, id, owner, acl, definition) AS (
    SELECT tableoid, oid, nspowner, coalesce(nspacl, acldefault('n', nspowner)), ''
    FROM pg_namespace WHERE nspname !~ '^pg_' AND nspname <> 'information_schema'
    UNION ALL
    SELECT tableoid, oid, relowner, coalesce(relacl, acldefault(CASE relkind WHEN 'S' THEN 's' ELSE 'r' END::"char", relowner)),
        concat_ws(' ', relkind, relpersistence, 'identity', relreplident, reloptions, nullif(reloftype, 0)::regtype,
            CASE WHEN relrowsecurity THEN 'row security' END, CASE WHEN relforcerowsecurity THEN 'forced' END,
            CASE WHEN NOT relispopulated THEN 'unfilled' END, pg_get_partkeydef(oid), pg_get_expr(relpartbound, oid),
            (SELECT 'inherits ' || string_agg(inhparent::regclass::text, ', ' ORDER BY inhseqno) FROM pg_inherits WHERE inhrelid = c.oid),
            (SELECT ftoptions FROM pg_foreign_table WHERE ftrelid = c.oid),
            (SELECT format('%s by %s', seqtypid::regtype, seqincrement) FROM pg_sequence WHERE seqrelid = c.oid),
            -- Versions differ in which columns they qualify.
            regexp_replace(pg_get_viewdef(oid), '\w+\.', '', 'g'),
            (SELECT string_agg(quote_ident(attname), ', ' ORDER BY attnum) FROM pg_attribute
                WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped))
    FROM pg_class c WHERE oid >= 16384 AND relkind IN ('r', 'p', 'v', 'm', 'f', 'S') AND relpersistence <> 't'
    UNION ALL
    SELECT 'pg_class'::regclass, indexrelid, NULL, NULL,
        concat_ws(' ', pg_get_indexdef(indexrelid), 'valid', indisvalid, 'clustered', indisclustered, 'identity', indisreplident)
    FROM pg_index JOIN pg_class c ON c.oid = indrelid WHERE indexrelid >= 16384 AND relkind <> 't'
    UNION ALL
    -- Only version 18 lists NOT NULL here.
    SELECT tableoid, oid, NULL, NULL, pg_get_constraintdef(oid) FROM pg_constraint
    WHERE oid >= 16384 AND contype <> 'n' AND conparentid = 0
    UNION ALL
    SELECT tableoid, oid, typowner, coalesce(typacl, acldefault('T', typowner)),
        concat_ws(' ', typtype, format_type(nullif(typbasetype, 0), typtypmod), typnotnull, typdefault,
            (SELECT array_agg(enumlabel ORDER BY enumsortorder) FROM pg_enum WHERE enumtypid = t.oid),
            (SELECT format('%s %s', rngsubtype::regtype, rngsubdiff) FROM pg_range WHERE rngtypid = t.oid))
    FROM pg_type t WHERE oid >= 16384
    UNION ALL
    SELECT tableoid, oid, proowner, coalesce(proacl, acldefault('f', proowner)), CASE prokind
        WHEN 'a' THEN (SELECT concat_ws(' ', aggtransfn, aggfinalfn, agginitval) FROM pg_aggregate WHERE aggfnoid = p.oid)
        ELSE pg_get_functiondef(oid) END
    FROM pg_proc p WHERE oid >= 16384
    UNION ALL
    SELECT tableoid, oid, NULL, NULL, concat_ws(' ', pg_get_triggerdef(oid), tgenabled) FROM pg_trigger WHERE NOT tgisinternal AND tgparentid = 0
    UNION ALL
    SELECT tableoid, oid, NULL, NULL, concat_ws(' ', pg_get_ruledef(oid), ev_enabled) FROM pg_rewrite WHERE oid >= 16384 AND rulename <> '_RETURN'
    UNION ALL
    SELECT tableoid, oid, NULL, NULL, concat_ws(' ', polcmd, polpermissive, ARRAY(SELECT unnest(polroles)::regrole::text ORDER BY 1),
        pg_get_expr(polqual, polrelid), 'check', pg_get_expr(polwithcheck, polrelid)) FROM pg_policy
    UNION ALL
    SELECT tableoid, oid, evtowner, NULL, concat_ws(' ', evtevent, evtfoid::regproc, evtenabled, evttags) FROM pg_event_trigger
    UNION ALL
    SELECT tableoid, oid, NULL, NULL, extnamespace::regnamespace::text FROM pg_extension
    UNION ALL
    SELECT tableoid, oid, collowner, NULL, concat_ws(' ', collprovider, collisdeterministic,
        coalesce(to_jsonb(c) ->> 'colllocale', to_jsonb(c) ->> 'colliculocale', collcollate::text)) FROM pg_collation c WHERE oid >= 16384
    UNION ALL
    SELECT tableoid, oid, oprowner, NULL, oprcode::text FROM pg_operator WHERE oid >= 16384
    UNION ALL
    SELECT tableoid, oid, opcowner, NULL, opcintype::regtype::text FROM pg_opclass WHERE oid >= 16384
    UNION ALL
    SELECT tableoid, oid, NULL, NULL, concat_ws(' ', castfunc::regprocedure, castcontext) FROM pg_cast WHERE oid >= 16384
    UNION ALL
    SELECT tableoid, oid, stxowner, NULL, pg_get_statisticsobjdef(oid) FROM pg_statistic_ext
    UNION ALL
    SELECT tableoid, oid, dictowner, NULL, dictinitoption FROM pg_ts_dict WHERE oid >= 16384
    UNION ALL
    SELECT tableoid, oid, cfgowner, NULL, (SELECT string_agg(maptokentype || ' ' || mapdict::regdictionary, ', ' ORDER BY maptokentype, mapseqno)
        FROM pg_ts_config_map WHERE mapcfg = c.oid) FROM pg_ts_config c WHERE oid >= 16384
    UNION ALL
    SELECT tableoid, oid, fdwowner, fdwacl, concat_ws(' ', fdwhandler::regproc, fdwoptions) FROM pg_foreign_data_wrapper
    UNION ALL
    SELECT tableoid, oid, srvowner, srvacl, srvoptions::text FROM pg_foreign_server
    UNION ALL
    SELECT tableoid, oid, NULL, NULL, umoptions::text FROM pg_user_mapping
    UNION ALL
    SELECT 'pg_largeobject'::regclass, oid, lomowner, lomacl, '' FROM pg_largeobject_metadata
    UNION ALL
    SELECT tableoid, oid, NULL, defaclacl, '' FROM pg_default_acl
    UNION ALL
    SELECT tableoid, oid, pubowner, NULL, concat_ws(' ', puballtables, pubinsert, pubupdate, pubdelete, pubtruncate, pubviaroot,
        ARRAY(SELECT concat_ws(' ', schemaname, tablename, to_jsonb(t) ->> 'rowfilter') FROM pg_publication_tables t
            WHERE t.pubname = p.pubname ORDER BY 1)) FROM pg_publication p
    UNION ALL
    SELECT tableoid, oid, subowner, NULL, concat_ws(' ', subconninfo, subpublications, subslotname, subenabled) FROM pg_subscription
    WHERE subdbid = (SELECT oid FROM pg_database WHERE datname = current_database())
),
-- Without the parts of an extension, and those that a type or a table brings along.
made AS (
    SELECT * FROM objects, pg_identify_object(class, id, 0) WHERE NOT EXISTS (
        SELECT FROM pg_depend WHERE classid = class AND objid IN (id, (SELECT typelem FROM pg_type WHERE oid = id)) AND objsubid = 0
            AND (deptype = 'e' OR deptype = 'i' AND class IN ('pg_type'::regclass, 'pg_proc'::regclass, 'pg_cast'::regclass)))
        AND NOT EXISTS (SELECT FROM pg_constraint JOIN pg_depend ON (classid, objid, deptype) = ('pg_type'::regclass, contypid, 'e')
            WHERE (pg_constraint.tableoid, oid) = (class, id))
),
described (subject, owner, acl, definition, comment) AS (
    SELECT type || ' ' || identity, owner, acl, definition,
        (SELECT description FROM pg_description WHERE classoid = class AND objoid = id AND objsubid = 0 AND type <> 'extension')
    FROM made
    UNION ALL
    SELECT format('column %s.%I', attrelid::regclass, attname), NULL, attacl,
        concat_ws(' ', format_type(atttypid, atttypmod), nullif(attcollation, 0)::regcollation, 'not null', attnotnull, attidentity,
            attgenerated, pg_get_expr(adbin, adrelid), attstorage, nullif(attstattarget, -1), attoptions, attfdwoptions),
        col_description(attrelid, attnum)
    FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    WHERE attnum > 0 AND NOT attisdropped AND attrelid IN (
        SELECT id FROM made WHERE class = 'pg_class'::regclass AND owner IS NOT NULL AND type <> 'sequence'
        UNION SELECT typrelid FROM made JOIN pg_type ON oid = id AND class = tableoid)
    UNION ALL
    SELECT 'database', datdba, coalesce(datacl, acldefault('d', datdba)), 'connections ' || datconnlimit, shobj_description(oid, 'pg_database')
    FROM pg_database WHERE datname = current_database()
    UNION ALL
    SELECT 'role ' || quote_ident(rolname), NULL, NULL,
        concat_ws(' ', 'super', rolsuper, 'inherit', rolinherit, 'createrole', rolcreaterole, 'createdb', rolcreatedb, 'login', rolcanlogin,
            'replication', rolreplication, 'bypassrls', rolbypassrls, 'connections', rolconnlimit, 'until', coalesce(rolvaliduntil, 'infinity'),
            'in', ARRAY(SELECT DISTINCT concat_ws(' ', roleid::regrole, 'admin', admin_option, 'set', coalesce(to_jsonb(m) ->> 'set_option', 'true'),
                'inherit', coalesce(to_jsonb(m) ->> 'inherit_option', rolinherit::text)) FROM pg_auth_members m WHERE member = r.oid ORDER BY 1)),
        -- A shard marks its application's account with a comment.
        CASE WHEN rolname <> 'app' THEN shobj_description(oid, 'pg_authid') END
    FROM pg_roles r WHERE rolname !~ '^(pg_|shardwright_|postgres$)'
)
SELECT subject, concat_ws('; ', definition, 'owner ' || owner::regrole, 'comment ' || comment, (
    SELECT 'grants ' || string_agg(item, ', ' ORDER BY item COLLATE "C") FROM aclexplode(nullif(acl, '{}')),
        format('%s to %s by %s%s', privilege_type, grantee::regrole, grantor::regrole, CASE WHEN is_grantable THEN ' onwards' END) item
    -- From version 17, ALL includes it.
    WHERE privilege_type <> 'MAINTAIN'))
FROM described
