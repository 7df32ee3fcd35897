// The answer at the top of the page.

import { Problem } from "./api.js";
import { $, element, fill, fromTemplate, keepList, write } from "./dom.js";
import { findings } from "./findings.js";
import { counted, duration, sentence, time } from "./format.js";

const FIRST_FINDINGS = 4;
const ANSWERS = {
  fault: ["bad", "Not everything is arriving"],
  held: ["warn", "Not everything is arriving"],
  warning: ["warn", "Events are arriving, but something needs a look"],
};

let listed = [];
let showsAll = false;

function answer([tone, title], { summary = "", asOf = "", found = [] }) {
  $("#verdict").dataset.tone = tone;
  fill($("#verdict"), { h2: title, "#summary": summary, "#as-of": asOf });
  document.title = `${title} · Reservoir`;
  listed = found;
  showFindings();
}

function showFindings() {
  const shown = showsAll ? listed : listed.slice(0, FIRST_FINDINGS);
  keepList($("#findings"), shown, () => fromTemplate("#finding"), showFinding);
  $("#more-findings").hidden = listed.length <= FIRST_FINDINGS;
  write($("#more-findings"), showsAll ? "Show fewer" : `Show all ${listed.length}`);
}

function showFinding(item, { level, title, reason, why, when, todo, link = [] }) {
  item.dataset.tone = ANSWERS[level][0];
  fill(item, { ".title": title, ".reason": reason, ".why": why, ".when": when, ".todo": todo });
  write($("a", item), link[0]);
  $("a", item).href = link[1] ?? "#";
  $(".why", item).title = why;
}

export function showVerdict(seen) {
  const { now, doors } = seen;
  const found = findings(seen);
  const asOf = `As of ${time(now.taken_at)}`;
  const streams = Object.values(now.streams);
  const isNew = streams.every((stream) => !stream.total_accepted && !stream.pending_rows);
  showFirstEvent(isNew && !now.delivered_rows && !now.dead_letter_rows, doors);
  if (found.length) return answer(ANSWERS[found[0].level], { asOf, found });
  if (!$("#first-event").hidden) {
    return answer(["water", "Ready, and no event has come yet"], { asOf });
  }
  const oldest = `the oldest for ${duration(now.oldest_pending_seconds)}`;
  const backlog = now.pending_rows
    ? `Waiting: ${counted(now.pending_rows, "event")}, ${oldest}.`
    : "Nothing is waiting.";
  const summary = `Every stream is accepting, and no delivery is failing. ${backlog}`;
  answer(["good", "Everything is arriving"], { asOf, summary });
}

function showFirstEvent(isShown, doors) {
  const url = (path) => new URL(path, location.href).href;
  $("#first-event").hidden = !isShown;
  write($("#first-event pre"), `curl ${url("v1/events")} \\\n  --json '{"hello": "world"}'`);
  const lines = Object.entries(doors).map(([key, { sender }]) => ({ key, sender }));
  keepList($("#first-event ul"), lines, () => element("li"), (item, { key, sender }) =>
    write(item, `Or use the door of ${key} (sender: ${sender}), at ${url(`in/${key}`)}`),
  );
}

/** The server has given no figures for `seconds`. `seen` is the last that it gave, if any. */
export function showUnknown(error, seen, seconds) {
  const isProblem = error instanceof Problem;
  const finding = {
    key: "unknown",
    level: "fault",
    title: isProblem ? "The server cannot read the reservoir" : "No answer from the server",
    reason: error?.reason,
    why: isProblem ? sentence(error.detail) : (error?.message ?? "The request has had no reply yet."),
    when: seen ? `The figures below are from ${time(seen.now.taken_at)}.` : "Now.",
    todo: `${error?.action ?? "See that it runs and can be reached."} This page keeps trying.`,
  };
  const asOf = seen ? `Figures are ${duration(seconds)} old` : "";
  answer(["bad", "Cannot tell whether events are arriving"], { asOf, found: [finding] });
}

export function showLocked(problem, hadToken) {
  answer(["", hadToken ? "Token not accepted" : "Locked"], { summary: sentence(problem.detail) });
}

$("#more-findings").addEventListener("click", () => {
  showsAll = !showsAll;
  showFindings();
});
