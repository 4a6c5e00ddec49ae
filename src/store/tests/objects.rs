//! Parts, requests and memory on an object store.

use std::io::ErrorKind;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::faults::Fate;
use super::fixture::*;
use crate::store::WriteMode::*;

/// Bytes in which a misplaced piece shows.
fn pattern(length: usize) -> Bytes {
    let period: Vec<u8> = (0..=250).collect();
    Bytes::from(period.repeat(length / period.len() + 1)).slice(..length)
}

/// Writes one file in pieces that do not line up with parts.
fn upload(job: &Job, contents: &Bytes) {
    let staging = job.begin().unwrap();
    let mut file = staging.create("", 0).unwrap();
    let mut rest = contents.clone();
    for length in [5, 3 * MIB, 0, 6 * MIB + 1] {
        let piece = rest.split_to(length.min(rest.len()));
        let half = piece.len() / 2;
        file.append(&[piece.slice(..half), piece.slice(half..)])
            .unwrap();
    }
    let sealed = file.finish(&[rest]).unwrap();
    assert!(contents.is_unique(), "the store kept lent memory");
    staging.commit(vec![sealed]).unwrap();
}

#[test]
fn parts_are_equal_but_for_the_last() {
    let cases: [(&str, usize, &[usize]); 5] = [
        ("t", 8 * MIB - 1, &[]),
        ("t", 8 * MIB, &[8 * MIB]),
        ("t", 24 * MIB + 1, &[8 * MIB, 8 * MIB, 8 * MIB, 1]),
        ("x.parquet", 1, &[]),
        ("x.parquet", 65 * MIB, &[64 * MIB, MIB]),
    ];
    for (target, length, parts) in cases {
        let site = Site::bucket();
        let contents = pattern(length);
        upload(&site.job(target), &contents);
        assert_eq!(*site.store.uploads.part_sizes.lock(), parts);
        assert!(site.files().into_values().eq([contents]));
    }
}

#[test]
fn parts_of_one_file_go_in_parallel_within_the_budget() {
    for (budget, at_once) in [(0, 1), (24 * MIB, 3)] {
        let site = Site::bucket();
        *site.store.uploads.part_latency.lock() = Duration::from_millis(400);
        let mut job = site.job("t");
        job.transfer_budget = budget;
        upload(&job, &pattern(32 * MIB));
        assert_eq!(site.store.uploads.most_parts_at_once.load(SeqCst), at_once);
    }
}

#[test]
fn a_small_file_takes_one_request() {
    let site = Site::bucket();
    let keys: Vec<_> = (0..1000).map(|key| format!("k={key}")).collect();
    let rows: Vec<_> = keys.iter().map(|key| (key.as_str(), "a")).collect();
    site.job("t").write(&rows).unwrap();
    let mut calls = site.faults().clear();
    calls.retain(|call| call.action != "replace");
    assert_eq!(calls.len(), 1000 + 10);
    site.job("t").write(&rows[..1]).unwrap();
    assert_eq!(site.faults().clear().len(), 1 + 2);
    assert_eq!(site.rows().len(), 1001);
}

#[test]
fn an_abort_does_not_wait_for_parts_and_ends_files_still_open() {
    let site = Site::bucket();
    *site.store.uploads.part_latency.lock() = Duration::from_secs(600);
    let staging = site.job("t").begin().unwrap();
    let mut file = staging.create("k=1", 0).unwrap();
    file.append(&[pattern(17 * MIB)]).unwrap();
    assert_eq!(site.open_uploads(), 1);
    let started = Instant::now();
    staging.abort();
    assert!(started.elapsed() < Duration::from_secs(60));
    assert_fails(file.finish(&[pattern(9 * MIB)]), "the write has ended");
    site.assert_only(&[]);
}

#[test]
fn a_store_without_conditional_writes_works() {
    let site = Site::bucket();
    site.faults().set(|call| match &*call.action {
        "put" => Fate::Fail(ErrorKind::Unsupported),
        _ => Fate::Pass,
    });
    for row in ["old", "new"] {
        let job = site.job("t").mode(Overwrite);
        job.write(&[("k=1", row), ("k=2", row)]).unwrap();
    }
    site.assert_only(&["t/k=1:new", "t/k=2:new"]);
}

#[test]
fn the_root_of_a_bucket_and_directory_markers_are_fine() {
    let site = Site::bucket();
    site.put("k=1", "");
    site.put("k=1/old.parquet", "old");
    site.job("")
        .mode(Overwrite)
        .write(&[("k=1", "new")])
        .unwrap();
    site.assert_only(&["k=1:new"]);
}

#[test]
fn a_key_that_no_store_takes_is_refused_before_the_commit() {
    let staging = Site::bucket().job("t").begin().unwrap();
    let deep = vec![format!("k={}", "v".repeat(250)); 4].join("/");
    assert_fails(staging.create(&deep, 0), "over 1024 bytes");
    assert_fails(staging.create("k=\n", 0), "illegal character");
}
