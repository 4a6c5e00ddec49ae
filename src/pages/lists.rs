//! Finds from their levels where lists end, and where their values lie.
//!
//! The work is by run, not by value: a long list is two runs of levels.

use std::ops::Range;

use super::{ColumnPages, Page};

/// Some of a page's values, among which NULLs do not count.
pub struct Piece<'a> {
    pub page: &'a Page,
    pub values: Range<usize>,
}

pub enum List {
    Null,
    WithNulls,
    OfLength(usize),
}

/// The entries of the latest list, which may go on in the next page.
#[derive(Default)]
struct Entries {
    values: usize,
    gaps: usize,
    /// The definition level of the last gap.
    level: u64,
}

impl ColumnPages {
    /// A page's entries without a value, and their definition levels.
    pub fn gaps<'a>(&self, page: &'a Page) -> impl Iterator<Item = (u32, u64)> + use<'a> {
        let full = self.shape.most_definition() as u64;
        let gaps = page.definitions.find(&page.data, move |level| level < full);
        gaps.take((page.entries - page.value_count) as usize)
    }

    /// Shows each of `rows` to `take`, and returns their values. The column is one list deep.
    pub fn walk_lists<E>(
        &self,
        rows: &Range<u64>,
        mut take: impl FnMut(u64, List) -> Result<(), E>,
    ) -> Result<Vec<Piece<'_>>, E> {
        let empty_level = u64::from(self.shape.depths[0].valid_level);
        let mut end_row = |row, entries: Entries| match (entries.values, entries.gaps) {
            _ if !rows.contains(&row) => Ok(()),
            (length, 0) => take(row, List::OfLength(length)),
            (0, 1) if entries.level == empty_level => take(row, List::OfLength(0)),
            (0, 1) if entries.level < empty_level => take(row, List::Null),
            _ => take(row, List::WithNulls),
        };
        let (mut pieces, mut entries) = (Vec::new(), Entries::default());
        for page in &self.pages {
            let starts = page.repetitions.find(&page.data, |level| level == 0);
            let mut gaps = self.gaps(page).peekable();
            let (mut row, mut from, mut values) = (page.rows.start.wrapping_sub(1), 0, 0..0);
            for next_start in starts.map(|(entry, _)| Some(entry)).chain([None]) {
                let to = next_start.unwrap_or(page.entries);
                let mut count = (to - from) as usize;
                while let Some((_, level)) = gaps.next_if(|(gap, _)| *gap < to) {
                    (entries.gaps, entries.level) = (entries.gaps + 1, level);
                    count -= 1;
                }
                entries.values += count;
                if rows.contains(&row) {
                    values.end += count;
                } else if values.is_empty() {
                    values = values.end + count..values.end + count;
                }
                if next_start.is_some() {
                    end_row(row, std::mem::take(&mut entries))?;
                }
                (row, from) = (row.wrapping_add(1), to);
            }
            pieces.extend((!values.is_empty()).then_some(Piece { page, values }));
        }
        if let Some(last) = self.pages.back() {
            end_row(last.rows.end.wrapping_sub(1), entries)?;
        }
        Ok(pieces)
    }
}
