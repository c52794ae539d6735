// The selected instance: its picture, figures, exits and log. It stands beside the table, or covers a narrow screen.

import { Picture } from "./cameras.js";
import { byId, fill, h, titled } from "./dom.js";
import { UNKNOWN, ago, duration, hasEnded, size, trainerName } from "./format.js";
import { readLog, startLog } from "./log.js";

const panel = byId("detail");
const wide = matchMedia("(min-width: 1200px)");
let shown = null;

export const isBeside = () => wide.matches;

export function listenToDetail(deselect) {
  byId("detail-close").onclick = panel.oncancel = wide.onchange = deselect;
}

export function showDetail(instance, withPicture, online) {
  if (instance?.id !== shown?.id) {
    shown = instance ? { id: instance.id, picture: new Picture(instance.id, 300) } : null;
    byId("detail-picture").replaceChildren(shown?.picture.element ?? "");
    startLog(shown?.id);
  }
  if (!instance) return panel.close();
  if (isBeside()) panel.open = true; // show() would take the focus from the table.
  else if (!panel.open) panel.showModal();
  shown.picture.update(instance);
  byId("detail-picture").hidden = !withPicture || hasEnded(instance);
  byId("restart").disabled = byId("kill").disabled = hasEnded(instance) || !online;
  fill(byId("detail-title"), h("h2.clip", instance.env), h("span.id", `${instance.id} · ${instance.state}`));
  const fact = ([name, text]) => h("div", h("dt", name), titled(h("dd", text), text));
  fill(byId("facts"), ...Object.entries(facts(instance)).map(fact));
  fill(byId("exits"), ...(instance.exits ?? []).map(exitLine));
  if (online) readLog();
}

function facts(instance) {
  const { pid, envs_in_process, process_ram_bytes, memory_limit_bytes } = instance;
  const shared = { "In that process": `${envs_in_process} envs, ${size(process_ram_bytes)}` };
  return {
    "Peak RAM": size(instance.peak_ram_bytes),
    "Memory limit": memory_limit_bytes === null ? "none" : size(memory_limit_bytes),
    Renderer: instance.gpu_name ?? instance.renderer?.split(" (")[0] ?? UNKNOWN,
    Age: duration(instance.age_seconds),
    Process: `${pid ?? UNKNOWN} · gen ${instance.generation}`,
    ...(envs_in_process > 1 ? shared : {}),
    "Held by": trainerName(instance.trainer),
  };
}

const exitLine = ({ fault, time, message }) =>
  h("li", h(fault ? "span.fault" : "span.quiet", `${ago(time)}: `), h("span", `it ${message}`));
