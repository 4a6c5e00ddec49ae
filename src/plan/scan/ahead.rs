//! Reads a file's next piece while the rows of the last are taken in.

use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{Result, internal_datafusion_err};
use futures::FutureExt;
use futures::future::BoxFuture;

use super::heavy::{Columns, HeavyReader, Piece};
use super::split::Heavy;

pub struct Pieces {
    pub columns: Vec<Heavy>,
    /// Gives the reader back, with the piece that it has read ahead, if any.
    next: BoxFuture<'static, Result<(HeavyReader, Option<Piece>)>>,
}

impl Pieces {
    pub fn new(reader: HeavyReader) -> Self {
        Self {
            columns: reader.columns.clone(),
            next: async { Ok((reader, None)) }.boxed(),
        }
    }

    /// `row` must come after the last piece. There is no other call after an error.
    pub async fn with(&mut self, row: u64) -> Result<Piece> {
        let (mut reader, ahead) = (&mut self.next).await?;
        let piece = match ahead.filter(|piece| piece.rows.contains(&row)) {
            Some(piece) => piece,
            None => reader.piece_with(row).await?,
        };
        let end = piece.rows.end;
        // A piece on the host would wait there, and no budget counts it.
        let is_on_device = matches!(piece.columns, Columns::Device(_));
        self.next = if is_on_device && reader.is_sure_to_need(end) {
            let task = SpawnedTask::spawn(async move {
                let piece = reader.piece_with(end).await?;
                Ok((reader, Some(piece)))
            });
            let joined = task.join_unwind();
            joined
                .map(|read| read.map_err(|error| internal_datafusion_err!("{error}"))?)
                .boxed()
        } else {
            async { Ok((reader, None)) }.boxed()
        };
        Ok(piece)
    }
}
