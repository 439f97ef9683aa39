//! The imports of rdma-core point down, and no circle of imports in any crate crosses a folder.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// From the bottom up. A module imports only from the rows above its own in this list.
const LAYERS: &[&[&str]] = &[
    &["error", "sync", "source"],
    &["log", "address", "event_fd"],
    &["host", "buffer", "description", "wire"],
    &["work", "options", "resolve", "vnic"],
    &["transport"],
    &["provider"],
    &["device"],
    &["memory"],
    &["queue"],
    &["cm", "datagram", "frames", "transfer"],
    &["fuzzing"],
];

const CRATES: [&str; 5] = ["rdma-core", "rdma-async", "rdma-rpc", "rdma-mad", "rdma-cli"];

/// A module's path from its crate's root.
type Module = Vec<String>;

/// Each file of a crate, without its comments and its unit tests.
fn sources(name: &str) -> BTreeMap<Module, String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(name).join("src");
    let (mut found, mut pending) = (BTreeMap::new(), vec![root.clone()]);
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            pending.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = fs::read_to_string(&path).unwrap();
            let code = text.split("\nmod tests {").next().unwrap().lines();
            let code = code.filter(|line| !line.trim_start().starts_with("//"));
            found.insert(
                module_of(path.strip_prefix(&root).unwrap()),
                Vec::from_iter(code).join("\n"),
            );
        }
    }
    found
}

fn module_of(file: &Path) -> Module {
    let parts: PathBuf = file.with_extension("");
    let names = parts.iter().map(|name| name.to_str().unwrap().to_owned());
    names.filter(|name| !["mod", "lib", "main"].contains(&name.as_str())).collect()
}

/// Reads one path from the start of `text`, and expands its braces. Returns the rest of the text.
fn expand<'a>(prefix: &Module, text: &'a str, paths: &mut Vec<Module>) -> &'a str {
    let mut text = text.trim_start();
    if let Some(mut rest) = text.strip_prefix('{') {
        while !rest.trim_start().starts_with('}') {
            rest = expand(prefix, rest, paths);
            rest = rest[rest.find([',', '}']).unwrap()..].trim_start_matches(',');
        }
        return &rest.trim_start()[1..];
    }
    let end = text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len());
    let mut path = prefix.clone();
    match &text[..end] {
        "crate" => path.clear(),
        "super" => drop(path.pop()),
        "self" | "" => {}
        name => path.push(name.to_owned()),
    }
    text = &text[end..];
    match text.strip_prefix("::") {
        Some(rest) => expand(&path, rest, paths),
        None => {
            paths.push(path);
            text
        }
    }
}

/// The files that each file names, by `crate::`, by `super::` or as its own submodules.
fn imports(name: &str) -> BTreeMap<Module, BTreeSet<Module>> {
    let sources = sources(name);
    let of_file = |(module, code): (&Module, &String)| {
        let children = sources.keys().filter(|it| it.split_last().is_some_and(|it| it.1 == module));
        let starts = children.map(|child| child.last().unwrap().as_str()).chain(["crate", "super"]);
        let mut paths = Vec::new();
        for start in starts {
            for (at, _) in code.match_indices(&format!("{start}::")) {
                let before = code[..at].strip_suffix("self::").unwrap_or(&code[..at]);
                if !before.ends_with(|c: char| c.is_alphanumeric() || c == '_' || c == ':') {
                    expand(module, &code[at..], &mut paths);
                }
            }
        }
        let file_of = |mut path: Module| {
            while !sources.contains_key(&path) {
                path.pop();
            }
            path
        };
        (module.clone(), paths.into_iter().map(file_of).collect())
    };
    sources.iter().map(of_file).collect()
}

#[test]
fn a_module_of_the_core_imports_only_from_lower_layers_and_never_from_the_root() {
    let layer = |name: &String| {
        let position = LAYERS.iter().position(|layer| layer.contains(&name.as_str()));
        position.unwrap_or_else(|| panic!("give the module `{name}` a layer"))
    };
    let (imports, mut faults) = (imports("rdma-core"), Vec::new());
    assert!(
        imports[&vec!["queue".to_owned(), "drain".to_owned()]].contains(&vec!["work".to_owned()])
    );
    for (from, targets) in imports.iter().filter(|(from, _)| !from.is_empty()) {
        for to in targets {
            if to.first().is_none_or(|to| *to != from[0] && layer(to) >= layer(&from[0])) {
                faults.push(format!("{} imports crate::{}", from.join("::"), to.join("::")));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn no_circle_of_imports_crosses_a_folder() {
    let mut faults = Vec::new();
    for name in CRATES {
        let imports = imports(name);
        let folders: BTreeSet<_> =
            imports.keys().filter_map(|it| Some(it.split_last()?.1)).collect();
        for folder in folders.iter().filter(|folder| !folder.is_empty()) {
            // Seen from its parent, a folder is one node, and so is each of its siblings.
            let parent = &folder[..folder.len() - 1];
            let node = |module: &Module| {
                module
                    .starts_with(parent)
                    .then(|| module[..module.len().min(folder.len())].to_vec())
            };
            let (mut reached, mut pending) = (BTreeSet::new(), vec![folder.to_vec()]);
            while let Some(from) = pending.pop() {
                let files = imports.iter().filter(|(file, _)| node(file).as_ref() == Some(&from));
                let targets = files.flat_map(|(_, targets)| targets.iter().filter_map(node));
                // A crate's root only re-exports, so nothing comes back through it.
                let targets = targets.filter(|to| *to != from && !to.is_empty());
                pending.extend(targets.filter(|to| reached.insert(to.clone())));
            }
            if reached.contains(*folder) {
                faults.push(format!(
                    "{name}: {} is in a circle among {reached:?}",
                    folder.join("::")
                ));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn the_libraries_log_only_through_the_macros_that_contain_a_panic() {
    for name in &CRATES[..4] {
        for (module, code) in sources(name).iter().filter(|(module, _)| **module != ["log"]) {
            for level in ["trace", "debug", "info", "warn", "error", "event"] {
                assert!(!code.contains(&format!("tracing::{level}!")), "{name}: {module:?}");
            }
        }
    }
}
