// Asking the operator before an action, and telling them what came of it.

import { $, element, fill } from "./dom.js";

const SHOWN_MS = { good: 8000, warn: 60_000, bad: 60_000 };

/** Replaces the notice before it. One that reports trouble stays longer. */
export function notify(tone, text) {
  $(".notice")?.remove();
  const dismiss = element("button", { onclick: () => notice.remove() }, "Dismiss");
  const notice = element("div", { className: "notice" }, element("p", {}, text), dismiss);
  notice.dataset.tone = tone;
  // An open dialog covers the rest of the page.
  ($("dialog[open] .notices") ?? $("body > .notices")).append(notice);
  setTimeout(() => notice.remove(), SHOWN_MS[tone]);
}

/** Resolves to whether the operator pressed the button with that label. */
export function agrees({ question, consequence, label, look = "primary" }) {
  const dialog = $("#confirm");
  fill(dialog, { "#question": question, "#consequence": consequence, "#agree": label });
  $("#agree").className = look;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

$("#cancel").addEventListener("click", () => $("#confirm").close());
$("#agree").addEventListener("click", () => $("#confirm").close("yes"));
$("#event").addEventListener("close", () => {
  $("body > .notices").append(...$("#event .notices").children);
});
