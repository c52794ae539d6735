// The daemon's history, newest first. Each entry opens to its cause and the log's last lines.

import { json } from "./api.js";
import { byId, h, syncList } from "./dom.js";
import { ago, count, exitLabel, size, trainerName } from "./format.js";

const AT_FIRST = 10;

let limit = AT_FIRST;

// The daemon does the searching, since the page has only the latest few.
export function fetchEvents(words) {
  const query = { faults: !byId("all-events").checked, limit, search: words.join(" ").slice(0, 200) };
  return json(`events?${new URLSearchParams(query)}`);
}

export function listenToEvents(refresh) {
  byId("all-events").onchange = () => {
    limit = AT_FIRST;
    refresh();
  };
  byId("older-events").onclick = () => {
    limit += 5 * AT_FIRST;
    refresh();
  };
}

export function showEvents(events, isFiltered) {
  // A daemon that lost its file numbers its events anew.
  const items = events.map((event) => ({ id: `${event.id}-${event.time}`, event }));
  syncList(byId("event-list"), items, ({ event }) => entry(event), (element, { event }) => {
    element.querySelector("time").textContent = ago(event.time);
  });
  byId("older-events").hidden = events.length < limit;
  byId("events-filtered").hidden = !isFiltered;
  byId("no-events").textContent = events.length ? "" : whyNone(isFiltered, byId("all-events").checked);
}

function whyNone(isFiltered, hasAll) {
  if (isFiltered) return hasAll ? "No event matches." : "No fault matches. “Not only faults” searches the rest.";
  return hasAll ? "Nothing has happened yet." : "Nothing has gone wrong.";
}

function entry(event) {
  const { kind, fault, env, instances, trainer, peak_ram_bytes, peak_vram_bytes } = event;
  const others = instances.length > 1 ? ` +${instances.length - 1}` : "";
  const facts = [
    new Date(event.time * 1000).toLocaleString(),
    peak_ram_bytes !== null && `peak RAM ${size(peak_ram_bytes)}`,
    peak_vram_bytes !== null && `peak VRAM ${size(peak_vram_bytes)}`,
  ];
  return h(
    "details",
    h(
      "summary",
      h("time.quiet"),
      h(fault ? "span.kind.fault" : "span.kind", exitLabel({ ...event, reason: kind })),
      h("span.clip", h("span.name", env), h("span.id", (instances[0] ?? "") + others)),
      h("span.quiet.clip", trainerName(trainer)),
    ),
    h("p", event.message),
    h("p.quiet", facts.filter(Boolean).join(" · ")),
    event.log_tail && h("pre", event.log_tail),
    others && h("details.quiet", h("summary", `${count(instances.length)} in its process`), instances.join(" ")),
  );
}
