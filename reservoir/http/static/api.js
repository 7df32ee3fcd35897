// Calls to the server. Every URL is relative, so that the page works under any prefix.

import { sentence } from "./format.js";

const TOKEN = "reservoir-token";

export const token = {
  get: () => sessionStorage.getItem(TOKEN),
  set: (value) => sessionStorage.setItem(TOKEN, value),
  forget: () => sessionStorage.removeItem(TOKEN),
};

/** The reservoir's own refusal. After any other error, a request may yet have been carried out. */
export class Problem extends Error {
  constructor({ status, reason, detail, action }) {
    super(`${sentence(detail)} ${action}`);
    Object.assign(this, { status, reason, detail, action });
  }
}

async function send(path, options) {
  const headers = token.get() ? { Authorization: `Bearer ${token.get()}` } : {};
  const reply = await fetch(path, { headers, cache: "no-store", ...options }).catch(() => {
    throw new Error("The server is down, or cannot be reached.");
  });
  if (reply.ok) return reply;
  if (reply.headers.get("Content-Type") === "application/problem+json") {
    throw new Problem(await reply.json());
  }
  throw new Error(`Something in front of the server answered with status ${reply.status}.`);
}

export const get = async (path, signal) => (await send(path, { signal })).json();

export const post = async (path, body) =>
  (await send(path, { method: "POST", body: JSON.stringify(body) })).json();

/** Its type is application/octet-stream, which no browser runs. */
export const bodyOf = async (seq) => (await send(`v1/events/${seq}/body`)).blob();

/** A route of one stream or, with no name, of all. */
export const route = (stream, name) =>
  stream ? `v1/streams/${encodeURIComponent(stream)}/${name}` : `v1/${name}`;

/** Up to `limit` events. The server searches in steps, any of which may find nothing. */
export async function find({ stream, ...query }, { signal, onStep } = {}) {
  const path = route(stream, stream ? "events" : "search");
  const cursor = query.newest_first ? "before" : "after";
  const found = [];
  while (found.length < query.limit) {
    const asked = { bodies: false, ...query, limit: query.limit - found.length };
    const given = Object.entries(asked).filter(([, value]) => value !== undefined);
    const page = await get(`${path}?${new URLSearchParams(given)}`, signal);
    found.push(...page.events);
    query[cursor] = page[`next_${cursor}`];
    if (query[cursor] === null) break;
    if (found.length < query.limit) onStep?.(query[cursor]);
  }
  return found;
}
