//! Finds the databases that the file names, as they come and go and as the file changes.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use mvcc_log_service::{Observer, Service};

use super::Terminal;
use super::config::{Config, Mistake};
use super::pattern::{Listed, modified, resolved};
use super::plan::{self, Claims, Plan};
use crate::monitor::Picture;
use crate::output;

/// A folder's time may be this coarse, so a listing counts only once the time is older.
const COARSEST_TIME: Duration = Duration::from_secs(2);
/// Folders are listed, and refused databases tried, at least this often.
const LISTING_INTERVAL: Duration = Duration::from_secs(30);
const DOTTED: &str = "a wildcard does not match a leading dot; a `path` with that dot does";

/// A file that has passed every check, and what it asks for the databases that are there.
pub(super) struct Checked {
    pub(super) config: Config,
    pub(super) plans: Vec<Plan>,
    /// What a glob matches that would not be served, and why.
    pub(super) left_out: Vec<(PathBuf, String)>,
    claims: Claims,
}

impl Checked {
    pub(super) fn read(file: &Path) -> Result<Self> {
        Self::of(Config::read(file)?)
    }

    /// Checks a file against the databases that are there now.
    pub(super) fn of(config: Config) -> Result<Self> {
        let wrong = |mistake| config.error(mistake);
        plan::check(&config).map_err(wrong)?;
        let (mut plans, mut left_out, mut claims) = (Vec::new(), Vec::new(), Claims::default());
        for entry in &config.entries {
            let found = entry.pattern.find(&mut Vec::new());
            let found = found.map_err(|error| wrong(Mistake(entry.line, error.to_string())))?;
            left_out.extend(found.dotted.into_iter().map(|path| (path, DOTTED.to_owned())));
            for database in found.databases {
                // A mistake for one of a glob's databases leaves out only that one. The next scan reports it.
                match plan::plan(&config, entry, &database) {
                    Ok(plan) => {
                        claims.take(&plan).map_err(wrong)?;
                        plans.push(plan);
                    }
                    Err(mistake) if entry.pattern.literal().is_some() => {
                        return Err(wrong(mistake));
                    }
                    Err(mistake) => left_out.push((database, mistake.in_file(&config.file))),
                }
            }
        }
        left_out.retain(|(path, _)| !plans.iter().any(|plan| plan.run.database.starts_with(path)));
        Ok(Self { config, plans, left_out, claims })
    }
}

/// Keeps the service to the databases that the file's patterns find.
pub(super) struct Discovery {
    service: Arc<Service>,
    /// The label of each, and the line of its entry.
    pub(super) served: BTreeMap<PathBuf, (String, usize)>,
    /// Why a database is not served, or a folder not listed.
    pub(super) refused: BTreeMap<PathBuf, String>,
    pub(super) is_file_refused: bool,
    /// Who has the archives, while this is a standby.
    pub(super) holder: Option<String>,
    /// What the last scan passed over for its leading dot. That is told once, and is no failure.
    dotted: HashSet<PathBuf>,
    claims: Claims,
    listed: Listed,
    listed_at: Option<(Instant, SystemTime)>,
}

impl Discovery {
    pub(super) fn new(service: Arc<Service>) -> Self {
        Self {
            service,
            served: BTreeMap::new(),
            refused: BTreeMap::new(),
            is_file_refused: false,
            holder: None,
            dotted: HashSet::new(),
            claims: Claims::default(),
            listed: Listed::new(),
            listed_at: None,
        }
    }

    pub(super) fn picture(&self) -> Picture {
        let refused = self.refused.iter().map(|(path, why)| format!("{}: {why}", path.display()));
        Picture {
            parts: self.service.statuses(),
            refused: refused.collect(),
            databases: self.served.len(),
            is_file_refused: self.is_file_refused,
            holder: self.holder.clone(),
        }
    }

    /// Keeps running whatever the file still asks for in the same way.
    pub(super) fn adopt(&mut self, checked: Checked) -> Config {
        let Checked { config, plans, claims, .. } = checked;
        let wanted: HashSet<_> = plans.iter().map(|plan| &plan.run.database).collect();
        let unwanted: Vec<_> =
            self.served.keys().filter(|path| !wanted.contains(path)).cloned().collect();
        unwanted.iter().for_each(|database| self.dismiss(database));
        (self.claims, self.listed_at, self.is_file_refused) = (claims, None, false);
        self.start(plans, &config);
        self.scan(&config, true);
        config
    }

    fn start(&mut self, plans: Vec<Plan>, config: &Config) {
        let mut uses = HashMap::<String, usize>::new();
        let new = plans.iter().filter(|plan| !self.served.contains_key(&plan.run.database));
        let labels = self.served.values().map(|(label, _)| label);
        for name in new.map(|plan| &plan.name).chain(labels) {
            *uses.entry(name.clone()).or_default() += 1;
        }
        for plan in plans {
            let database = &plan.run.database;
            let label = match self.served.get(database) {
                Some((label, _)) => label.clone(),
                None if uses[&plan.name] == 1 => plan.name.clone(),
                None => {
                    let relative = database.strip_prefix(&config.folder).unwrap_or(database);
                    Path::new(".").join(relative).display().to_string()
                }
            };
            match self.service.serve(&label, &plan.run) {
                Ok(()) => drop(self.served.insert(database.clone(), (label, plan.line))),
                Err(failure) => {
                    self.dismiss(database);
                    self.refuse(database.clone(), Terminal.explain(failure), &BTreeMap::new());
                }
            }
        }
    }

    fn dismiss(&mut self, database: &Path) {
        self.claims.give_up(database);
        self.served.remove(database);
        self.service.dismiss(database);
    }

    fn refuse(&mut self, path: PathBuf, reason: String, earlier: &BTreeMap<PathBuf, String>) {
        if earlier.get(&path) != Some(&reason) {
            output::warn(format!("{} is not served: {reason}", path.display()));
        }
        self.refused.insert(path, reason);
    }

    /// Takes up new databases and lets missing ones go. Unless `is_urgent`, a folder that keeps changing is left for a while.
    pub(super) fn scan(&mut self, config: &Config, is_urgent: bool) {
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
            output::warn(format!("{} is not served: {DOTTED}", path.display()));
        }
        // A folder that cannot be listed for a moment has not lost its databases.
        let present: HashSet<_> = found.iter().map(|(file, _)| file.as_os_str()).collect();
        let is_gone = |file: &&PathBuf| {
            !present.contains(file.as_os_str()) && matches!(file.try_exists(), Ok(false))
        };
        let gone: Vec<_> = self.served.keys().filter(is_gone).cloned().collect();
        gone.iter().for_each(|database| self.dismiss(database));
        let known: HashSet<_> =
            self.served.iter().map(|(file, (_, line))| (file.as_os_str(), *line)).collect();
        found.retain(|(file, entry)| !known.contains(&(file.as_os_str(), entry.line)));
        let mut plans = Vec::new();
        for (database, entry) in found {
            let plan = plan::plan(config, entry, &database);
            match plan.and_then(|plan| self.claims.take(&plan).map(|()| plan)) {
                Ok(plan) => plans.push(plan),
                Err(mistake) => self.refuse(database, mistake.in_file(&config.file), &earlier),
            }
        }
        if !plans.is_empty() {
            self.start(plans, config);
        }
        let durable = Vec::from_iter(config.entries.iter().filter(|it| it.backup.is_on("durable")));
        let is_durable =
            |path: &&PathBuf| durable.iter().any(|it| it.pattern.covers(&resolved(path)));
        self.service.refuse_commits(self.refused.keys().filter(is_durable).cloned().collect());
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
}
