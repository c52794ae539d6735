// Signs in, polls the daemon once a second, and hands what it hears to the parts of the page.

import { askToKill, askToRestart, askToSpawn } from "./actions.js";
import { json, session } from "./api.js";
import { showWall } from "./cameras.js";
import { showDetail } from "./detail.js";
import { byId } from "./dom.js";
import { duration, hasEnded } from "./format.js";
import { needsBackfill, record } from "./history.js";
import { showSummary } from "./summary.js";
import { showTable } from "./table.js";

let instances = [];
let selected = null;
let latestPoll = 0;
let timer;

async function poll() {
  clearTimeout(timer);
  const number = ++latestPoll;
  if (!session.token) return showSignIn();
  if (!document.hidden) {
    try {
      const heard = await fetchAll();
      if (number !== latestPoll) return;
      show(heard);
    } catch (error) {
      if (number !== latestPoll) return;
      if (error.status === 401) return signOut("The daemon does not take that token.");
      showLink("offline", "The daemon does not answer");
    }
  }
  timer = setTimeout(poll, 1000);
}

async function fetchAll() {
  const query = `all=${byId("show-ended").checked}&history=${needsBackfill()}`;
  const [status, list] = await Promise.all([json("status"), json(`instances?${query}`)]);
  // One that has just ended stays selected, so that its last exit can be read.
  const gone = selected && !list.instances.some(({ id }) => id === selected.id);
  const departed = gone ? await json(`instances/${selected.id}`).catch(() => null) : null;
  return { status, listed: list.instances, departed };
}

function show({ status, listed, departed }) {
  const { daemon, hostname } = status;
  instances = listed;
  selected = [...listed, departed].find((one) => one && one.id === selected?.id) ?? listed[0] ?? null;
  record(instances);
  showSignedIn(true);
  showLink("live", "live");
  document.title = `simd · ${hostname}`;
  byId("host").textContent =
    `${hostname} · ${status.cpus} CPUs · v${daemon.version} · up ${duration(daemon.uptime_seconds)}` +
    (status.restricted ? " · restricted" : "");
  showSummary(status, instances);
  showInstances();
}

function showInstances() {
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  const matches = ({ env, id, state }) => words.every((word) => `${env} ${id} ${state}`.toLowerCase().includes(word));
  const [matching, withCameras] = [instances.filter(matches), byId("show-cameras").checked];
  showTable(matching, selected?.id, select);
  showWall(withCameras ? matching.filter((instance) => !hasEnded(instance)) : [], selected?.id, select);
  showDetail(selected, withCameras);
  const advice = instances.length ? "None matches." : "Spawn one here, or from Python with simd_client.make.";
  byId("no-rows").textContent = matching.length ? "" : advice;
}

function select(id) {
  selected = instances.find((instance) => instance.id === id);
  showInstances();
}

function showLink(state, text) {
  Object.assign(byId("link"), { className: `state ${state}`, hidden: false });
  if (byId("link").textContent !== text) byId("link").textContent = text;
  byId("board").classList.toggle("offline", state === "offline");
}

function showSignedIn(signedIn) {
  for (const id of ["board", "spawn", "sign-out", "link", "host"]) byId(id).hidden = !signedIn;
  byId("sign-in").hidden = signedIn;
}

function showSignIn() {
  [instances, selected] = [[], null];
  showInstances();
  showSignedIn(false);
  byId("token").focus();
}

function signOut(why) {
  session.close();
  byId("sign-in-error").textContent = why;
  poll();
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  const token = byId("token").value.trim();
  byId("token").value = "";
  if (!/^[ -~]+$/.test(token)) return signOut("A token has only plain ASCII characters; copy it again.");
  session.open(token);
  poll();
};
byId("sign-out").onclick = () => signOut("");
byId("spawn").onclick = () =>
  askToSpawn(async (id) => {
    await poll();
    select(id);
  });
byId("restart").onclick = () => askToRestart(selected, poll);
byId("kill").onclick = () => askToKill(selected, poll);
byId("filter").oninput = byId("show-cameras").onchange = showInstances;
byId("show-ended").onchange = document.onvisibilitychange = poll;
poll();
