//! Dead writes, live writes, and writes that are wrongly taken for dead.

use std::io::ErrorKind;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::faults::{BROKEN, Call, Fate};
use super::fixture::*;
use crate::store::WriteMode::*;
use crate::store::attempt::Attempt;
use crate::store::backend;
use crate::store::commit::settle_commit;
use crate::store::layout::attempt_of;

const NEW: Rows = &[("k=1", "a"), ("k=2", "b")];
const NEW_ROWS: &[&str] = &["t/k=1:a", "t/k=2:b"];
const ATTEMPT: &str = ".t.staging/0123456789abcdef0123456789ab";

/// Runs a write that dies on its first try to make or remove a path that ends in `suffix`.
pub fn crash_at(site: &Site, job: &Job, rows: Rows, suffix: &'static str) {
    let is_dead = AtomicBool::new(false);
    site.faults().set(move |call| {
        let is_fatal =
            call.publishes(suffix) || call.action == "remove" && call.path.ends_with(suffix);
        match is_dead.fetch_or(is_fatal, SeqCst) || is_fatal {
            true => BROKEN,
            false => Fate::Pass,
        }
    });
    assert_fails(job.write(rows), "injected fault");
    site.faults().clear();
}

/// Holds the first call that `when` picks until `meanwhile` has run.
fn pause(
    site: &Site,
    when: impl Fn(&Call) -> bool + Send + Sync + 'static,
    meanwhile: impl Fn() + Send + Sync + 'static,
) {
    let has_paused = AtomicBool::new(false);
    site.faults().set(move |call| {
        if when(call) && !has_paused.swap(true, SeqCst) {
            std::thread::scope(|scope| scope.spawn(&meanwhile).join().unwrap());
        }
        Fate::Pass
    });
}

fn with_old_file() -> [(Site, Job); 2] {
    BOTH.map(|new_site| {
        let site = new_site();
        site.put("t/k=1/old.parquet", "old");
        let job = site.job("t").mode(Overwrite);
        (site, job)
    })
}

/// Does what a write on another machine does once the lease of the only attempt has run out.
fn take_for_dead(job: &Job) {
    let (backend, layout) = backend::open(&job.target, runtime()).unwrap();
    let area = layout.areas().remove(0);
    let name = attempt_of(&backend.list(&area).unwrap()[0])
        .unwrap()
        .to_owned();
    let attempt = Attempt { area, name };
    settle_commit(&*backend, layout.root(), &attempt, false).unwrap();
    attempt.clear(&*backend).unwrap();
}

fn put_record(site: &Site, version: u32, add: &str) {
    let record = format!(
        r#"{{"version":{version},"target":"","new_levels":0,"add":["{add}"],"remove":["k=1/old.parquet"]}}"#
    );
    site.put(&format!("{ATTEMPT}.commit"), &record);
}

#[test]
fn settling_nothing_takes_two_listings() {
    for (site, job) in with_old_file() {
        job.settle().unwrap();
        let calls = site.faults().clear();
        assert_eq!(
            calls.iter().filter(|call| call.action != "resolve").count(),
            2
        );
    }
}

#[test]
fn the_next_write_settles_before_it_lists() {
    for (site, job) in with_old_file() {
        crash_at(&site, &job, NEW, ".outcome");
        assert_eq!(site.rows().len(), 3);
        site.job("t").write(&[("k=3", "next")]).unwrap();
        site.assert_only(&["t/k=1:old", "t/k=3:next"]);
    }
}

#[test]
fn a_commit_to_a_key_directory_is_settled_from_the_table() {
    for (site, table) in with_old_file() {
        let job = site.job("t/k=1").keys(&[]).mode(Overwrite);
        crash_at(&site, &job, &[("", "new")], "old.parquet");
        table.settle().unwrap();
        site.assert_only(&["t/k=1:new"]);
    }
}

#[test]
fn a_failure_to_remove_old_files_says_so() {
    for (site, job) in with_old_file() {
        site.faults().set(|call| {
            match call.action == "remove" && call.path.ends_with("old.parquet") {
                true => Fate::Fail(ErrorKind::PermissionDenied),
                false => Fate::Pass,
            }
        });
        assert_fails(job.write(NEW), "removing the old files failed");
        assert_fails(job.begin(), "cannot settle an interrupted commit");
        site.faults().clear();
        job.write(NEW).unwrap();
        site.assert_only(NEW_ROWS);
    }
}

#[test]
fn settling_spares_a_file_that_was_written_again() {
    for (site, job) in with_old_file() {
        crash_at(&site, &job, NEW, "old.parquet");
        std::thread::sleep(std::time::Duration::from_millis(20));
        site.put("t/k=1/old.parquet", "rewritten");
        job.settle().unwrap();
        site.assert_only(&["t/k=1:a", "t/k=1:rewritten", "t/k=2:b"]);
    }
}

#[test]
fn a_full_disk_does_not_stop_settling() {
    let [(site, job), _] = with_old_file();
    crash_at(&site, &job, NEW, ".outcome");
    site.faults().set(|call| match &*call.action {
        "create" | "write" => Fate::Fail(ErrorKind::StorageFull),
        _ => Fate::Pass,
    });
    assert_eq!(job.clear_dead_writes(), 1);
    site.assert_only(&["t/k=1:old"]);
}

#[test]
fn a_live_write_is_left_alone_even_in_its_commit() {
    for (site, job) in with_old_file() {
        let (staging, files) = job.stage(NEW).unwrap();
        assert_eq!(job.clear_dead_writes(), 0);
        let other = job.clone();
        pause(
            &site,
            |call| call.publishes(".outcome"),
            move || assert_eq!(other.clear_dead_writes(), 0),
        );
        staging.commit(files).unwrap();
        site.faults().clear();
        site.assert_only(NEW_ROWS);
    }
}

#[test]
fn without_a_lock_the_heartbeat_shows_life() {
    let [(site, job), _] = with_old_file();
    let (other, has_paused) = (job.clone(), AtomicBool::new(false));
    site.faults().set(move |call| {
        if call.publishes(".outcome") && !has_paused.swap(true, SeqCst) {
            assert_eq!(other.clear_dead_writes(), 0);
        }
        match &*call.action {
            "lock" => Fate::Fail(ErrorKind::Unsupported),
            _ => Fate::Pass,
        }
    });
    job.write(NEW).unwrap();
    let watched = |call: &&Call| call.action == "read" && call.path.ends_with(".owner");
    assert!(site.faults().clear().iter().filter(watched).count() >= 2);
    site.assert_only(NEW_ROWS);
}

#[test]
fn a_silent_commit_from_another_machine_is_undone_after_its_lease() {
    for (site, job) in with_old_file() {
        site.put(
            &format!("{ATTEMPT}.owner"),
            r#"{"witness":"lock elsewhere 1"}"#,
        );
        site.put("t/k=2/new.parquet", "half");
        put_record(&site, 1, "k=2/new.parquet");
        let started = std::time::Instant::now();
        job.settle().unwrap();
        assert!(started.elapsed().as_millis() > 500);
        site.assert_only(&["t/k=1:old"]);
    }
}

#[test]
fn staged_files_from_another_machine_go_after_long_silence_or_a_rerun() {
    let site = Site::local();
    let plant = |silent_for| {
        let owner = format!("{ATTEMPT}.owner");
        site.put(&owner, r#"{"write_id":"run","witness":"lock elsewhere 1"}"#);
        site.put(&format!("{ATTEMPT}/0/0"), "staged");
        let renewed = std::time::SystemTime::now() - std::time::Duration::from_secs(silent_for);
        let owner = std::fs::File::open(site.path(&owner)).unwrap();
        owner.set_modified(renewed).unwrap();
    };
    plant(60);
    assert_eq!(site.job("t").clear_dead_writes(), 0);
    site.job("t").id("other").write(&[]).unwrap();
    assert_eq!(site.leftovers().len(), 5);
    site.job("t").id("run").write(NEW).unwrap();
    site.assert_only(NEW_ROWS);
    plant(3600);
    assert_eq!(site.job("t").clear_dead_writes(), 1);
    site.assert_only(NEW_ROWS);
}

#[test]
fn a_write_taken_for_dead_at_any_step_loses_no_row() {
    for back_end in 0..2 {
        let mut outcomes = std::collections::HashSet::new();
        for number in 0.. {
            let (site, job) = with_old_file()[back_end].clone();
            let (staging, files) = job.stage(NEW).unwrap();
            let (other, watcher) = (job.clone(), site.clone());
            pause(
                &site,
                move |call| call.number == number,
                move || {
                    if watcher
                        .leftovers()
                        .iter()
                        .any(|path| path.ends_with(".commit"))
                    {
                        take_for_dead(&other);
                    }
                },
            );
            let result = staging.commit(files);
            let calls = site.faults().clear().len();
            job.clear_dead_writes();
            site.assert_only(if result.is_ok() {
                NEW_ROWS
            } else {
                &["t/k=1:old"]
            });
            outcomes.insert(result.is_ok());
            if calls <= number {
                break;
            }
        }
        assert_eq!(outcomes.len(), 2);
    }
}

#[test]
fn a_write_whose_staging_was_cleared_publishes_nothing() {
    let site = Site::local();
    let job = site.job("t");
    let (staging, files) = job.stage(NEW).unwrap();
    take_for_dead(&job);
    assert_fails(
        staging.create("k=3", 0).unwrap().finish(&[]),
        "No such file",
    );
    assert_fails(staging.commit(files), "No such file");
    assert!(site.files().is_empty());
}

#[test]
fn a_record_that_cannot_be_trusted_removes_nothing() {
    let records = [
        (2, "k=1/old.parquet", "not 2"),
        (1, "../outside.parquet", "no file of the table"),
    ];
    for (version, add, complaint) in records {
        for (site, job) in with_old_file() {
            site.put("outside.parquet", "keep");
            put_record(&site, version, add);
            assert_fails(job.settle(), complaint);
            assert_eq!(site.rows(), [":keep", "t/k=1:old"]);
        }
    }
}

#[test]
fn a_write_that_wakes_while_it_is_being_undone_goes_back_too() {
    for (site, job) in with_old_file() {
        let settler = site.clone();
        let decide_back = move || {
            let leftovers = settler.leftovers();
            let attempt = leftovers.iter().find_map(|it| it.strip_suffix(".commit"));
            settler.put(&format!("{}.outcome", attempt.unwrap()), r#""back""#);
        };
        pause(&site, |call| call.publishes(".outcome"), decide_back);
        assert_fails(job.write(NEW), "another write undid its commit");
        site.faults().clear();
        site.assert_only(&["t/k=1:old"]);
    }
}
