//! What a tablet's init containers do, as the engine's user, before the agent starts.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use protocol::pod_layout::{RUN_DIRECTORY, VOLUME_DIRECTORY};
use rustix::process::{getegid, geteuid};

use crate::{During, Result};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Make the data directory
    #[arg(long)]
    data: bool,
    /// Write a passwd file in which the present user has this name
    #[arg(long)]
    user_name: Option<String>,
    /// Write a copy of the image's passwd file in which the present user takes the place of this one
    #[arg(long)]
    in_place_of: Option<u32>,
}

pub fn run(options: &Options) -> Result {
    if options.data {
        make_data_directory();
    }
    let own = (geteuid().as_raw(), getegid().as_raw());
    let passwd = match (&options.user_name, options.in_place_of) {
        (Some(name), _) => format!("root:x:0:0::/root:/bin/sh\n{name}:x:{}:{}::/tmp:/bin/sh\n", own.0, own.1),
        (None, Some(usual)) => renumber(&fs::read_to_string("/etc/passwd").unwrap_or_default(), usual, own),
        (None, None) => return Ok(()),
    };
    fs::write(Path::new(RUN_DIRECTORY).join("passwd"), passwd).during("writing the passwd file")
}

/// Where an image declares a `VOLUME` at the data directory, the runtime would make it first, as root's.
/// The agent reports whatever goes wrong here, which an init container could not.
fn make_data_directory() {
    let data = Path::new(VOLUME_DIRECTORY).join("data");
    if fs::metadata(&data).is_ok_and(|data| data.uid() != geteuid().as_raw()) {
        // This removes the directory only if it is empty.
        drop(fs::remove_dir(&data));
    }
    drop(fs::create_dir(data));
}

fn renumber(passwd: &str, usual: u32, (uid, gid): (u32, u32)) -> String {
    let is_usual = |line: &&str| line.split(':').nth(2) == Some(&usual.to_string());
    let fields: Vec<&str> = passwd.lines().find(is_usual).unwrap_or("engine:x::::/tmp:/bin/sh").split(':').collect();
    let (name, rest) = (fields.first().unwrap_or(&""), fields.get(4..).unwrap_or_default().join(":"));
    // The first entry for a UID wins.
    let others: String = passwd.lines().filter(|line| !is_usual(line)).flat_map(|line| [line, "\n"]).collect();
    format!("{name}:x:{uid}:{gid}:{rest}\n{others}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_user_gets_the_name_of_the_images_own() {
        let passwd = "root:x:0:0::/root:/bin/sh\nmysql:x:999:999::/home:/bin/sh\n";
        assert_eq!(renumber(passwd, 999, (20417, 7)), "mysql:x:20417:7::/home:/bin/sh\nroot:x:0:0::/root:/bin/sh\n");
        assert_eq!(renumber("", 999, (20417, 7)), "engine:x:20417:7::/tmp:/bin/sh\n");
    }
}
