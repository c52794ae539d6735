// The last two minutes of each instance. The daemon's own history is fetched once, and polls add to it.

const WINDOW_SECONDS = 120;
// More would be megabytes, and keep the daemon from its work.
const MOST_TO_BACKFILL = 64;
const SVG = "http://www.w3.org/2000/svg";

const series = new Map();
let recordedAt = -Infinity;

export const needsBackfill = (instances) => instances <= MOST_TO_BACKFILL && Date.now() / 1000 - recordedAt > 10;
export const pointsOf = (id) => series.get(id) ?? [];

export function record(instances) {
  const now = (recordedAt = Date.now() / 1000);
  for (const { id, history, pid, ram_bytes, steps_per_second } of instances) {
    if (history?.length && pid !== null) {
      const skew = now - history.at(-1).time;
      series.set(id, history.map((point) => ({ ...point, time: point.time + skew })));
    } else if (pid !== null) {
      series.set(id, [...pointsOf(id), { time: now, ram_bytes, steps_per_second }]);
    }
  }
  for (const [id, points] of series) {
    const recent = points.filter((point) => point.time > now - WINDOW_SECONDS);
    if (recent.length) series.set(id, recent);
    else series.delete(id);
  }
}

// Steps per second of all instances together, averaged over spans long enough to hold a point of each.
export function throughput() {
  const span = 3;
  const totals = new Map();
  for (const points of series.values()) {
    const rates = new Map();
    for (const { time, steps_per_second } of points.filter((point) => point.steps_per_second !== null)) {
      const end = recordedAt - Math.floor((recordedAt - time) / span) * span;
      rates.set(end, [...(rates.get(end) ?? []), steps_per_second]);
    }
    for (const [end, all] of rates) totals.set(end, (totals.get(end) ?? 0) + all.reduce((a, b) => a + b) / all.length);
  }
  return [...totals].sort(([a], [b]) => a - b).map(([time, total]) => ({ time, total }));
}

// From zero, so that a steady figure looks steady and a leak looks like one.
export function sparkline(points, field) {
  const known = points.filter((point) => point[field] !== null);
  const top = Math.max(1, ...known.map((point) => point[field])) * 1.1;
  const x = (point) => (100 - ((recordedAt - point.time) / WINDOW_SECONDS) * 100).toFixed(1);
  const line = known.map((point) => `${x(point)},${(100 - (point[field] / top) * 100).toFixed(1)}`).join(" ");
  const chart = svg("svg", { class: "spark", viewBox: "0 0 100 100", preserveAspectRatio: "none" });
  if (known.length > 1) {
    const area = `${x(known[0])},100 ${line} ${x(known.at(-1))},100`;
    chart.append(svg("polygon", { points: area }), svg("polyline", { points: line }));
  }
  return chart;
}

function svg(tag, attributes) {
  const element = document.createElementNS(SVG, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}
