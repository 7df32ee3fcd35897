// Asks the server for its figures every second, and hands them to each part of the page.

import { current } from "./address.js";
import { find, get, token } from "./api.js";
import { $, write } from "./dom.js";
import { refreshEvent, showEvent } from "./event.js";
import { refreshList, showList } from "./list.js";
import { offerStreams } from "./search.js";
import { showStreams } from "./streams.js";
import { showPlot, showTotals } from "./totals.js";
import { showLocked, showUnknown, showVerdict } from "./verdict.js";
import * as watch from "./watch.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 10_000;

let seen = null; // the last answer, and when it came (`at`)
let failure = null; // why there has been none since
let askedAt = null; // set while a poll is out, since polls go one at a time
let isLocked = false;
let hasActed = false;

async function look() {
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  const [now, { doors }] = await Promise.all([get("v1/capacity", signal), get("v1/doors", signal)]);
  const at = Date.now();
  // It only adds detail, so the figures are shown even if it cannot be read.
  const [oldestDead] = now.dead_letter_rows
    ? await find({ state: "dead_letter", limit: 1 }, { signal }).catch(() => [])
    : [];
  return { now, doors: Object.assign(Object.create(null), doors), oldestDead, at };
}

async function poll() {
  if (askedAt || isLocked) return;
  const [atOnce, isFirst] = [hasActed, !seen];
  [askedAt, hasActed] = [Date.now(), false];
  try {
    [seen, failure] = [await look(), null];
  } catch (error) {
    failure = error;
    watch.recordFailure();
    if (error.status === 401 || error.status === 403) lock(error);
  }
  if (!failure) {
    watch.record(seen.now, seen.at);
    showFigures();
    if (isFirst) follow();
    refreshList(seen.now, { atOnce });
    refreshEvent({ atOnce });
  }
  askedAt = null;
  showAge();
  if (hasActed) poll();
}

function showFigures() {
  $("main").hidden = false;
  $("#sign-in").hidden = true;
  $("#forget").hidden = !token.get();
  showVerdict(seen);
  showStreams(seen);
  showTotals(seen);
  offerStreams(Object.keys(seen.now.streams));
}

/** This runs by the clock too, so that a request that hangs cannot leave the page green. */
function showAge() {
  if (isLocked) return;
  const age = Date.now() - (seen?.at ?? askedAt ?? Date.now());
  const isStale = Boolean(failure) || age > watch.STALE_MS;
  $("main").classList.toggle("stale", isStale);
  if (isStale) showUnknown(failure, seen, age / 1000);
  if (seen) showPlot();
}

/** Polls stop, since the server counts each one with a wrong token towards an alert. */
function lock(problem) {
  isLocked = true;
  if (seen) return location.reload(); // which leaves none of the data in the page
  showLocked(problem, Boolean(token.get()));
  token.forget();
  $("#sign-in").hidden = false;
  $("#token").focus();
}

function follow() {
  const place = current();
  showList(place);
  showEvent(place.event);
}

addEventListener("hashchange", () => seen && follow());
addEventListener("acted", () => {
  hasActed = true;
  poll();
});
// The links above the list choose what it shows, and it may be out of sight.
addEventListener("click", ({ target }) => {
  if (!target.closest("#findings a, #streams a")) return;
  $("#events h2").focus({ preventScroll: true });
  $("#events").scrollIntoView();
});
$("#sign-in").addEventListener("submit", (submit) => {
  submit.preventDefault();
  token.set($("#token").value.trim());
  $("#token").value = "";
  isLocked = false;
  poll();
});
$("#forget").addEventListener("click", () => {
  token.forget();
  history.replaceState(null, "", location.pathname); // a search may quote an event
  location.reload();
});

write($("#host"), location.host);
setInterval(() => {
  showAge();
  poll();
}, POLL_MS);
poll();
