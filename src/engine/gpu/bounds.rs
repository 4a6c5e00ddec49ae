//! Page bounds: found on the device, and made fit to store on the host.

use bytes::Bytes;

use super::pack::{Packer, Place};
use super::shred::Shredded;
use crate::cuda::abi::*;
use crate::cuda::{Lane, Result};
use crate::format::{Bound, Bounds, Layout, Leaf, ValueOrder};

/// Enough of a string is fetched to truncate it even when its start cannot be raised.
const LEAST_PREFIX: usize = 256;

/// The extremes of one page that has values.
pub enum Extremes {
    Numbers([Vec<u8>; 2]),
    /// Each with whether it is the whole value.
    Strings([(Place, bool); 2]),
}

/// Strings are fetched through `packer`, with the pages.
pub fn find(
    lane: &mut Lane,
    packer: &mut Packer,
    layout: &Layout,
    leaf: &Leaf,
    shredded: &Shredded,
) -> Result<Vec<Option<Extremes>>> {
    let (values, count) = (shredded.values, shredded.pages.len());
    let (pages, found) = (
        lane.upload(&shredded.page_values())?.ptr(),
        lane.filled::<PageBounds>(count, 0)?,
    );
    let order = match leaf.order {
        ValueOrder::Signed => ORDER_SIGNED,
        ValueOrder::Unsigned => ORDER_UNSIGNED,
        ValueOrder::Float => ORDER_FLOAT,
        ValueOrder::Bytes | ValueOrder::Text => ORDER_BYTES,
        ValueOrder::DecimalBytes => ORDER_DECIMAL_BYTES,
    };
    let is_string = matches!(order, ORDER_BYTES | ORDER_DECIMAL_BYTES);
    let lengths = layout
        .properties
        .statistics_truncate_length()
        .zip(layout.properties.column_index_truncate_length());
    let prefix = lengths
        .and_then(|(a, b)| u32::try_from(a.max(b).max(LEAST_PREFIX).saturating_add(4)).ok())
        .unwrap_or(u32::MAX);
    if is_string {
        lane.launch(
            count,
            StringBoundsArgs {
                values,
                pages,
                bounds: found.ptr(),
                order,
                prefix,
            },
        )?;
    } else {
        lane.launch(
            count,
            NumberBoundsArgs {
                values,
                pages,
                bounds: found.ptr(),
                order: order.into(),
            },
        )?;
    }

    let number = |bits: u64| {
        let bits = if shredded.is_direct && order == ORDER_SIGNED {
            bits as i8 as u64
        } else {
            bits
        };
        bits.to_le_bytes()[..leaf.value_size().unwrap_or(0)].to_vec()
    };
    let mut string = |data, size: u32| {
        (
            packer.add(&[Span {
                data,
                size: size.into(),
            }]),
            size < prefix,
        )
    };
    let extremes = shredded
        .pages
        .iter()
        .zip(lane.download(found)?)
        .map(|(page, found)| match is_string {
            _ if page.values.is_empty() => None,
            true => Some(Extremes::Strings([
                string(found.min, found.min_size),
                string(found.max, found.max_size),
            ])),
            false => Some(Extremes::Numbers([found.min, found.max].map(number))),
        });
    Ok(extremes.collect())
}

impl Extremes {
    /// Not yet truncated.
    pub fn into_bounds(self, order: ValueOrder, packed: &Bytes) -> Bounds {
        let [min, max] = match self {
            Self::Numbers(numbers) => numbers.map(|bytes| Bound { bytes, exact: true }),
            Self::Strings(strings) => strings.map(|(place, exact)| Bound {
                bytes: packed[place].to_vec(),
                exact,
            }),
        };
        Bounds::of_extremes(order, min, max)
    }
}
