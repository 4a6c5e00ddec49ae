//! One write on several devices.

use datafusion::arrow::array::RecordBatch;

use crate::devices::{get, is_own_emulator};
use crate::generate::Generator;
use crate::scan_support::session;
use crate::support::{Session, Written, copy_sql, ids, in_batches, keyed, with_keys};

fn rows_by_worker(written: &Written, workers: usize) -> Vec<usize> {
    (0..workers)
        .map(|worker| written.metric(&format!("worker_{worker}_rows")))
        .collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn two_workers_on_one_card_give_one_file_a_key_in_order() {
    let batch = keyed(20, [ids(30_000), Generator::new(0).embeddings(30_000, 32)]);
    let batches = in_batches(&batch, 4000);
    let session = session("gpu");
    let options = "'gpu.devices' '0, 0', 'format.compression' 'uncompressed'";
    let written = session.table(&batches).copy(options).await;
    assert_eq!(rows_by_worker(&written, 2), [15_000; 2]);
    assert_eq!(session.files().len(), 20);
    session.assert_holds(&batches);
    let plan = session
        .query(&format!("EXPLAIN {}", copy_sql("t", options)))
        .await;
    assert!(plan.contains("devices=[0, 0]"), "{plan}");
}

#[tokio::test]
async fn keys_are_dealt_by_their_sizes() {
    // Key 0 has half of the rows, and ten others share the rest.
    let keys = (0..20_000).map(|row| if row % 2 == 0 { 0 } else { 1 + row / 2 % 10 });
    let batches = in_batches(&with_keys(keys, [ids(20_000)]), 2500);
    let session = session("gpu");
    let written = session.table(&batches).copy("'gpu.devices' '0,0,0'").await;
    assert_eq!(rows_by_worker(&written, 3), [10_000, 5000, 5000]);
    session.assert_holds(&batches);
}

#[tokio::test(flavor = "multi_thread")]
async fn each_device_has_its_own_budget_and_sorts_its_own_keys() {
    if !is_own_emulator() {
        return;
    }
    let batch = keyed(6, [ids(24_000), Generator::new(0).embeddings(24_000, 512)]);
    let reversed: Vec<RecordBatch> = in_batches(&batch, 1000).into_iter().rev().collect();
    let session = Session::new("gpu");
    let options =
        "'gpu.devices' '0,1', 'gpu.memory_limit' '24MiB', 'format.compression' 'uncompressed'";
    let written = session
        .table(&reversed)
        .write(&copy_sql("(SELECT * FROM t ORDER BY c0)", options))
        .await;
    session.assert_holds(&[batch]);
    assert_eq!(
        (session.files().len(), rows_by_worker(&written, 2)),
        (6, vec![12_000; 2])
    );
    assert!(written.metric("windows") > 4 && written.metric("peak_device_memory") <= 24 << 20);
    assert!((24 << 20..=48 << 20).contains(&get("peak_allocated")) && get("allocated") == 0);
}

#[tokio::test]
async fn a_device_that_is_not_there_is_named() {
    let session = Session::new("gpu");
    let error = session
        .table(&[keyed(2, [ids(4)])])
        .error(&copy_sql("t", "'gpu.devices' '0,77'"))
        .await;
    assert!(error.contains("no GPU with ordinal 77"), "{error}");
}
