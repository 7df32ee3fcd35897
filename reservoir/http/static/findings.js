// Is everything arriving? Each rule here gives the reasons that it sees to say no, or to warn.
//
// A finding says what is wrong (`title`), `why`, `when`, and what to do (`todo`). Its `level` is
// "fault" if events fail to arrive, "held" if they wait for an operator, and otherwise "warning".

import { linkTo } from "./address.js";
import { count, counted, duration, names, sentence, size, timeAndAge } from "./format.js";
import * as watch from "./watch.js";

export const STALLED_SECONDS = 60;
const BEHIND_SECONDS = 15 * 60;
const DENIED_SECONDS = 5 * 60;
const NEVER_ADMITTED_SECONDS = 3600;
const REFUSED_SECONDS = 60;
const MAINTENANCE_SECONDS = 60;
export const NEARLY_FULL = 0.8;

const LEVELS = ["fault", "held", "warning"];
const RULES = [
  delivery, refusing, storage, denied, waiting, refused, deadLetters, nearlyFull, upkeep,
];

/** The gravest first. `seen` has the snapshot (`now`), the `doors` and the `oldestDead` letter. */
export function findings(seen) {
  const streams = Object.values(seen.now.streams);
  const found = RULES.flatMap((rule) => [...rule({ ...seen, streams })]);
  return found.sort((a, b) => LEVELS.indexOf(a.level) - LEVELS.indexOf(b.level));
}

const namesOf = (streams) => names(streams.map((stream) => stream.name));
const total = (streams, figure) => streams.reduce((sum, stream) => sum + stream[figure], 0);
const waits = (streams) => `Waiting on disk: ${counted(total(streams, "pending_rows"), "event")}.`;

function since(times, now) {
  const known = times.filter((time) => time !== null);
  if (!known.length) return "Now, though this server has yet to turn one away.";
  return `Since ${timeAndAge(Math.min(...known), now.taken_at)}.`;
}

const lastSeen = (counter, now) =>
  `Last at ${timeAndAge(now.taken_at - watch.secondsSinceRise(counter), now.taken_at)}.`;

const DOWNSTREAM = {
  failing: ["is failing", "Bring the downstream back, or correct its address or credentials."],
  rejecting: ["is being rejected", "Mend the downstream, then redrive any dead letters."],
  blocked: [
    "is blocked by one event",
    "Order is strict: mend the downstream, or add its answer to forward_reject_statuses.",
  ],
};

const isFailing = (stream) => stream.delivery && stream.delivery.state !== "flowing";

function* delivery({ now, streams }) {
  const failing = streams.filter((stream) => isFailing(stream) && !stream.delivery_paused_at);
  for (const [key, group] of Map.groupBy(failing, (s) => `${s.delivery.state} ${s.delivery.to}`)) {
    const { state, to, last_error } = group[0].delivery;
    const [what, cure] = DOWNSTREAM[state];
    yield {
      key,
      level: "fault",
      title: `Delivery of ${namesOf(group)} to ${to} ${what}`,
      why: last_error,
      when: `${since(group.map((s) => s.delivery.failing_since), now)} ${waits(group)}`,
      todo: `${cure} Delivery resumes by itself.`,
    };
  }
  const paused = streams.filter((stream) => stream.delivery_paused_at);
  if (!paused.length) return;
  yield {
    key: "delivery paused",
    level: "held",
    title: `Delivery of ${namesOf(paused)} is paused`,
    why: `An operator has paused it. ${waits(paused)}`,
    when: since(paused.map((stream) => stream.delivery_paused_at), now),
    todo: "Resume delivery under Streams, before the backlog reaches its quota.",
  };
}

const amount = (figure, value) =>
  figure.endsWith("_bytes")
    ? `${size(value)}${figure.startsWith("dead") ? " of dead letters" : ""}`
    : counted(value, figure.startsWith("dead") ? "dead letter" : "event");

/** Where a refusing stream's admission reopens, or "" if no level will do it. */
export function reopening(stream, now) {
  const levels = Object.entries(stream.drain_to).map(([figure, level]) => amount(figure, level));
  const full = stream.limiting_stream === stream.name ? "" : ` in ${stream.limiting_stream}`;
  if (levels.length) return `Reopens at ${levels.join(" and ")}${full}`;
  const isDisk = ["disk_reserve", "storage_full"].includes(stream.limiting);
  const toFree = isDisk && now.disk_to_free_bytes;
  return toFree ? `Reopens once ${size(toFree)} more of the disk is free` : "";
}

function* refusing({ now, streams }) {
  const shut = streams.filter((stream) => !stream.admitting);
  const cause = (s) => (s.limiting === "paused" ? "paused" : `${s.limiting} ${s.limiting_stream}`);
  for (const [key, group] of Map.groupBy(shut, cause)) {
    const first = group.find((stream) => stream.name === stream.limiting_stream) ?? group[0];
    const when = since(group.map((stream) => stream.limiting_since), now);
    const senders = "Senders get 503, and one that does not retry loses its events.";
    if (key === "paused") {
      const title = `Ingress to ${namesOf(group)} is paused`;
      const why = `An operator has paused it. ${senders}`;
      yield { key, level: "held", title, why, when, todo: "Resume ingress under Streams." };
      continue;
    }
    const reopens = reopening(first, now);
    yield {
      key,
      level: "fault",
      title: `New events are refused in ${namesOf(group)}`,
      reason: first.limiting,
      why: `${sentence(first.detail)} ${senders}`,
      when,
      todo: `${first.action} ${reopens && `${reopens}.`}`,
    };
  }
}

/** Refusals that leave admission open, such as of an event that is too large. */
function* refused({ now, streams }) {
  for (const { name, admitting, refusals } of streams) {
    if (!admitting || watch.secondsSinceRise(`refused ${name}`) > REFUSED_SECONDS) continue;
    const reasons = Object.keys(refusals)
      .map((reason) => [reason, watch.rise(`${reason} ${name}`, 1000 * REFUSED_SECONDS)])
      .filter(([, times]) => times)
      .map(([reason, times]) => `${count(times)} for ${reason}`);
    yield {
      key: `refused ${name}`,
      level: "held",
      title: `Some events were refused in ${name}`,
      why: `In the last minute: ${reasons.join(", ")}.`,
      when: lastSeen(`refused ${name}`, now),
      todo: "Each sender was told why. See that it sends them again, or raise the limit.",
    };
  }
}

export function isDenying(door, stream, now) {
  if (!door?.last_denied_at) return false;
  // A quiet sender with the wrong secret is refused seldom, but every time.
  const lasts = stream.events_accepted ? DENIED_SECONDS : NEVER_ADMITTED_SECONDS;
  return now.taken_at - door.last_denied_at < lasts;
}

export const denials = (door) => Object.values(door?.denied ?? {}).reduce((a, b) => a + b, 0);

function* denied({ now, streams, doors }) {
  for (const stream of streams) {
    const door = doors[stream.name];
    if (!isDenying(door, stream, now)) continue;
    const tally = `${count(denials(door))} refused since the server started.`;
    yield {
      key: `denied ${stream.name}`,
      level: "fault",
      title: `The door of ${stream.name} is refusing signatures or tokens`,
      why: sentence(door.last_denial),
      when: `Last at ${timeAndAge(door.last_denied_at, now.taken_at)}. ${tally}`,
      todo:
        "Compare the sender's secret with the door's, then have it redeliver: none of these was " +
        "stored. If they were a stranger's, do nothing.",
    };
  }
}

export function isDraining(stream, now) {
  const delivered = now.taken_at - (stream.delivery?.last_delivered_at ?? -Infinity);
  return Math.min(delivered, watch.secondsSinceRise(`out ${stream.name}`)) < STALLED_SECONDS;
}

function* waiting({ now, streams }) {
  for (const stream of streams) {
    const { name, oldest_pending_seconds: age } = stream;
    if (stream.delivery_paused_at || isFailing(stream)) continue; // that is the reason
    const draining = isDraining(stream, now);
    if (age < (draining ? BEHIND_SECONDS : STALLED_SECONDS)) continue;
    const watched = Math.min(watch.secondsWatched(), watch.secondsSinceRise(`out ${name}`));
    const idle = `This page has seen none acknowledged for ${duration(watched)}.`;
    const consumer = stream.delivery
      ? `Look at why ${stream.delivery.to} is slow, or raise forward_concurrency.`
      : "This server does not forward it: start or speed up its consumer, or set forward_to.";
    yield {
      key: `waiting ${name}`,
      level: draining ? "warning" : "fault",
      title: draining ? `Delivery of ${name} is behind` : `Nothing is draining ${name}`,
      why: `${waits([stream])} ${draining ? "Some are being acknowledged." : idle}`,
      when: `The oldest has waited since ${timeAndAge(stream.oldest_pending_at, now.taken_at)}.`,
      todo: consumer,
      link: ["See what waits", linkTo({ stream: name, state: "pending", order: "oldest" })],
    };
  }
}

function* deadLetters({ now, streams, oldestDead }) {
  if (!now.dead_letter_rows) return;
  const holding = streams.filter((stream) => stream.dead_letter_rows);
  const stream = holding.length === 1 ? holding[0].name : null;
  yield {
    key: "dead letters",
    level: "held",
    title: `${counted(now.dead_letter_rows, "dead letter")} in ${namesOf(holding)}`,
    why: oldestDead?.error ? `The oldest failed with: ${oldestDead.error}` : "They were set aside.",
    when: oldestDead
      ? `The oldest was accepted at ${timeAndAge(oldestDead.accepted_at, now.taken_at)}.`
      : "Now.",
    todo: "Mend the cause and redrive them, or purge those that are of no use.",
    link: ["See the dead letters", linkTo({ stream, state: "dead_letter" })],
  };
}

function* storage({ now, streams }) {
  for (const reason of Object.keys(now.storage_failures)) {
    const times = watch.rise(reason, watch.KEPT_MS);
    if (!times || streams.some((stream) => stream.limiting === reason)) continue;
    yield {
      key: reason,
      level: watch.secondsSinceRise(reason) < REFUSED_SECONDS ? "fault" : "warning",
      title: "Storage has failed",
      reason,
      why: `${counted(times, "failure")} in the last 10 minutes. None was reported as accepted.`,
      when: lastSeen(reason, now),
      todo: "Read the server's log, which says what failed, and check the disk.",
    };
  }
}

function* upkeep({ now }) {
  const level = "warning";
  const warning = (title, why, when, todo) => ({ key: title, level, title, why, when, todo });
  if (now.lost_events) {
    const why = `A recount has found ${counted(now.lost_events, "event")} missing.`;
    const todo = "Run `reservoir check`, and suspect the disk.";
    yield warning("The file has lost events", why, "At some time in the file's life.", todo);
  }
  if (now.disk_evidence === "unknown") {
    const why = "The reserve cannot keep the disk from filling.";
    const todo = "Run `df` on the database's folder, as the server's user.";
    yield warning("Free disk space cannot be read", why, "Now.", todo);
  }
  if (now.maintenance_age_seconds > MAINTENANCE_SECONDS) {
    const when = since([now.taken_at - now.maintenance_age_seconds], now);
    const todo = "Look in the server's log, and for a program that holds the write lock.";
    yield warning("Maintenance has stalled", "No space goes back to the disk.", when, todo);
  }
}

function* nearlyFull({ streams }) {
  for (const stream of streams) {
    const share = Math.max(stream.rows_utilization, stream.bytes_utilization);
    if (!stream.admitting || share < NEARLY_FULL) continue;
    yield {
      key: `nearly full ${stream.name}`,
      level: "warning",
      title: `The quota of ${stream.name} is ${Math.floor(100 * share)}% used`,
      why: `${waits([stream])} At the quota, new events are refused.`,
      when: "Now.",
      todo: "Speed up the consumer, or raise the limit with `reservoir limits`.",
    };
  }
}
