//! A tablet's volume, from the outside.

use std::fs;
use std::path::PathBuf;
use std::time::SystemTime;

use super::*;

/// Storage of a real size, which fills and can be frozen.
pub fn sized(size: &str) -> Value {
    json!({"className": "sized", "size": size})
}

pub struct Volume {
    pub path: PathBuf,
}

impl Volume {
    pub fn of(ns: &Namespace, claim: &str) -> Self {
        eventually(&format!("{claim} has a volume"), || Self::find(&ns.get(Kind::PersistentVolumeClaim, claim)))
    }

    pub fn find(claim: &Object) -> Option<Self> {
        let node = claim
            .annotation("volume.kubernetes.io/selected-node")
            .filter(|_| claim.text("/spec/volumeName").is_some())?;
        Some(Self { path: format!("{}/{node}/volumes/{}", sandbox_directory(), claim.uid()).into() })
    }

    pub fn has(&self, name: &str) -> bool {
        self.path.join(name).exists()
    }

    /// When a file was made, which changes if the data is copied afresh.
    pub fn born(&self, name: &str) -> Option<SystemTime> {
        fs::metadata(self.path.join(name)).ok().map(|file| file.created().unwrap())
    }

    /// Anything else would freeze or fill the host's own disk.
    fn sized_path(&self) -> String {
        let path = self.path.display().to_string();
        assert_eq!(sh(&format!("findmnt -no FSTYPE --mountpoint {path}")), "xfs");
        path
    }

    pub fn freeze(&self) -> Fault {
        let path = self.sized_path();
        sh(&format!("fsfreeze --freeze {path}"));
        Fault::until_dropped(move || drop(run("fsfreeze", &["--unfreeze", &path], "")))
    }

    /// Takes up all of the free space but `spare` MiB.
    pub fn fill(&self, spare: u64) -> Fault {
        let filler = format!("{}/filler", self.sized_path());
        let file = fs::File::options().create(true).append(true).open(&filler).unwrap();
        // The engine writes meanwhile, so the last of the room is taken in small steps.
        for step in [64, 4, 1] {
            while rustix::fs::statvfs(&self.path)
                .is_ok_and(|stat| (stat.f_bavail * stat.f_frsize) >> 20 >= spare + step)
                && rustix::fs::fallocate(
                    &file,
                    rustix::fs::FallocateFlags::empty(),
                    file.metadata().unwrap().len(),
                    step << 20,
                )
                .is_ok()
            {}
        }
        Fault::until_dropped(move || drop(fs::remove_file(filler)))
    }
}
