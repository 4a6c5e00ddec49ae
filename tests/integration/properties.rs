//! Random schemas, data and options: both engines agree with DataFusion's own writer.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Int32Array, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::SessionConfig;
use rand::RngExt;

use crate::audit::audit;
use crate::generate::{Generator, encodings, seeds};
use crate::support::{ENGINES, Session, is_own_process};

/// Around the edges of a warp, a group of levels, a delta block, and the tiles of scans and sorts.
const SIZES: [usize; 14] = [
    1, 2, 7, 8, 9, 33, 127, 129, 257, 505, 1000, 4095, 4097, 8200,
];

struct Case {
    batches: Vec<RecordBatch>,
    options: Vec<String>,
    truncate: usize,
}

impl Case {
    fn new(random: &mut Generator, mut fields: Vec<Field>) -> Self {
        fields.insert(0, Field::new("k", DataType::Int32, false));
        let schema = Arc::new(Schema::new(fields));
        let keys = random.pick(&[1, 1, 2, 5]);
        let batch = |_| {
            let rows = random.pick(&SIZES);
            let key: ArrayRef = Arc::new(Int32Array::from_iter_values(
                (0..rows).map(|_| random.0.random_range(0..keys)),
            ));
            let columns = schema.fields()[1..]
                .iter()
                .map(|field| random.array(field, rows));
            RecordBatch::try_new(schema.clone(), [key].into_iter().chain(columns).collect())
                .unwrap()
        };
        let batches = (0..2).map(batch).collect();

        let truncate = random.pick(&[64, 64, 5]);
        let mut options = vec![format!(
            "'format.statistics_truncate_length' '{truncate}', 'format.column_index_truncate_length' '{truncate}'"
        )];
        for (name, values) in [
            (
                "compression",
                &[
                    "snappy",
                    "lz4_raw",
                    "uncompressed",
                    "zstd(1)",
                    "zstd(5)",
                    "gzip(1)",
                    "brotli(1)",
                    "lz4",
                ][..],
            ),
            ("writer_version", &["2.0"]),
            ("dictionary_enabled", &["false"]),
            ("dictionary_page_size_limit", &["100", "3000"]),
            ("data_pagesize_limit", &["2000", "30000"]),
            ("data_page_row_count_limit", &["128", "1000"]),
            ("max_row_group_size", &["1500"]),
            ("statistics_enabled", &["chunk", "none", "page"]),
            ("bloom_filter_on_write", &["true"]),
        ] {
            if random.0.random_bool(0.35) {
                options.push(format!("'format.{name}' '{}'", random.pick(values)));
            }
        }
        Self {
            batches,
            options,
            truncate,
        }
    }

    async fn write(&self, engine: &'static str) -> Session {
        let session = Session::with(
            engine,
            SessionConfig::new().with_target_partitions(1),
            RuntimeEnvBuilder::new(),
        );
        session
            .table(&self.batches)
            .copy(&self.options.join(", "))
            .await;
        session
    }

    async fn check(&self) {
        println!(
            "{:?}\n{:?}",
            self.batches[0].schema().fields(),
            self.options
        );
        let stock = self.write("datafusion").await;
        let (expected, stock_footer) = (stock.rows(), stock.footers().remove(0));
        for engine in ENGINES {
            let session = self.write(engine).await;
            let found = session.rows();
            assert!(found.keys().eq(expected.keys()));
            for (found, expected) in found.values().zip(expected.values()) {
                assert_eq!(found.schema(), expected.schema());
                assert_eq!(found.columns(), expected.columns(), "{engine}");
            }
            for (file, footer) in session.files().iter().zip(session.footers()) {
                let (ours, theirs) = (footer.file_metadata(), stock_footer.file_metadata());
                assert_eq!(ours.schema(), theirs.schema());
                assert_eq!(ours.key_value_metadata(), theirs.key_value_metadata());
                assert_eq!(
                    (ours.version(), ours.created_by(), ours.column_orders()),
                    (
                        theirs.version(),
                        theirs.created_by(),
                        theirs.column_orders()
                    )
                );
                for (ours, theirs) in footer
                    .row_group(0)
                    .columns()
                    .iter()
                    .zip(stock_footer.row_group(0).columns())
                {
                    let features = |column: &parquet::file::metadata::ColumnChunkMetaData| {
                        (
                            column.compression(),
                            column.statistics().is_some(),
                            column.bloom_filter_offset().is_some(),
                        )
                    };
                    assert_eq!(features(ours), features(theirs), "{engine}");
                }
                audit(file, self.truncate);
            }
        }
    }
}

async fn check_nested(seeds: std::ops::Range<u64>) {
    for seed in seeds {
        println!("seed {seed}");
        let mut random = Generator::new(seed);
        let fields = (0..3).map(|n| random.field(&format!("c{n}"), 3)).collect();
        Case::new(&mut random, fields).check().await;
    }
}

#[tokio::test]
async fn nested_schemas() {
    check_nested(seeds(0..30)).await;
}

#[tokio::test]
async fn kernels_stay_inside_their_buffers() {
    if is_own_process(&[("GPU_SINK_EXACT_ALLOCATIONS", "1")]) {
        check_nested(1000..1015).await;
    }
}

#[tokio::test]
async fn every_flat_type() {
    for seed in seeds(0..4) {
        let mut random = Generator::new(seed);
        let fields = Generator::flat_types()
            .into_iter()
            .enumerate()
            .map(|(n, data_type)| Field::new(format!("c{n}"), data_type, true));
        Case::new(&mut random, fields.collect()).check().await;
    }
}

/// The CPU engine encodes these without parquet's writer.
#[tokio::test]
async fn lists_without_null_items() {
    for seed in seeds(0..6) {
        let mut random = Generator::new(seed);
        let types = Generator::flat_types().into_iter();
        let field = |(n, data_type)| {
            let item = Arc::new(Field::new("item", data_type, false));
            let list = random.pick(&[
                DataType::List(item.clone()),
                DataType::LargeList(item.clone()),
                DataType::FixedSizeList(item, 5),
            ]);
            Field::new(format!("c{n}"), list, random.0.random_bool(0.7))
        };
        let fields = types
            .filter(|it| !it.is_null())
            .enumerate()
            .map(field)
            .collect();
        Case::new(&mut random, fields).check().await;
    }
}

#[tokio::test]
async fn every_encoding_of_every_type_that_takes_it() {
    for (seed, (encoding, types)) in encodings().into_iter().enumerate() {
        let encoding = &encoding.to_string().to_lowercase();
        let in_lists = types
            .iter()
            .map(|data_type| DataType::new_list(data_type.clone(), true));
        let fields = types
            .iter()
            .cloned()
            .chain(in_lists)
            .enumerate()
            .map(|(n, data_type)| Field::new(format!("c{n}"), data_type, true));
        let mut case = Case::new(&mut Generator::new(seed as u64), fields.collect());
        case.options.push(format!(
            "'format.encoding' '{encoding}', 'format.dictionary_enabled' 'false'"
        ));
        case.check().await;
        for engine in ENGINES {
            for column in case.write(engine).await.footers()[0].row_group(0).columns() {
                assert!(
                    column
                        .encodings()
                        .any(|used| used.to_string().eq_ignore_ascii_case(encoding)),
                    "{engine}: {column:?}"
                );
            }
        }
    }
}
