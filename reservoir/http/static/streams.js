// A row for each stream.

import { pause, resume } from "./actions.js";
import { linkTo } from "./address.js";
import { $, fill, fromTemplate, keepButtons, keepList, showBar, showState } from "./dom.js";
import { NEARLY_FULL, STALLED_SECONDS } from "./findings.js";
import { denials, isDenying, isDraining, reopening } from "./findings.js";
import { count, counted, duration, size, time } from "./format.js";
import { rate } from "./watch.js";

const LIMITS = {
  pending_rows: "row quota",
  pending_bytes: "byte quota",
  dead_letters: "dead letters",
  disk_reserve: "disk reserve",
};
const DELIVERY = {
  flowing: ["good", "Flowing"],
  failing: ["bad", "Failing"],
  rejecting: ["bad", "Rejecting"],
  blocked: ["bad", "Blocked"],
};

export function showStreams({ now, doors }) {
  const streams = Object.values(now.streams);
  const rows = streams.map((stream) => ({ key: stream.name, stream }));
  keepList($("#streams tbody"), rows, () => fromTemplate("#stream"), (row, { stream }) => {
    const door = doors[stream.name];
    const kind = stream.copy_of ? `Copy of ${stream.copy_of}` : door && `Door: ${door.sender}`;
    fill(row, { ".name": stream.name, ".kind": kind });
    $(".name", row).href = linkTo({ stream: stream.name });
    showAdmission($(".admission", row), stream, door, now);
    showBacklog($(".held", row), stream);
    showRates($(".flow", row), stream.name);
    showDelivery($(".delivery", row), stream, now);
    const flows = stream.copy_of ? ["delivery"] : ["ingress", "delivery"];
    keepButtons($(".buttons", row), flows.map((flow) => steering(flow, [stream], stream.name)));
  });
  const flows = streams.length > 1 ? ["ingress", "delivery"] : [];
  keepButtons($("#all-streams"), flows.map((flow) => steering(flow, streams, null)));
}

function steering(flow, streams, name) {
  const what = name ? flow : `all ${flow}`;
  return streams.every((stream) => stream[`${flow}_paused_at`])
    ? { key: flow, label: `Resume ${what}`, look: "primary", run: () => resume(flow, name) }
    : { key: flow, label: `Pause ${what}`, run: () => pause(flow, name) };
}

function showAdmission(cell, stream, door, now) {
  const { limiting } = stream;
  let state = ["bad", `Refusing: ${LIMITS[limiting] ?? limiting}`];
  if (!limiting) state = ["good", "Accepting"];
  if (limiting === "paused") state = ["warn", "Paused"];
  showState($(".state", cell), state);
  const last = door?.last_denied_at && `, last ${duration(now.taken_at - door.last_denied_at)} ago`;
  const proof = { token: "token", none: "request" }[door?.sender] ?? "signature";
  fill(cell, {
    ".reopens": reopening(stream, now),
    ".denied": door && `${counted(denials(door), proof)} refused${last ?? ""}`,
  });
  $(".denied", cell).dataset.tone = isDenying(door, stream, now) ? "bad" : "";
}

/** Shows the quota that is refusing or, if neither is, the nearer one. */
function showBacklog(cell, stream) {
  const refusing = stream.limiting_stream === stream.name && stream.limiting;
  const isFull = ["pending_rows", "pending_bytes"].includes(refusing);
  const inBytes = isFull
    ? refusing === "pending_bytes"
    : stream.bytes_utilization > stream.rows_utilization;
  const [unit, format] = inBytes ? ["bytes", size] : ["rows", count];
  const [quota, share] = [stream[`quota_${unit}`], stream[`${unit}_utilization`] ?? 0];
  const reopensAt = isFull ? stream.drain_to[refusing] : undefined;
  showBar($(".bar", cell), {
    share,
    tone: isFull ? "bad" : share >= NEARLY_FULL ? "warn" : null,
    mark: reopensAt === undefined ? null : reopensAt / quota,
  });
  const events = counted(stream.pending_rows, "event");
  const age = stream.oldest_pending_seconds;
  const ofQuota = `${Math.floor(100 * share)}% of ${quota === null ? "" : format(quota)}`;
  fill(cell, {
    ".amount": `${events} · ${quota === null ? "no limit" : ofQuota}`,
    ".oldest": age === null ? "" : `Oldest ${duration(age)}`,
    ".dead": stream.dead_letter_rows ? counted(stream.dead_letter_rows, "dead letter") : "",
  });
  $(".dead", cell).href = linkTo({ stream: stream.name, state: "dead_letter" });
}

function showRates(cell, name) {
  const [accepted, out, refused] = ["in", "out", "refused"].map((way) => rate(`${way} ${name}`));
  fill(cell, {
    ".in": `${accepted === null ? "–" : count(accepted)} in`,
    ".out": `${out === null ? "–" : count(out)} out`,
    ".refused": refused ? `${count(refused)} refused` : "",
  });
}

function showDelivery(cell, stream, now) {
  const { to, last_error, last_error_at, failing_since } = stream.delivery ?? {};
  showState($(".state", cell), deliveryState(stream, now));
  fill(cell, {
    ".to": to ?? "Left to consumers",
    ".error": last_error && `${duration(now.taken_at - last_error_at)} ago: ${last_error}`,
  });
  $(".error", cell).title = last_error ? `${time(last_error_at)}: ${last_error}` : "";
  $(".error", cell).dataset.tone = failing_since ? "bad" : "";
}

function deliveryState(stream, now) {
  const { delivery } = stream;
  if (stream.delivery_paused_at) return ["warn", "Paused"];
  if (delivery?.failing_since) {
    const [tone, label] = DELIVERY[delivery.state];
    return [tone, `${label} for ${duration(now.taken_at - delivery.failing_since)}`];
  }
  if (isDraining(stream, now)) return DELIVERY.flowing;
  if (stream.oldest_pending_seconds >= STALLED_SECONDS) return ["bad", "Not draining"];
  return ["", stream.pending_rows ? "Waiting" : "Idle"];
}
