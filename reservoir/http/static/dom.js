// Whatever comes from the server is written as text, never as markup. Elements are changed in
// place and only where they differ, so that focus, selection and scrolling outlast a refresh.

export const $ = (selector, within = document) => within.querySelector(selector);

export const fromTemplate = (id) => $(id).content.firstElementChild.cloneNode(true);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function write(node, text) {
  const wanted = String(text ?? "");
  if (node.textContent !== wanted) node.textContent = wanted;
}

/** Writes each text into the element that its selector finds. */
export function fill(within, texts) {
  for (const [selector, text] of Object.entries(texts)) write($(selector, within), text);
}

/** Gives `list` one child for each item. An item with a known `key` keeps its element. */
export function keepList(list, items, make, update) {
  const wanted = new Set(items.map((item) => String(item.key)));
  const known = new Map();
  for (const child of [...list.children]) {
    if (wanted.has(child.dataset.key)) known.set(child.dataset.key, child);
    else remove(child);
  }
  items.forEach((item, place) => {
    const child = known.get(String(item.key)) ?? make(item);
    child.dataset.key = item.key;
    if (list.children[place] !== child) list.insertBefore(child, list.children[place] ?? null);
    update(child, item);
  });
}

function remove(node) {
  // Or a keyboard's user would be sent back to the top of the page.
  if (node.contains(document.activeElement)) {
    node.parentElement.tabIndex = -1;
    node.parentElement.focus({ preventScroll: true });
  }
  node.remove();
}

/** Keeps a button for each `{ key, label, run }`. One that is running ignores clicks. */
export function keepButtons(list, buttons) {
  const make = () => element("button", { type: "button" });
  keepList(list, buttons, make, (button, { label, run, look = "" }) => {
    write(button, label);
    button.className = look;
    button.dataset.once = "";
    button.onclick = async () => {
      if (button.ariaDisabled === "true") return;
      button.ariaDisabled = "true";
      try {
        await run();
      } finally {
        button.ariaDisabled = null;
      }
    };
  });
}

export function showState(node, [tone, label]) {
  node.dataset.tone = tone;
  write(node, label);
}

/** `share` and `mark` are from 0 to 1. */
export function showBar(bar, { share, tone, mark = null }) {
  const percent = (part) => Math.min(100, 100 * part);
  bar.dataset.tone = tone ?? "";
  bar.ariaValueNow = Math.round(percent(share));
  $("div", bar).style.width = `${percent(share)}%`;
  $("i", bar).hidden = mark === null;
  $("i", bar).style.left = `${percent(mark ?? 0)}%`;
}

// By the second click of a double click, another button may lie under the pointer.
addEventListener(
  "click",
  (click) => click.detail > 1 && click.target.closest("[data-once]") && click.stopPropagation(),
  { capture: true },
);
