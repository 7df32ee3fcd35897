// One event, whole. It is opened by its seq, so no change to the list can alter what is acted on.

import { purge, redrive, replay } from "./actions.js";
import { current, go, linkTo } from "./address.js";
import { bodyOf, find } from "./api.js";
import { showBody } from "./body.js";
import { $, element, fill, fromTemplate, keepButtons, keepList, showState, write } from "./dom.js";
import { STATES, count, size, time } from "./format.js";
import { notify } from "./notices.js";

const dialog = $("#event");
let open = null;

export function showEvent(seq) {
  if (open?.seq === seq) return;
  open = seq ? { seq, view: fromTemplate("#whole-event"), readings: 0 } : null;
  $(".content", dialog).replaceChildren(open?.view ?? "");
  if (!open) return dialog.close();
  fill(dialog, { h2: `Event ${seq}`, ".state": "" });
  dialog.showModal();
  refreshEvent();
}

export async function refreshEvent({ atOnce } = {}) {
  const mine = open;
  if (!mine || (mine.isReading && !atOnce)) return;
  const reading = ++mine.readings;
  mine.isReading = true;
  const found = await read(mine.seq).catch((error) => error);
  if (open !== mine || reading !== mine.readings) return;
  mine.isReading = false;

  const { view } = mine;
  const [absent, failed] = [$(".absent", view), found instanceof Error];
  absent.hidden = Boolean(found) && !failed;
  write(absent, failed ? found.message : "No event has that seq, or it is no longer kept.");
  if (failed) return;
  showState($(".state", dialog), found ? STATES[found.state] : ["", ""]);
  keepButtons($(".buttons", view), found ? buttonsFor(found) : []);
  if (!found) return;
  if ($(".present", view).hidden) showBody($(".body", view), found);
  $(".present", view).hidden = false;
  showFacts(view, found);
}

/** By a search, which can leave out the body. */
async function read(seq) {
  if (!/^[1-9][0-9]{0,14}$/.test(seq)) return undefined;
  return (await find({ after: seq - 1, before: Number(seq) + 1, limit: 1 }))[0];
}

function showFacts(view, event) {
  const { origin } = event;
  const query = origin?.query ? `?${origin.query}` : "";
  showPairs($(".facts", view), {
    Stream: event.stream,
    Accepted: time(event.accepted_at),
    Id: event.id,
    Key: event.key ?? "None",
    Attempts: count(event.attempts),
    Type: event.content_type,
    Size: event.size < 1024 ? size(event.size) : `${size(event.size)} (${count(event.size)} bytes)`,
    Request: origin && `${origin.method} /in/${event.stream}${origin.path}${query}`,
    Encoding: origin?.encoding,
    Proof: origin?.proof,
  });
  $(".failure", view).hidden = !event.error;
  write($(".failure pre", view), event.error);
  $(".headers", view).hidden = !Object.keys(event.headers).length;
  showPairs($(".headers dl", view), event.headers);
}

function showPairs(list, values) {
  const pairs = Object.entries(values)
    .filter(([, value]) => typeof value === "string")
    .map(([key, value]) => ({ key, value }));
  const make = () => element("div", {}, element("dt"), element("dd"));
  keepList(list, pairs, make, (pair, { key, value }) => fill(pair, { dt: key, dd: value }));
}

function buttonsFor({ seq, stream, state }) {
  const choice = [{ stream, rows: 1, seqs: [seq] }];
  const retry = () => redrive(choice, { asks: false });
  const again = () => replay(`event ${seq}`, { stream, seqs: [seq] });
  const changes = {
    delivered: [{ key: "replay", label: "Replay…", run: again }],
    dead_letter: [
      { key: "redrive", label: "Redrive", look: "primary", run: retry },
      { key: "purge", label: "Purge…", run: () => purge(choice) },
    ],
  };
  return [
    { key: "download", label: "Download", run: () => download(seq) },
    { key: "link", label: "Copy link", run: () => copyLink(seq) },
    ...(changes[state] ?? []),
  ];
}

/** A plain link would not carry the token. */
async function download(seq) {
  try {
    const href = URL.createObjectURL(await bodyOf(seq));
    element("a", { href, download: `event-${seq}.bin` }).click();
    URL.revokeObjectURL(href);
  } catch (error) {
    notify("bad", `The download failed. ${error.message}`);
  }
}

async function copyLink(seq) {
  const link = new URL(linkTo({ event: seq }), location.href).href;
  try {
    await navigator.clipboard.writeText(link);
    notify("good", "The link is copied.");
  } catch {
    // Browsers keep the clipboard from pages that come by plain HTTP.
    notify("warn", `Copy it from here: ${link}`);
  }
}

$(".close", dialog).addEventListener("click", () => dialog.close());
dialog.addEventListener("close", () => {
  if (open && !dialog.open) go({ ...current(), event: null });
});
