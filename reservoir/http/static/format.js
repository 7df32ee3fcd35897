// Figures as people read them.

export const count = (number) => number.toLocaleString("en-US", { maximumFractionDigits: 1 });

export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export function size(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
  const power = bytes ? Math.floor(Math.log2(bytes) / 10) : 0;
  return `${count(bytes / 1024 ** power)} ${units[power]}`;
}

export function duration(seconds) {
  const units = [[86400, "d"], [3600, "h"], [60, "min"]];
  const [length, unit] = units.find(([length]) => seconds >= 2 * length) ?? [1, "s"];
  return `${Math.max(0, Math.round(seconds / length))} ${unit}`;
}

// Swedish writes dates as ISO 8601 does.
export const localTime = (date) => date.toLocaleString("sv-SE");

const zones = new Intl.DateTimeFormat("en-US", { timeZoneName: "shortOffset" });

/** A Unix time in the reader's zone, which it names. */
export function time(seconds) {
  const date = new Date(seconds * 1000);
  const zone = zones.formatToParts(date).find((part) => part.type === "timeZoneName").value;
  return `${localTime(date)} ${zone.replace(/^GMT([+-]0$)?/, "UTC")}`;
}

export const timeAndAge = (seconds, now) => `${time(seconds)}, ${duration(now - seconds)} ago`;

export function names(all) {
  const shown = all.length > 4 ? [...all.slice(0, 3), `${all.length - 3} more`] : all;
  return new Intl.ListFormat("en-GB").format(shown);
}

/** The server's details begin in lower case and have no full stop. */
export const sentence = (text) => text.replace(/^./, (c) => c.toUpperCase()).replace(/\.?$/, ".");

export const STATES = {
  pending: ["water", "Pending"],
  replaying: ["water", "Claimed"],
  delivered: ["good", "Delivered"],
  dead_letter: ["bad", "Dead letter"],
};
