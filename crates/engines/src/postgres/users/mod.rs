//! Named users and databases, which the leader makes. Each step asks the catalogs for the statements that are missing.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use agent::driver::access::{Converge, Failures, note};
use agent::inputs::{Account, Accounts, Inputs};
use agent::{Error, Result};
use postgres_protocol::escape::{escape_identifier, escape_literal};
use postgres_protocol::password::scram_sha_256;
use protocol::access::{Access, Database, Login, Rights};
use protocol::digest;
use protocol::pooler::Verifiers;

use super::config::REPLICATOR;
use super::hba::databases_of;
use super::sql::{self, Session};

/// Comments that tell our roles from others, and from those that have left the spec or have no database.
const MANAGED: &str = "'A user, managed by Shardwright'";
pub const REMOVED: &str = "'A user that was removed from Shardwright''s spec'";
const LEDGER: &str = "Records what Shardwright has granted to a user, so that revocations stay";
/// PostgreSQL cuts longer names short.
const LONGEST_NAME: usize = 63;

/// Copies to ledger role `$2` the privileges that `$1` held before it had a ledger, so that they can be revoked too.
const OPEN_LEDGER: &str = "
SELECT format('GRANT %s ON %s TO %I', string_agg(DISTINCT privilege_type, ', '), oid::regclass, $2::text)
FROM pg_class, aclexplode(relacl)
WHERE pg_get_userbyid(grantee) = $1::text AND grantee <> relowner AND privilege_type NOT IN ('TRIGGER', 'MAINTAIN')
    AND oid NOT IN (SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass AND deptype = 'e')
    AND NOT EXISTS (SELECT FROM pg_default_acl, aclexplode(defaclacl) later WHERE pg_get_userbyid(later.grantee) = $2::text)
GROUP BY oid";

const MISSING_ROLES: &str = "
SELECT format('CREATE ROLE %1$I; COMMENT ON ROLE %1$I IS %2$L', wanted, $2::text) FROM unnest($1::text[]) wanted
WHERE wanted NOT IN (SELECT rolname FROM pg_roles)";

/// Before version 15, anybody may create objects in `public`. This applies the later default.
const CLOSE_PUBLIC: &str =
    "SELECT 'GRANT CREATE ON SCHEMA public TO pg_database_owner; REVOKE CREATE ON SCHEMA public FROM PUBLIC'
    FROM pg_namespace WHERE nspname = 'public' AND has_schema_privilege('public', oid, 'CREATE')";

/// Something in this database that `$1` owns, and so can change whatever its grants.
const OWNED: &str = "
SELECT pg_describe_object(classid, objid, 0) FROM pg_shdepend, pg_database d
    WHERE deptype = 'o' AND pg_get_userbyid(refobjid) = $1 AND datname = current_database()
    AND ((classid = 'pg_database'::regclass AND objid = d.oid) OR (dbid = d.oid AND (classid = 'pg_namespace'::regclass
        OR (classid = 'pg_class'::regclass AND objid IN (SELECT oid FROM pg_class WHERE relpersistence <> 't')))))
    ORDER BY 1 LIMIT 1";

const MEMBERSHIPS: &str = "
SELECT format('REVOKE %s FROM %I GRANTED BY %s CASCADE', roleid::regrole, $1::text, grantor::regrole) FROM pg_auth_members
    WHERE pg_get_userbyid(member) = $1::text AND pg_get_userbyid(roleid)::text <> ALL($2::text[])
UNION ALL SELECT format('GRANT %I TO %I', wanted, $1::text) FROM unnest($2::text[]) wanted WHERE NOT EXISTS (
    SELECT FROM pg_auth_members WHERE pg_get_userbyid(member) = $1::text AND pg_get_userbyid(roleid) = wanted)";

pub struct Users {
    admin: Account,
    /// The application's user and database.
    application: String,
    database: String,
    /// Each user as last set, with a digest of its row then. Comparing a password with a verifier would be slow.
    set: BTreeMap<String, (Login, String)>,
}

impl Converge for Users {
    async fn converge(&mut self, access: &Access) -> Result<Failures> {
        let (session, mut failures) = (self.open("postgres").await?, Failures::new());
        shut_out_others(&session, access).await?;
        let ledgers: Vec<String> = access.users.iter().map(|user| ledger_of(&user.name)).collect();
        session.run_generated(MISSING_ROLES, &[&ledgers, &LEDGER]).await?;
        for user in &access.users {
            note(&mut failures, "user", &user.name, self.make_user(&session, user).await);
        }
        for user in &access.users {
            note(
                &mut failures,
                "user",
                &user.name,
                session.run_generated(MEMBERSHIPS, &[&user.name, &user.roles]).await,
            );
        }
        for database in &access.databases {
            note(&mut failures, "database", &database.name, self.make_database(&session, database).await);
        }
        let reached: BTreeSet<&str> = access.users.iter().flat_map(|user| databases_of(user, &self.database)).collect();
        for database in reached {
            note(&mut failures, "database", database, self.grant(database, &access.users).await);
        }
        for user in access.users.iter().filter(|user| user.rights == Rights::ReadOnly) {
            note(&mut failures, "user", &user.name, self.check_owns_nothing(user).await);
        }
        // If the server has gone away meanwhile, report that instead of the failures that it caused.
        session.row("SELECT").await.map(|_| failures)
    }
}

impl Users {
    pub fn new(accounts: &Accounts, database: &str) -> Self {
        Self {
            admin: accounts.admin.clone(),
            application: accounts.app.username.clone(),
            database: database.into(),
            set: BTreeMap::new(),
        }
    }

    async fn open(&self, database: &str) -> Result<Session> {
        Session::open_database(&self.admin, database).await.map_err(sql::explain)
    }

    async fn make_user(&mut self, session: &Session, user: &Login) -> Result {
        let fingerprint = format!(
            "SELECT md5(concat(a, shobj_description(oid, 'pg_authid'))) FROM pg_authid a WHERE rolname = {}",
            escape_literal(&user.name)
        );
        let row = session.row(&fingerprint).await?.concat();
        if self.set.get(&user.name).is_some_and(|(set, then)| set == user && *then == row) {
            return Ok(());
        }
        let (role, verifier) =
            (escape_identifier(&user.name), escape_literal(&scram_sha_256(user.password.as_bytes())));
        let verb = if row.is_empty() { "CREATE" } else { "ALTER" };
        // Privileges are what stop a read-only user's writes. This setting only gives a clearer error.
        let read_only = if user.rights == Rights::ReadOnly { "on" } else { "DEFAULT" };
        let statements = format!(
            "{verb} ROLE {role} LOGIN INHERIT NOSUPERUSER NOCREATEDB NOCREATEROLE NOREPLICATION NOBYPASSRLS
                PASSWORD {verifier} VALID UNTIL 'infinity';
             ALTER ROLE {role} SET default_transaction_read_only TO {read_only}; COMMENT ON ROLE {role} IS {MANAGED}"
        );
        session.row(&statements).await?;
        self.set.insert(user.name.clone(), (user.clone(), session.row(&fingerprint).await?.concat()));
        Ok(())
    }

    async fn make_database(&self, session: &Session, database: &Database) -> Result {
        let (name, wanted) = (escape_identifier(&database.name), database.owner.as_ref().unwrap_or(&self.application));
        let owner = format!(
            "SELECT pg_get_userbyid(datdba) FROM pg_database WHERE datname = {}",
            escape_literal(&database.name)
        );
        let role = escape_identifier(wanted);
        match &session.row(&owner).await?[..] {
            [] => {
                // `template1` cannot be copied while anybody is connected to it.
                session.row(&format!("CREATE DATABASE {name} OWNER {role} TEMPLATE template0")).await?;
                session.row(&format!("REVOKE ALL ON DATABASE {name} FROM PUBLIC")).await?;
            }
            [owner] if database.owner.is_some() && owner != wanted => {
                session.row(&format!("ALTER DATABASE {name} OWNER TO {role}")).await?;
            }
            _ => {}
        }
        if database.extensions.is_empty() {
            return Ok(());
        }
        // The agent's own search path would put them into the catalog.
        let missing =
            "SELECT format('SET search_path = public; CREATE EXTENSION %I CASCADE; RESET search_path', wanted)
            FROM unnest($1::text[]) wanted WHERE wanted NOT IN (SELECT extname FROM pg_extension)";
        let session = self.open(&database.name).await?;
        for extension in &database.extensions {
            session.run_generated(missing, &[&[extension].as_slice()]).await?;
        }
        Ok(())
    }

    /// A read-only user must own nothing. Reassigning would run its functions with others' rights, so a person decides.
    async fn check_owns_nothing(&self, user: &Login) -> Result {
        for database in databases_of(user, &self.database) {
            let owned = self.open(database).await?.row(&OWNED.replace("$1", &escape_literal(&user.name))).await?;
            if let [object] = &owned[..] {
                let fix = format!("run REASSIGN OWNED BY {} TO <role> there", escape_identifier(&user.name));
                return Err(Error::Failed(format!("it is ReadOnly, but owns {object} in database {database}; {fix}")));
            }
        }
        Ok(())
    }

    async fn grant(&self, database: &str, users: &[Login]) -> Result {
        let session = self.open(database).await?;
        let users: Vec<&Login> =
            users.iter().filter(|user| databases_of(user, &self.database).contains(&database)).collect();
        let owner =
            session.row("SELECT pg_get_userbyid(datdba) FROM pg_database WHERE datname = current_database()").await?;
        let writers = users.iter().filter(|user| user.rights == Rights::ReadWrite).map(|user| user.name.clone());
        // With default privileges, a `REVOKE` just after `CREATE` has something to revoke.
        let creators: Vec<String> = writers.chain(owner).chain([self.admin.username.clone()]).collect();
        let body = fill_in(include_str!("close_bypasses.sql"), &users);
        session.run_generated(&fill_in(include_str!("event_trigger.sql"), &users), &[&body]).await?;
        for user in users {
            let only_reads = user.rights == Rights::ReadOnly;
            if only_reads {
                session.run_generated(CLOSE_PUBLIC, &[]).await?;
            }
            let ledger = ledger_of(&user.name);
            session.run_generated(OPEN_LEDGER, &[&user.name, &ledger]).await?;
            let grants = fill_in(include_str!("grants.sql"), &[user]);
            session.run_generated(&grants, &[&user.name, &only_reads, &creators, &ledger]).await?;
        }
        Ok(())
    }
}

/// For the poolers, which know only the declared users. Superusers and the shard's own accounts never log in there.
pub async fn verifiers() -> Result<Verifiers> {
    let logins = format!(
        "SELECT coalesce(json_object_agg(rolname, rolpassword), '{{}}') FROM pg_authid
         WHERE rolcanlogin AND NOT rolsuper AND rolname <> '{REPLICATOR}' AND rolpassword IS NOT NULL
            AND coalesce(rolvaliduntil > now(), true) AND shobj_description(oid, 'pg_authid') IS DISTINCT FROM {MANAGED}"
    );
    Session::open(&Inputs::read()?.accounts.admin).await.map_err(sql::explain)?.json(&logins).await
}

/// The role that records a user's grants. Being in the objects' own ACLs, the record goes wherever they go.
fn ledger_of(user: &str) -> String {
    let name = format!("shardwright:{user}");
    if name.len() <= LONGEST_NAME { name } else { format!("shardwright:{}", digest(&user)) }
}

/// Puts the expressions that the SQL files share into one of them.
fn fill_in(sql: &str, users: &[&Login]) -> String {
    let row = |user: &&Login| format!("({}, {})", escape_literal(&user.name), escape_literal(&ledger_of(&user.name)));
    let roles = include_str!("roles.sql").replace("{users}", &users.iter().map(row).collect::<Vec<_>>().join(", "));
    sql.replace("{bypasses}", include_str!("bypasses.sql")).replace("{roles}", &roles)
}

/// Takes the login from users that have left the spec or reach no database. Nothing is dropped, and every tablet ends
/// the sessions of a role with this comment.
async fn shut_out_others(session: &Session, access: &Access) -> Result {
    let [admitted, without_databases] = [&access.users, &access.users_without_databases]
        .map(|users| users.iter().map(|user| user.name.as_str()).collect::<Vec<_>>());
    session.run_generated(MISSING_ROLES, &[&without_databases, &""]).await?;
    let others = format!(
        "SELECT format('ALTER ROLE %1$I NOLOGIN PASSWORD NULL; ALTER ROLE %1$I RESET default_transaction_read_only;
            COMMENT ON ROLE %1$I IS %2$L', rolname, {REMOVED})
         FROM pg_roles, shobj_description(oid, 'pg_authid') comment
         WHERE (comment = {MANAGED} AND rolname::text <> ALL($1::text[]))
            OR (rolname::text = ANY($2::text[]) AND (rolcanlogin OR comment IS DISTINCT FROM {REMOVED}))"
    );
    session.run_generated(&others, &[&admitted, &without_databases]).await
}
