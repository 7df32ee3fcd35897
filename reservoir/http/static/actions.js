// All that the page can change. A reply with status 200 may still say that only a part was done.

import { Problem, post, route } from "./api.js";
import { count, counted, names, sentence } from "./format.js";
import { agrees, notify } from "./notices.js";

const PAUSES = {
  ingress: "Senders get 503 until you resume. One that does not retry loses its events.",
  delivery: "Events are still accepted, and wait on disk within the quota until you resume.",
};

const why = ({ detail, action }) => `${sentence(detail)} ${action}`;

function whyFailed(error) {
  if (error instanceof Problem && error.reason !== "outcome_unknown") return error.message;
  return `${error.message} It may have been done all the same, so look before you try again.`;
}

/** `work` gives the tone and the text of the notice. */
async function act(name, work) {
  try {
    notify(...(await work()));
  } catch (error) {
    notify("bad", `${name} failed. ${whyFailed(error)}`);
  }
  dispatchEvent(new Event("acted"));
}

export async function pause(flow, stream) {
  const what = `${flow} for ${stream ?? "every stream"}`;
  const asked = { question: `Pause ${what}?`, consequence: PAUSES[flow], label: "Pause" };
  if (!(await agrees(asked))) return;
  await act("Pausing", async () => {
    await post(route(stream, "pause"), { flow });
    return ["good", `Paused ${what}.`];
  });
}

export const resume = (flow, stream) =>
  act("Resuming", async () => {
    await post(route(stream, "resume"), { flow });
    return ["good", `Resumed ${flow} for ${stream ?? "every stream"}.`];
  });

// A choice of dead letters is a list of `{ stream, rows }`, with `seqs` unless it means all.
function described(choice) {
  const rows = choice.reduce((sum, part) => sum + part.rows, 0);
  const all = choice[0].seqs || rows === 1 ? "" : "all ";
  return `${all}${counted(rows, "dead letter")} in ${names(choice.map((part) => part.stream))}`;
}

export async function redrive(choice, { asks = true } = {}) {
  const consequence = "They become pending, and are sent downstream again.";
  const asked = { question: `Redrive ${described(choice)}?`, consequence, label: "Redrive" };
  if (!asks || (await agrees(asked))) await act("The redrive", () => mend("redrive", choice));
}

export async function purge(choice) {
  const question = `Purge ${described(choice)}?`;
  const consequence = "What is purged is deleted for good, and is never delivered.";
  if (await agrees({ question, consequence, label: "Purge", look: "danger" })) {
    await act("The purge", () => mend("purge", choice));
  }
}

async function mend(verb, choice) {
  const done = { redrive: "redriven", purge: "purged" }[verb];
  const troubles = [];
  let mended = 0;
  for (const { stream, seqs } of choice) {
    try {
      const selection = seqs ? { seqs } : { all: true };
      const reply = await post(route(stream, `dead-letters/${verb}`), selection);
      mended += reply.count;
      if (reply.left) troubles.push(`${count(reply.left)} left in ${stream}. ${why(reply)}`);
    } catch (error) {
      if (choice.length === 1) throw error;
      troubles.push(`It failed in ${stream}. ${whyFailed(error)}`);
    }
  }
  if (!troubles.length) return ["good", `${counted(mended, "dead letter")} ${done}.`];
  return partial(mended, done, troubles.join(" "));
}

const partial = (number, done, trouble) =>
  number
    ? ["warn", `Only partly done: ${count(number)} ${done}. ${trouble}`]
    : ["bad", `None was ${done}. ${trouble}`];

/** `what` names the events that `filters` choose. */
export async function replay(what, { stream, ...filters }) {
  const consequence =
    "Each is appended again to its own stream, with a new id, and delivered again. A service " +
    "that deduplicates on the sender's own id will ignore it.";
  if (!(await agrees({ question: `Replay ${what}?`, consequence, label: "Replay" }))) return;
  await act("The replay", async () => {
    const isAll = !Object.keys(filters).length;
    const reply = await post(route(stream, "replay"), isAll ? { all: true } : filters);
    if (reply.complete) return ["good", `${counted(reply.count, "event")} replayed.`];
    const again = reply.count ? " To replay the same search again would repeat those." : "";
    return partial(reply.count, "replayed", why(reply) + again);
  });
}
