-- What is lost with the objects in `start`, other than the replica's own, each with the SQL that makes it again.
-- `reached` follows pg_depend as DROP … CASCADE does: to what depends on an object, and from a part to its whole.
reached(classid, objid, objsubid) AS (
    SELECT classid::oid, objid::oid, objsubid::int FROM start
    UNION
    SELECT further.* FROM reached r, LATERAL (
        SELECT classid, objid, objsubid FROM pg_depend
        WHERE refclassid = r.classid AND refobjid = r.objid AND r.objsubid IN (0, refobjsubid)
        UNION ALL
        SELECT refclassid, refobjid, refobjsubid FROM pg_depend
        WHERE classid = r.classid AND objid = r.objid AND objsubid = r.objsubid AND deptype = 'i'
    ) further
),
me AS (SELECT oid FROM pg_roles WHERE rolname = current_user),
described AS (
    SELECT pg_describe_object(r.classid, r.objid, r.objsubid) what, r.objid, con.contype,
        (r.classid, r.objid, r.objsubid) IN (SELECT * FROM start) AND r.classid = 'pg_class'::regclass
            AND c.relkind = 'r' is_properties,
        CASE
            WHEN con.oid IS NOT NULL THEN
                format('ALTER TABLE %s ADD CONSTRAINT %I %s', con.conrelid::regclass, con.conname, pg_get_constraintdef(con.oid))
            WHEN c.relkind = 'i' THEN pg_get_indexdef(c.oid)
            WHEN c.relkind = 'v' THEN format('CREATE VIEW %s AS %s', c.oid::regclass, rtrim(ltrim(pg_get_viewdef(c.oid)), ';'))
            WHEN c.relkind = 'm' THEN
                format('CREATE MATERIALIZED VIEW %s AS %s WITH NO DATA', c.oid::regclass, rtrim(ltrim(pg_get_viewdef(c.oid)), ';'))
            WHEN r.classid = 'pg_trigger'::regclass THEN pg_get_triggerdef(r.objid)
            WHEN r.classid = 'pg_rewrite'::regclass THEN pg_get_ruledef(r.objid)
            WHEN r.classid = 'pg_statistic_ext'::regclass THEN pg_get_statisticsobjdef(r.objid)
            WHEN r.classid = 'pg_attrdef'::regclass THEN (
                SELECT format('ALTER TABLE %s ALTER %I SET DEFAULT %s', adrelid::regclass, attname, pg_get_expr(adbin, adrelid))
                FROM pg_attrdef d JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum) WHERE d.oid = r.objid)
            WHEN r.classid = 'pg_class'::regclass THEN (
                SELECT format('ALTER TABLE %s ADD %I %s GENERATED ALWAYS AS (%s) %s', attrelid::regclass, attname,
                              format_type(atttypid, atttypmod), pg_get_expr(adbin, adrelid),
                              CASE attgenerated WHEN 's' THEN 'STORED' ELSE 'VIRTUAL' END)
                FROM pg_attribute JOIN pg_attrdef ON (attrelid, attnum) = (adrelid, adnum)
                WHERE (attrelid, attnum) = (r.objid, r.objsubid) AND attgenerated <> '')
        END definition,
        CASE
            WHEN con.oid IS NOT NULL THEN format('ALTER TABLE %s DROP CONSTRAINT IF EXISTS %I CASCADE', con.conrelid::regclass, con.conname)
            WHEN c.relkind = 'i' THEN format('DROP INDEX IF EXISTS %s CASCADE', c.oid::regclass)
        END removal,
        CASE WHEN c.relkind IN ('r', 'v', 'm') AND r.objsubid = 0 THEN concat_ws('; ',
            (SELECT format('ALTER TABLE %s SET (%s)', c.oid::regclass, array_to_string(c.reloptions, ', ')) WHERE c.reloptions IS NOT NULL),
            (SELECT format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY', c.oid::regclass) WHERE c.relrowsecurity),
            (SELECT format('COMMENT ON %s %s IS %L', (pg_identify_object(r.classid, r.objid, 0)).type, c.oid::regclass, remark)
             FROM obj_description(c.oid, 'pg_class') remark WHERE remark IS NOT NULL),
            -- The grants that differ from those that a new relation gets.
            (SELECT string_agg(format(CASE WHEN NOT is_held THEN 'REVOKE %s ON %s FROM %s'
                                           WHEN is_grantable THEN 'GRANT %s ON %s TO %s WITH GRANT OPTION'
                                           ELSE 'GRANT %s ON %s TO %s' END,
                                      privilege_type, c.oid::regclass, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC')), '; ')
             FROM (SELECT grantee, privilege_type, bool_or(is_held) is_held, bool_or(is_grantable) is_grantable
                   FROM (SELECT *, true is_held FROM aclexplode(c.relacl)
                         UNION ALL
                         SELECT usual.*, false FROM pg_default_acl, aclexplode(defaclacl) usual
                         WHERE defaclobjtype = 'r' AND defaclrole = (TABLE me) AND defaclnamespace IN (0, c.relnamespace)) rights
                   WHERE grantee NOT IN (c.relowner, (TABLE me))
                   GROUP BY 1, 2 HAVING bool_and(is_held) OR NOT bool_or(is_held)) differing),
            (SELECT format('ALTER TABLE %s OWNER TO %s', c.oid::regclass, c.relowner::regrole) WHERE c.relowner <> (TABLE me)),
            (SELECT format('REFRESH MATERIALIZED VIEW %s', c.oid::regclass) WHERE c.relkind = 'm' AND c.relispopulated))
        END of_relation,
        (SELECT string_agg(statement, '; ') FROM pg_attribute a, LATERAL (
            SELECT format('ALTER TABLE %s ALTER %I SET NOT NULL', c.oid::regclass, attname)
            WHERE attnotnull AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary AND indkey[0] = attnum)
            UNION ALL
            SELECT format('COMMENT ON COLUMN %s.%I IS %L', c.oid::regclass, attname, remark)
            FROM col_description(c.oid, attnum) remark WHERE remark IS NOT NULL
            UNION ALL
            SELECT format('GRANT %s (%I) ON %s TO %s', privilege_type, attname, c.oid::regclass,
                          coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'))
            FROM aclexplode(attacl)
         ) one(statement) WHERE attrelid = c.oid AND attnum > 0 AND r.objsubid IN (0, attnum) AND NOT attisdropped) of_columns
    FROM reached r
    LEFT JOIN pg_class c ON r.classid = 'pg_class'::regclass AND c.oid = r.objid
    LEFT JOIN pg_constraint con ON r.classid = 'pg_constraint'::regclass AND con.oid = r.objid
    WHERE NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, objsubid) = (r.classid, r.objid, r.objsubid) AND deptype = 'i')
        AND con.contype IS DISTINCT FROM 'n' AND c.relnamespace IS DISTINCT FROM 'pg_toast'::regnamespace
        AND NOT starts_with(coalesce(con.conname, CASE WHEN c.relkind = 'i' THEN c.relname END, ''), '_mvcc_log_')
)
SELECT CASE WHEN is_properties THEN 'settings of ' || what ELSE what END,
    CASE WHEN definition IS NOT NULL OR is_properties THEN concat_ws('; ', definition, nullif(of_relation, ''), of_columns) END,
    removal, coalesce(is_properties, false)
FROM described
WHERE is_properties IS NOT TRUE OR of_relation <> '' OR of_columns IS NOT NULL
ORDER BY contype IS NOT DISTINCT FROM 'f', objid
