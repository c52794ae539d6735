// Spawn, restart and kill.

import { json } from "./api.js";
import { byId, h } from "./dom.js";
import { count, hasEnded, lastHeard, plural, trainerName } from "./format.js";

const NOTICE_MS = 5000;

let online = false;
let spawning = false;
let noticeTimer;

export function allowActions(isUp) {
  online = isUp;
  byId("spawn").disabled = byId("confirm-yes").disabled = !online;
  byId("spawn-submit").disabled = !online || spawning;
}

// The dialog stays open to show a refusal. Closing it hangs up, which cancels the request.
export async function askToSpawn(onSpawned) {
  const [dialog, form, problem] = [byId("spawn-dialog"), byId("spawn-form"), byId("spawn-error")];
  const abort = new AbortController();
  problem.textContent = "";
  byId("spawn-cancel").onclick = () => dialog.close();
  dialog.onclose = () => abort.abort();
  form.onsubmit = async (event) => {
    event.preventDefault();
    problem.textContent = "";
    form.elements.env.focus(); // Before the button that may have it is disabled.
    setSpawning(true);
    try {
      const body = spawnBody(new FormData(form));
      const { instances } = await json("instances", { method: "POST", body, signal: abort.signal });
      setSpawning(false);
      dialog.close();
      onSpawned(instances[0]);
    } catch (error) {
      setSpawning(false);
      if (!abort.signal.aborted) problem.textContent = error.message;
    }
  };
  dialog.showModal();
  const offered = await json("envs").catch(() => ({ envs: [], gymnasium: {} }));
  const names = [...offered.envs.map((env) => env.name), ...Object.keys(offered.gymnasium)];
  byId("env-names").replaceChildren(...names.map((name) => h("option", name)));
}

function setSpawning(isSpawning) {
  spawning = isSpawning;
  allowActions(online);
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

const nameOf = ({ env, id }) => `${env} (${id})`;
const inUse = ({ leased, state }) =>
  leased || state === "attached" ? " A client is using it, and may lose its episode." : "";
const withSharers = ({ envs_in_process: envs }) =>
  envs > 1 ? ` So do the others in its process: ${count(envs)} instances in all.` : "";

export function askToRestart(instance, onDone) {
  const effect = `It gets a new process and keeps its id.${withSharers(instance)}${inUse(instance)}`;
  const restart = async (target) => {
    await json(`instances/${instance.id}/restart`, { method: "POST", signal: null });
    return `Restarted ${target}.`;
  };
  confirm("Restart", nameOf(instance), effect, restart, onDone);
}

export function askToKill(instance, onDone) {
  const effect = `It ends for good.${withSharers(instance)}${inUse(instance)}`;
  confirm("Kill", nameOf(instance), effect, (target) => kill(`instances/${instance.id}`, target), onDone);
}

export function askToKillAll({ trainer, all, matching }, onDone) {
  const [live, inSight] = [all, matching].map((some) => some.filter((one) => !hasEnded(one)).length);
  const hidden = live > inSight ? `, including ${count(live - inSight)} that the filter hides` : "";
  const effect = `This ends ${plural(live, "instance")} for good${hidden}.`;
  confirm("Kill", `all of ${trainerName(trainer)}`, effect, (target) => kill(`trainers/${trainer.id}`, target), onDone);
}

// The daemon does not mind being asked to end what has ended. Only the exits tell whether this request did it.
async function kill(path, target) {
  const asked = lastHeard();
  const answer = await json(path, { method: "DELETE", signal: null }).catch((error) => {
    if (error.status !== 404) throw error;
    return { instances: [] };
  });
  const exits = (answer.instances ?? [answer]).map((instance) => instance.last_exit);
  if (exits.some(({ reason, time }) => reason === "killed" && time >= asked)) return `Killed ${target}.`;
  const cause = exits.length === 1 ? ` It ${exits[0].message.split("\n")[0]}.` : "";
  return `Nothing to kill: ${target} had already ended.${cause}`;
}

// Once sent, it cannot be called back. So the dialog closes at once, and a notice has what `act` reports.
function confirm(verb, target, effect, act, onDone) {
  const [dialog, yes] = [byId("confirm-dialog"), byId("confirm-yes")];
  byId("confirm-title").textContent = `${verb} ${target}?`;
  byId("confirm-text").textContent = effect;
  byId("confirm-no").onclick = () => dialog.close();
  yes.textContent = verb;
  yes.onclick = async () => {
    dialog.close();
    notify(`${verb}ing ${target}…`, 12 * NOTICE_MS);
    try {
      notify(await act(target), NOTICE_MS);
    } catch (error) {
      notify(`Could not ${verb.toLowerCase()} ${target}: ${error.message.split("\n")[0]}`, 3 * NOTICE_MS);
    }
    onDone();
  };
  dialog.showModal();
}

function notify(text, milliseconds) {
  const notice = byId("notice");
  clearTimeout(noticeTimer);
  notice.togglePopover(false); // Shown anew, it lies above whatever has opened since.
  notice.togglePopover(true);
  notice.textContent = text;
  noticeTimer = setTimeout(() => notice.togglePopover(false), milliseconds);
}
