//! Finds whatever would not be imported unchanged, and therefore blocks an import.

use agent::inputs::Inputs;
use agent::{Error, Result};
use postgres_protocol::escape::escape_literal;

use super::source::OldServer;
use crate::postgres::options;
use crate::postgres::sql::{self, Session};

/// How many objects a message names. Status has limited room.
const NAMED: usize = 100;

/// What every check may refer to. A managed service's `postgres` is no superuser, and here it is one. After
/// `pg_upgrade`, objects of different catalogs often have the same OID.
const TERMS: &str = "WITH superusers AS (SELECT oid FROM pg_roles WHERE rolsuper OR rolname = 'postgres'),
    promoted AS (SELECT oid FROM pg_roles WHERE NOT rolsuper AND rolname = 'postgres'),
    this AS (SELECT oid, datdba FROM pg_database WHERE datname = current_database()),
    of_extensions AS (SELECT classid, objid FROM pg_depend WHERE deptype = 'e'),
    relations AS (SELECT oid AS id, oid::regclass AS name, relkind, relowner, relpersistence, relnamespace FROM pg_class
        WHERE oid >= 16384 AND relpersistence <> 't' AND (tableoid, oid) NOT IN (TABLE of_extensions)),
    definers AS (SELECT oid::regprocedure AS name, proowner FROM pg_proc
        WHERE prosecdef AND prorettype::regtype::text <> 'event_trigger' AND (tableoid, oid) NOT IN (TABLE of_extensions))";

struct Check {
    /// The first version that has what the query reads.
    since: u32,
    /// Finds the objects at fault.
    query: &'static str,
    /// `{}` stands for those objects.
    message: &'static str,
}

/// These apply where the application's account is new, and so takes the place of the database's owner.
const OF_NEW_ACCOUNT: &[Check] = &[
    Check {
        since: 90_500,
        query: "SELECT name FROM relations WHERE id IN (SELECT oid FROM pg_class WHERE relrowsecurity)",
        message: "see past the policies of {}",
    },
    Check {
        since: 0,
        query: "SELECT name FROM definers, this WHERE proowner IN (TABLE superusers) AND datdba IN (TABLE superusers)",
        message: "take over {}, which need a superuser's rights",
    },
    Check {
        since: 0,
        query: "SELECT name FROM relations, this WHERE relkind IN ('r', 'p') AND relowner IN (TABLE superusers)
            AND datdba NOT IN (TABLE superusers) AND NOT has_table_privilege(datdba, id, 'SELECT')",
        message: "be refused {}",
    },
    Check {
        since: 0,
        query: "SELECT DISTINCT srvname FROM pg_user_mappings, this WHERE umuser IN (TABLE superusers) AND datdba IN (TABLE superusers)",
        message: "have no login on the foreign servers {}",
    },
];

const ENABLED_SUBSCRIPTIONS: Check = Check {
    since: 100_000,
    query: "SELECT subname FROM pg_subscription, this WHERE subdbid = this.oid AND subenabled",
    message: "the old server would go on taking the rows of subscriptions {}: disable them there, and enable them here afterwards",
};

const OF_DUMP: &[Check] = &[
    ENABLED_SUBSCRIPTIONS,
    Check {
        since: 100_000,
        query: "SELECT subname FROM pg_subscription, this WHERE subdbid = this.oid AND current_setting('is_superuser') = 'off'",
        message: "only a superuser can dump subscriptions {}: drop them there, and create them here afterwards",
    },
    Check {
        since: 0,
        query: "SELECT name FROM relations WHERE relkind IN ('r', 'p', 'S')
            AND NOT (has_table_privilege(id, 'SELECT') AND has_schema_privilege(relnamespace, 'USAGE'))",
        message: "the URI's user may not read {}: grant it SELECT, and USAGE on their schemas",
    },
    Check {
        since: 90_500,
        query: "SELECT name FROM relations WHERE row_security_active(id)",
        message: "policies hide rows of {} from the URI's user: give it BYPASSRLS",
    },
    Check {
        since: 0,
        query: "SELECT pg_get_userbyid(member) FROM pg_auth_members WHERE roleid IN (TABLE promoted) AND member NOT IN (TABLE superusers)",
        message: "postgres is a superuser here, and would make its members {} so too: revoke it from them",
    },
    Check {
        since: 0,
        query: "SELECT name FROM definers WHERE proowner IN (TABLE promoted)",
        message: "postgres is a superuser here, and {} would run as one: give them another owner",
    },
    Check {
        since: 90_500,
        query: "SELECT DISTINCT name FROM relations JOIN pg_rewrite rule ON ev_class = id
            JOIN pg_depend ON classid = rule.tableoid AND objid = rule.oid JOIN pg_class used ON (used.tableoid, used.oid) = (refclassid, refobjid)
            WHERE relations.relowner IN (TABLE promoted) AND used.relrowsecurity
                AND (used.relforcerowsecurity OR used.relowner <> relations.relowner)",
        message: "postgres is a superuser here, and its views {} would see past policies: give them another owner",
    },
    Check {
        since: 90_500,
        query: include_str!("views_under_policies.sql"),
        message: "policies may hide rows when materialized views {} are filled anew: refresh them there WITH NO DATA, and here afterwards",
    },
    Check {
        since: 90_300,
        query: "SELECT evtname FROM pg_event_trigger WHERE evtowner NOT IN (TABLE superusers)
            UNION ALL SELECT fdwname FROM pg_foreign_data_wrapper WHERE fdwowner NOT IN (TABLE superusers) AND (tableoid, oid) NOT IN (TABLE of_extensions)",
        message: "only a superuser can own {} here: give them to postgres, or drop them",
    },
];

/// Before version 17, nothing keeps these from firing when `pg_restore` fills a materialized view.
const OF_DUMP_BEFORE_17: &[Check] = &[Check {
    since: 90_300,
    query: "SELECT evtname FROM pg_event_trigger WHERE evtenabled IN ('A', 'R') AND evtevent LIKE 'ddl%'
        AND EXISTS (SELECT 1 FROM relations WHERE relkind = 'm')",
    message: "event triggers {} would fire during the import: put them in their default mode there, with ALTER EVENT TRIGGER … ENABLE",
}];

const OF_STREAM: &[Check] = &[
    ENABLED_SUBSCRIPTIONS,
    Check {
        since: 0,
        query: "SELECT name FROM relations WHERE relpersistence = 'u' AND relkind IN ('r', 'S')",
        message: "{} are unlogged, and would arrive empty: SET LOGGED or drop them there",
    },
    Check {
        since: 0,
        query: "SELECT extname FROM pg_extension EXCEPT SELECT name FROM pg_available_extensions",
        message: "the image lacks the extensions {}: drop them there, or import anew with an image that has them",
    },
    Check {
        since: 0,
        query: "SELECT collname FROM (SELECT * FROM pg_collation WHERE collprovider <> 'd'
            AND oid IN (SELECT refobjid FROM pg_depend WHERE refclassid = 'pg_collation'::regclass AND deptype = 'n') OFFSET 0) used
            WHERE collversion <> pg_collation_actual_version(oid)",
        message: OTHER_LIBRARY,
    },
    Check {
        since: 150_000,
        query: "SELECT datcollate FROM pg_database JOIN this USING (oid) WHERE datcollversion <> pg_database_collation_actual_version(oid)",
        message: OTHER_LIBRARY,
    },
];
const TABLESPACES: Check = Check {
    since: 0,
    query: "SELECT spcname FROM pg_tablespace WHERE pg_tablespace_location(oid) LIKE '/%'",
    message: "tablespaces {} lie outside the volume: move their tables and drop them there",
};
const OTHER_LIBRARY: &str = "the image has another version of collations {}, under which indexes miss rows: import anew, \
                             with method Dump or an image like the old server's";

#[derive(Default)]
pub struct Obstacles(Vec<String>);

impl Obstacles {
    pub fn add(&mut self, message: String) {
        self.0.push(message);
    }

    /// Adds nothing without objects. `{}` in the message stands for them.
    pub fn add_objects(&mut self, message: &str, mut objects: Vec<String>) {
        objects.sort();
        if objects.len() > NAMED {
            let rest = objects.split_off(NAMED);
            objects.push(format!("and {} more", rest.len()));
        }
        if !objects.is_empty() {
            self.add(message.replacen("{}", &objects.join(", "), 1));
        }
    }

    /// Fails with all the obstacles, if there are any.
    pub fn hold(self) -> Result {
        if self.0.is_empty() { Ok(()) } else { Err(Error::Failed(self.0.join("; "))) }
    }
}

/// A database to run checks in: the old server's, or this tablet's copy.
enum Subject<'a> {
    There(&'a OldServer, u32),
    Here(&'a Session),
}

impl Subject<'_> {
    async fn names(&self, query: &str) -> Result<Vec<String>> {
        let query = format!("{TERMS} SELECT array_to_json(ARRAY(SELECT name::text FROM ({query}) found (name)))");
        match self {
            Self::There(source, _) => source.json(&query).await,
            Self::Here(session) => session.json(&query).await,
        }
    }

    async fn check(&self, checks: &[Check]) -> Result<Obstacles> {
        let version = match self {
            Self::There(_, version) => *version,
            Self::Here(_) => options::data_major() * 10_000,
        };
        let mut obstacles = Obstacles::default();
        for check in checks.iter().filter(|check| version >= check.since) {
            obstacles.add_objects(check.message, self.names(check.query).await?);
        }
        Ok(obstacles)
    }

    /// The default host rule takes only SCRAM. Accounts that the spec names get new passwords.
    async fn check_passwords(&self, inputs: &Inputs, obstacles: &mut Obstacles) -> Result {
        let admits_md5 = inputs.access.hba.iter().any(|rule| rule.split_whitespace().any(|word| word == "md5"));
        if admits_md5 || self.names("SELECT 1 WHERE has_table_privilege('pg_authid', 'SELECT')").await?.is_empty() {
            return Ok(());
        }
        let mut logins =
            self.names("SELECT rolname FROM pg_authid WHERE rolcanlogin AND rolpassword LIKE 'md5%'").await?;
        let accounts = [&inputs.accounts.admin.username, &inputs.accounts.app.username];
        logins.retain(|name| !accounts.contains(&name) && inputs.access.users.iter().all(|user| user.name != *name));
        let message =
            "the MD5 passwords of {} would be refused: set them again there with SCRAM, or give hba an md5 line";
        obstacles.add_objects(message, logins);
        Ok(())
    }

    async fn check_account(&self, account: &str) -> Result<Option<String>> {
        let existing = format!("SELECT rolname FROM pg_roles WHERE rolname = {}", escape_literal(account));
        if !self.names(&existing).await?.is_empty() {
            return Ok(None);
        }
        let Obstacles(found) = self.check(OF_NEW_ACCOUNT).await?;
        Ok((!found.is_empty()).then(|| {
            format!(
                "the application's account {account} is new, and in the place of the database's owner would {}: name the \
                 application's login in credentials, or create role {account} there with the rights that it is to have",
                found.join(", and ")
            )
        }))
    }
}

pub async fn of_dump(source: &OldServer, version: u32, inputs: &Inputs, obstacles: &mut Obstacles) -> Result {
    let subject = Subject::There(source, version);
    obstacles.0.extend(subject.check_account(&inputs.accounts.app.username).await?);
    subject.check_passwords(inputs, obstacles).await?;
    obstacles.0.extend(subject.check(OF_DUMP).await?.0);
    if options::data_major() < 17 {
        obstacles.0.extend(subject.check(OF_DUMP_BEFORE_17).await?.0);
    }
    Ok(())
}

/// Why a new account must not take the place of the owner of this session's database.
pub async fn of_account(session: &Session, account: &str) -> Result<Option<String>> {
    Subject::Here(session).check_account(account).await
}

/// Fails with everything that blocks a standby's cut-over. The checks run on the standby's own copy.
pub async fn of_stream(inputs: &Inputs) -> Result {
    let (admin, database) = (&inputs.accounts.admin, &inputs.settings.database);
    let names =
        "SELECT json_agg(datname) FROM pg_database WHERE datallowconn AND NOT datistemplate AND datconnlimit <> -2";
    let server = Session::open(admin).await.map_err(sql::explain)?;
    let names: Vec<String> = server.json(names).await?;
    let mut obstacles = Subject::Here(&server).check(&[TABLESPACES]).await?;
    Subject::Here(&server).check_passwords(inputs, &mut obstacles).await?;
    if !names.contains(database) {
        obstacles.add(format!(
            "the old server has no database {database}: create it there, or import anew with the right database"
        ));
    }
    for name in &names {
        let check = async {
            let session = Session::open_database(admin, name).await.map_err(sql::explain)?;
            let mut found = Subject::Here(&session).check(OF_STREAM).await?;
            if name == database {
                found.0.extend(of_account(&session, &inputs.accounts.app.username).await?);
            }
            found.hold()
        };
        obstacles.0.extend(check.await.err().map(|error| format!("in database {name}, {error}")));
    }
    obstacles.hold()
}
