//! Without a device, the scan decodes lists of numbers itself.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, ListArray};
use datafusion::arrow::datatypes::DataType::{self, *};
use datafusion::arrow::datatypes::{Field, Float32Type};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::SessionConfig;
use parquet::file::properties::WriterProperties;

use crate::generate::{Generator, encodings, seeds};
use crate::scan_support::{
    TABLE, check_batch, compare_engines, random_batch, random_properties, save, scan, session,
    with_encoding,
};
use crate::support::{Session, copy_sql, ids, keyed};

fn vectors_of(random: &mut Generator, items: impl IntoIterator<Item = DataType>) -> Vec<DataType> {
    let is_number = |item: &DataType| item.is_integer() || item.is_floating();
    let vector = |item| {
        let item = Arc::new(Field::new("item", item, false));
        random.pick(&[
            List(item.clone()),
            LargeList(item.clone()),
            FixedSizeList(item, 5),
        ])
    };
    items.into_iter().filter(is_number).map(vector).collect()
}

#[tokio::test]
async fn every_kind_of_vector_beside_other_columns() {
    for seed in seeds(0..12) {
        let mut random = Generator::new(seed);
        let mut types = vectors_of(&mut random, Generator::flat_types());
        types.extend([Utf8, DataType::new_list(Utf8, true)]);
        let rows = random.pick(&[1, 33, 1000, 4097]);
        let batch = random_batch(&mut random, types, rows);
        let properties = random_properties(&mut random);
        check_batch(&mut random, &batch, properties).await[0].assert_all_as_vectors();
    }
}

#[tokio::test]
async fn every_encoding_of_numbers() {
    let mut random = Generator::new(0);
    for (encoding, items) in encodings() {
        let types = vectors_of(&mut random, items);
        if !types.is_empty() {
            let batch = random_batch(&mut random, types, 2500);
            let properties = with_encoding(random_properties(&mut random), encoding);
            check_batch(&mut random, &batch, properties).await[0].assert_all_as_vectors();
        }
    }
}

#[tokio::test]
async fn a_null_item_leaves_its_row_group_to_parquets_reader() {
    let input = tempfile::tempdir().unwrap();
    let row = |n: usize| match n {
        5 => None,
        6 => Some(vec![]),
        150 => Some(vec![None]),
        250 => Some(vec![Some(1.0), None]),
        _ => Some(vec![Some(n as f32); 3]),
    };
    let lists = ListArray::from_iter_primitive::<Float32Type, _, _>((0..400).map(row));
    let properties = WriterProperties::builder().set_max_row_group_row_count(Some(100));
    let batch = keyed(3, [Arc::new(lists) as ArrayRef]);
    save(&input.path().join("a.parquet"), &batch, properties);
    let [on_cpu, _] = compare_engines(input.path(), &[TABLE, &copy_sql("t", "")]).await;
    assert_eq!(on_cpu.vector_pages, 2, "{}", on_cpu.plan);
    assert!(
        on_cpu.plan.contains("a list holds a NULL"),
        "{}",
        on_cpu.plan
    );
}

#[tokio::test]
async fn a_row_group_larger_than_the_pool_stays_inside_it() {
    const POOL: usize = 24 << 20;
    let (input, rows) = (tempfile::tempdir().unwrap(), 40_000);
    let batch = keyed(4, [ids(rows), Generator::new(0).embeddings(rows, 256)]);
    let plain = WriterProperties::builder().set_dictionary_enabled(false);
    save(&input.path().join("a.parquet"), &batch, plain);
    let pool = RuntimeEnvBuilder::new().with_memory_limit(POOL, 1.0);
    let ours = Session::with("cpu", SessionConfig::new().with_target_partitions(1), pool);
    let scanned = scan(&ours, input.path(), &[TABLE, &copy_sql("t", "")])
        .await
        .unwrap();
    scanned.assert_all_as_vectors();
    ours.assert_holds(&[batch]);
    assert!(scanned.peak_host_memory <= POOL, "{}", scanned.plan);
}

#[tokio::test]
async fn what_parquets_reader_does_faster_is_left_to_it() {
    for (rows, group_rows, width, shown) in [
        (2000, 2000, 64, "vectors=[c0], metrics"),
        (2000, 100, 64, "its row groups are small"),
        (50_000, 50_000, 3, "its lists short"),
        (100, 100, 64, "]\n  DataSourceExec"),
    ] {
        let input = tempfile::tempdir().unwrap();
        let batch = keyed(3, [Generator::new(0).embeddings(rows, width)]);
        let properties = WriterProperties::builder().set_max_row_group_row_count(Some(group_rows));
        save(&input.path().join("a.parquet"), &batch, properties);
        let ours = session("cpu");
        let scanned = scan(&ours, input.path(), &[TABLE, &copy_sql("t", "")])
            .await
            .unwrap();
        assert!(scanned.plan.contains(shown), "{}", scanned.plan);
        assert_eq!(scanned.vector_pages > 0, group_rows == 2000);
        ours.assert_holds(&[batch]);
    }
}
