//! The least and greatest value of a page or column chunk, in Parquet's orders.

use std::cmp::Ordering;

use parquet::basic::{ConvertedType, LogicalType, SortOrder, Type};
use parquet::schema::types::ColumnDescriptor;

/// How a leaf's values compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueOrder {
    Signed,
    Unsigned,
    Float,
    Bytes,
    /// As bytes; a bound must stay valid UTF-8.
    Text,
    /// Two's complement, big-endian.
    DecimalBytes,
}

impl ValueOrder {
    pub fn of(leaf: &ColumnDescriptor) -> Self {
        match (leaf.physical_type(), leaf.logical_type_ref()) {
            (Type::FLOAT | Type::DOUBLE, _) | (_, Some(LogicalType::Float16)) => Self::Float,
            (Type::FIXED_LEN_BYTE_ARRAY, Some(LogicalType::Decimal { .. })) => Self::DecimalBytes,
            _ if leaf.converted_type() == ConvertedType::UTF8 => Self::Text,
            (Type::BYTE_ARRAY | Type::FIXED_LEN_BYTE_ARRAY, _) => Self::Bytes,
            _ if leaf.sort_order() == SortOrder::UNSIGNED => Self::Unsigned,
            _ => Self::Signed,
        }
    }

    /// The INT32 that stores an 8-bit value.
    pub fn widen_byte(self, bits: i8) -> i32 {
        match self {
            Self::Signed => bits.into(),
            _ => bits.cast_unsigned().into(),
        }
    }

    /// Compares two PLAIN values, strings without their length.
    pub fn compare(self, a: &[u8], b: &[u8]) -> Ordering {
        let signed = |bytes: &[u8]| left_aligned(bytes) as i64;
        match self {
            Self::Signed => signed(a).cmp(&signed(b)),
            Self::Unsigned => left_aligned(a).cmp(&left_aligned(b)),
            Self::Float => {
                f64::from_bits(left_aligned(a)).total_cmp(&f64::from_bits(left_aligned(b)))
            }
            Self::Bytes | Self::Text => a.cmp(b),
            Self::DecimalBytes => (a[0] as i8).cmp(&(b[0] as i8)).then_with(|| a.cmp(b)),
        }
    }
}

/// A little-endian number with its sign bit at the top, so that one comparison serves every size.
fn left_aligned(bytes: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[8 - bytes.len()..].copy_from_slice(bytes);
    u64::from_le_bytes(word)
}

fn is_nan(bytes: &[u8]) -> bool {
    let infinity: u64 = match bytes.len() {
        2 => 0x7c00 << 48,
        4 => 0x7f80_0000 << 32,
        _ => f64::INFINITY.to_bits(),
    };
    left_aligned(bytes) << 1 > infinity << 1
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bound {
    pub bytes: Vec<u8>,
    /// Whether this is a value of the data, and not a part of one.
    pub exact: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Bounds {
    /// There are no values.
    #[default]
    Empty,
    /// No bounds would be safe to prune by, or none were asked for.
    Unknown,
    Known {
        min: Bound,
        max: Bound,
    },
}

impl Bounds {
    /// From the extremes in total order, where an inexact one is a prefix of the real value.
    pub fn of_extremes(order: ValueOrder, mut min: Bound, mut max: Bound) -> Self {
        if order == ValueOrder::Float {
            if is_nan(&min.bytes) || is_nan(&max.bytes) {
                return Self::Unknown;
            }
            // The two zeros are equal, so a bound at zero must take in both.
            for (bound, sign) in [(&mut min.bytes, 0x80), (&mut max.bytes, 0)] {
                if left_aligned(bound) << 1 == 0 {
                    let last = bound.len() - 1;
                    bound[last] = sign;
                }
            }
        }
        Self::Known { min, max }
    }

    /// Makes bounds from `of_extremes` fit to store: strings are cut to `length`, and still enclose.
    pub fn truncated(&self, order: ValueOrder, length: Option<usize>) -> Self {
        let (Self::Known { min, max }, ValueOrder::Bytes | ValueOrder::Text, Some(length)) =
            (self, order, length)
        else {
            return self.clone();
        };
        let cut = |bound: &'_ Bound| {
            let bytes = bound
                .bytes
                .get(..length)
                .filter(|_| bound.bytes.len() > length)?;
            let valid = match order {
                ValueOrder::Text => bytes.utf8_chunks().next()?.valid().as_bytes(),
                _ => bytes,
            };
            (!valid.is_empty()).then(|| valid.to_vec())
        };
        let settle = |shortened: Option<Vec<u8>>, whole: &Bound| match shortened {
            Some(bytes) => Some(Bound {
                bytes,
                exact: false,
            }),
            None => whole.exact.then(|| whole.clone()),
        };
        let raise = if order == ValueOrder::Text {
            raise_text
        } else {
            raise_bytes
        };
        match (settle(cut(min), min), settle(cut(max).and_then(raise), max)) {
            (Some(min), Some(max)) => Self::Known { min, max },
            _ => Self::Unknown,
        }
    }

    pub fn widen(&mut self, order: ValueOrder, other: &Self) {
        match (&mut *self, other) {
            (Self::Unknown, _) | (_, Self::Empty) => {}
            (Self::Empty, _) | (_, Self::Unknown) => *self = other.clone(),
            (
                Self::Known { min, max },
                Self::Known {
                    min: other_min,
                    max: other_max,
                },
            ) => {
                for (ours, theirs, wider) in [
                    (min, other_min, Ordering::Less),
                    (max, other_max, Ordering::Greater),
                ] {
                    let ordering = order.compare(&theirs.bytes, &ours.bytes);
                    if ordering == wider || ordering.is_eq() && theirs.exact {
                        *ours = theirs.clone();
                    }
                }
            }
        }
    }

    pub fn size(&self) -> usize {
        match self {
            Self::Known { min, max } => min.bytes.len() + max.bytes.len(),
            _ => 0,
        }
    }
}

/// The next string of the same length, which is above all that start with this one.
fn raise_bytes(mut bytes: Vec<u8>) -> Option<Vec<u8>> {
    let last = bytes.iter().rposition(|byte| *byte != u8::MAX)?;
    bytes[last] += 1;
    bytes[last + 1..].fill(0);
    Some(bytes)
}

/// A string no longer than this one that is above all that start with it.
fn raise_text(bytes: Vec<u8>) -> Option<Vec<u8>> {
    let mut text = String::from_utf8(bytes).ok()?;
    loop {
        let last = text.pop()?;
        if let Some(next) =
            char::from_u32(last as u32 + 1).filter(|next| next.len_utf8() == last.len_utf8())
        {
            text.push(next);
            return Some(text.into_bytes());
        }
    }
}
