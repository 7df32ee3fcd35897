// The search form, which reads and writes the address.

import { current, go } from "./address.js";
import { $, keepList, write } from "./dom.js";
import { localTime } from "./format.js";

const form = $("#search");
const fields = form.elements;
const SOUGHT = {
  contains: "Text in the body or the key",
  key: "The whole idempotency key",
  id: "The event's id",
  event: "The event's number",
};
const FILTERS = ["stream", "state", "contains", "key", "id", "since", "until"];

/** What an address says of which events are meant, as the server takes it. */
export const filtersIn = (place) =>
  Object.fromEntries(FILTERS.filter((name) => place[name]).map((name) => [name, place[name]]));

let streams = [];

export function offerStreams(names = streams) {
  streams = names;
  // A link may name a stream that is gone. The form must still show what is being searched.
  const options = [...new Set(["", ...names, current().stream ?? ""])].map((key) => ({ key }));
  keepList(fields.stream, options, ({ key }) => new Option(key || "All", key), () => {});
}

export function showSearch(place) {
  offerStreams();
  const by = ["contains", "key", "id"].find((name) => place[name]);
  fields.by.value = by ?? fields.by.value;
  fields.text.value = place[by] ?? "";
  for (const name of ["stream", "state", "order"]) fields[name].value = place[name] ?? "";
  for (const name of ["since", "until"]) {
    fields[name].value = place[name] ? localTime(new Date(place[name])) : "";
  }
  showSought();
}

function showSought() {
  write($("#sought"), SOUGHT[fields.by.value]);
}

function search() {
  const { by, text, since, until, ...chosen } = Object.fromEntries(new FormData(form));
  const moment = (local) => local && new Date(local).toISOString();
  const sought = by === "contains" ? text : text.trim();
  go({ ...chosen, [by]: sought, since: moment(since), until: moment(until) });
}

form.addEventListener("submit", (submit) => {
  submit.preventDefault();
  search();
});
for (const name of ["stream", "state", "order"]) {
  fields[name].addEventListener("change", () => form.requestSubmit());
}
fields.by.addEventListener("change", showSought);
$("#clear").addEventListener("click", () => {
  form.reset();
  showSought();
  go({});
});
