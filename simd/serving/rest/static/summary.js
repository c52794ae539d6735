// The cards about the host: instances, throughput, the latest fault, and the RAM and VRAM budgets.

import { byId, fill, h, titled } from "./dom.js";
import { ago, count, exitLabel, size, stateLabel } from "./format.js";
import { sparkline, throughput } from "./history.js";

export function showSummary(status, instances, lastFault, failedSpawn) {
  const { memory, gpus } = status;
  const rate = instances.reduce((sum, instance) => sum + (instance.steps_per_second ?? 0), 0);
  fill(
    byId("summary"),
    instancesCard(Object.entries(status.instances).sort()),
    card("Throughput", count(rate), "steps/s", sparkline(throughput(), "total")),
    faultCard(lastFault, failedSpawn),
    budgetCard("RAM budget", memory, memory.used_bytes),
    ...gpus.map((gpu) => budgetCard(`VRAM budget · GPU ${gpu.index} · ${gpu.name}`, gpu, vramUsed(gpu, instances))),
    ...(gpus.length ? [] : [card("VRAM budget", "Unknown", "", h("span", status.vram_unknown_reason))]),
  );
  fill(byId("warnings"), ...status.warnings.map((warning) => h("p.card", `Warning: ${warning}.`)));
}

function vramUsed(gpu, instances) {
  const uses = instances.filter((one) => one.gpu === gpu.index && one.pid !== null).map((one) => one.vram_bytes);
  return uses.includes(null) ? null : uses.reduce((sum, bytes) => sum + bytes, 0);
}

function card(title, figure, unit, ...foot) {
  return h("div.card", h("h2.clip", title), h("div.headline", figure, h("small", unit)), h("div.foot", ...foot));
}

function meter(total, parts) {
  const bars = parts.filter(([, amount]) => total && amount > 0).map(([kind, amount]) => {
    const bar = h(`i.${kind}`);
    bar.style.width = `${((amount / total) * 100).toFixed(2)}%`;
    return bar;
  });
  return h("div.meter", ...bars);
}

function instancesCard(states) {
  const total = states.reduce((sum, [, number]) => sum + number, 0);
  const legend = states.map(([state, number]) => stateLabel(state, `${count(number)} ${state}`));
  if (!total) legend.push("None yet");
  return card("Instances", count(total), "live", meter(total, states), h("div.legend", ...legend));
}

// Whoever asked for a spawn was told that it failed, so a later one is noted and does not hide a crash.
function faultCard(event, failedSpawn) {
  const link = (selector, text) => titled(Object.assign(h(selector, text), { href: "#events" }), text);
  return card(
    "Last fault",
    event ? ago(event.time) : "None",
    "",
    event && link("a.fault.clip", `${exitLabel({ ...event, reason: event.kind })} · ${event.env}`),
    failedSpawn && link("a.quiet", `A spawn failed ${ago(failedSpawn.time)}`),
  );
}

function budgetCard(title, { budget_bytes, reserved_bytes, room_bytes }, used) {
  return card(
    title,
    used === null ? "Unknown" : size(used),
    `used of ${size(budget_bytes)}`,
    meter(budget_bytes, [["used", used], ["reserved", reserved_bytes - (used ?? 0)]]),
    titled(
      h("div.legend", h("span", `${size(reserved_bytes)} reserved`), h("span", `room for ${size(room_bytes)}`)),
      "Each instance holds the larger of its reservation and its use. Other programs can take room too.",
    ),
  );
}
