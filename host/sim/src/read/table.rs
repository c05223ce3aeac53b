//! Tables with a header line, as their publishers or a spreadsheet would save them.

use super::{LARGEST, ReadError, at_line, number};

pub(super) struct Table<'a> {
    header: Vec<String>,
    reader: csv::Reader<&'a [u8]>,
}

pub(super) struct Row<'t> {
    pub(super) line: usize,
    header: &'t [String],
    record: csv::StringRecord,
}

fn malformed(error: csv::Error) -> ReadError {
    ReadError::Content(error.to_string())
}

impl<'a> Table<'a> {
    /// `None` unless the first line that is not a comment names each of the columns.
    pub(super) fn with(text: &'a str, columns: &[&str]) -> Option<Self> {
        (*b",;\t").into_iter().find_map(|delimiter| {
            let mut builder = csv::ReaderBuilder::new();
            builder.delimiter(delimiter).trim(csv::Trim::All).comment(Some(b'#')).flexible(true);
            let mut reader = builder.from_reader(text.as_bytes());
            let header = reader.headers().ok()?.iter().map(str::to_ascii_lowercase).collect();
            Some(Self { header, reader }).filter(|table| columns.iter().all(|name| table.has(name)))
        })
    }

    pub(super) fn has(&self, column: &str) -> bool {
        self.header.iter().any(|name| name == column)
    }

    /// Those that are not blank.
    pub(super) fn rows(&mut self) -> impl Iterator<Item = Result<Row<'_>, ReadError>> {
        let header = &self.header;
        let records = self.reader.records();
        let records = records.filter(|r| !r.as_ref().is_ok_and(|r| r.iter().all(str::is_empty)));
        records.map(move |record| {
            let record = record.map_err(malformed)?;
            let line = record.position().map_or(0, |position| position.line() as usize);
            let (found, expected) = (record.len(), header.len());
            match found == expected {
                true => Ok(Row { line, header, record }),
                false => {
                    Err(at_line(line)(format!("it has {found} fields, and the header {expected}")))
                }
            }
        })
    }
}

impl Row<'_> {
    /// Empty if there is no such column.
    pub(super) fn text(&self, column: &str) -> &str {
        let position = self.header.iter().position(|name| name == column);
        position.map_or("", |position| &self.record[position])
    }

    pub(super) fn amount(&self, column: &str) -> Result<f64, ReadError> {
        let value = number(self.text(column), column, LARGEST).map_err(at_line(self.line))?;
        if value < 0.0 {
            Err(at_line(self.line)(format!("{column} is {value}, which is below 0")))
        } else {
            Ok(value)
        }
    }
}
