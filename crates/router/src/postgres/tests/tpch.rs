//! The 22 queries of TPC-H, with orders and line items split. The data has its form, but is small, and is no benchmark.

use super::*;

#[test]
fn the_queries_of_tpc_h_get_a_single_servers_answers_on_four_shards() {
    with_group(18, 4, async |_| {
        let (router, plain) = (Client::to(ROUTERS[0]).await, Client::to(PLAIN).await);
        tokio::join!(router.query(include_str!("tpch_data.sql")), plain.query(include_str!("tpch_data.sql")));
        let queries: Vec<&str> = include_str!("tpch_queries.sql").split_terminator(";\n").collect();
        assert_eq!(queries.len(), 22);
        for sql in queries {
            let expected = plain.query(sql).await;
            assert!(!["", "NULL"].contains(&expected.as_str()), "the data has nothing for {sql}");
            assert_eq!(router.query(sql).await, expected, "{sql}");
            assert_eq!(router.prepared(sql, &[]).await, plain.prepared(sql, &[]).await, "{sql}");
        }
    });
}
