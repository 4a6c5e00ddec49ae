//! Finds the runs of RLE, bit-packed and DELTA data. Offsets count from the start of `data`.

use parquet::errors::Result;

use super::damaged;
use crate::cuda::abi::Run;

/// Runs that hold `count` numbers in all. None is empty.
#[derive(Default)]
pub struct Runs {
    pub table: Vec<Run>,
    count: u32,
}

/// A position in `data`, which ends where the encoded numbers must.
pub struct Cursor<'a> {
    pub data: &'a [u8],
    pub at: usize,
}

impl<'a> Cursor<'a> {
    pub fn take(&mut self, size: usize) -> Result<&'a [u8]> {
        let Some(bytes) = self.data.get(self.at..).and_then(|rest| rest.get(..size)) else {
            return damaged("a page ends in the middle of its data");
        };
        self.at += size;
        Ok(bytes)
    }

    /// Moves past `size` bytes, and returns a cursor that is limited to them.
    pub fn section(&mut self, size: usize) -> Result<Self> {
        let at = self.at;
        self.take(size)?;
        let data = &self.data[..self.at];
        Ok(Self { data, at })
    }

    pub fn little_endian(&mut self, size: usize) -> Result<u64> {
        let bytes = self.take(size)?.iter().rev();
        Ok(bytes.fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    fn varint(&mut self) -> Result<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.take(1)?[0];
            number |= u64::from(byte & 127) << shift;
            if byte < 128 {
                return Ok(number);
            }
        }
        damaged("a page has a number of more than 64 bits")
    }

    fn zigzag(&mut self) -> Result<u64> {
        let number = self.varint()?;
        Ok(number >> 1 ^ (number & 1).wrapping_neg())
    }
}

impl Runs {
    /// Adds `length` numbers, or as many as make `total`, and moves past their bits. The padding
    /// after the last number may be missing.
    fn add(
        &mut self,
        cursor: &mut Cursor,
        (base, width): (u64, u32),
        length: u64,
        total: u32,
    ) -> Result<()> {
        let used = length.min((total - self.count).into());
        if used > 0 {
            let (at, first) = (cursor.at as u64, self.count);
            self.table.push(Run {
                base,
                at,
                first,
                width,
            });
            self.count += used as u32;
        }
        let size = |numbers: u64| numbers.saturating_mul(width.into()).div_ceil(8) as usize;
        cursor.take(size(used))?;
        cursor.at += (size(length) - size(used)).min(cursor.data.len() - cursor.at);
        Ok(())
    }

    /// Numbers that are bit-packed with no header.
    pub fn packed(cursor: &mut Cursor, width: u32, count: u32) -> Result<Self> {
        let mut runs = Self::default();
        runs.add(cursor, (0, width), count.into(), count)?;
        Ok(runs)
    }

    pub fn hybrid(mut cursor: Cursor, width: u32, count: u32) -> Result<Self> {
        if width > 32 {
            return damaged("a page has indices of more than 32 bits");
        }
        let mut runs = Self::default();
        while runs.count < count {
            let header = cursor.varint()?;
            let (numbers, length) = match header & 1 {
                0 => (
                    (cursor.little_endian(width.div_ceil(8) as usize)?, 0),
                    header >> 1,
                ),
                _ => ((0, width), (header >> 1).saturating_mul(8)),
            };
            runs.add(&mut cursor, numbers, length, count)?;
        }
        Ok(runs)
    }

    /// DELTA_BINARY_PACKED: the first value, then each one's distance from the one before.
    pub fn deltas(cursor: &mut Cursor, count: u32) -> Result<Self> {
        let (block, miniblocks, declared) = (cursor.varint()?, cursor.varint()?, cursor.varint()?);
        let length = block.checked_div(miniblocks).unwrap_or(0);
        if length == 0
            || length % 32 != 0
            || length * miniblocks != block
            || declared != u64::from(count)
        {
            return damaged("a DELTA header contradicts its page");
        }
        let (mut runs, first) = (Self::default(), cursor.zigzag()?);
        runs.add(cursor, (first, 0), 1, count)?;
        while runs.count < count {
            let least = cursor.zigzag()?;
            for width in cursor.take(miniblocks as usize)? {
                if runs.count == count {
                    break;
                } else if *width > 64 {
                    return damaged("a page has deltas of more than 64 bits");
                }
                runs.add(cursor, (least, (*width).into()), length, count)?;
            }
        }
        Ok(runs)
    }

    fn with_lengths(&self) -> impl Iterator<Item = (&Run, u32)> {
        let ends = self.table.iter().skip(1).map(|next| next.first);
        let runs = self.table.iter().zip(ends.chain([self.count]));
        runs.map(|(run, end)| (run, end - run.first))
    }

    pub fn numbers(&self, data: &[u8]) -> impl Iterator<Item = u64> {
        self.with_lengths()
            .flat_map(move |(run, length)| (0..length).map(move |index| unpack(data, run, index)))
    }

    /// The place and value of each number that `is_wanted`. A repeated one is looked at once.
    pub fn find(
        &self,
        data: &[u8],
        is_wanted: impl Fn(u64) -> bool + Copy,
    ) -> impl Iterator<Item = (u32, u64)> {
        self.with_lengths()
            .filter(move |(run, _)| run.width > 0 || is_wanted(run.base))
            .flat_map(move |(run, length)| {
                (0..length).map(move |index| (run.first + index, unpack(data, run, index)))
            })
            .filter(move |(_, number)| is_wanted(*number))
    }

    /// How often each level up to `most` occurs.
    pub fn count_levels(&self, data: &[u8], most: usize) -> Result<Vec<u32>> {
        let mut counts = vec![0; most + 1];
        let mut add = |level: u64, times: u32| match counts.get_mut(level as usize) {
            Some(count) => {
                *count += times;
                Ok(())
            }
            None => damaged("a page has a level that its column cannot have"),
        };
        for (run, length) in self.with_lengths() {
            let counted = match run.width {
                0 => add(run.base, length).map(|()| length)?,
                1 => {
                    let whole_bytes = &data[run.at as usize..][..length as usize / 8];
                    let ones: u32 = whole_bytes.iter().map(|byte| byte.count_ones()).sum();
                    add(1, ones)?;
                    add(0, length / 8 * 8 - ones)?;
                    length / 8 * 8
                }
                _ => 0,
            };
            (counted..length).try_for_each(|index| add(unpack(data, run, index), 1))?;
        }
        Ok(counts)
    }
}

fn unpack(data: &[u8], run: &Run, index: u32) -> u64 {
    let first_bit = index as usize * run.width as usize;
    let end = (first_bit + run.width as usize).div_ceil(8);
    let bytes = data[run.at as usize..][first_bit / 8..end].iter().rev();
    let bits = bytes.fold(0, |bits, byte| bits << 8 | u128::from(*byte)) >> (first_bit % 8);
    run.base
        .wrapping_add((bits & ((1 << run.width) - 1)) as u64)
}
