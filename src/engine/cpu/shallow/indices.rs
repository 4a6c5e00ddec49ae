//! Dictionary indices as a page holds them: their width, then RLE and bit-packed runs.

use parquet::encodings::rle::RleEncoder;
use parquet::util::bit_util::BitWriter;

pub fn put_indices(indices: &[u32], width: u32, body: &mut Vec<u8>) {
    let pairs = indices.iter().zip(indices.iter().skip(1));
    let repeats = pairs.filter(|(one, next)| one == next).count();
    if repeats >= indices.len() / 4 * 3 {
        body.push(width as u8);
        let mut encoder = RleEncoder::new_from_buf(width as u8, std::mem::take(body));
        indices.iter().for_each(|it| encoder.put((*it).into()));
        *body = encoder.consume();
        return;
    }
    // Looking for runs takes three times as long as packing.
    put_packed_run(indices.len(), width, body, |body| {
        let (mut bits, mut count) = (0, 0);
        for index in indices {
            bits |= u64::from(*index) << count;
            count += width;
            if count >= 32 {
                body.extend_from_slice(&(bits as u32).to_le_bytes());
                (bits, count) = (bits >> 32, count - 32);
            }
        }
        body.extend_from_slice(&(bits as u32).to_le_bytes());
    });
}

/// One run of `count` indices. What `put_bits` adds is cut or padded to whole groups of eight.
pub fn put_packed_run(
    count: usize,
    width: u32,
    body: &mut Vec<u8>,
    put_bits: impl FnOnce(&mut Vec<u8>),
) {
    let (groups, mut header) = (count.div_ceil(8), BitWriter::new(16));
    header.put_value(width.into(), 8);
    header.put_vlq_int((groups as u64) << 1 | 1);
    body.extend(header.consume());
    let end = body.len() + groups * width as usize;
    put_bits(body);
    body.resize(end, 0);
}
