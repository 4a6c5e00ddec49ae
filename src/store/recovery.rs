//! Deals with what dead writes left in the staging areas of a target.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};

use tokio::runtime::Handle;

use super::attempt::Attempt;
use super::backend::{self, Backend};
use super::commit::{Outcome, settle_commit};
use super::layout::{Layout, attempt_of, is_draft, join, name};
use super::liveness::Owner;
use super::workers::Workers;
use super::{Target, explain};

/// Takes each commit that died on this target wholly forward or wholly back, and logs which.
///
/// A commit from another machine is watched until it shows life, ends or runs out of its lease.
pub fn settle(target: &Target, runtime: &Handle) -> io::Result<()> {
    let (backend, layout) = backend::open(target, runtime)?;
    recover(&*backend, &layout, Scope::Commits).map(drop)
}

/// Settles dead commits and removes the staged files of dead writes, never of a live one.
/// Returns how many writes it cleared.
pub fn clear_dead_writes(target: &Target, runtime: &Handle) -> io::Result<usize> {
    let (backend, layout) = backend::open(target, runtime)?;
    let cleared = recover(&*backend, &layout, Scope::Everything)?;
    backend.prune(&layout.areas());
    Ok(cleared)
}

/// Which dead attempts to clear, besides those that died in their commit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scope<'a> {
    Commits,
    /// Those that are certainly dead, and earlier runs of the write that is beginning.
    BeforeWrite {
        write_id: Option<&'a str>,
    },
    Everything,
}

#[derive(PartialEq, Eq)]
enum Verdict {
    Leave,
    PresumedDead,
    CertainlyDead,
}

/// Returns how many attempts it cleared.
pub(super) fn recover(backend: &dyn Backend, layout: &Layout, scope: Scope) -> io::Result<usize> {
    let mut found = Vec::new();
    for area in layout.areas() {
        let entries = match backend.list(&area) {
            // Writes with our rights use one of the other areas.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => continue,
            entries => BTreeSet::from_iter(entries?),
        };
        if scope != Scope::Commits {
            // A live write whose draft goes makes another; one that stays harms no reader.
            let drafts = entries.iter().filter(|entry| is_draft(entry));
            let _ = backend.remove(&Vec::from_iter(drafts.map(|draft| join(&area, draft))));
        }
        let names = entries.iter().filter_map(|entry| attempt_of(entry));
        for attempt_name in BTreeSet::from_iter(names) {
            let attempt = Attempt {
                area: area.clone(),
                name: attempt_name.to_owned(),
            };
            let has_record = entries.contains(name(&attempt.record()));
            if has_record || scope != Scope::Commits {
                found.push((attempt, has_record));
            }
        }
    }
    let cleared = Workers::Exactly(16).map(&found, |(attempt, has_record)| {
        recover_attempt(backend, layout, attempt, *has_record, scope)
    })?;
    Ok(cleared.into_iter().filter(|cleared| *cleared).count())
}

fn recover_attempt(
    backend: &dyn Backend,
    layout: &Layout,
    attempt: &Attempt,
    has_record: bool,
    scope: Scope,
) -> io::Result<bool> {
    // Leftovers that no reader sees are no reason to refuse a write.
    let tolerate = |error: io::Error| match scope {
        Scope::Everything => Err(error),
        _ => {
            log::warn!("could not clear the leftovers of an earlier write: {error}");
            Ok(false)
        }
    };
    let verdict = match judge(backend, attempt, has_record, scope) {
        Ok(Verdict::Leave) => return Ok(false),
        Ok(verdict) => verdict,
        Err(error) if has_record => return Err(error),
        Err(error) => return tolerate(error),
    };
    // The listing is old by now: the commit may have begun or ended since.
    let mut outcome = None;
    if backend.status(&attempt.record())?.is_some() {
        let table = backend.show(layout.root());
        let is_certain = verdict == Verdict::CertainlyDead;
        outcome = settle_commit(backend, layout.root(), attempt, is_certain).map_err(|error| {
            explain(
                error,
                format!("cannot settle an interrupted commit to {table}"),
            )
        })?;
        match outcome {
            Some(Outcome::Forward) => {
                log::warn!("settled an interrupted commit to {table} forward: its files stay")
            }
            Some(Outcome::Back) => {
                log::warn!("settled an interrupted commit to {table} back: its files are removed")
            }
            None => {}
        }
    }
    let had_entries = attempt.clear(backend).or_else(tolerate)?;
    Ok(had_entries || outcome.is_some())
}

fn judge(
    backend: &dyn Backend,
    attempt: &Attempt,
    has_record: bool,
    scope: Scope,
) -> io::Result<Verdict> {
    let Some(owner) = Owner::read(backend, attempt.owner())? else {
        return Ok(Verdict::PresumedDead);
    };
    let is_worth_watching = has_record
        || match scope {
            Scope::Commits => false,
            Scope::BeforeWrite { write_id } => write_id.is_some() && write_id == owner.write_id(),
            Scope::Everything => owner.is_long_silent(),
        };
    Ok(match owner.is_running(backend) {
        Some(false) => Verdict::CertainlyDead,
        None if is_worth_watching && !owner.beats_again(backend)? => Verdict::PresumedDead,
        _ => Verdict::Leave,
    })
}
