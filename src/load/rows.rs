//! Checks from their levels that rows are whole and of one width, and finds their values.
//!
//! The host does it for the device too, so no kernel meets a row that does not fit the tensor.

use std::fmt;
use std::ops::Range;

use crate::pages::{ColumnPages, List, Page, Piece};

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
    if column.shape.most_repetition() > 0 {
        return column.walk_lists(rows, |row, list| match list {
            List::OfLength(length) if length == width => Ok(()),
            List::OfLength(length) => Err((row, Flaw::Ragged { length, width })),
            List::Null | List::WithNulls => Err((row, Flaw::Null)),
        });
    }
    let mut pieces = Vec::new();
    for page in &column.pages {
        let values = scalars(column, page, rows)?;
        pieces.extend((!values.is_empty()).then_some(Piece { page, values }));
    }
    Ok(pieces)
}

fn scalars(column: &ColumnPages, page: &Page, rows: &Range<u64>) -> Checked<Range<usize>> {
    let entry = |row: u64| (row.clamp(page.rows.start, page.rows.end) - page.rows.start) as u32;
    let (start, end, mut skipped) = (entry(rows.start), entry(rows.end), 0);
    for (gap, _) in column.gaps(page).take_while(|(gap, _)| *gap < end) {
        if gap >= start {
            return Err((page.rows.start + u64::from(gap), Flaw::Null));
        }
        skipped += 1;
    }
    Ok((start - skipped) as usize..(end - skipped) as usize)
}
