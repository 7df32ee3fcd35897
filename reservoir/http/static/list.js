// The page of events that the address asks for, kept up to date.

import { purge, redrive, replay } from "./actions.js";
import { go, linkTo } from "./address.js";
import { find } from "./api.js";
import { $, fill, fromTemplate, keepButtons, keepList, showState, write } from "./dom.js";
import { STATES, count, counted, size, time } from "./format.js";
import { filtersIn, showSearch } from "./search.js";

const PAGE_EVENTS = 15;
const PREVIEW_CHARS = 300;
const PREVIEWED_BYTES = 1024 * 1024;
const REFRESH_MS = 2000;
// A search that has to scan is repeated seldom enough to take this share of the server's time.
const SHARE_OF_TIME = 0.02;

const list = $("#list");
let place = null; // the address, less the open event
let page = { events: [] };
let streams = {};
let loading = null;
let refreshAt = 0;

export function showList({ event, ...wanted }) {
  const isNew = !place || linkTo(wanted) !== linkTo(place);
  place = wanted;
  if (isNew) {
    showSearch(place);
    // Nothing of the last search may be acted on. Its rows stay a moment, so the page keeps still.
    page = { events: [] };
    list.inert = true;
    showControls();
  }
  if (isNew || !(event || isHeld())) load(readPage);
}

// Under traffic, rows would otherwise move away from under the pointer or the focus.
const isHeld = () =>
  page.events.length > 0 &&
  Boolean($("dialog[open]") || $(":focus-visible", list) || hasPointer());
const hasPointer = () => matchMedia("(hover: hover)").matches && list.matches(":hover");

export function refreshList(now, { atOnce }) {
  streams = now.streams;
  showControls();
  if (atOnce || (!loading && Date.now() >= refreshAt)) load(isHeld() ? readSameRows : readPage);
}

async function load(read) {
  loading?.abort();
  const mine = (loading = new AbortController());
  const began = Date.now();
  const onStep = (seq) => {
    if (list.inert) write($("#list-status"), `Searching, at seq ${count(seq)}…`);
  };
  let status;
  try {
    const found = await read({ signal: mine.signal, onStep });
    await addPreviews(found.events, mine.signal);
    if (mine.signal.aborted) return;
    page = found;
    status = statusOf(page);
  } catch (error) {
    if (mine.signal.aborted) return;
    status = `The list cannot be read. ${error.message}`;
  }
  loading = null;
  const rest = scans() ? (Date.now() - began) / SHARE_OF_TIME : 0;
  refreshAt = Date.now() + Math.max(REFRESH_MS, rest);
  list.inert = false;
  // A short last page would pull the buttons away from under a finger that is paging.
  const isPaged = place.before || place.after || page.newer || page.older;
  list.style.setProperty("--rows", isPaged ? PAGE_EVENTS : 0);
  const rows = page.events.map((event) => ({ key: event.seq, event }));
  keepList(list, rows, () => fromTemplate("#row"), showRow);
  write($("#list-status"), status);
  showControls();
}

const scans = () => place.contains || place.since || place.until;

function statusOf({ events, isHeld }) {
  if (isHeld) return "Rows keep their places while you are among them.";
  const none = linkTo(place) === "#" ? "No events are kept" : "No event matches";
  const found = events.length ? `${counted(events.length, "event")} on this page` : none;
  return `${found}${scans() ? `, as of ${time(Date.now() / 1000)}` : ""}.`;
}

async function readPage(options) {
  const { before, after, order } = place;
  const downwards = Boolean(before) || (!after && order !== "oldest");
  const query = { ...filtersIn(place), before, after, newest_first: downwards };
  const found = await find({ ...query, limit: PAGE_EVENTS + 1 }, options);
  const events = found.slice(0, PAGE_EVENTS).sort((a, b) => a.seq - b.seq);
  const [ahead, behind] = [found.length > PAGE_EVENTS, Boolean(before || after)];
  const [hasOlder, hasNewer] = downwards ? [ahead, behind] : [behind, ahead];
  const older = hasOlder && { before: events[0]?.seq ?? Number(after) + 1 };
  const newer = hasNewer && { after: events.at(-1)?.seq ?? Number(before) - 1 };
  return { events: order === "oldest" ? events : events.reverse(), older, newer };
}

function readAgain(events, more, signal) {
  const seqs = events.map((event) => event.seq);
  const range = { after: Math.min(...seqs) - 1, before: Math.max(...seqs) + 1 };
  return find({ ...filtersIn(place), ...range, limit: 10 * PAGE_EVENTS, ...more }, { signal });
}

async function readSameRows({ signal }) {
  const fresh = await readAgain(page.events, {}, signal);
  const renewed = (old) => fresh.find(({ seq }) => seq === old.seq) ?? { ...old, isGone: true };
  return { ...page, events: page.events.map(renewed), isHeld: true };
}

/** A body never changes, so it is fetched once for each row, unless the page's are very large. */
async function addPreviews(events, signal) {
  const known = new Map(page.events.map(({ seq, preview }) => [seq, preview]));
  const lacking = events.filter(({ seq }) => !known.has(seq));
  if (lacking.length && lacking.reduce((sum, event) => sum + event.size, 0) <= PREVIEWED_BYTES) {
    for (const { seq, body } of await readAgain(lacking, { bodies: true }, signal)) {
      known.set(seq, body?.slice(0, PREVIEW_CHARS));
    }
  }
  for (const event of events) event.preview = known.get(event.seq);
}

function showRow(row, { event }) {
  const error = event.state === "delivered" ? null : event.error?.slice(0, PREVIEW_CHARS);
  $("a", row).href = linkTo({ ...place, event: event.seq });
  row.classList.toggle("gone", Boolean(event.isGone));
  showState($(".state", row), event.isGone ? ["", "Moved on"] : STATES[event.state]);
  fill(row, {
    ".seq": event.seq,
    ".stream": event.stream,
    ".name": event.key ?? event.id,
    ".size": size(event.size),
    ".accepted": time(event.accepted_at),
    ".preview": error || event.preview || event.content_type,
  });
  $(".preview", row).dataset.tone = error ? "bad" : "";
}

/** The cursors of the previous page and of the next. */
const turns = () =>
  place.order === "oldest" ? [page.older, page.newer] : [page.newer, page.older];

function showControls() {
  const [previous, next] = turns();
  // Not `disabled`, which would take the focus from whoever has paged to the end.
  $("#previous-page").ariaDisabled = !previous;
  $("#next-page").ariaDisabled = !next;
  keepButtons($("#bulk"), bulkActions());
}

function bulkActions() {
  const { stream, state, ...narrowing } = filtersIn(place);
  const isNarrowed = Object.keys(narrowing).length > 0;
  const shown = page.events.filter((event) => !event.isGone);
  if (state === "delivered" && shown.length) {
    const which = isNarrowed ? "that this search finds, on any page," : "that is still kept";
    const what = `every delivered event ${which} in ${stream ?? "any stream"}`;
    const run = () => replay(what, { stream, ...narrowing });
    return [{ key: "replay", label: "Replay all…", run }];
  }
  if (state !== "dead_letter") return [];
  // The server can take all of a stream's dead letters, or those that are named, but no search.
  const choice = isNarrowed ? bySeq(shown) : allDeadLetters(stream);
  const which = isNarrowed ? `these ${shown.length}` : "all";
  if (!choice.length) return [];
  return [
    { key: "redrive", label: `Redrive ${which}…`, run: () => redrive(choice) },
    { key: "purge", label: `Purge ${which}…`, run: () => purge(choice) },
  ];
}

const bySeq = (events) =>
  [...Map.groupBy(events, (event) => event.stream)].map(([stream, group]) => ({
    stream,
    rows: group.length,
    seqs: group.map((event) => event.seq),
  }));

const allDeadLetters = (only) =>
  Object.values(streams)
    .filter(({ name, dead_letter_rows }) => dead_letter_rows && name === (only ?? name))
    .map(({ name, dead_letter_rows }) => ({ stream: name, rows: dead_letter_rows }));

["#previous-page", "#next-page"].forEach((id, way) =>
  $(id).addEventListener("click", () => {
    const cursor = turns()[way];
    if (cursor) go({ ...filtersIn(place), order: place.order, ...cursor });
  }),
);
