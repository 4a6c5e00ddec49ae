//! The ways in: DataFrame, a hand-built plan, EXPLAIN and progress.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::config::TableParquetOptions;
use datafusion::common::exec_err;
use datafusion::dataframe::DataFrameWriteOptions;
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::physical_plan::{FileOutputMode, FileSinkConfig};
use datafusion::datasource::sink::DataSinkExec;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::logical_expr::dml::InsertOp;
use datafusion::physical_plan::{ExecutionPlan, collect};
use datafusion::prelude::{SessionConfig, col};
use datafusion_gpu_sink::{GpuOptions, PartitionedParquetSink, ProgressListener};
use futures::{StreamExt, stream};
use parquet::basic::Compression;

use crate::generate::Generator;
use crate::support::*;

#[tokio::test]
async fn write_parquet() {
    for engine in ENGINES {
        let session = Session::new(engine);
        let frame = session
            .table(&[keyed(3, [ids(30)])])
            .ctx
            .table("t")
            .await
            .unwrap();
        let options = DataFrameWriteOptions::new()
            .with_partition_by(vec!["k".into()])
            .with_sort_by(vec![col("c0").sort(false, true)]);
        let mut parquet = TableParquetOptions::default();
        parquet.global.compression = Some("snappy".into());
        frame
            .write_parquet(&session.expand("$DIR/out/"), options, Some(parquet))
            .await
            .unwrap();
        session.assert_holds(
            &session
                .try_query("SELECT * FROM t ORDER BY c0 DESC")
                .await
                .unwrap(),
        );
        assert_eq!(
            session.footers()[0].row_group(0).column(0).compression(),
            Compression::SNAPPY
        );
        // Only DataFusion's own writer adds these.
        assert!(
            session.footers()[0]
                .row_group(0)
                .column(0)
                .definition_level_histogram()
                .is_none()
        );
    }
}

#[tokio::test]
async fn a_plan_built_by_hand() {
    for engine in ENGINES {
        let (session, batch) = (Session::new(engine), keyed(3, [ids(30)]));
        let url = ListingTableUrl::parse(session.expand("$DIR/out/")).unwrap();
        let config = FileSinkConfig {
            original_url: url.to_string(),
            object_store_url: url.object_store(),
            file_group: Default::default(),
            table_paths: vec![url],
            output_schema: batch.schema(),
            table_partition_cols: vec![("k".into(), DataType::Int32)],
            insert_op: InsertOp::Append,
            keep_partition_by_columns: false,
            file_extension: "parquet".into(),
            file_output_mode: FileOutputMode::Automatic,
        };
        let mut options = GpuOptions::default();
        options.set("engine", engine).unwrap();
        let sink =
            PartitionedParquetSink::try_new(&config, &TableParquetOptions::default(), options)
                .unwrap();
        let input =
            MemorySourceConfig::try_new_exec(&[vec![batch.clone()]], batch.schema(), None).unwrap();
        let plan = Arc::new(DataSinkExec::new(input, Arc::new(sink), None));
        collect(plan.clone(), session.ctx.task_ctx()).await.unwrap();
        session.assert_engine_ran(&plan.metrics().unwrap(), 30);
        session.assert_holds(&[batch]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn all_partitions_are_read_with_no_coalesce() {
    let batch = keyed(7, [ids(9000)]);
    for engine in ENGINES {
        let session = Session::new(engine);
        session.partitions(
            in_batches(&batch, 3000)
                .into_iter()
                .map(|batch| vec![batch])
                .collect(),
        );
        let analyzed = session
            .query(&format!("EXPLAIN ANALYZE {}", copy_sql("t", "")))
            .await;
        assert!(!analyzed.contains("Coalesce"), "{analyzed}");
        for shown in [
            "GpuWriteExec: sink=PartitionedParquetSink",
            &format!("engine={engine}"),
            "rows_written=9.00 K",
            "files=7",
            "row_groups=7",
            "bytes_written=",
            "encode_time=",
            "peak_device_memory=",
            "peak_host_memory=",
        ] {
            assert!(analyzed.contains(shown), "{shown} in {analyzed}");
        }
        session.query("CREATE EXTERNAL TABLE back (c0 BIGINT, k INT) STORED AS PARQUET PARTITIONED BY (k) LOCATION '$DIR/out/'").await;
        assert_eq!(
            session.query("SELECT k, c0 FROM back ORDER BY c0").await,
            session.query("SELECT * FROM t ORDER BY c0").await
        );
    }
}

#[tokio::test]
async fn field_ids_and_metadata_are_those_of_the_stock_writer() {
    let batch = keyed(1, [ids(3)]);
    let tagged = batch
        .schema()
        .field(1)
        .clone()
        .with_metadata(HashMap::from([("PARQUET:field_id".into(), "17".into())]));
    let schema = Schema::new(vec![batch.schema().field(0).clone(), tagged])
        .with_metadata(HashMap::from([("origin".into(), "test".into())]));
    let batch = RecordBatch::try_new(Arc::new(schema), batch.columns().to_vec()).unwrap();
    let mut described = Vec::new();
    for engine in ["datafusion", "gpu", "cpu"] {
        let session = Session::new(engine);
        session
            .table(std::slice::from_ref(&batch))
            .copy("'format.metadata::owner' 'us'")
            .await;
        described.push(session.footers()[0].file_metadata().clone());
    }
    assert_eq!(
        described[0].schema().get_fields()[0].get_basic_info().id(),
        17
    );
    assert_eq!(
        (&described[1], &described[2]),
        (&described[0], &described[0])
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_query_that_fails_half_way_changes_nothing() {
    let batches = in_batches(&keyed(4, [Generator::new(13).embeddings(4000, 1024)]), 250);
    for engine in ENGINES {
        let session = Session::with_memory_limit(engine, 16 << 20);
        session.table(&[batches[0].slice(0, 8)]);
        let statements = [
            copy_sql("t", "'gpu.write_mode' 'overwrite'"),
            "COPY t TO '$DIR/one.parquet'".into(),
        ];
        for statement in &statements {
            session.write(statement).await;
        }
        let contents = || {
            walk(&session.path(""))
                .into_iter()
                .map(|path| (std::fs::read(&path).ok(), path))
                .collect::<Vec<_>>()
        };
        let before = contents();
        for statement in statements
            .iter()
            .chain([&copy_sql("t", "").replace("/out/", "/new/deeper/")])
        {
            let failing = stream::iter(batches.clone())
                .map(Ok)
                .chain(stream::once(async { exec_err!("the source broke") }));
            assert!(
                session
                    .stream(batches[0].schema(), failing)
                    .error(statement)
                    .await
                    .contains("the source broke")
            );
            assert!(contents() == before, "{:?}", session.entries());
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cancelled_query_leaves_nothing_and_reports_its_end() {
    let batches = in_batches(&keyed(4, [Generator::new(14).embeddings(4000, 1024)]), 250);
    for engine in ENGINES {
        let reports = Arc::new(Mutex::new(Vec::new()));
        let heard = reports.clone();
        let listener =
            ProgressListener::new(move |progress| heard.lock().unwrap().push(progress.clone()));
        let config = SessionConfig::new().with_extension(Arc::new(listener));
        let session = Session::with(
            engine,
            config,
            RuntimeEnvBuilder::new().with_memory_limit(16 << 20, 1.0),
        );
        session.stream(
            batches[0].schema(),
            stream::iter(batches.clone())
                .map(Ok)
                .chain(stream::pending()),
        );
        let some_are_staged = async {
            while reports
                .lock()
                .unwrap()
                .last()
                .is_none_or(|progress| progress.bytes == 0)
            {
                tokio::time::sleep(std::time::Duration::from_millis(5)).await;
            }
        };
        tokio::select! {
            written = session.copy("") => panic!("{written:?}"),
            () = some_are_staged => {}
        }
        assert_eq!(session.entries(), [""; 0]);
        let last = reports.lock().unwrap().pop().unwrap();
        assert!(last.done && last.rows > 0 && last.files > 0, "{last:?}");
    }
}
