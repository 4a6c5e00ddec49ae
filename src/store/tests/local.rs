//! Links, descriptors, syncs and call counts on a file system.

use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use std::{fs, thread};

use bytes::Bytes;

use super::faults::{Call, Fate};
use super::fixture::*;
use crate::store::WriteMode::*;

const TWO: Rows = &[("k=1", "a"), ("k=2", "b")];

fn fail(site: &Site, action: &'static str, kind: ErrorKind) {
    let fate = move |call: &Call| {
        if call.action == action {
            Fate::Fail(kind)
        } else {
            Fate::Pass
        }
    };
    site.faults().set(fate);
}

/// Appends to `keys` files in turn, three times over, from several threads.
fn write_interleaved(job: &Job, keys: usize) {
    let staging = job.begin().unwrap();
    let write_share = |thread: usize| {
        let create = |key| staging.create(&format!("k={key}"), 0).unwrap();
        let mut files: Vec<_> = (thread..keys).step_by(4).map(create).collect();
        for piece in ["a", "b", "c"] {
            for file in &mut files {
                file.append(&[piece.into()]).unwrap();
            }
        }
        Vec::from_iter(files.into_iter().map(|file| file.finish(&[]).unwrap()))
    };
    let files = thread::scope(|scope| {
        let threads = [0, 1, 2, 3].map(|thread| scope.spawn(move || write_share(thread)));
        threads.map(|thread| thread.join().unwrap()).concat()
    });
    staging.commit(files).unwrap();
}

fn assert_interleaved(site: &Site, files: usize) {
    let rows = site.rows();
    assert_eq!(rows.len(), files);
    assert!(rows.iter().all(|row| row.ends_with(":abc")));
}

#[test]
fn the_open_file_cap_holds_and_still_gives_one_file_a_key() {
    for cap in [1, 2, 9] {
        let site = Site::local();
        let mut job = site.job("t");
        job.settings.max_open_files = Some(cap);
        assert!((1..=cap).contains(&job.begin().unwrap().concurrency()));
        site.faults().clear();
        write_interleaved(&job, 50);
        assert_interleaved(&site, 50);
        let mut open = 0;
        for call in site.faults().clear() {
            match &*call.action {
                _ if !call.path.ends_with(".parquet") => {}
                "create" | "open" => open += 1,
                "close" => open -= 1,
                _ => {}
            }
            assert!(open <= cap);
        }
    }
}

#[test]
fn writes_share_a_low_descriptor_limit() {
    const IN_CHILD: &str = "STORE_TEST_HAS_LOW_LIMIT";
    if std::env::var_os(IN_CHILD).is_none() {
        let child = Command::new("sh")
            .args(["-c", r#"ulimit -n 256 && exec "$0" "$1""#])
            .arg(std::env::current_exe().unwrap())
            .arg("writes_share_a_low_descriptor_limit")
            .env(IN_CHILD, "1")
            .output()
            .unwrap();
        let report = String::from_utf8_lossy(&child.stdout);
        return assert!(report.contains("1 passed"), "{report}");
    }
    let site = Site::local();
    thread::scope(|scope| {
        for _ in 0..4 {
            let mut job = site.job("t");
            job.settings.max_open_files = Some(1000);
            scope.spawn(move || write_interleaved(&job, 300));
        }
    });
    assert_interleaved(&site, 1200);
}

#[test]
fn a_new_table_takes_six_calls_a_file_and_one_rename() {
    let site = Site::local();
    let staging = site.job("t").begin().unwrap();
    site.faults().clear();
    let write = |key| {
        staging
            .create(&format!("k={key}"), 0)?
            .finish(&["a".into(), "b".into()])
    };
    let files: Vec<_> = (0..100).map(|key| write(key).unwrap()).collect();
    let count_calls = || {
        site.faults()
            .clear()
            .iter()
            .filter(|it| it.action != "touch")
            .count()
    };
    assert!(count_calls() <= 600);
    staging.commit(files).unwrap();
    assert!(count_calls() <= 12);
    assert_eq!(site.rows().len(), 100);
}

#[test]
fn slow_calls_of_a_commit_overlap() {
    let site = Site::local();
    fs::create_dir(site.path("t")).unwrap();
    let keys: Vec<_> = (0..300).map(|key| format!("k={key}")).collect();
    let rows: Vec<_> = keys.iter().map(|key| (key.as_str(), "a")).collect();
    let (staging, files) = site.job("t").stage(&rows).unwrap();
    let (now, most) = (AtomicUsize::new(0), Arc::new(AtomicUsize::new(0)));
    let seen = Arc::clone(&most);
    site.faults().set(move |call| {
        if call.publishes(".parquet") {
            seen.fetch_max(now.fetch_add(1, SeqCst) + 1, SeqCst);
            thread::sleep(Duration::from_millis(50));
            now.fetch_sub(1, SeqCst);
        }
        Fate::Pass
    });
    staging.commit(files).unwrap();
    assert!(most.load(SeqCst) >= 32);
}

#[test]
fn more_parts_than_one_call_takes_are_all_written() {
    let site = Site::local();
    let parts: Vec<Bytes> = (0..5000)
        .map(|part| vec![part as u8; part % 7].into())
        .collect();
    let staging = site.job("x.parquet").begin().unwrap();
    let file = staging.create("", 0).unwrap().finish(&parts).unwrap();
    staging.commit(vec![file]).unwrap();
    assert_eq!(site.files()["x.parquet"], parts.concat());
}

#[test]
fn a_file_cannot_be_finished_after_a_failed_append() {
    let site = Site::local();
    let staging = site.job("t").begin().unwrap();
    let mut file = staging.create("k=1", 0).unwrap();
    fail(&site, "write", ErrorKind::StorageFull);
    assert_eq!(
        file.append(&["a".into()]).unwrap_err().kind(),
        ErrorKind::StorageFull
    );
    site.faults().clear();
    assert_fails(file.finish(&["b".into()]), "an earlier write");
}

/// Checks that calls with these actions and path endings came in this order.
#[track_caller]
fn assert_order(calls: &[Call], steps: &[(&str, &str)]) {
    let mut calls = calls.iter();
    for (action, ending) in steps {
        let found = calls.any(|call| call.action == *action && call.path.ends_with(ending));
        assert!(found, "{action} {ending} is missing or out of order");
    }
}

#[test]
fn each_step_is_synced_before_the_next_relies_on_it() {
    const SYNC: &str = "sync the directory";
    let site = Site::local();
    // Nothing is synced on tmpfs, where the temporary directory may lie.
    let hide_file_system = || fail(&site, "identify the file system of", ErrorKind::Other);
    hide_file_system();
    let mut job = site.job("a/t").keys(&["k", "j"]).mode(Overwrite);
    job.write(&[("k=1/j=1", "old")]).unwrap();
    let calls = site.faults().clear();
    assert_order(
        &calls,
        &[
            ("sync", ".parquet"),
            (SYNC, "j=1"),
            (SYNC, "k=1"),
            ("rename to", "a/t"),
            (SYNC, "a"),
        ],
    );

    hide_file_system();
    job.write(&[("k=2/j=1", "new")]).unwrap();
    assert_order(
        &site.faults().clear(),
        &[
            ("sync", "/0/0"),
            ("sync", ".tmp"),
            ("link", ".commit"),
            (SYNC, ".staging"),
            ("link", ".parquet"),
            (SYNC, "k=2/j=1"),
            ("link", ".outcome"),
            (SYNC, ".staging"),
            ("remove", ".parquet"),
            (SYNC, "a/t"),
            ("remove", ".commit"),
            (SYNC, ".staging"),
            ("remove", ".outcome"),
        ],
    );

    job.settings.sync = false;
    job.write(&[("k=3/j=1", "newer")]).unwrap();
    assert!(
        !site
            .faults()
            .clear()
            .iter()
            .any(|call| call.action.starts_with("sync"))
    );
}

#[test]
fn publishing_works_without_hard_links_and_across_file_systems() {
    for kind in [ErrorKind::Unsupported, ErrorKind::CrossesDevices] {
        let site = Site::local();
        site.put("t/k=1/old.parquet", "old");
        fail(&site, "link", kind);
        site.job("t").mode(Overwrite).write(TWO).unwrap();
        site.assert_only(&["t/k=1:a", "t/k=2:b"]);
    }
}

#[test]
fn staging_lies_beside_the_real_table() {
    let site = Site::local();
    site.put("real/t/k=1/old.parquet", "old");
    symlink(site.path("real/t"), site.path("alias")).unwrap();
    for target in ["alias", "alias/k=1", "real/t/k=2", "real/t/k=1/x.parquet"] {
        let _write = site.job(target).stage(&[("", "staged")]).unwrap();
        let leftovers = site.leftovers();
        assert!(leftovers.len() > 2);
        assert!(
            leftovers
                .iter()
                .all(|path| path.starts_with("real/.t.staging"))
        );
    }
    site.job("alias").mode(Overwrite).write(TWO).unwrap();
    site.assert_only(&["real/t/k=1:a", "real/t/k=2:b"]);
    assert!(site.path("alias").is_symlink());
}

#[test]
fn a_name_too_long_for_a_sibling_is_staged_inside() {
    let (site, table) = (Site::local(), "t".repeat(255));
    drop(site.job(&table).stage(TWO).unwrap());
    assert!(site.files().is_empty());
    let (staging, files) = site.job(&table).stage(TWO).unwrap();
    assert!(site.rows().is_empty());
    staging.commit(files).unwrap();
    site.assert_only(&[&format!("{table}/k=1:a"), &format!("{table}/k=2:b")]);
}

#[test]
fn nothing_is_removed_through_a_link() {
    let site = Site::local();
    site.put("outside/old.parquet", "keep");
    site.put("t/k=1/old.parquet", "old");
    let (staging, files) = site.job("t").mode(Overwrite).stage(&TWO[1..]).unwrap();
    fs::remove_dir_all(site.path("t/k=1")).unwrap();
    symlink(site.path("outside"), site.path("t/k=1")).unwrap();
    staging.commit(files).unwrap();
    assert_fails(
        site.job("t").mode(Overwrite).begin(),
        "k=1 is a symbolic link",
    );
    assert_fails(site.job("t").id("run").begin(), "k=1 is a symbolic link");
    site.assert_only(&["outside:keep", "t/k=2:b"]);
}

#[test]
fn a_target_of_the_wrong_kind_is_refused_at_once() {
    let site = Site::local();
    site.put("file", "keep");
    site.put("directory.parquet/file", "keep");
    symlink(site.path("nowhere"), site.path("dangling")).unwrap();
    let before = site.files();
    assert_fails(site.job("file").begin(), "file is not a directory");
    assert_fails(site.job("file/t").begin(), "file is not a directory");
    assert_fails(site.job("dangling").begin(), "link to nothing");
    assert_fails(site.job("directory.parquet").begin(), "it is a directory");
    assert_eq!(site.files(), before);
}

#[test]
fn a_file_in_the_way_of_a_key_directory_undoes_the_commit() {
    let site = Site::local();
    site.put("t/k=2", "in the way");
    let before = site.files();
    assert_fails(site.job("t").write(TWO), "k=2");
    assert_eq!(site.files(), before);
}
