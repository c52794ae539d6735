// Spawn, restart and kill.

import { json } from "./api.js";
import { byId, h } from "./dom.js";

// Runs `send` when the button is pressed, and keeps the dialog open to show a refusal. Closing it hangs up.
function converse(dialog, button, problem, send) {
  const abort = new AbortController();
  problem.textContent = "";
  button.disabled = false;
  dialog.onclose = () => abort.abort();
  dialog.showModal();
  return async (event) => {
    event.preventDefault();
    problem.textContent = "";
    button.disabled = true;
    try {
      await send(abort.signal);
      dialog.close();
    } catch (error) {
      if (!abort.signal.aborted) problem.textContent = error.message;
    }
    button.disabled = false;
  };
}

export async function askToSpawn(onSpawned) {
  const [dialog, form] = [byId("spawn-dialog"), byId("spawn-form")];
  byId("spawn-cancel").onclick = () => dialog.close();
  form.onsubmit = converse(dialog, byId("spawn-submit"), byId("spawn-error"), async (signal) => {
    const { instances } = await json("instances", { method: "POST", body: spawnBody(new FormData(form)), signal });
    onSpawned(instances[0].id);
  });
  const offered = await json("envs").catch(() => ({ envs: [], gymnasium: {} }));
  const names = [...offered.envs.map((env) => env.name), ...Object.keys(offered.gymnasium)];
  byId("env-names").replaceChildren(...names.map((name) => h("option", name)));
}

function spawnBody(fields) {
  const [env, count, limit, kwargs] = ["env", "count", "memory_limit", "kwargs"].map((name) => fields.get(name).trim());
  try {
    JSON.parse(kwargs || "{}");
  } catch (error) {
    throw new Error(`The keyword arguments are not JSON: ${error.message}`);
  }
  // The arguments go as typed, since JavaScript would turn 1.0 into 1.
  const rest = JSON.stringify({ env, count: Number(count), memory_limit: limit || undefined });
  return `{"kwargs": ${kwargs || "{}"}, ${rest.slice(1)}`;
}

export function askToRestart(instance, onDone) {
  const effect = "It gets a new process and keeps its id.";
  confirm("Restart", instance, effect, { method: "POST", path: `instances/${instance.id}/restart` }, onDone);
}

export function askToKill(instance, onDone) {
  confirm("Kill", instance, "It ends for good.", { method: "DELETE", path: `instances/${instance.id}` }, onDone);
}

function confirm(verb, instance, effect, { method, path }, onDone) {
  const [dialog, yes] = [byId("confirm-dialog"), byId("confirm-yes")];
  const inUse = instance.leased || instance.state === "attached";
  byId("confirm-title").textContent = `${verb} ${instance.env} (${instance.id})?`;
  byId("confirm-text").textContent = effect + (inUse ? " A client is using it, and will lose its episode." : "");
  byId("confirm-no").onclick = () => dialog.close();
  yes.textContent = verb;
  yes.onclick = converse(dialog, yes, byId("confirm-error"), (signal) => json(path, { method, signal }).then(onDone));
}
