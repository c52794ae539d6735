import { byId, fill, h, syncList, titled } from "./dom.js";
import { UNKNOWN, count, isFault, size, stateLabel } from "./format.js";
import { pointsOf, sparkline } from "./history.js";

export function showTable(instances, selectedId, select) {
  const create = ({ id }) =>
    Object.assign(h("tr"), {
      tabIndex: 0,
      onpointerdown: () => select(id),
      onclick: () => select(id),
      onkeydown: (event) => event.key === "Enter" && select(id),
    });
  syncList(byId("rows"), instances, create, (row, instance) => {
    row.classList.toggle("selected", instance.id === selectedId);
    fill(row, ...cells(instance));
  });
}

function cells(instance) {
  const { env, ram_bytes, memory_limit_bytes, cpu_percent, last_exit } = instance;
  const figure = (text) => h(text === UNKNOWN ? "td.figure.quiet" : "td.figure", text);
  const chart = sparkline(pointsOf(instance.id), "ram_bytes");
  chart.classList.toggle("near-limit", memory_limit_bytes !== null && ram_bytes > 0.8 * memory_limit_bytes);
  return [
    h("td", titled(h("span.name.clip", env), env), h("span.id", instance.id)),
    h("td", stateLabel(instance.state)),
    h("td.trend", chart),
    figure(size(ram_bytes)),
    titled(figure(size(instance.vram_bytes)), instance.vram_unknown_reason),
    figure(cpu_percent === null ? UNKNOWN : `${count(cpu_percent)}%`),
    figure(count(instance.steps_per_second)),
    figure(count(instance.steps)),
    titled(h(last_exit && isFault(last_exit) ? "td.fault" : "td.quiet", exitLabel(last_exit)), last_exit?.message),
  ];
}

function exitLabel(exit) {
  if (!exit) return UNKNOWN;
  return exit.reason === "crashed" ? (exit.signal ?? exit.reason) : exit.reason.replace("_", " ");
}
