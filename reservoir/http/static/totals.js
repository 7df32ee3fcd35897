// The whole file: its gauges, and the plot of its backlog.

import { $, fill, fromTemplate, keepList, showBar } from "./dom.js";
import { NEARLY_FULL } from "./findings.js";
import { count, counted, duration, size } from "./format.js";
import { KEPT_MS, STALE_MS, rate, samples } from "./watch.js";

const SHORTEST_PLOT_MS = 30_000;

export function showTotals({ now }) {
  const gauges = [...quotas(now), disk(now)];
  keepList($("#gauges"), gauges, () => fromTemplate("#gauge"), (node, gauge) => {
    const { key, value, limit, note } = gauge;
    fill(node, { ".name": key, strong: value, ".limit": limit, small: note });
    $(".bar", node).ariaLabel = key;
    showBar($(".bar", node), gauge);
  });
  const rates = { in: "accepted", out: "acknowledged", refused: "refused" };
  const texts = Object.entries(rates).map(([way, label]) => {
    const each = Object.keys(now.streams).map((name) => rate(`${way} ${name}`));
    return `${each.includes(null) ? "–" : count(each.reduce((a, b) => a + b))}/s ${label}`;
  });
  fill($("#backlog"), { ".rates": texts.join(" · ") });
}

function quotas(now) {
  const gauge = (key, figure, format, note) => {
    const [used, most] = [now[figure], now.limits[`max_${figure}`]];
    const share = most === null ? 0 : used && used / most;
    const limit = most === null ? "no limit" : `of ${format(most)}`;
    const tone = share >= 1 ? "bad" : share >= NEARLY_FULL ? "warn" : null;
    return { key, value: format(used), limit, share, tone, note };
  };
  const byRows = gauge("Dead letters", "dead_letter_rows", count);
  const byBytes = gauge("Dead letters", "dead_letter_bytes", size);
  const kept = `${count(now.replaying_rows)} claimed, ${count(now.delivered_rows)} kept for replay`;
  return [
    gauge("Pending events", "pending_rows", count, kept),
    gauge("Pending bytes", "pending_bytes", size),
    byBytes.tone && byBytes.share > byRows.share ? byBytes : byRows,
  ];
}

function disk(now) {
  const { disk_available_bytes: free, disk_total_bytes: whole, limits } = now;
  const failures = Object.values(now.storage_failures).reduce((a, b) => a + b);
  const notes = [
    limits.reserve_bytes === null ? "No reserve" : `Shuts at ${size(limits.reserve_bytes)}`,
    `file ${size(now.database_bytes + now.wal_bytes)}`,
    ...(failures ? [`${counted(failures, "storage failure")} since the start`] : []),
  ];
  return {
    key: "Disk free",
    value: free === null ? "Unknown" : size(free),
    limit: whole ? `of ${size(whole)}` : "",
    share: whole ? free / whole : 0,
    tone: now.disk_to_free_bytes ? "bad" : null,
    note: notes.join(", "),
  };
}

/** Its right edge is the present, so time without figures shows as a gap, not as a line. */
export function showPlot() {
  const end = Date.now();
  const span = Math.min(KEPT_MS, Math.max(SHORTEST_PLOT_MS, end - samples[0].at));
  const peak = Math.max(9, ...samples.map((sample) => sample.rows));
  const magnitude = 10 ** Math.floor(Math.log10(peak));
  const top = magnitude * [1.2, 2, 3, 4, 6, 8, 10].find((step) => step * magnitude > peak);
  const x = (at) => Math.max(0, 1000 * (1 - (end - at) / span)).toFixed(1);
  const point = ({ at, rows }) => `${x(at)} ${(100 * (1 - rows / top)).toFixed(1)}`;
  const band = (from, to) => `M${x(from)} 0H${x(to)}V100H${x(from)}Z`;

  const paths = { line: "", area: "", shut: "", gaps: "" };
  samples.forEach((sample, place) => {
    const before = samples[place - 1];
    if (before && sample.follows) {
      paths.line += `L${point(sample)}`;
      paths.area += `M${point(before)}L${point(sample)}V100H${x(before.at)}Z`;
      if (sample.shut) paths.shut += band(before.at, sample.at);
    } else {
      paths.line += `M${point(sample)}h0`;
      if (before) paths.gaps += band(before.at, sample.at);
    }
  });
  const last = samples.at(-1);
  if (last.broken || end - last.at > STALE_MS) paths.gaps += band(last.at, end);
  for (const [id, path] of Object.entries(paths)) $(`#${id}`).setAttribute("d", path);
  const start = `${duration(span / 1000)} ago`;
  fill($("#backlog"), { ".top": count(top), ".middle": count(top / 2), ".start": start });
}
