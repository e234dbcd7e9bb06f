//! Before anything is served: finds the databases that only the archives still have, restores them, and stands by.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use mvcc_log_archive::{
    ArchiveError, Location, exists, folders_in, in_parallel, is_blank, missing_database,
};
use mvcc_log_cdc::Progress;
use mvcc_log_service::{Candidate, Report, Service, Waiting, lock};

use super::config::{Config, Entry, Mistake};
use super::discovery::{Checked, Discovery};
use super::pattern::{Around, resolved};
use super::plan::{self, Claims};
use crate::commands::backup::tell;
use crate::place::NAME;
use crate::progress::Bar;
use crate::text::count;
use crate::{advice, output};

/// Stands for the name while a place is taken apart. No user's path has it.
const PLACEHOLDER: &str = "mvcc-log-0a6f3c51-name";

/// Where an entry's archives are: the place that holds them all, and how its folders give their names.
struct Root {
    place: Location,
    names: Option<Around>,
}

impl Root {
    /// `None` if each is in a bucket of its own.
    fn of(config: &Config, entry: &Entry) -> Result<Option<Self>, Mistake> {
        if let Some(database) = entry.pattern.literal() {
            let place = plan::plan(config, entry, database)?.run.archive;
            return Ok(Some(Self { place, names: None }));
        }
        let example = plan::archive_of(config, entry, PLACEHOLDER)?.to_string();
        let Some((before, _)) = example.split_once(PLACEHOLDER) else { return Ok(None) };
        let (place, _) = before.rsplit_once('/').unwrap_or_default();
        let part = example[place.len()..].split('/').nth(1).unwrap_or_default();
        let place = Location::parse(Path::new(if place.is_empty() { "/" } else { place })).ok();
        let place = place.filter(|it| it.is_remote() == Location::is_url(Path::new(&example)));
        Ok(place.map(|place| Self { place, names: Around::of(&part.replace(PLACEHOLDER, NAME)) }))
    }
}

/// The archives of a file's entries, and the databases that they are for.
pub(super) struct Fleet<'a> {
    config: &'a Config,
    roots: Vec<(&'a Entry, Root)>,
    /// What is to be restored or followed.
    candidates: BTreeMap<PathBuf, Candidate>,
    /// The places of the candidates, and of the databases that exist.
    claims: Claims,
}

fn restores(entry: &Entry) -> bool {
    entry.backup.is_on("restore") || entry.backup.is_on("standby")
}

impl<'a> Fleet<'a> {
    pub(super) fn of(checked: &'a Checked) -> Result<Self> {
        let config = &checked.config;
        let wrong = |mistake| config.error(mistake);
        let (roots, candidates, claims) = Default::default();
        let mut fleet = Self { config, roots, candidates, claims };
        for entry in &config.entries {
            let root = Root::of(config, entry).map_err(wrong)?;
            let has_paths =
                entry.pattern.literal().is_some() || entry.pattern.path_of(PLACEHOLDER).is_some();
            if restores(entry) && (root.is_none() || !has_paths) {
                let cause = format!(
                    "an archive has to tell where its database belongs; give `path` no wildcard but {NAME}, and have that after the bucket in `backup`"
                );
                return Err(wrong(Mistake(entry.line, cause)));
            }
            fleet.roots.extend(root.map(|root| (entry, root)));
        }
        checked.plans.iter().try_for_each(|plan| fleet.add(plan)).map_err(wrong)?;
        Ok(fleet)
    }

    fn add(&mut self, plan: &plan::Plan) -> Result<(), Mistake> {
        self.claims.take(plan)?;
        let run = &plan.run;
        if run.options.restores {
            let candidate = (run.database.clone(), run.archive.clone(), run.options.clone());
            self.candidates.insert(run.database.clone(), candidate);
        }
        Ok(())
    }

    /// The archives under an entry's root whose databases are not known, each with the name or path of that.
    fn unclaimed(
        &self,
        entry: &Entry,
        root: &Root,
    ) -> Result<Vec<(String, Location)>, ArchiveError> {
        let Some(names) = &root.names else {
            return Ok(match entry.pattern.literal() {
                Some(database) if is_blank(database) && exists(&root.place.to_path())? => {
                    vec![(database.display().to_string(), root.place.clone())]
                }
                _ => Vec::new(),
            });
        };
        let folders = folders_in(&root.place)?;
        let is_wanted = |name: &&str| {
            let is_its_own = |path: PathBuf| {
                entry.pattern.covers(&resolved(&path)) && entry.pattern.name_of(&path) == Some(name)
            };
            !name.contains(['/', '\\'])
                && entry.pattern.path_of(name).map_or(!name.starts_with('.'), is_its_own)
        };
        let names = folders.iter().filter_map(|folder| names.name_in(folder)).filter(is_wanted);
        let archives = names.filter_map(|name| {
            Some((name.to_owned(), plan::archive_of(self.config, entry, name).ok()?))
        });
        let archives =
            Vec::from_iter(archives.filter(|(_, archive)| !self.claims.has_archive(archive)));
        let found =
            in_parallel(archives, |it| exists(&it.1.to_path()).map(|exists| exists.then_some(it)));
        found.into_iter().filter_map(Result::transpose).collect()
    }

    fn find(&mut self) -> Result<Vec<Candidate>, ArchiveError> {
        let mut found = Vec::new();
        for (entry, root) in self.roots.iter().filter(|(entry, _)| restores(entry)) {
            for (name, _) in self.unclaimed(entry, root)? {
                found.extend(entry.pattern.path_of(&name).map(|database| (*entry, database)));
            }
        }
        for (entry, database) in found {
            let added = plan::plan(self.config, entry, &database).and_then(|plan| self.add(&plan));
            if let Err(mistake) = added {
                let reason = mistake.in_file(&self.config.file);
                let remedy = "nothing is served without it";
                return Err(ArchiveError::refused(&database, reason, remedy));
            }
        }
        Ok(self.candidates.values().cloned().collect())
    }

    /// Restores what is missing, and waits while another service has the archives. `false` if it was stopped.
    pub(super) fn stand_by(
        &mut self,
        service: &Service,
        discovery: &Mutex<Discovery>,
        stop: &AtomicBool,
    ) -> Result<bool> {
        let standby = self.roots.iter().find(|(entry, _)| entry.backup.is_on("standby"));
        let lease = standby.map(|(entry, root)| {
            Ok((root.place.clone(), plan::example_options(self.config, entry)?))
        });
        let lease = lease.transpose().map_err(|mistake| self.config.error(mistake))?;
        let (progress, mut restored) = (Arc::new(Progress::default()), HashSet::new());
        let mut report = |database: Option<&Path>, report: Report| {
            let part = database.map(|it| format!("{}: ", it.display()));
            let key = database.unwrap_or(Path::new("standby"));
            match &report {
                Report::Restored => {
                    restored.insert(key.to_owned());
                    return;
                }
                Report::StandingBy(holder) => lock(discovery).holder = Some(holder.clone()),
                Report::Behind(error) => {
                    _ = lock(discovery).refused.insert(key.to_owned(), error.to_string())
                }
                Report::Recovered => _ = lock(discovery).refused.remove(key),
                _ => {}
            }
            tell(&part.unwrap_or_default(), report);
        };
        let bar = Bar::of("databases", &progress);
        let mut waiting =
            Waiting { find: &mut || self.find(), report: &mut report, progress: &progress, stop };
        let is_free = service.stand_by(lease, &mut waiting)?;
        drop(bar);
        lock(discovery).holder = None;
        if !restored.is_empty() {
            output::note(format!("restored {}", count(restored.len() as u64, "database")));
        }
        Ok(is_free)
    }

    /// An application would make a missing database anew, and serve it empty. With no application this only warns.
    pub(super) fn require_none_missing(&self, has_command: bool) -> Result<()> {
        let mut missing = Vec::new();
        for (entry, root) in self.roots.iter().filter(|(entry, _)| !restores(entry)) {
            // A store that is away is no reason to stop an application that has its databases.
            let has_databases = || {
                let found = entry.pattern.find(&mut Vec::new()).unwrap_or_default();
                found.databases.iter().any(|it| !is_blank(it))
            };
            match self.unclaimed(entry, root) {
                Ok(found) => missing.extend(found.into_iter().map(|(name, archive)| {
                    let database = entry.pattern.path_of(&name).unwrap_or(name.into());
                    missing_database(&database, &archive.to_path())
                })),
                Err(error) if has_command && root.place.is_remote() && !has_databases() => {
                    return Err(anyhow::Error::from(error).context(
                        "the command was not started, since its databases may be in the archives",
                    ));
                }
                Err(error) => output::warn(format!(
                    "missing databases cannot be looked for: {}",
                    advice::cause(error)
                )),
            }
        }
        let others = missing.len().saturating_sub(1) as u64;
        let Some(first) = missing.into_iter().next() else { return Ok(()) };
        let context = match others {
            0 => String::new(),
            _ => format!(", as for {}", count(others, "other database")),
        };
        if has_command {
            let refusal = format!("the command was not started{context}");
            return Err(anyhow::Error::from(first).context(refusal));
        }
        output::warn(format!("{}{context}", advice::cause(first)));
        Ok(())
    }
}
