// What this page has seen since it was opened. The server keeps no history.

export const KEPT_MS = 10 * 60_000;
// Figures older than this are stale, and a longer time between two samples is a gap.
export const STALE_MS = 5000;
const RATE_MS = 10_000;
// A browser wakes a hidden tab once a minute. After longer, nothing tells when a counter rose.
const BLIND_MS = 90_000;

export const samples = [];

/** Notes a snapshot, and by how much each of its counters has risen since the one before. */
export function record(now, at) {
  const counters = new Map(countersOf(now));
  const last = samples.at(-1);
  const rises = new Map();
  for (const [name, value] of last && at - last.at < BLIND_MS ? counters : []) {
    // A restart of the server sets some counters back.
    const rise = value - (last.counters.get(name) ?? 0);
    if (rise > 0) rises.set(name, rise);
  }
  delete last?.counters;
  samples.push({
    at,
    counters,
    rises,
    follows: Boolean(last) && !last.broken && at - last.at <= STALE_MS,
    rows: now.pending_rows,
    shut: Object.values(now.streams).some((stream) => !stream.admitting),
  });
  while (at - samples[0].at > KEPT_MS) samples.shift();
}

export function recordFailure() {
  if (samples.length) samples.at(-1).broken = true;
}

function* countersOf(now) {
  for (const [reason, total] of Object.entries(now.storage_failures)) yield [reason, total];
  for (const stream of Object.values(now.streams)) {
    yield [`in ${stream.name}`, stream.total_accepted];
    yield [`out ${stream.name}`, stream.total_acknowledged];
    const refusals = Object.entries(stream.refusals);
    for (const [reason, total] of refusals) yield [`${reason} ${stream.name}`, total];
    yield [`refused ${stream.name}`, refusals.reduce((sum, [, total]) => sum + total, 0)];
  }
}

const within = (ms) =>
  samples.slice(samples.findLastIndex(({ at }) => samples.at(-1).at - at > ms) + 1);

const risen = (counter, during) =>
  during.reduce((sum, { rises }) => sum + (rises.get(counter) ?? 0), 0);

export const rise = (counter, ms) => risen(counter, within(ms));

export const secondsSinceRise = (counter) => {
  const sample = samples.findLast(({ rises }) => rises.has(counter));
  return sample ? (samples.at(-1).at - sample.at) / 1000 : Infinity;
};

export const secondsWatched = () => (samples.at(-1).at - samples[0].at) / 1000;

/** Per second, or null before there are two samples with no gap between them. */
export function rate(counter) {
  const recent = within(RATE_MS);
  const [first, ...rest] = recent.slice(Math.max(0, recent.findLastIndex((s) => !s.follows)));
  const ms = rest.length && rest.at(-1).at - first.at;
  return ms ? (1000 * risen(counter, rest)) / ms : null;
}
