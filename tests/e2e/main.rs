//! End-to-end tests: the operator runs in the sandbox under its chart, with real engines. `scripts/e2e` runs them.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod harness;

/// These keep to their namespaces, and run side by side.
mod shared {
    mod bad_input;
    mod bring_up;
    mod credentials;
    mod failover;
    mod jobs;
    mod rollout;
    mod switchover;
    mod turndown;
    mod updates;
}

/// These disturb nodes or the operator, and run one at a time.
mod exclusive {
    mod balance;
    mod delivery;
    pub mod nodes;
    mod operator;
    mod placement;
}

/// Only `make test-all` runs these.
mod long {
    mod endurance;
    mod engines;
    mod upgrade;
}

/// Only `make bench` runs these. They report speed, and assert nothing about it.
mod bench {
    mod gaps;
    mod patroni;
}
