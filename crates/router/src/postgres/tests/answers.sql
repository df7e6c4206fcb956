-- Each line has to give the answer of a single server. One that begins with `!` is refused by several shards, and is
-- then left out on the single server. Rows may come in any order, unless the line begins with `>`.

> INSERT INTO countries (name) VALUES ('a'), ('b'), ('c') RETURNING id, name
> INSERT INTO tenants (name, country) VALUES ('one', 1), ('two', 1), ('three', 2), ('four', NULL) RETURNING id, name
INSERT INTO tenants DEFAULT VALUES RETURNING id
> INSERT INTO projects VALUES (1, 1, 'p1', 'low'), (2, 2, 'p2', 'high'), (3, 1 + 2, 'p3', NULL), (4, NULL, 'p4', 'low') RETURNING id, mood
> INSERT INTO tasks (id, tenant_id, project_id, title) SELECT * FROM unnest('{1,2,3,4}'::int[], '{2,1,2,3}'::int[], '{2,1,2,3}'::int[], '{w,x,y,z}'::text[]) RETURNING id
INSERT INTO tasks (id, tenant_id, title) SELECT 5, 1, 'nothing' WHERE false
INSERT INTO accounts SELECT n, 100 FROM generate_series(1, 20) n
INSERT INTO accounts VALUES (1, 5), (2, 5), (21, 5) ON CONFLICT (tenant_id) DO UPDATE SET balance = accounts.balance + excluded.balance RETURNING *
INSERT INTO accounts VALUES (1, 5), (2, 5), (22, 5) ON CONFLICT DO NOTHING RETURNING *
SELECT * FROM accounts
SELECT * FROM tasks t JOIN projects p ON p.id = t.project_id JOIN tenants n ON n.id = p.tenant_id
SELECT 1 FROM accounts LIMIT 3
SELECT 1 FROM accounts LIMIT 0
SELECT * FROM totals
SELECT count(*) FROM tasks WHERE tenant_id = '002'
SELECT count(*) FROM tasks
> SELECT * FROM tasks ORDER BY id

-- Errors are a single server's, and undo the whole statement.
SELECT * FROM missing
SELECT missing FROM tasks ORDER BY id
SELECT missing(1)
SELEC
SELECT * FROM tasks WHERE tenant_id = 'x'
INSERT INTO tasks (id, tenant_id, size) VALUES (10, 1, 1), (11, 2, -1)
INSERT INTO tasks (id, tenant_id, project_id) VALUES (10, 1, 1), (11, 2, 99)
INSERT INTO tasks (id, tenant_id, project_id) VALUES (10, 1, 99), (11, 2, 2)
INSERT INTO projects (id, tenant_id, name) VALUES (10, 1, 'short'), (11, 2, 'much longer than twenty letters')
UPDATE accounts SET balance = 1 / (tenant_id - 2)
SELECT 1 / (tenant_id - 2) FROM accounts
SELECT id FROM tasks
SELECT * FROM accounts

-- Writes without a key.
UPDATE tasks SET tenant_id = 2, title = 'saved' WHERE id = 1 RETURNING *
! UPDATE tasks SET tenant_id = 1 WHERE id = 1
UPDATE accounts SET balance = balance + 1
DELETE FROM accounts WHERE tenant_id > 15 RETURNING tenant_id

-- Whole tables.
UPDATE countries SET added = now(), token = gen_random_uuid() WHERE id < 3 RETURNING name
INSERT INTO countries (name) VALUES ('a'), ('d') ON CONFLICT (name) DO UPDATE SET added = clock_timestamp() RETURNING id
DELETE FROM countries c WHERE name = 'a' RETURNING c.id
SELECT * FROM tenants
INSERT INTO notes VALUES ('it''s'), (E'"\\(,\n'), (NULL), ('')
UPDATE notes SET body = body || '!'
! UPDATE notes SET body = random()
SELECT * FROM notes

-- Transactions.
BEGIN
UPDATE accounts SET balance = 0 WHERE tenant_id = 1
SAVEPOINT first
UPDATE accounts SET balance = 0 WHERE tenant_id = 2
SELECT 1 / 0
SELECT * FROM accounts WHERE tenant_id = 1
ROLLBACK TO missing
ROLLBACK TO first
UPDATE accounts SET balance = 7 WHERE tenant_id = 4
RELEASE first
SELECT * FROM accounts
COMMIT
BEGIN
DELETE FROM accounts
SELECT missing
COMMIT
COMMIT
SAVEPOINT outside
BEGIN READ ONLY
SELECT * FROM accounts WHERE tenant_id = 1
COMMIT AND CHAIN
DELETE FROM accounts WHERE tenant_id = 2
ROLLBACK
BEGIN ISOLATION LEVEL REPEATABLE READ
SELECT * FROM accounts
SHOW transaction_isolation
COMMIT
BEGIN
SET LOCAL app.who = 'ann'
SET TRANSACTION ISOLATION LEVEL REPEATABLE READ
SELECT set_config('app.what', 'this', true)
SELECT current_setting('app.who'), current_setting('app.what'), current_setting('transaction_isolation') FROM accounts
ROLLBACK
UPDATE accounts SET balance = 1 WHERE tenant_id = 1; UPDATE accounts SET balance = 1 WHERE tenant_id = 2; SELECT 1 / 0
BEGIN; UPDATE accounts SET balance = 2 WHERE tenant_id IN (1, 2); COMMIT; DELETE FROM accounts; SELECT 1 / 0
SELECT * FROM accounts

-- Sessions.
SET TIME ZONE 'Asia/Tokyo'
SELECT '2020-01-01 0:00Z'::timestamptz FROM accounts
BEGIN
SET TIME ZONE 'Europe/Rome'
ROLLBACK
SELECT '2020-01-01 0:00Z'::timestamptz FROM accounts
CREATE TEMPORARY TABLE notes (n int)
INSERT INTO notes VALUES (1)
SELECT * FROM notes
DROP TABLE notes
SELECT * FROM notes
BEGIN
DECLARE c CURSOR WITH HOLD FOR SELECT id FROM tasks WHERE tenant_id = 2 ORDER BY id
SELECT * FROM accounts WHERE tenant_id = 1
FETCH c
COMMIT
FETCH c
CLOSE c
PREPARE p (int) AS SELECT name FROM countries WHERE id = $1
EXECUTE p (2)
DEALLOCATE p
RESET ALL
SHOW TIME ZONE

-- DDL.
BEGIN
CREATE SCHEMA other
SET LOCAL search_path = other
CREATE TABLE notes (id serial PRIMARY KEY, tenant_id int)
INSERT INTO notes (tenant_id) VALUES (1), (2)
SELECT tenant_id FROM notes
CREATE FUNCTION twice(int) RETURNS int LANGUAGE sql AS 'SELECT 2 * $1'
SELECT twice(tenant_id) FROM notes WHERE tenant_id = 2
ALTER TABLE notes ADD COLUMN body text
COMMIT
SELECT tenant_id FROM other.notes
ALTER TABLE tasks ADD COLUMN done bool DEFAULT false
CREATE INDEX CONCURRENTLY by_title ON tasks (title)
CREATE INDEX CONCURRENTLY by_title ON tasks (title)
VACUUM tasks
! CREATE UNIQUE INDEX ON tasks (title)
! CREATE TABLE comments (task_id int REFERENCES tasks)
! ALTER TABLE notes ADD COLUMN tenant_id int
! ALTER TABLE accounts DROP COLUMN tenant_id
! ALTER TABLE countries ADD COLUMN seen float DEFAULT random()
CREATE TABLE later (n int)
ALTER TABLE later ADD COLUMN tenant_id int
INSERT INTO later VALUES (1, 1), (2, 2)
! UPDATE later SET tenant_id = 2
CREATE FUNCTION log() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO notes VALUES ('logged'); RETURN NEW; END $$
CREATE TRIGGER log AFTER UPDATE ON later FOR EACH ROW EXECUTE FUNCTION log()
! UPDATE later SET n = 3 WHERE tenant_id = 2
CREATE FUNCTION count_tasks(int) RETURNS bigint LANGUAGE sql AS 'SELECT count(*) FROM tasks WHERE tenant_id = $1'
! SELECT count_tasks(2)
BEGIN
SET LOCAL shardwright.key = '2'
SELECT count_tasks(2)
COMMIT
CREATE TABLE links (project_id int REFERENCES projects, mood mood, tenant_id bigint)
CREATE FUNCTION fill() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.tenant_id = (SELECT tenant_id FROM projects WHERE id = NEW.project_id);RETURN NEW;END $$
CREATE TRIGGER fill BEFORE INSERT ON links FOR EACH ROW EXECUTE FUNCTION fill()
> INSERT INTO links (project_id) VALUES (2), (1), (NULL), (3) RETURNING *
> INSERT INTO links (project_id, mood) SELECT n, 'low' FROM unnest('{2,1,2,NULL}'::int[]) n RETURNING *
INSERT INTO links (project_id) VALUES (2), (99)
SELECT * FROM links WHERE tenant_id = 2
CREATE TABLE stamped (id serial PRIMARY KEY, n int)
INSERT INTO stamped (n) VALUES (1)
ALTER TABLE stamped ADD COLUMN since timestamptz NOT NULL DEFAULT now()
SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE adrelid = 'stamped'::regclass
! ALTER TABLE stamped ALTER COLUMN n TYPE uuid USING gen_random_uuid()
! CREATE UNIQUE INDEX CONCURRENTLY one_title ON tasks (title)
SELECT to_regclass('one_title') IS NULL
CREATE UNIQUE INDEX CONCURRENTLY ON tasks (tenant_id, title)
CREATE TABLE former_tenants (LIKE tenants INCLUDING CONSTRAINTS)
INSERT INTO former_tenants (id) VALUES (1), (2)
ALTER SEQUENCE stamped_id_seq RESTART WITH 100
SELECT 1 FROM accounts FETCH FIRST ROW ONLY
SELECT 1 FROM accounts LIMIT 2::bigint
SELECT (SELECT count(accounts.balance)) FROM accounts
SELECT (SELECT max(balance) FROM countries LIMIT 1) FROM accounts
UPDATE accounts SET balance = (SELECT random() * 1e6)
SELECT count(DISTINCT balance) FROM accounts
UPDATE accounts SET balance = tenant_id

-- Sequences are asked where they were drawn from.
INSERT INTO stamped (n) VALUES (2)
SELECT * FROM accounts WHERE tenant_id = 2
SELECT lastval(), currval('stamped_id_seq')

-- Code that changes the schema runs on every shard, and has to leave them alike.
CREATE PROCEDURE widen() LANGUAGE plpgsql AS $$ BEGIN /* now */ ALTER TABLE accounts ADD COLUMN z int;UPDATE accounts SET z = 1;END $$
CALL widen()
SELECT * FROM accounts
DO $$ BEGIN GRANT SELECT, UPDATE ON tasks TO PUBLIC;END $$
! DO $$ BEGIN ALTER TABLE stamped ADD COLUMN u uuid DEFAULT gen_random_uuid();END $$
! DO $$ BEGIN ALTER TABLE stamped ADD COLUMN tenant_id int DEFAULT 1;END $$
! DO $$ BEGIN ALTER TABLE accounts RENAME tenant_id TO owner;END $$
! DO $$ BEGIN IF EXISTS (SELECT FROM accounts WHERE tenant_id = 1) THEN ALTER TABLE accounts DROP z;END IF;END $$

-- No way round leads to one copy of a whole table.
CREATE FUNCTION count_up() RETURNS int LANGUAGE sql AS 'UPDATE stamped SET n = n + 1 RETURNING n'
CREATE TABLE invoices (tenant_id bigint REFERENCES tenants ON DELETE CASCADE, number int DEFAULT count_up())
! INSERT INTO invoices VALUES (5)
INSERT INTO invoices VALUES (5, 1)
CREATE CONSTRAINT TRIGGER log AFTER DELETE ON invoices INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION log()
! DELETE FROM tenants WHERE id = 5
CREATE FUNCTION clear(int) RETURNS void LANGUAGE sql AS 'TRUNCATE stamped'
! SELECT clear(balance) FROM accounts WHERE tenant_id = 2

-- Policies read tables too.
CREATE TABLE secrets AS SELECT generate_series(1, 2) AS n
ALTER TABLE secrets ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY
CREATE POLICY known ON secrets USING (EXISTS (SELECT FROM accounts WHERE tenant_id = secrets.n))
! SELECT * FROM secrets
ALTER TABLE invoices ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY
CREATE POLICY known ON invoices USING (tenant_id IN (SELECT tenant_id FROM accounts))
INSERT INTO invoices VALUES (1, 1), (2, 2)
SELECT * FROM invoices

-- A setting that a query computes has one value on all shards.
BEGIN
SELECT set_config('app.name', name, true) FROM tenants WHERE id = 2
SELECT set_config('app.token', gen_random_uuid()::text, true) IS NULL
SELECT current_setting('app.name') FROM accounts
UPDATE tasks SET title = current_setting('app.token') || id
SELECT title = current_setting('app.token') || id FROM tasks
ROLLBACK
TRUNCATE later
SELECT * FROM later

-- Differences that the comparison has found.
SELECT count(*), COALESCE(0.0) FROM accounts GROUP BY CUBE (COALESCE(0.0))

-- Cursors across shards.
BEGIN
DECLARE ahead CURSOR FOR SELECT 1 FROM accounts
DECLARE both_ways SCROLL CURSOR FOR SELECT tenant_id FROM accounts ORDER BY 1
FETCH ahead
MOVE 2 IN ahead
FETCH 9 FROM ahead
> FETCH LAST FROM both_ways
> FETCH BACKWARD 3 FROM both_ways
FETCH ALL FROM ahead
FETCH ahead
CLOSE ahead
FETCH ahead
ROLLBACK
DECLARE held NO SCROLL CURSOR WITH HOLD FOR SELECT * FROM accounts
UPDATE accounts SET balance = balance + 1 WHERE balance < 9
FETCH ALL FROM held
CLOSE held

-- Code that changes the schema may ask the catalogs, but not one shard's rows.
DO $$ BEGIN IF NOT EXISTS (SELECT FROM pg_indexes WHERE tablename = 'accounts' AND indexname = 'z') THEN CREATE INDEX z ON accounts (z);END IF;END $$
! DO $$ BEGIN IF NOT EXISTS (SELECT FROM public.accounts WHERE tenant_id = 1) THEN CREATE INDEX ON accounts (z);END IF;END $$
! DO $$ BEGIN ALTER TABLE accounts ADD y int;UPDATE accounts SET y = (SELECT count(*) FROM "accounts");END $$

-- The last value is the last row's, and no other shard gives an older one.
CREATE TABLE events (id bigserial, tenant_id int, other bigint)
BEGIN
INSERT INTO events (tenant_id) VALUES (1), (2), (1)
SELECT lastval() = max(id) FROM events WHERE tenant_id = 1
! INSERT INTO events (tenant_id, other) VALUES (2, lastval())
ROLLBACK

-- Locks take the first rows that a policy leaves.
CREATE TABLE jobs (tenant_id int)
INSERT INTO jobs SELECT generate_series(1, 9)
ALTER TABLE jobs ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY
CREATE POLICY seen ON jobs FOR SELECT USING (true)
CREATE POLICY taken ON jobs FOR UPDATE USING (tenant_id > 3)
> SELECT * FROM jobs ORDER BY 1 LIMIT 2 FOR UPDATE
ALTER POLICY taken ON jobs USING (tenant_id = 8)
SELECT * FROM jobs ORDER BY 1 LIMIT 1 FOR UPDATE

-- A volatile function in FROM runs once.
SELECT count(DISTINCT r) FROM (SELECT r FROM accounts, random() r) AS drawn
INSERT INTO events (tenant_id, other) SELECT tenant_id, r * 1e9 FROM accounts, random() r
SELECT count(DISTINCT other) FROM events

-- Unusual keys.
! CREATE TABLE amounts (tenant_id numeric)
CREATE TABLE wholes (tenant_id numeric(10))
INSERT INTO wholes SELECT n + 0.1 FROM generate_series(1, 9) n
INSERT INTO wholes VALUES (1.0), (2.0), (3.00)
SELECT * FROM wholes WHERE tenant_id IN (1, 3)
SELECT * FROM wholes WHERE tenant_id = 2
CREATE TABLE documents (body jsonb, tenant_id int GENERATED ALWAYS AS ((body ->> 'tenant')::int) STORED)
! INSERT INTO documents VALUES ('{"tenant": 1}')
CREATE TABLE things (name text)
CREATE TABLE owned_things (tenant_id int) INHERITS (things)
! SELECT * FROM things
SELECT * FROM ONLY things
