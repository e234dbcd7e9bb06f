//! The databases that are served, as they come and go and as the file changes.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use mvcc_log_archive::BackupGroup;
use mvcc_log_replicate::ReplicaGroup;

use super::config::{Config, Mistake};
use super::pattern::{Listed, modified};
use super::plan::{self, Claims, Plan};
use super::served::Served;
use crate::exit::usage;
use crate::{advice, output};

/// A folder's time may be this coarse, so a listing counts only once the time is older.
const COARSEST_TIME: Duration = Duration::from_secs(2);
/// Folders are listed, and refused databases tried, at least this often.
const LISTING_INTERVAL: Duration = Duration::from_secs(30);
const DOTTED: &str = "a wildcard does not match a leading dot; a `path` with that dot does";

/// A file that has passed every check, and what it asks for the databases that are there.
pub(super) struct Checked {
    pub(super) config: Config,
    pub(super) plans: Vec<(Plan, usize)>,
    /// What a glob matches that would not be served, and why.
    pub(super) left_out: Vec<(PathBuf, String)>,
    claims: Claims,
}

impl Checked {
    pub(super) fn read(file: &Path) -> Result<Self> {
        let config = Config::read(file)?;
        let wrong = |mistake: Mistake| usage(mistake.in_file(file));
        plan::check(&config).map_err(wrong)?;
        let (mut plans, mut left_out, mut claims) = (Vec::new(), Vec::new(), Claims::default());
        for entry in &config.entries {
            let found = entry.pattern.find(&mut Vec::new());
            let found = found.map_err(|error| wrong(Mistake(entry.line, error.to_string())))?;
            left_out.extend(found.dotted.into_iter().map(|path| (path, DOTTED.to_owned())));
            for database in found.databases {
                // What is wrong with one of a glob's databases alone stays with it, and the next scan tells.
                match plan::plan(&config, entry, &database) {
                    Ok(plan) => {
                        claims.take(&plan).map_err(wrong)?;
                        plans.push((plan, entry.line));
                    }
                    Err(mistake) if entry.pattern.literal().is_some() => {
                        return Err(wrong(mistake));
                    }
                    Err(mistake) => left_out.push((database, mistake.in_file(file))),
                }
            }
        }
        left_out.retain(|(path, _)| !plans.iter().any(|(plan, _)| plan.database.starts_with(path)));
        Ok(Self { config, plans, left_out, claims })
    }
}

#[derive(Default)]
pub(super) struct Roster {
    pub(super) served: BTreeMap<PathBuf, Served>,
    /// Those that are gone, until their targets have all of their backups.
    pub(super) leaving: Vec<Served>,
    /// Why a database is not served, or a folder not listed.
    pub(super) refused: BTreeMap<PathBuf, String>,
    pub(super) is_file_refused: bool,
    /// What the last scan passed over for its leading dot. That is told once, and is no failure.
    dotted: HashSet<PathBuf>,
    replicas: ReplicaGroup,
    claims: Claims,
    listed: Listed,
    listed_at: Option<(Instant, SystemTime)>,
}

impl Roster {
    /// Keeps running whatever the file still asks for in the same way.
    pub(super) fn adopt(&mut self, checked: Checked, backups: &BackupGroup) -> Config {
        let Checked { config, plans, claims, .. } = checked;
        let wanted: HashSet<_> = plans.iter().map(|(plan, _)| &plan.database).collect();
        let unwanted: Vec<_> =
            self.served.keys().filter(|path| !wanted.contains(path)).cloned().collect();
        unwanted.iter().for_each(|database| self.dismiss(database));
        (self.claims, self.listed_at, self.is_file_refused) = (claims, None, false);
        self.start(plans, &config, backups);
        self.scan(&config, backups, true);
        config
    }

    fn start(&mut self, plans: Vec<(Plan, usize)>, config: &Config, backups: &BackupGroup) {
        let mut uses = HashMap::<String, usize>::new();
        let names = plans.iter().filter(|(plan, _)| !self.served.contains_key(&plan.database));
        for name in names
            .map(|(plan, _)| &plan.name)
            .chain(self.served.values().map(|served| &served.label))
        {
            *uses.entry(name.clone()).or_default() += 1;
        }
        for (plan, line) in plans {
            let database = plan.database.clone();
            let outcome = match self.served.get_mut(&database) {
                Some(served) => {
                    served.line = line;
                    served.change(plan, &mut self.replicas)
                }
                None => {
                    let label = match uses[&plan.name] {
                        1 => plan.name.clone(),
                        _ => Path::new(".")
                            .join(database.strip_prefix(&config.folder).unwrap_or(&database))
                            .display()
                            .to_string(),
                    };
                    tracing::info!(database = label, "serving");
                    Served::start(plan, (label, line), backups, &mut self.replicas)
                        .map(|served| drop(self.served.insert(database.clone(), served)))
                }
            };
            if let Err(error) = outcome {
                self.dismiss(&database);
                self.refuse(database, advice::explain(&error), &BTreeMap::new());
            }
        }
    }

    fn dismiss(&mut self, database: &Path) {
        self.claims.give_up(database);
        if let Some(served) = self.served.remove(database) {
            tracing::info!(database = served.label, "no longer served");
            served.backup.finish();
            self.leaving.push(served);
        }
    }

    fn refuse(&mut self, path: PathBuf, reason: String, earlier: &BTreeMap<PathBuf, String>) {
        if earlier.get(&path) != Some(&reason) {
            output::warn(format_args!("{} is not served: {reason}", path.display()));
        }
        self.refused.insert(path, reason);
    }

    /// Takes up new databases and lets missing ones go. Unless `is_urgent`, a folder that keeps changing is left for a while.
    pub(super) fn scan(&mut self, config: &Config, backups: &BackupGroup, is_urgent: bool) {
        self.leaving.retain(|served| !served.is_drained());
        if !self.may_have_changed(is_urgent) {
            return;
        }
        (self.listed, self.listed_at) = (Vec::new(), Some((Instant::now(), SystemTime::now())));
        let (earlier, mut found) = (std::mem::take(&mut self.refused), Vec::new());
        let told = std::mem::take(&mut self.dotted);
        for entry in &config.entries {
            match entry.pattern.find(&mut self.listed) {
                Ok(files) => {
                    found.extend(files.databases.into_iter().map(|file| (file, entry)));
                    self.dotted.extend(files.dotted);
                }
                Err(error) => self.refuse(entry.pattern.example("*"), error.to_string(), &earlier),
            }
        }
        self.dotted.retain(|path| !found.iter().any(|(file, _)| file.starts_with(path)));
        for path in self.dotted.difference(&told) {
            output::warn(format_args!("{} is not served: {DOTTED}", path.display()));
        }
        // A folder that cannot be listed for a moment has not lost its databases.
        let present: HashSet<_> = found.iter().map(|(file, _)| file.as_os_str()).collect();
        let is_gone = |file: &&PathBuf| {
            !present.contains(file.as_os_str()) && matches!(file.try_exists(), Ok(false))
        };
        let gone: Vec<_> = self.served.keys().filter(is_gone).cloned().collect();
        gone.iter().for_each(|database| self.dismiss(database));
        let known: HashSet<_> =
            self.served.iter().map(|(file, served)| (file.as_os_str(), served.line)).collect();
        found.retain(|(file, entry)| !known.contains(&(file.as_os_str(), entry.line)));
        let mut plans = Vec::new();
        for (database, entry) in found {
            match plan::plan(config, entry, &database)
                .and_then(|plan| self.claims.take(&plan).map(|()| plan))
            {
                Ok(plan) => plans.push((plan, entry.line)),
                Err(mistake) => self.refuse(database, mistake.in_file(&config.file), &earlier),
            }
        }
        if !plans.is_empty() {
            self.start(plans, config, backups);
        }
    }

    fn may_have_changed(&self, is_urgent: bool) -> bool {
        let Some((at, time)) = self.listed_at.filter(|(at, _)| at.elapsed() < LISTING_INTERVAL)
        else {
            return true;
        };
        let was_recent =
            |then: SystemTime| time.duration_since(then).is_ok_and(|age| age < COARSEST_TIME);
        self.listed.iter().any(|(folder, then)| {
            modified(folder) != *then
                || (then.is_some_and(was_recent) && (is_urgent || at.elapsed() > COARSEST_TIME))
        })
    }

    pub(super) fn everyone(&self) -> impl Iterator<Item = &Served> {
        self.served.values().chain(&self.leaving)
    }
}
