//! Cuts SQL text with the parser's own tokenizer, so that quotes and comments hide what is in them.

use std::ops::Range;

use datafusion::common::plan_datafusion_err;
use datafusion::config::Dialect;
use datafusion::error::Result;
use datafusion::sql::sqlparser::dialect::dialect_from_str;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::{Location, Token, Tokenizer};

/// A token and its bytes in the text.
type Placed = (Token, Range<usize>);

/// The bytes of each statement, without its semicolon and the comments around it.
pub fn split(text: &str, dialect: Dialect) -> Result<Vec<Range<usize>>> {
    Ok(tokenize(text, dialect)?
        .split(|(token, _)| *token == Token::SemiColon)
        .filter_map(|tokens| Some(tokens.first()?.1.start..tokens.last()?.1.end))
        .collect())
}

/// Whether `text` leaves no statement, string or comment open.
pub fn is_complete(text: &str, dialect: Dialect) -> bool {
    tokenize(text, dialect)
        .is_ok_and(|tokens| matches!(tokens.last(), None | Some((Token::SemiColon, _))))
}

/// A valid `COPY` statement without its `PARTITIONED BY (…)`.
pub fn without_partitioned_by(copy: &str, dialect: Dialect) -> Result<String> {
    let is = |token: &Token, keyword| matches!(token, Token::Word(word) if word.keyword == keyword);
    let tokens = tokenize(copy, dialect)?;
    // The last one, since the same words may be a table and its alias in the query.
    let clause = tokens
        .array_windows()
        .rposition(|[(word, _), (next, _)]| is(word, Keyword::PARTITIONED) && is(next, Keyword::BY))
        .and_then(|first| {
            let (_, close) = tokens[first..]
                .iter()
                .find(|(token, _)| *token == Token::RParen)?;
            Some(tokens[first].1.start..close.end)
        });
    let mut rest = copy.to_owned();
    rest.replace_range(clause.unwrap_or_default(), " ");
    Ok(rest)
}

/// The `COPY` in a statement that explains one.
pub fn explained_copy(explain: &str, dialect: Dialect) -> Result<&str> {
    let is_copy =
        |(token, _): &&Placed| matches!(token, Token::Word(word) if word.keyword == Keyword::COPY);
    let tokens = tokenize(explain, dialect)?;
    Ok(&explain[tokens
        .iter()
        .find(is_copy)
        .map_or(0, |(_, bytes)| bytes.start)..])
}

/// Every token but white space and comments.
fn tokenize(text: &str, dialect: Dialect) -> Result<Vec<Placed>> {
    let dialect = dialect_from_str(dialect)
        .ok_or_else(|| plan_datafusion_err!("Unsupported SQL dialect: {dialect}"))?;
    let tokens = Tokenizer::new(dialect.as_ref(), text)
        .tokenize_with_location()
        .map_err(ParserError::from)?;

    // The tokenizer counts lines and characters.
    let mut characters = text.chars();
    let mut reached = Location::new(1, 1);
    let mut offset_of = |location: Location| {
        while reached < location {
            match characters.next() {
                Some('\n') => reached = Location::new(reached.line + 1, 1),
                Some(_) => reached.column += 1,
                None => break,
            }
        }
        text.len() - characters.as_str().len()
    };
    Ok(tokens
        .into_iter()
        .filter(|placed| !matches!(placed.token, Token::Whitespace(_)))
        .map(|placed| {
            (
                placed.token,
                offset_of(placed.span.start)..offset_of(placed.span.end),
            )
        })
        .collect())
}
