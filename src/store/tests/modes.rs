//! What each mode does, on both back ends.

use super::faults::Fate;
use super::fixture::*;
use crate::store::WriteMode::*;
use crate::store::sample_file;

const TWO: Rows = &[("k=1", "a"), ("k=2", "b")];

fn sites() -> [Site; 2] {
    BOTH.map(|site| site())
}

#[test]
fn nothing_shows_before_the_commit() {
    for site in sites() {
        for before in [&[][..], &["t/k=1:a", "t/k=2:large"]] {
            let rows = [("k=1", "a"), ("k=2", LARGE)];
            let (staging, files) = site.job("t").stage(&rows).unwrap();
            assert_eq!(site.rows(), before);
            assert_eq!(files[1].bytes, (8 * MIB + LARGE.len()) as u64);
            staging.commit(files.clone()).unwrap();
            let published = site.files();
            for file in files {
                assert_eq!(
                    published[&format!("t/{}", file.path)].len() as u64,
                    file.bytes
                );
            }
        }
        site.assert_only(&["t/k=1:a", "t/k=1:a", "t/k=2:large", "t/k=2:large"]);
    }
}

#[test]
fn an_abort_or_empty_input_leaves_not_even_a_parent() {
    for site in sites() {
        let job = site.job("a/b/t/j=1");
        let (staging, files) = job.stage(&[("k=1", "a"), ("k=2", LARGE)]).unwrap();
        staging.abort();
        staging.abort();
        assert_fails(staging.commit(files), "already ended");
        assert!(site.files().is_empty());
        drop(job.stage(&[("k=2", LARGE)]).unwrap());
        job.write(&[]).unwrap();
        assert!(site.files().is_empty());
        assert_eq!(site.open_uploads(), 0);
        job.write(TWO).unwrap();
        site.assert_only(&["a/b/t/j=1/k=1:a", "a/b/t/j=1/k=2:b"]);
    }
}

#[test]
fn names_sort_in_write_order_and_are_never_hidden() {
    for site in sites() {
        let words: Vec<_> = (0..12).map(|row| format!("{row} ")).collect();
        let rows: Vec<_> = words.iter().map(|word| ("", word.trim_end())).collect();
        site.job("t").keys(&[]).id("_x").write(&rows).unwrap();
        let mut files = site.files();
        files.retain(|path, _| path.starts_with("t/part-"));
        assert_eq!(Vec::from_iter(files.into_values()), words);
    }
}

#[test]
fn overwrite_replaces_what_was_there_when_it_began() {
    for site in sites() {
        let job = site.job("t");
        job.write(&[("k=1", "a"), ("k=1", "b"), ("k=2", "c")])
            .unwrap();
        site.put("t/_SUCCESS", "");
        site.put("t/k=1/.x.parquet.crc", "");
        let overwrite = job.clone().mode(Overwrite);
        let (staging, files) = overwrite.stage(&[("k=1", "new")]).unwrap();
        job.write(&[("k=3", "meanwhile")]).unwrap();
        staging.commit(files).unwrap();
        site.assert_only(&["t/k=1:new", "t/k=3:meanwhile"]);
        assert!(!site.files().contains_key("t/k=2"));
        overwrite.write(&[]).unwrap();
        site.assert_only(&[]);
        assert!(site.files().contains_key("t/_SUCCESS"));
    }
}

#[test]
fn overwrite_refuses_a_target_with_anything_else() {
    let strangers = [
        "notes.txt",
        "x.parquet",
        "j=1/x.parquet",
        "k=1/j=1/x.parquet",
        "kk=1/x.parquet",
        "k=1/x.csv",
    ];
    for stranger in strangers {
        for site in sites() {
            site.put(&format!("t/{stranger}"), "keep");
            let before = site.files();
            for mode in [Overwrite, OverwritePartitions] {
                assert_fails(site.job("t").mode(mode).begin(), "k=*/*.parquet");
            }
            assert_eq!(site.files(), before);
        }
    }
}

#[test]
fn overwrite_partitions_leaves_the_neighbours() {
    for site in sites() {
        let job = site.job("t").keys(&["k", "é/x"]);
        site.put("t/k=a b/é%2Fx=1/other-writer.parquet", "stale");
        job.write(&[("k=a%20b/%C3%A9%2Fx=2", "a"), ("k=c/%C3%A9%2Fx=1", "b")])
            .unwrap();
        let job = job.mode(OverwritePartitions);
        job.write(&[]).unwrap();
        assert_eq!(site.rows().len(), 3);
        job.write(&[("k=a%20b/%C3%A9%2Fx=1", "new")]).unwrap();
        site.assert_only(&[
            "t/k=a%20b/%C3%A9%2Fx=1:new",
            "t/k=a%20b/%C3%A9%2Fx=2:a",
            "t/k=c/%C3%A9%2Fx=1:b",
        ]);
    }
}

#[test]
fn a_target_is_not_a_prefix_of_its_neighbours() {
    for site in sites() {
        for table in ["t", "t2"] {
            site.job(table).write(TWO).unwrap();
        }
        site.job("t").mode(Overwrite).write(&[]).unwrap();
        site.assert_only(&["t2/k=1:a", "t2/k=2:b"]);
    }
}

#[test]
fn error_if_exists_looks_at_the_beginning_and_at_the_commit() {
    for site in sites() {
        let job = site.job("t").mode(ErrorIfExists);
        let (loser, files) = job.stage(&[("k=3", "late")]).unwrap();
        job.clone().id("first").write(TWO).unwrap();
        assert_fails(loser.commit(files), "already exists");
        assert_fails(job.begin(), "already exists");
        site.assert_only(&["t/k=1:a", "t/k=2:b"]);
        job.id("first").write(&[("k=1", "again")]).unwrap();
        site.assert_only(&["t/k=1:again"]);
    }
}

#[test]
fn a_write_id_replaces_its_own_files_only() {
    for site in sites() {
        for id in ["run", "Run", "run-2", "2-run"] {
            site.job("t")
                .id(id)
                .write(&[("k=1", id), ("k=2", id)])
                .unwrap();
        }
        site.put("t/k=1/part-0-0.run.parquet", "foreign");
        let job = site.job("t").id("run");
        let (slow, files) = job.stage(&[("k=3", "last")]).unwrap();
        job.write(&[("k=4", "overtaken")]).unwrap();
        slow.commit(files).unwrap();
        site.assert_only(&[
            "t/k=1:2-run",
            "t/k=1:Run",
            "t/k=1:foreign",
            "t/k=1:run-2",
            "t/k=2:2-run",
            "t/k=2:Run",
            "t/k=2:run-2",
            "t/k=3:last",
        ]);
    }
}

#[test]
fn a_single_file_is_replaced_unless_the_mode_forbids_it() {
    for site in sites() {
        let job = site.job("d/x.parquet");
        let careful = job.clone().mode(ErrorIfExists);
        let (loser, files) = careful.stage(&[("", "late")]).unwrap();
        careful.write(&[("", "first")]).unwrap();
        assert_fails(loser.commit(files), "x.parquet");
        assert_fails(careful.begin(), "already exists");
        drop(job.stage(&[("", "dropped")]).unwrap());
        site.assert_only(&["d:first"]);
        job.write(&[("", "second")]).unwrap();
        site.assert_only(&["d:second"]);
        assert_fails(job.begin().unwrap().create("", 1), "one file");
    }
}

#[test]
fn appends_at_once_never_collide() {
    for site in sites() {
        let job = site.job("new/t");
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    for _ in 0..10 {
                        drop(job.stage(TWO).unwrap());
                        job.write(TWO).unwrap();
                        job.clear_dead_writes();
                    }
                });
            }
        });
        site.assert_only(&[["new/t/k=1:a"; 80], ["new/t/k=2:b"; 80]].concat());
    }
}

#[test]
fn only_the_files_given_to_the_commit_are_published() {
    for site in sites() {
        let rows = [("k=1", "a"), ("k=2", "b"), ("k=3", LARGE)];
        let (staging, files) = site.job("t").stage(&rows).unwrap();
        staging.commit(files[..2].to_vec()).unwrap();
        site.assert_only(&["t/k=1:a", "t/k=2:b"]);
        let twice = site.job("t").stage(TWO).unwrap();
        assert_fails(twice.0.commit(vec![twice.1[0].clone(); 2]), "twice");
        assert_fails(
            site.job("t").begin().unwrap().commit(files),
            "another write",
        );
        site.assert_only(&["t/k=1:a", "t/k=2:b"]);
    }
}

#[test]
fn a_directory_cannot_lead_out_of_the_target() {
    for site in sites() {
        let staging = site.job("t").begin().unwrap();
        for directory in ["..", "k=1/../..", "/k=1", &"k".repeat(256)] {
            assert_fails(staging.create(directory, 0), "cannot make");
        }
    }
}

#[test]
fn an_unwritable_parent_moves_staging_inside_the_table() {
    for site in sites() {
        site.put("t/k=1/old.parquet", "old");
        site.faults()
            .set(|call| match call.path.starts_with(".t.staging") {
                true => Fate::Fail(std::io::ErrorKind::PermissionDenied),
                false => Fate::Pass,
            });
        let job = site.job("t").mode(Overwrite);
        let (staging, files) = job.stage(TWO).unwrap();
        assert_eq!(site.rows(), ["t/k=1:old"]);
        drop(job.begin().unwrap());
        staging.commit(files).unwrap();
        site.assert_only(&["t/k=1:a", "t/k=2:b"]);
        let calls = site.faults().clear();
        assert!(
            calls
                .iter()
                .any(|call| call.publishes(".commit") && call.path.starts_with("t/.staging/"))
        );
    }
}

#[test]
fn a_sample_is_a_data_file_with_its_keys() {
    for site in sites() {
        let job = site.job("t");
        let sample = || sample_file(&job.target, runtime()).unwrap();
        assert!(sample().is_none());
        for other in [
            "_SUCCESS",
            "_temporary/x.parquet",
            "a%2Fb=0/.x.parquet",
            "backup/x.parquet",
        ] {
            site.put(&format!("t/{other}"), "no");
        }
        site.put("t/a%2Fb=0/c=0/empty.parquet", "");
        assert!(sample().is_none());
        site.put("t/a%2Fb=1/c=x=y/data.parquet", "four");
        let file = sample().unwrap();
        assert_eq!(
            file.path.as_ref(),
            format!("{}/a%2Fb=1/c=x=y/data.parquet", job.target.path)
        );
        assert_eq!(
            (file.size, file.key_names),
            (4, vec!["a/b".into(), "c".into()])
        );
    }
}
