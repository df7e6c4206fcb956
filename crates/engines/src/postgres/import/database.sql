SELECT row_to_json(found) FROM (
    SELECT *, pg_get_userbyid(datdba) AS owner, pg_encoding_to_char(encoding) AS encoding_name,
        shobj_description(oid, 'pg_database') AS comment, $sort_order AS sort_order,
        ARRAY(SELECT g FROM (SELECT pg_get_userbyid(nullif(grantee, 0)) AS grantee, privilege_type, is_grantable
            FROM aclexplode(coalesce(datacl, acldefault('d', datdba)))) g) AS grants,
        ARRAY(SELECT extname FROM pg_extension) AS extensions,
        ARRAY(SELECT collname FROM pg_collation c JOIN pg_namespace n ON n.oid = collnamespace WHERE nspname = 'pg_catalog'
            AND c.oid IN (SELECT refobjid FROM pg_depend WHERE refclassid = c.tableoid AND deptype = 'n')) AS collations
    FROM pg_database WHERE datname = current_database()
) found
