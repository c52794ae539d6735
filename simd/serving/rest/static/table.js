// The table of trainers and their instances. It is one stop for the Tab key, and the arrow keys move within it.

import { byId, fill, h, syncList, titled } from "./dom.js";
import { total } from "./fleet.js";
import { UNKNOWN, count, exitLabel, hasEnded, plural, shareLabel, size, stateLabel, trainerParts } from "./format.js";
import { pointsOf, sparkline } from "./history.js";

const body = byId("rows");
const rowOf = new WeakMap();
let current = null;

// `actions` has a function for each `data-action`, which gets the row's instance or group.
export function listenToTable(actions) {
  body.onclick = ({ target }) => {
    const row = target.closest("tr");
    if (!row) return;
    const button = target.closest("button") ?? row.querySelector("button");
    button.focus({ preventScroll: true });
    actions[button.dataset.action](rowOf.get(row));
  };
  body.addEventListener("focusin", ({ target }) => {
    current = target.closest("tr");
    markTabStop();
  });
  body.onkeydown = (event) => {
    const { nextElementSibling: ArrowDown, previousElementSibling: ArrowUp } = event.target.closest("tr");
    const rows = { ArrowDown, ArrowUp, Home: body.firstElementChild, End: body.lastElementChild };
    if (!(event.key in rows)) return;
    event.preventDefault();
    rows[event.key]?.querySelector("button").focus();
  };
}

export function showTable(groups, selectedId, online) {
  const rows = groups.flatMap((group) => [
    { id: `trainer-${group.id}`, kind: "trainer", subject: group, cells: trainerCells(group, online) },
    ...group.shown.map((one) => ({ id: one.id, kind: "instance", subject: one, cells: instanceCells(one) })),
    ...(group.shown.length && group.shown.length < group.matching.length
      ? [{ id: `more-${group.id}`, kind: "more", subject: group, cells: moreCells(group) }]
      : []),
  ]);
  const place = current?.sectionRowIndex ?? 0;
  syncList(body, rows, ({ kind }) => h(`tr.${kind}`), (row, { id, subject, cells }) => {
    rowOf.set(row, subject);
    row.ariaCurrent = id === selectedId ? "true" : null;
    fill(row, ...cells);
  });
  if (!current?.isConnected) current = body.rows[Math.min(place, body.rows.length - 1)];
  markTabStop();
}

export const tableTabStop = () => current?.querySelector("button");

function markTabStop() {
  for (const button of body.querySelectorAll("button")) button.tabIndex = current.contains(button) ? 0 : -1;
}

function button(selector, action, ...children) {
  const element = h(`button.${selector}`, ...children);
  element.dataset.action = action;
  return element;
}

// A phone has no room for the table's heading, and shows `label` beside the figure.
function figure(label, text) {
  const cell = h(text === UNKNOWN ? "td.figure.unknown" : "td.figure", text);
  cell.dataset.label = label;
  return cell;
}

function figures(instances, steps = total(instances, "steps")) {
  const sum = (field) => total(instances, field);
  return [
    figure("RAM", size(sum("ram_bytes"))),
    titled(figure("VRAM", size(sum("vram_bytes"))), instances[0]?.vram_unknown_reason),
    figure("CPU", sum("cpu_percent") === null ? UNKNOWN : `${count(sum("cpu_percent"))}%`),
    figure("Steps/s", count(sum("steps_per_second"))),
    figure("Steps", count(steps)),
  ];
}

function trainerCells({ trainer, all, matching, shown }, online) {
  const [name, ...about] = trainerParts(trainer);
  const listed = all.filter((instance) => !instance.isUnlisted);
  const faults = listed.filter((instance) => instance.last_fault).length;
  const fold = button("fold.plain", "toggle", h("span.name", name), h("span.quiet", about.join(" · ")));
  fold.ariaExpanded = shown.length > 0;
  const kill = button("danger.small", "killAll", "Kill all");
  Object.assign(kill, { disabled: !online || all.every(hasEnded), ariaLabel: `Kill all of ${name}` });
  const faulty = faults && h("span.fault", `${count(faults)} with a fault`);
  const sizes = h("div.amount", ...amounts(listed, matching), progress(all), chunks(all), faulty);
  const steps = all[0].trainer_ended_steps + (total(listed.filter((one) => !hasEnded(one)), "steps") ?? 0);
  return [Object.assign(h("td.who", fold, sizes), { colSpan: 3 }), ...figures(listed, steps), h("td.end", kill)];
}

function progress(instances) {
  const told = instances.filter((one) => one.evaluation);
  const { evaluation } = told.find((one) => !hasEnded(one)) ?? told.at(-1) ?? {};
  if (!evaluation) return null;
  const { done, planned, rate } = evaluation;
  const success = rate === null ? "" : `, ${(100 * rate).toFixed(1)}% success`;
  return h("span.evaluation", `${count(done)} of ${plural(planned, "episode")}${success}`);
}

function chunks(instances) {
  const sizes = new Set(instances.map((one) => one.action_chunk).filter(Boolean));
  return sizes.size ? h("span", `a step is a chunk of ${[...sizes].join(" or ")}`) : null;
}

function amounts(listed, matching) {
  const [live, ended, matches] = [listed.filter((one) => !hasEnded(one)), listed.filter(hasEnded), new Set(matching)];
  const part = (some) => {
    const found = some.filter((one) => matches.has(one)).length;
    return found < some.length ? `${count(found)} of ` : "";
  };
  const pids = live.map((instance) => instance.pid).filter((pid) => pid !== null);
  const processes = new Set(pids).size;
  const sharing = processes < pids.length ? ` in ${plural(processes, "process", "processes")}` : "";
  return [
    h("span", live.length ? part(live) + plural(live.length, "instance") + sharing : "None live"),
    ended.length && h("span", `${part(ended)}${count(ended.length)} ended`),
  ];
}

function instanceCells(instance) {
  const { id, env, process_ram_bytes, memory_limit_bytes } = instance;
  const chart = sparkline(pointsOf(id), "ram_bytes");
  chart.classList.toggle("near-limit", memory_limit_bytes !== null && process_ram_bytes > 0.8 * memory_limit_bytes);
  const shared = shareLabel(instance) && h("span.shared", shareLabel(instance));
  const task = instance.evaluation?.task;
  const name = task && !hasEnded(instance) ? `${task} · ${env}` : env;
  return [
    h("td.who", button("plain", "select", titled(h("span.name.clip", name), name), h("span.id", id), shared)),
    h("td.status", stateLabel(instance.state)),
    h("td.trend", chart),
    ...figures([instance]),
    exitCell(instance),
  ];
}

// A fault that another exit has followed stands under it, with a label of its own.
function exitCell({ last_exit, last_fault }) {
  if (!last_exit) return h("td.end.unknown", UNKNOWN);
  const line = (kind, exit, label = "") => titled(h(`div.${kind}`, label + exitLabel(exit)), exit.message);
  if (last_exit.fault) return h("td.end", line("exit.fault", last_exit));
  return h("td.end", line("exit.quiet", last_exit), last_fault && line("earlier.fault", last_fault, "Last fault: "));
}

function moreCells({ matching, shown }) {
  const more = button("plain", "showMore", `Show more of the other ${count(matching.length - shown.length)}`);
  return [Object.assign(h("td", more), { colSpan: 9 })];
}
