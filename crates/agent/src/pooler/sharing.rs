//! Shares a pooler's connections among its pools. PgBouncer has one size for all of them, and no limit on their sum.

use api::pooler::USUAL_POOL_SIZE;

/// The connections to the leader of one user and database.
#[derive(Clone, Copy)]
pub struct Pool {
    pub open: u64,
    /// The number of clients that use or wait for a connection.
    pub wanted: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share {
    pub pool_size: u64,
    /// Whether some pools hold connections that others should have.
    pub reclaims: bool,
}

/// Gives the busy pools equal parts of `connections`. `resting_size` would fit even if every pool were busy, so a
/// sudden load on all of them cannot exhaust the server.
pub fn share(connections: u64, resting_size: u64, pools: &[Pool]) -> Share {
    let largest = |most, taken: fn(&Pool, u64) -> u64| {
        let fits = |size: &u64| pools.iter().map(|pool| taken(pool, *size)).sum::<u64>() <= connections;
        (1..=most).rev().find(fits).unwrap_or(1)
    };
    let fair = largest(USUAL_POOL_SIZE, |pool, size| pool.wanted.min(size));
    let free = largest(fair, |pool, size| pool.wanted.min(size).max(pool.open));
    let needed = pools.iter().map(|pool| pool.wanted.max(pool.open)).fold(resting_size, u64::max);
    Share { pool_size: free.min(needed), reclaims: free < fair || pools.iter().any(|pool| pool.open > fair) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn busy_pools_share_what_idle_ones_do_not_use() {
        for (pools, pool_size, reclaims) in [
            (vec![(0, 0); 20], 1, false),
            ([vec![(0, 0); 19], vec![(1, 50)]].concat(), 20, false),
            (vec![(1, 50); 3], 10, false),
            (vec![(20, 0), (10, 50)], 10, true),
            (vec![(20, 50), (10, 50)], 10, true),
            (vec![(15, 50), (15, 50)], 15, false),
            (vec![(1, 1); 40], 1, false),
        ] {
            let load: Vec<Pool> = pools.iter().map(|&(open, wanted)| Pool { open, wanted }).collect();
            assert_eq!(share(30, 1, &load), Share { pool_size, reclaims }, "{pools:?}");
        }
    }
}
