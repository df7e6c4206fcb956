//! What every engine has to pass. `described` is the Engine whose profile `SHARDWRIGHT_CONFORMANCE` names.

mod backups;
mod nodes;
mod tablets;

pub use self::backups::*;
pub use self::nodes::*;
pub use self::tablets::*;
use crate::harness::*;

/// `make test` runs the tests of the tiers that are given no `ignore`.
macro_rules! suite {
    ($name:ident = $engine:expr, first: [$($first:meta)?], second: [$($second:meta)?]) => {
        mod $name {
            mod shared {
                use crate::conformance::*;

                #[test]
                $(#[$first])?
                fn loses_nothing_promised_to_switchovers_deleted_pods_kills_and_hangs() {
                    leadership_moves_without_loss($engine);
                }

                #[test]
                $(#[$second])?
                fn a_follower_that_may_lack_writes_waits_for_another_and_the_old_leader_rejoins() {
                    waits_for_a_second_follower($engine);
                }

                #[test]
                #[ignore = "make test-all runs it"]
                fn is_backed_up_verified_restored_in_place_and_recovered_from_the_store() {
                    backs_up_and_restores($engine);
                }

                #[test]
                #[ignore = "make test-all runs it"]
                fn a_follower_that_falls_behind_serves_no_reads_and_cannot_be_switched_to() {
                    shuns_a_follower_that_falls_behind($engine);
                }

                #[test]
                #[ignore = "make test-all runs it"]
                fn scales_past_its_leader_and_rolls_without_loss() {
                    scales_under_load($engine);
                }

                #[test]
                #[ignore = "make test-all runs it"]
                fn takes_awkward_names_as_data_and_new_passwords_and_settings_without_a_restart() {
                    takes_text_as_data($engine);
                }
            }

            mod exclusive {
                use crate::conformance::*;

                #[test]
                $(#[$second])?
                fn has_one_writer_through_a_partition() {
                    super::super::has_one_writer_through_a_partition($engine, json!({}));
                }

                #[test]
                #[ignore = "make test-all runs it"]
                fn survives_losing_the_node_of_its_leader() {
                    survives_a_lost_node($engine, false);
                }

                #[test]
                #[ignore = "make test-all runs it"]
                fn lets_kubectl_drain_the_node_of_its_leader() {
                    lets_kubectl_drain_its_leader($engine);
                }
            }
        }
    };
}

pub fn described() -> Engine {
    Engine::from_profile(&std::env::var("SHARDWRIGHT_CONFORMANCE").expect("run these tests with scripts/conformance"))
}

suite!(postgres = Engine::Postgres, first: [], second: []);
suite!(valkey = Engine::Valkey, first: [ignore], second: [ignore]);
suite!(etcd = Engine::Etcd, first: [ignore], second: [ignore]);
suite!(described = described(), first: [], second: [ignore]);
