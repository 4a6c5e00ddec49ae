//! Checks from their levels that rows are whole and of one width, and finds their values.
//!
//! The work is by run, not by value: a wide row is two runs of levels. So the host does it for the
//! device too, and no kernel meets a row that does not fit the tensor.

use std::fmt;
use std::ops::Range;

use crate::pages::{ColumnPages, Page};

/// Some of a page's values, among which NULLs do not count.
pub struct Piece<'a> {
    pub page: &'a Page,
    pub values: Range<usize>,
}

pub enum Flaw {
    Null,
    Ragged { length: usize, width: usize },
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => write!(f, "has a NULL"),
            Self::Ragged { length, width } => {
                write!(
                    f,
                    "is ragged: its rows average {width} values, but there are {length}"
                )
            }
        }
    }
}

/// With the first row that has it.
type Checked<T> = Result<T, (u64, Flaw)>;

/// The pieces hold exactly `width` values for each of `rows`. Other rows may be as they like.
pub fn locate<'a>(
    column: &'a ColumnPages,
    rows: &Range<u64>,
    width: usize,
) -> Checked<Vec<Piece<'a>>> {
    let mut walk = Walk {
        column,
        rows,
        width,
        length: 0,
    };
    let mut pieces = Vec::new();
    for page in &column.pages {
        let values = match column.shape.most_repetition() {
            0 => walk.scalars(page)?,
            _ => walk.lists(page)?,
        };
        pieces.extend((!values.is_empty()).then_some(Piece { page, values }));
    }
    if let Some(last) = column.pages.back() {
        walk.end_row(last.rows.end.wrapping_sub(1))?;
    }
    Ok(pieces)
}

struct Walk<'a> {
    column: &'a ColumnPages,
    rows: &'a Range<u64>,
    width: usize,
    /// Of the latest list, which may go on in the next page.
    length: usize,
}

impl Walk<'_> {
    /// The entries without a value, and their definition levels.
    fn gaps<'a>(&self, page: &'a Page) -> impl Iterator<Item = (u32, u64)> + use<'a> {
        let full = self.column.shape.most_definition() as u64;
        let gaps = page.definitions.find(&page.data, move |level| level < full);
        gaps.take((page.entries - page.value_count) as usize)
    }

    fn scalars(&mut self, page: &Page) -> Checked<Range<usize>> {
        let entry = |row: u64| (row.clamp(page.rows.start, page.rows.end) - page.rows.start) as u32;
        let (start, end, mut skipped) = (entry(self.rows.start), entry(self.rows.end), 0);
        for (gap, _) in self.gaps(page).take_while(|(gap, _)| *gap < end) {
            if gap >= start {
                return Err((page.rows.start + u64::from(gap), Flaw::Null));
            }
            skipped += 1;
        }
        self.length = 1;
        Ok((start - skipped) as usize..(end - skipped) as usize)
    }

    fn lists(&mut self, page: &Page) -> Checked<Range<usize>> {
        let empty_level = u64::from(self.column.shape.depths[0].valid_level);
        let starts = page.repetitions.find(&page.data, |level| level == 0);
        let mut gaps = self.gaps(page).peekable();
        let (mut row, mut from, mut values) = (page.rows.start.wrapping_sub(1), 0, 0..0);
        for next_start in starts.map(|(entry, _)| Some(entry)).chain([None]) {
            let to = next_start.unwrap_or(page.entries);
            let mut count = (to - from) as usize;
            while let Some((_, level)) = gaps.next_if(|(gap, _)| *gap < to) {
                if self.rows.contains(&row) {
                    let empty = Flaw::Ragged {
                        length: 0,
                        width: self.width,
                    };
                    return Err((
                        row,
                        if level == empty_level {
                            empty
                        } else {
                            Flaw::Null
                        },
                    ));
                }
                count -= 1;
            }
            if self.rows.contains(&row) {
                values.end += count;
                self.length += count;
            } else if values.is_empty() {
                values = values.end + count..values.end + count;
            }
            if next_start.is_some() {
                self.end_row(row)?;
            }
            (row, from) = (row.wrapping_add(1), to);
        }
        Ok(values)
    }

    fn end_row(&mut self, row: u64) -> Checked<()> {
        let (length, width) = (std::mem::take(&mut self.length), self.width);
        if self.rows.contains(&row) && length != width {
            return Err((row, Flaw::Ragged { length, width }));
        }
        Ok(())
    }
}
