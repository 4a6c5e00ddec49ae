//! Values as a page holds them: the bits of a number, or a string where it lies.

use std::hash::Hash;

use crate::format::{Bound, Bounds, ValueOrder};

pub trait Value: Copy + Eq + Hash {
    /// Whether it stands for its place in the dictionary of all bytes.
    const IS_INDEX: bool = false;

    fn plain_size(values: &[Self]) -> usize;

    fn put_plain(values: &[Self], to: &mut Vec<u8>);

    /// The least and the greatest, as a footer stores them.
    fn extremes(values: &[Self], order: ValueOrder) -> Option<[Vec<u8>; 2]>;

    fn bounds(values: &[Self], order: ValueOrder) -> Bounds {
        Self::extremes(values, order).map_or(Bounds::Empty, |extremes| {
            let [min, max] = extremes.map(|bytes| Bound { bytes, exact: true });
            Bounds::of_extremes(order, min, max)
        })
    }
}

macro_rules! number {
    ($type:ty, $is_index:literal, $widen:expr) => {
        impl Value for $type {
            const IS_INDEX: bool = $is_index;

            fn plain_size(values: &[Self]) -> usize {
                size_of_val(values)
            }

            fn put_plain(values: &[Self], to: &mut Vec<u8>) {
                to.extend_from_slice(bytemuck::cast_slice(values));
            }

            fn extremes(values: &[Self], order: ValueOrder) -> Option<[Vec<u8>; 2]> {
                let (always, if_negative) = match order {
                    ValueOrder::Unsigned => (Self::MIN, 0),
                    ValueOrder::Float => (0, Self::MAX),
                    _ => (0, 0),
                };
                // Turns the order into that of signed integers, and back. It has no branch, so the
                // loop vectorises.
                let rank = |bits: Self| bits ^ always ^ (bits >> (Self::BITS - 1) & if_negative);
                let first = rank(*values.first()?);
                let widen = |(min, max): (Self, Self), it: Self| (min.min(it), max.max(it));
                let (min, max) = values
                    .iter()
                    .map(|it| rank(*it))
                    .fold((first, first), widen);
                Some([min, max].map(|it| $widen(order, rank(it)).to_le_bytes().to_vec()))
            }
        }
    };
}

fn as_it_is<T>(_: ValueOrder, bits: T) -> T {
    bits
}

number!(i8, true, ValueOrder::widen_byte);
number!(i16, false, as_it_is);
number!(i32, false, as_it_is);
number!(i64, false, as_it_is);

impl Value for &[u8] {
    fn plain_size(values: &[Self]) -> usize {
        values.iter().map(|string| 4 + string.len()).sum()
    }

    fn put_plain(values: &[Self], to: &mut Vec<u8>) {
        for string in values {
            to.extend((string.len() as u32).to_le_bytes());
            to.extend_from_slice(string);
        }
    }

    fn extremes(values: &[Self], _: ValueOrder) -> Option<[Vec<u8>; 2]> {
        let (mut min, mut max) = (*values.first()?, *values.first()?);
        for string in values {
            // The first byte settles most comparisons, without a call.
            if string.first() <= min.first() {
                min = min.min(string);
            }
            if string.first() >= max.first() {
                max = max.max(string);
            }
        }
        Some([min.to_vec(), max.to_vec()])
    }
}
