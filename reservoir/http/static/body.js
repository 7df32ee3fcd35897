// An event's body, whole: as text if it is UTF-8, and otherwise in hexadecimal.

import { bodyOf } from "./api.js";
import { $, write } from "./dom.js";
import { size } from "./format.js";

// More than this takes a browser seconds to lay out, so it waits to be asked.
const TEXT_BYTES = 1024 * 1024;
const BINARY_BYTES = 64 * 1024;
const MAX_INDENTS = 20;

export async function showBody(section, event) {
  const [note, reveal, pre] = [".note", ".reveal", "pre"].map((part) => $(part, section));
  const asked = async (why) => {
    write(note, why);
    reveal.hidden = false;
    await new Promise((resolve) => (reveal.onclick = resolve));
    pre.hidden = false;
    pre.focus({ preventScroll: true });
    reveal.hidden = true;
  };

  const isLarge = event.size > TEXT_BYTES;
  if (isLarge) await asked(`${size(event.size)} may be slow to show.`);
  let bytes;
  while (!bytes) {
    try {
      bytes = new Uint8Array(await (await bodyOf(event.seq)).arrayBuffer());
    } catch (error) {
      await asked(error.message);
    }
  }
  const text = asText(bytes);
  if (text === null && !isLarge && bytes.length > BINARY_BYTES) {
    await asked(`Not text, and ${size(event.size)} may be slow to show.`);
  }
  write(note, text === null ? "Not text, so in hexadecimal." : text ? "" : "Empty.");
  pre.hidden = !bytes.length;
  pre.classList.toggle("hex", text === null);
  if (text === null) return write(pre, hexadecimal(bytes, section.clientWidth < 640 ? 8 : 16));

  const indent = $("input", section);
  const canIndent = isJson(text);
  indent.parentElement.hidden = !canIndent;
  indent.onchange = () => write(pre, canIndent && indent.checked ? indented(text) : text);
  indent.onchange();
}

function asText(bytes) {
  try {
    const text = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(bytes);
    return /[\0-\x08]/.test(text) ? null : text;
  } catch {
    return null;
  }
}

function isJson(text) {
  try {
    return typeof JSON.parse(text) === "object";
  } catch {
    return false;
  }
}

/** Changes only white space. To parse and print it would round numbers and drop repeated keys. */
function indented(json) {
  let depth = 0;
  const newLine = () => `\n${"  ".repeat(Math.min(depth, MAX_INDENTS))}`;
  return json.replace(/"[^"\\]*(?:\\.[^"\\]*)*"|\{\s*\}|\[\s*\]|[{}[\],:]|\s+/g, (token) => {
    if (token === "{" || token === "[") depth += 1;
    if (token === "}" || token === "]") depth -= 1;
    if ("{[,".includes(token)) return token + newLine();
    if ("}]".includes(token)) return newLine() + token;
    return token === ":" ? ": " : token.trim();
  });
}

function hexadecimal(bytes, width) {
  const hex = (number, digits) => number.toString(16).padStart(digits, "0");
  const letter = (byte) => (byte >= 32 && byte < 127 ? String.fromCharCode(byte) : ".");
  const lines = [];
  for (let at = 0; at < bytes.length; at += width) {
    const line = [...bytes.subarray(at, at + width)];
    const codes = line.map((byte) => hex(byte, 2)).join(" ");
    lines.push(`${hex(at, 6)}  ${codes.padEnd(3 * width)} ${line.map(letter).join("")}`);
  }
  return lines.join("\n");
}
