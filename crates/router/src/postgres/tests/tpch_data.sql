-- A number below `count`, which depends on nothing but the row and the column.
CREATE FUNCTION draw(n bigint, salt int, count int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT abs(hashint8(n * 101 + salt) % count)';
CREATE FUNCTION pick(n bigint, salt int, items text[]) RETURNS text IMMUTABLE LANGUAGE sql AS 'SELECT items[1 + draw(n, salt, cardinality(items))]';

CREATE TABLE region (r_regionkey int PRIMARY KEY, r_name char(25));
INSERT INTO region VALUES (0, 'AMERICA'), (1, 'ASIA'), (2, 'EUROPE'), (3, 'MIDDLE EAST');
CREATE TABLE nation (n_nationkey int PRIMARY KEY, n_name char(25), n_regionkey int REFERENCES region);
INSERT INTO nation VALUES (0, 'BRAZIL', 0), (1, 'CANADA', 0), (2, 'INDIA', 1), (3, 'JAPAN', 1), (4, 'FRANCE', 2), (5, 'GERMANY', 2), (6, 'SAUDI ARABIA', 3);

CREATE TABLE supplier (
    s_suppkey int PRIMARY KEY, s_name char(25), s_address varchar(40), s_nationkey int REFERENCES nation, s_phone char(15),
    s_acctbal numeric(15, 2), s_comment varchar(101));
INSERT INTO supplier SELECT n, 'Supplier#' || n, n || ' Dock Road', n % 7, 10 + n % 7 || '-555', draw(n, 1, 999999) / 100.0,
    pick(n, 2, '{prompt,fair,"Customer files Complaints"}') FROM generate_series(1, 40) n;

CREATE TABLE part (
    p_partkey int PRIMARY KEY, p_name varchar(55), p_mfgr char(25), p_brand char(10), p_type varchar(25), p_size int, p_container char(10));
INSERT INTO part SELECT n, pick(n, 1, '{"forest green","lime green","forest blue",plum}'), 'Manufacturer#' || n % 5,
    'Brand#' || pick(n, 2, '{12,23,34,45}'), pick(n, 3, '{"ECONOMY ANODIZED STEEL","PROMO PLATED BRASS","MEDIUM POLISHED TIN"}'),
    pick(n, 4, '{3,9,15,23}')::int, pick(n, 5, '{"SM CASE","MED BOX","LG PACK"}') FROM generate_series(1, 200) n;

CREATE TABLE partsupp (
    ps_partkey int REFERENCES part, ps_suppkey int REFERENCES supplier, ps_availqty int, ps_supplycost numeric(15, 2),
    PRIMARY KEY (ps_partkey, ps_suppkey));
INSERT INTO partsupp SELECT p, 1 + (p + 11 * s) % 40, draw(p * 4 + s, 1, 9999), draw(p * 4 + s, 2, 99999) / 100.0
    FROM generate_series(1, 200) p, generate_series(0, 3) s;

CREATE TABLE customer (
    c_custkey int PRIMARY KEY, c_name varchar(25), c_address varchar(40), c_nationkey int REFERENCES nation, c_phone char(15),
    c_acctbal numeric(15, 2), c_mktsegment char(10), c_comment varchar(117));
INSERT INTO customer SELECT n, 'Customer#' || n, n || ' Mill Lane', n % 7, 13 + n % 7 || '-555', draw(n, 1, 999999) / 100.0 - 999,
    pick(n, 2, '{BUILDING,MACHINERY}'), 'pays late' FROM generate_series(1, 150) n;

CREATE TABLE orders (
    o_orderkey bigint PRIMARY KEY, o_custkey int REFERENCES customer, o_orderstatus char, o_totalprice numeric(15, 2), o_orderdate date,
    o_orderpriority char(15), o_shippriority int, o_comment varchar(79));
INSERT INTO orders SELECT n, 1 + draw(n, 1, 100), pick(n, 2, '{F,O}'), n + draw(n, 3, 500) * 2000, date '1992-01-01' + draw(n, 4, 2400),
    pick(n, 5, '{1-URGENT,2-HIGH,5-LOW}'), 0, pick(n, 6, '{plain,usual,"special packing requests"}') FROM generate_series(1, 1500) n;

CREATE TABLE lineitem (
    l_orderkey bigint REFERENCES orders, l_linenumber int, l_partkey int, l_suppkey int, l_quantity numeric(15, 2),
    l_extendedprice numeric(15, 2), l_discount numeric(15, 2), l_tax numeric(15, 2), l_returnflag char, l_linestatus char,
    l_shipdate date, l_commitdate date, l_receiptdate date, l_shipinstruct char(25), l_shipmode char(10),
    PRIMARY KEY (l_orderkey, l_linenumber), FOREIGN KEY (l_partkey, l_suppkey) REFERENCES partsupp);
INSERT INTO lineitem SELECT o_orderkey, line, part, 1 + (part + 11 * draw(n, 2, 4)) % 40, 1 + draw(n, 3, 50) + line, draw(n, 4, 9999999) / 100.0,
    draw(n, 5, 11) / 100.0, draw(n, 6, 9) / 100.0, pick(n, 7, '{R,A,N}'), pick(n, 8, '{F,O}'), shipped, o_orderdate + 30 + draw(n, 10, 60),
    shipped + 1 + draw(n, 11, 30), pick(n, 12, '{"DELIVER IN PERSON",NONE}'), pick(n, 13, '{AIR,MAIL,SHIP}')
FROM orders, generate_series(1, 1 + o_orderkey::int % 7) line, LATERAL (SELECT o_orderkey * 8 + line) numbered (n),
    LATERAL (SELECT 1 + draw(n, 1, 200), o_orderdate + 1 + draw(n, 9, 120)) drawn (part, shipped);
CREATE INDEX ON lineitem (l_partkey, l_suppkey);
ANALYZE region, nation, supplier, part, partsupp, customer, orders, lineitem
