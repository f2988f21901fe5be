//! What a log's files hold in full, what only as counts, and what not at all.

use std::fmt;

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::source::Source;
use super::walk::{Place, Walk};
use crate::format::batch::{Kind, Span};
use crate::format::checkpoint::Checkpoint;
use crate::format::event::{Folded, format_time};
use crate::format::{Chain, Head, LogId, PerChain, frames};

/// A time for which a query does not have every record. It is printed as a record itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gap {
    pub time: String,
    pub event: Loss,
    pub until: String,
    pub chain: Chain,
    /// Whether the counts also stand for some requests that were read in full.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub overlaps: bool,
    pub node: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Loss {
    /// There are counts, and the lines of quiet identities.
    CountsOnly,
    Gap,
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { time, until, node, .. } = self;
        write!(f, "From {time} to {until}, ")?;
        match (self.event, self.chain) {
            (Loss::CountsOnly, _) => write!(f, "{node} has only counts of some or all requests"),
            (Loss::Gap, Chain::Changes) => {
                write!(f, "{node} has a gap in its changes; add the earlier exports")
            }
            (Loss::Gap, Chain::Strangers) => write!(f, "{node} has a gap in strangers' requests"),
            (Loss::Gap, _) => write!(f, "{node} has a gap in its requests"),
        }?;
        f.write_str(if self.overlaps { "; they repeat a few that were exported." } else { "." })
    }
}

/// Counts or carried lines.
pub struct Remnant {
    pub place: Place,
    pub span: Span,
    batches: Folded,
    /// For counts: the lines that tell more of some identities, and take the place of their counts.
    pub carried: Option<Place>,
}

/// Consecutive batches.
#[derive(Clone, Copy)]
struct Run {
    first: u64,
    last: u64,
    span: Span,
    /// `None` if they are there in full, and otherwise whether their counts overlap such batches.
    counted: Option<bool>,
}

pub struct Survey {
    pub gaps: Vec<Gap>,
    /// Both only for batches that are not there in full.
    pub counts: Vec<Remnant>,
    pub carried: Vec<Remnant>,
    /// The rules in force where the changes begin, if those before were archived.
    pub rules: Vec<Remnant>,
    /// The times of the records that are there in full.
    pub span: Span,
}

impl Survey {
    /// Looks at the batches of `chains` that come after those named in `after`.
    pub fn of(
        source: &Source,
        node: &str,
        chains: &[Chain],
        after: PerChain<Head>,
    ) -> Result<Self> {
        let mut survey = Self {
            gaps: vec![],
            counts: vec![],
            carried: vec![],
            rules: vec![],
            span: Span::default(),
        };
        let (mut runs, mut ends) = (PerChain::<Vec<Run>>::default(), PerChain::<u64>::default());
        for &chain in chains {
            (runs[chain], ends[chain]) = survey.walk(source, chain)?;
        }
        if !chains.contains(&Chain::Requests) {
            survey.counts.clear();
        }
        survey.choose_remnants(&mut runs[Chain::Requests], after[Chain::Requests].batch);

        let first = runs[Chain::Changes].first().map(|run| run.first);
        survey.rules.retain(|rules| rules.batches.last_batch.checked_add(1) == first);
        survey.rules.truncate(1);

        // A log begins with a change, unless that one is missing too.
        let first_changes = runs[Chain::Changes].first().filter(|run| run.first == 1);
        let beginning = first_changes.map_or(0, |run| run.span.earliest);
        for &chain in chains {
            // An export can start after batches of a chain, and hold none of its own.
            let end =
                Run { first: ends[chain] + 1, last: ends[chain], span: survey.span, counted: None };
            runs[chain].push(end);
            survey.find_gaps(&runs[chain], after[chain].batch, beginning, chain, node);
        }
        Ok(survey)
    }

    /// Gives a chain's runs and its last batch, and notes its remnants.
    fn walk(&mut self, source: &Source, chain: Chain) -> Result<(Vec<Run>, u64)> {
        let (mut walk, mut runs) = (Walk::new(source, chain), Vec::<Run>::new());
        walk.allows_gaps = true;
        while let Some(header) = walk.next_batch()? {
            let (first, last) = (header.first_batch(), header.head.batch);
            let span = if header.is_remnant() { Span::default() } else { header.span };
            self.span.merge(span);
            match runs.last_mut().filter(|run| run.last + 1 == first) {
                Some(run) => {
                    run.last = last;
                    run.span.merge(span);
                }
                None => runs.push(Run { first, last, span, counted: None }),
            }
            if let Some(place) = header.is_remnant().then(|| walk.here()).flatten() {
                walk.load(&header)?;
                let (span, batches) = (header.span, walk.parse_opening()?);
                let list = match chain {
                    _ if header.holds_counts() => &mut self.counts,
                    Chain::Changes => &mut self.rules,
                    _ => &mut self.carried,
                };
                list.push(Remnant { place, span, batches, carried: None });
            }
        }
        Ok((runs, walk.head.batch))
    }

    /// Keeps the remnants that tell something new, and adds those of counts to `runs`.
    fn choose_remnants(&mut self, runs: &mut Vec<Run>, after: u64) {
        let touched_by = |Folded { first_batch, last_batch }| {
            runs.iter().filter(move |run| run.first <= last_batch && first_batch <= run.last)
        };
        // Lines may be carried many times. The sort is stable, and the first time has the most.
        self.carried.sort_by_key(|remnant| remnant.batches);
        self.carried.dedup_by_key(|remnant| remnant.batches);
        // No counts take the place of others, or an appended batch could hide signed ones.
        self.counts.sort_by_key(|remnant| remnant.batches);
        for list in [&mut self.counts, &mut self.carried] {
            list.retain(|&Remnant { batches, .. }| {
                let Folded { first_batch, last_batch } = batches;
                let has_all = |run: &Run| run.first <= first_batch && last_batch <= run.last;
                last_batch > after && !touched_by(batches).any(has_all)
            });
        }
        let mut counted = Vec::new();
        for counts in &mut self.counts {
            let Folded { first_batch: first, last_batch: last } = counts.batches;
            let found = self.carried.binary_search_by_key(&counts.batches, |it| it.batches);
            counts.carried = found.ok().map(|index| self.carried[index].place.clone());
            let overlaps = first <= after || touched_by(counts.batches).next().is_some();
            counted.push(Run { first, last, span: counts.span, counted: Some(overlaps) });
        }
        runs.append(&mut counted);
        runs.sort_by_key(|run| run.first);
    }

    fn find_gaps(&mut self, runs: &[Run], after: u64, beginning: i64, chain: Chain, node: &str) {
        let (mut reached, mut latest) = (after, beginning);
        let mut note = |event, from: i64, until: i64, overlaps| {
            // A clock that was set back must not turn a gap inside out.
            let (time, until) = (text(from.min(until)), text(from.max(until)));
            match self.gaps.last_mut().filter(|last| (last.event, last.chain) == (event, chain)) {
                Some(last) if event == Loss::CountsOnly && from <= until_of(last) => {
                    last.time = time.min(last.time.clone());
                    last.until = until.max(last.until.clone());
                    last.overlaps |= overlaps;
                }
                _ => self.gaps.push(Gap { time, event, until, chain, overlaps, node: node.into() }),
            }
        };
        let (mut is_missing, mut was_counted) = (false, false);
        for run in runs {
            is_missing |= run.first > reached.saturating_add(1);
            reached = reached.max(run.last);
            // One that held only carried lines has no time of its own.
            if run.span.times().is_none() {
                continue;
            }
            if std::mem::take(&mut is_missing) {
                note(Loss::Gap, latest, run.span.earliest, false);
            }
            if let Some(overlaps) = run.counted {
                let from =
                    if was_counted { latest.min(run.span.earliest) } else { run.span.earliest };
                note(Loss::CountsOnly, from, run.span.latest, overlaps);
            }
            (latest, was_counted) = (run.span.latest, run.counted.is_some());
        }
    }
}

fn until_of(gap: &Gap) -> i64 {
    gap.until.parse().map_or(i64::MIN, Timestamp::as_microsecond)
}

pub(crate) fn text(micros: i64) -> String {
    format_time(Timestamp::from_microsecond(micros).unwrap_or_default())
}

/// What queries call the node whose log this is, going by its latest checkpoint.
pub fn node_of(source: &Source) -> String {
    let mut walk = Walk::new(source, Chain::Checkpoints);
    let mut latest = Vec::new();
    walk.allows_gaps = true;
    // Only a name: finding damage is `verify`'s job.
    while let Ok(Some(header)) = walk.next_batch() {
        if header.kind == Kind::Records && walk.load(&header).is_ok() {
            std::mem::swap(&mut latest, &mut walk.frames);
        }
    }
    let host = frames::parse(&latest).map(|checkpoint: Checkpoint| checkpoint.host);
    node_name(&host.unwrap_or_default(), source.log)
}

/// The log's ID tells apart nodes of one name, and a node from what it was before a recovery.
pub fn node_name(host: &str, log: LogId) -> String {
    let id = hex::encode(&log.0[..4]);
    if host.is_empty() { id } else { format!("{host}/{id}") }
}
