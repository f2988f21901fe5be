//! Changing a top-level field of a YAML file, and keeping every other line as its author wrote it.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use crate::config::scalar::parse_yaml;
use crate::files::{self, MIB};

/// The edits are to lines, so each is also made to the parsed fields, and the two must agree.
pub struct Edit {
    path: PathBuf,
    lines: Vec<String>,
    fields: Map<String, Value>,
}

impl Edit {
    pub fn of(path: &Path) -> Result<Self> {
        let text = files::read_text(path, 16 * MIB)?;
        let fields = parse_yaml(&text).with_context(|| path.display().to_string())?;
        let lines = text.lines().map(str::to_owned).collect();
        Ok(Self { path: path.canonicalize()?, lines, fields })
    }

    pub fn set(&mut self, field: &str, value: impl Into<Value>) -> Result<()> {
        let (at, value) = (self.line_of(field), value.into());
        let comment = self.lines[at].rfind(" #").filter(|&start| {
            parse_yaml::<Value>(&self.lines[at][..start]).is_ok_and(|it| it.is_object())
        });
        let comment = comment.map_or("", |start| &self.lines[at][start..]);
        self.lines[at] = format!("{field}: {value}{comment}");
        self.fields.insert(field.into(), value);
        self.confirm(field)
    }

    /// Puts `item`, which is YAML on one line, first in a list that lacks it.
    pub fn include(&mut self, field: &str, item: &str) -> Result<()> {
        let value: Value = parse_yaml(item)?;
        let list = self.fields.get(field).and_then(Value::as_array);
        let mut list = list.cloned().unwrap_or_default();
        if list.contains(&value) {
            return Ok(());
        }
        let below = self.line_of(field) + 1;
        let first_item = self.lines[below..].iter().find(|it| it.trim_start().starts_with("- "));
        let indent = first_item.filter(|_| !list.is_empty()).and_then(|line| line.find('-'));
        self.lines.insert(below, format!("{}- {item}", " ".repeat(indent.unwrap_or(2))));
        list.insert(0, value);
        self.fields.insert(field.into(), list.into());
        self.confirm(field)
    }

    /// The file may have been given a secret, so it keeps its owner and mode.
    pub fn save(self) -> Result<()> {
        let save = || -> std::io::Result<()> {
            let (folder, old) = (files::folder_of(&self.path), self.path.metadata()?);
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(self.text().as_bytes())?;
            fchown(&file, Some(old.uid()), Some(old.gid()))?;
            file.as_file().set_permissions(old.permissions())?;
            file.as_file().sync_all()?;
            file.persist(&self.path)?;
            File::open(folder)?.sync_all()
        };
        save().with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// A field that is missing is begun at the end.
    fn line_of(&mut self, field: &str) -> usize {
        let start = format!("{field}:");
        self.lines.iter().position(|line| line.starts_with(&start)).unwrap_or_else(|| {
            self.lines.push(start);
            self.lines.len() - 1
        })
    }

    fn confirm(&self, field: &str) -> Result<()> {
        ensure!(
            parse_yaml::<Map<_, _>>(&self.text()).is_ok_and(|fields| fields == self.fields),
            "cannot change `{field}` in {}; begin a line with `{field}:`, and give each item of a \
             list a line of its own",
            self.path.display()
        );
        Ok(())
    }

    fn text(&self) -> String {
        self.lines.join("\n") + "\n"
    }
}
