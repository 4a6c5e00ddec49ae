//! Most tests run on both back ends, through [`fixture::Site`].

pub(super) mod faults;
mod fixture;
mod local;
mod modes;
mod objects;
mod recovery;
mod sweep;
mod watched_store;
