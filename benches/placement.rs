//! The time to place 100,000 units of 10,000 Workloads on 1,000 pods, and to place again after one has changed.

mod timing;

use api::workload::{Placement, Strategy};
use planner::plan::placement::{Demand, State, Worker, place};

use self::timing::milliseconds;

fn main() {
    println!("| Strategy | From nothing | One Workload changed | Ratio |\n|---|---|---|---|");
    for strategy in [Strategy::Spread, Strategy::Pack] {
        let policy = Placement { strategy, ..Placement::default() };
        let mut state = State {
            capacity: 110,
            pods: (0..1000).map(|pod| Worker { node: pod % 300, zone: pod % 3, ..Worker::default() }).collect(),
            nodes: vec![String::new(); 300],
            zones: vec![String::new(); 3],
            workloads: vec![Demand { wanted: 10, ..Demand::default() }; 10_000],
        };
        let all = milliseconds(|| place(&state, &policy, 1000));
        place(&state, &policy, 1000)
            .into_iter()
            .for_each(|change| state.workloads[change.workload].units = change.units);
        state.workloads[5000].wanted = 20;
        assert_eq!((state.totals().placed, place(&state, &policy, 1000).len()), (100_000, 1));
        let one = milliseconds(|| place(&state, &policy, 1000));
        println!("| {strategy:?} | {all:.0} ms | {one:.2} ms | {:.0} |", all / one);
    }
}
