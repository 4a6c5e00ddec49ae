//! Breaks a small write at each of its calls in turn, in each mode and on both back ends.

use super::faults::{BROKEN, Call, Fate};
use super::fixture::*;
use crate::store::WriteMode::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Trouble {
    OneFailure,
    OneLostReply,
    /// No call has any effect from some point on, which is what `kill -9` looks like to a store.
    Crash,
}

impl Trouble {
    fn at(self, number: usize) -> impl Fn(&Call) -> Fate + Send + Sync + 'static {
        move |call| match self {
            Self::OneFailure if call.number == number => BROKEN,
            Self::OneLostReply if call.number == number => Fate::LoseReply,
            Self::Crash if call.number >= number => BROKEN,
            _ => Fate::Pass,
        }
    }
}

/// Fills a site and returns the job to break, with its rows.
type Scenario = fn(&Site) -> (Job, Rows<'static>);

const NEW: Rows = &[("k=1", "a"), ("k=3", "b"), ("k=3", "c")];

fn old_table(site: &Site) -> Job {
    site.put("t/k=1/old.parquet", "old");
    site.put("t/k=2/old.parquet", "old");
    site.job("t")
}

fn with_earlier_run(site: &Site) -> Job {
    let mut job = old_table(site).id("run");
    job.settings.sync = false;
    job.write(&[("k=1", "earlier"), ("k=4", "earlier")])
        .unwrap();
    job.settings.sync = true;
    job
}

const SCENARIOS: &[(&str, Scenario)] = &[
    ("new table", |site| (site.job("a/t"), NEW)),
    ("new key directory", |site| (site.job("t/j=1"), NEW)),
    ("append", |site| (old_table(site), NEW)),
    ("append one file", |site| (old_table(site), &NEW[1..2])),
    ("append in parts", |site| {
        (old_table(site), &[("k=1", "a"), ("k=3", LARGE)])
    }),
    ("write id", |site| (with_earlier_run(site), NEW)),
    ("overwrite", |site| (old_table(site).mode(Overwrite), NEW)),
    ("overwrite with nothing", |site| {
        (old_table(site).mode(Overwrite), &[])
    }),
    ("overwrite partitions", |site| {
        (old_table(site).mode(OverwritePartitions), NEW)
    }),
    ("error if exists", |site| {
        (site.job("t").mode(ErrorIfExists), NEW)
    }),
    ("single file", |site| {
        site.put("x.parquet", "old");
        (site.job("x.parquet"), &[("", "new")])
    }),
];

fn sweep(new_site: fn() -> Site, trouble: Trouble) {
    for (name, scenario) in SCENARIOS {
        let site = new_site();
        let (job, rows) = scenario(&site);
        let old = site.rows();
        site.faults().clear();
        job.write(rows).unwrap();
        let calls = site.faults().clear();
        let new = site.rows();
        assert_ne!(old, new);
        for Call {
            number,
            action,
            path,
        } in calls
        {
            let case = format!("{name}: {trouble:?} at call {number}, {action} {path}");
            let site = new_site();
            let (job, rows) = scenario(&site);
            let before = site.files();
            site.faults().set(trouble.at(number));
            let result = job.write(rows);
            site.faults().clear();

            let message = result.as_ref().err().map(|error| error.to_string());
            let says = |words| message.as_ref().is_some_and(|it| it.contains(words));
            assert!(
                result.is_ok() || says("injected fault"),
                "{case}: {message:?}"
            );
            if result.is_ok() {
                assert_eq!(site.rows(), new, "{case}");
            } else if trouble == Trouble::OneFailure && !says(" published") {
                assert!(site.files() == before, "{case}: {:?}", site.files().keys());
            }
            if trouble != Trouble::Crash {
                assert_eq!(site.open_uploads(), 0, "{case}");
            }

            job.settle().expect(&case);
            let settled = site.rows();
            assert!(settled == old || settled == new, "{case}: {settled:?}");
            if result.is_ok() || says("are published") {
                assert_eq!(settled, new, "{case}");
            } else if trouble == Trouble::OneLostReply && !job.target.single_file {
                assert_eq!(settled, old, "{case}: {message:?}");
            }

            let may_repeat = job.settings.write_id.is_some()
                || matches!(job.settings.write_mode, Overwrite | OverwritePartitions);
            if settled == old || may_repeat {
                job.write(rows).expect(&case);
            }
            job.clear_dead_writes();
            assert_eq!(site.rows(), new, "{case}");
            // An owner file without a witness is given a long time to show life.
            let is_unwitnessed = site
                .files()
                .iter()
                .any(|(path, contents)| path.ends_with(".owner") && contents.ends_with(b"null}"));
            let leftovers = site.leftovers();
            assert!(
                leftovers.is_empty() || is_unwitnessed,
                "{case}: {leftovers:?}"
            );
        }
    }
}

#[test]
fn local_failures() {
    sweep(Site::local, Trouble::OneFailure);
}

#[test]
fn local_lost_replies() {
    sweep(Site::local, Trouble::OneLostReply);
}

#[test]
fn local_crashes() {
    sweep(Site::local, Trouble::Crash);
}

#[test]
fn bucket_failures() {
    sweep(Site::bucket, Trouble::OneFailure);
}

#[test]
fn bucket_lost_replies() {
    sweep(Site::bucket, Trouble::OneLostReply);
}

#[test]
fn bucket_crashes() {
    sweep(Site::bucket, Trouble::Crash);
}

#[test]
fn settling_can_itself_crash_anywhere() {
    let back = ["t/k=1:old", "t/k=2:old"].as_slice();
    let forward = ["t/k=1:a", "t/k=3:b", "t/k=3:c"].as_slice();
    for new_site in BOTH {
        for (last_step, expected) in [(".outcome", back), ("k=2/old.parquet", forward)] {
            for number in 0.. {
                let site = new_site();
                let job = old_table(&site).mode(Overwrite);
                super::recovery::crash_at(&site, &job, NEW, last_step);
                site.faults().set(Trouble::Crash.at(number));
                let _ = job.settle();
                let was_undisturbed = site.faults().clear().len() <= number;
                job.clear_dead_writes();
                site.assert_only(expected);
                if was_undisturbed {
                    break;
                }
            }
        }
    }
}
