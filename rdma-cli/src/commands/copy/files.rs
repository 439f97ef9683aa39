//! The files at the two ends, with their checksums. Everything here blocks.

use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;
use crc32fast::Hasher;

use super::Result;
use crate::failure::Usage;

fn cannot(verb: &str, path: &Path, cause: impl std::fmt::Display) -> String {
    format!("cannot {verb} {path:?}: {cause}")
}

const IRREGULAR: &str = "it is not a regular file";
const CHANGED: &str = "it changed while it was being read";

pub struct Input {
    file: File,
    path: PathBuf,
    opened: Metadata,
    hasher: Hasher,
}

impl Input {
    pub fn open(path: &Path) -> Result<Self> {
        if path.as_os_str() == "-" && !path.exists() {
            let problem = "standard input cannot be sent, since the length goes first; name a file";
            return Err(Usage(problem.into()).into());
        }
        // Check the type before opening, because opening a named pipe would block.
        let opened = fs::metadata(path).map_err(|error| cannot("read", path, error))?;
        if !opened.is_file() {
            return Err(cannot("send", path, IRREGULAR).into());
        }
        let file = File::open(path).map_err(|error| cannot("read", path, error))?;
        Ok(Self { file, path: path.into(), opened, hasher: Hasher::new() })
    }

    pub fn len(&self) -> u64 {
        self.opened.len()
    }

    pub fn read(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.file.read_exact(bytes).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => cannot("send", &self.path, CHANGED),
            _ => cannot("read", &self.path, error),
        })?;
        self.hasher.update(bytes);
        Ok(())
    }

    /// Returns the checksum, or an error if the file changed while it was being read.
    pub fn finish(mut self) -> Result<u32> {
        let mut has_changed = || {
            let is_longer = self.file.read(&mut [0])? > 0;
            Ok::<_, io::Error>(
                is_longer || self.file.metadata()?.modified()? != self.opened.modified()?,
            )
        };
        match has_changed() {
            Ok(false) => Ok(self.hasher.finalize()),
            Ok(true) => Err(cannot("send", &self.path, CHANGED).into()),
            Err(error) => Err(cannot("read", &self.path, error).into()),
        }
    }
}

enum Sink {
    /// A file that has no name until it is committed.
    File(AtomicWriteFile),
    /// Standard output, from which nothing can be taken back.
    Stream(File),
}

pub struct Output {
    sink: Sink,
    path: PathBuf,
    hasher: Hasher,
}

impl Output {
    pub fn create(path: &Path) -> Result<Self> {
        // The file is committed by a rename. Resolve symbolic links so that it replaces their
        // target, and refuse to replace a device or a folder.
        let target = fs::canonicalize(path).unwrap_or_else(|_| path.into());
        let names_a_folder = path.as_os_str().as_encoded_bytes().ends_with(b"/");
        if names_a_folder || fs::symlink_metadata(&target).is_ok_and(|found| !found.is_file()) {
            return Err(cannot("write", path, IRREGULAR).into());
        }
        let file = AtomicWriteFile::open(target).map_err(|error| cannot("write", path, error))?;
        Ok(Self { sink: Sink::File(file), path: path.into(), hasher: Hasher::new() })
    }

    pub fn stream(stream: File) -> Self {
        Self { sink: Sink::Stream(stream), path: "-".into(), hasher: Hasher::new() }
    }

    /// What a copy that fails leaves behind.
    pub fn after_failure(&self) -> &'static str {
        match self.sink {
            Sink::File(_) => "nothing was stored",
            Sink::Stream(_) => "discard what was written to standard output",
        }
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.hasher.update(bytes);
        let written = match &mut self.sink {
            Sink::File(file) => file.write_all(bytes),
            Sink::Stream(stream) => stream.write_all(bytes),
        };
        Ok(written.map_err(|error| cannot("write", &self.path, error))?)
    }

    /// Syncs the file and gives it its name, if it has the sender's checksum.
    pub fn commit(self, expected: u32) -> Result<()> {
        let found = self.hasher.finalize();
        if found != expected {
            return Err(
                format!("the checksum is {found:08x}, and the sender's {expected:08x}").into()
            );
        }
        let Sink::File(file) = self.sink else { return Ok(()) };
        Ok(file.commit().map_err(|error| cannot("write", &self.path, error))?)
    }
}
