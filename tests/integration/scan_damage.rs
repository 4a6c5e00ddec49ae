//! Damaged input ends in an error that names the file, or in a whole write: never in a fault.

use datafusion::arrow::datatypes::DataType;
use parquet::basic::Compression;
use parquet::file::properties::{WriterProperties, WriterVersion};
use rand::RngExt;

use crate::generate::{Generator, encodings, seeds};
use crate::scan_support::{ANY_SIZE, TABLE, random_batch, save, scan, session, with_encoding};
use crate::support::{ENGINES, copy_sql, footer, is_own_process};

const ROWS: usize = 200;

/// Changes some bytes of one column's pages, most often near a page's header.
fn damage(random: &mut Generator, path: &std::path::Path) {
    let (footer, mut bytes) = (footer(path), std::fs::read(path).unwrap());
    let column = random.0.random_range(2..footer.row_group(0).num_columns());
    let (start, size) = footer.row_group(0).column(column).byte_range();
    let pages = footer.offset_index().unwrap()[0][column].page_locations();
    for _ in 0..random.pick(&[1, 1, 2, 8]) {
        let near_header = random.pick(pages).offset as u64 + random.0.random_range(0..48);
        let anywhere = start + random.0.random_range(0..size);
        let at = random.pick(&[near_header, anywhere]).min(start + size - 1) as usize;
        let (flipped, any) = (
            bytes[at] ^ 1 << random.0.random_range(0..8),
            random.0.random(),
        );
        bytes[at] = random.pick(&[flipped, flipped, any, 0, 255]);
    }
    std::fs::write(path, bytes).unwrap();
}

#[tokio::test]
async fn damaged_pages_never_fault() {
    // Each buffer then ends at a guard page of the emulator.
    if !is_own_process(&[("GPU_SINK_EXACT_ALLOCATIONS", "1")]) {
        return;
    }
    let (mut refused, mut decoded, mut as_vectors) = (0, 0, 0);
    for seed in seeds(0..250) {
        println!("seed {seed}");
        let mut random = Generator::new(seed);
        let (encoding, types) = random.pick(&encodings());
        let item = random.pick(&types);
        let list = DataType::new_list(item.clone(), seed % 2 == 0);
        let pairs = DataType::new_fixed_size_list(list.clone(), 2, true);
        let data_type = random.pick(&[item.clone(), list.clone(), pairs]);
        let is_vector = data_type == list && (item.is_integer() || item.is_floating());
        let batch = random_batch(&mut random, vec![data_type], ROWS);
        let mut properties = WriterProperties::builder()
            .set_compression(random.pick(&[
                Compression::UNCOMPRESSED,
                Compression::UNCOMPRESSED,
                Compression::SNAPPY,
            ]))
            .set_writer_version(
                random.pick(&[WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0]),
            )
            .set_write_batch_size(70)
            .set_data_page_row_count_limit(70)
            .set_dictionary_enabled(random.0.random_bool(0.7));
        if random.0.random_bool(0.5) {
            properties = with_encoding(properties, encoding);
        }
        let input = tempfile::tempdir().unwrap();
        let path = input.path().join("damaged.parquet");
        save(&path, &batch, properties);
        damage(&mut random, &path);

        let copy = copy_sql("t", "'format.compression' 'uncompressed'");
        // Without a device, only these are the scan's own to decode.
        let engines = ENGINES.into_iter().filter(|it| *it == "gpu" || is_vector);
        for ours in engines.map(session) {
            match scan(&ours, input.path(), &[ANY_SIZE, TABLE, &copy]).await {
                Ok(scanned) => {
                    decoded += usize::from(scanned.decoded_pages > 0);
                    as_vectors += usize::from(scanned.vector_pages > 0);
                    let rows = ours.rows().into_values().map(|rows| rows.num_rows());
                    assert_eq!(rows.sum::<usize>(), ROWS);
                }
                Err(error) => {
                    refused += 1;
                    assert!(
                        error.to_string().contains(path.to_str().unwrap()),
                        "{error}"
                    );
                    assert_eq!(ours.entries(), [""; 0]);
                }
            }
        }
    }
    assert!(
        refused > 0 && decoded > 0 && as_vectors > 0,
        "{refused} refused, {decoded} decoded, {as_vectors} as vectors"
    );
}

#[tokio::test]
async fn a_truncated_file_is_named() {
    let input = tempfile::tempdir().unwrap();
    let path = input.path().join("cut.parquet");
    save(
        &path,
        &random_batch(&mut Generator::new(0), vec![DataType::Float32], 5000),
        WriterProperties::builder(),
    );
    let whole = std::fs::read(&path).unwrap();
    let declared = "CREATE EXTERNAL TABLE t (k INT, c0 FLOAT) STORED AS PARQUET LOCATION '$IN/'";
    let unread = "SET datafusion.execution.collect_statistics = false";
    let without_middle = [&whole[..1000], &whole[whole.len() - 3000..]].concat();
    for bytes in [&whole[..whole.len() / 2], &whole[..5], &without_middle] {
        std::fs::write(&path, bytes).unwrap();
        for table in [&[TABLE][..], &[declared], &[unread, declared]] {
            let (ours, copy) = (session("gpu"), copy_sql("t", ""));
            let error = scan(&ours, input.path(), &[table, &[&copy]].concat())
                .await
                .err()
                .unwrap();
            assert!(
                error.to_string().contains("cut.parquet"),
                "{table:?}: {error}"
            );
            assert_eq!(ours.entries(), [""; 0]);
        }
    }
}
