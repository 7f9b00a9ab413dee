import { KeyNeeded, control, hasKey, keepKey, unitPath } from "./api.js";
import { memory, speeds } from "./charts.js";
import { byId, html, show } from "./dom.js";
import { count } from "./format.js";
import { advice, requests } from "./lists.js";
import { showUnits } from "./units.js";

const main = document.querySelector("main");
let gpus = [];
let timeline;

/** Keeps one part of the page fresh while it is visible. Returns a function that refreshes it at once. */
function poll(part, seconds, path, draw) {
  let timer;
  let latest = 0;
  return async function refresh() {
    clearTimeout(timer);
    if (document.hidden || !byId("login").hidden) return;
    const attempt = ++latest;
    const problem = byId(`${part}-problem`);
    try {
      const reply = path() && (await control(path()));
      if (attempt !== latest) return;
      if (reply) draw(reply);
      problem.textContent = "";
    } catch (error) {
      if (attempt !== latest) return;
      if (error instanceof KeyNeeded) return askForKey(hasKey() ? error.message : "");
      problem.textContent = error.message;
    }
    timer = setTimeout(refresh, seconds() * 1000);
  };
}

function askForKey(reason) {
  main.hidden = byId("range").hidden = true;
  byId("login").hidden = false;
  byId("login-problem").textContent = reason;
  byId("key").select();
}

function drawStatus(status) {
  gpus = status.gpus;
  showUnits(byId("units"), status.units, refreshStatus);
  const picker = byId("log-unit");
  const names = status.units.map((unit) => unit.name);
  const chosen = names.includes(picker.value) ? picker.value : status.units.find((unit) => unit.pid)?.name;
  show(picker, ...names.map((name) => html("option", { value: name }, name)));
  if (chosen && chosen !== picker.value) picker.value = chosen;
  if (main.hidden) {
    main.hidden = byId("range").hidden = false;
    refreshDetails();
  }
}

function drawCharts() {
  if (!timeline || main.hidden) return;
  show(byId("memory"), ...memory(timeline, gpus, byId("memory").clientWidth));
  show(byId("speed"), ...speeds(timeline, byId("speed").clientWidth));
}

function drawTimeline(reply) {
  timeline = reply;
  drawCharts();
  const [listed, all] = [reply.requests.length, reply.request_count];
  byId("request-count").textContent = listed < all ? `the latest ${listed} of ${count(all)}` : "";
  show(byId("requests"), ...requests(reply.requests));
}

function drawLog({ lines }) {
  const log = byId("log");
  const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 20;
  show(log, lines.join("\n"));
  if (follows) log.scrollTop = log.scrollHeight;
}

const timelinePath = () => `timeline?since=${document.querySelector("#range :checked").value}`;
const timelinePause = () => Math.min(Math.max(timeline?.step ?? 0, 3), 60);
const logPath = () => byId("log-unit").value && unitPath(byId("log-unit").value, "logs");
const drawAdvice = ({ findings }) => show(byId("advice"), ...advice(findings));

const refreshStatus = poll("status", () => 2, () => "status", drawStatus);
const refreshTimeline = poll("timeline", timelinePause, timelinePath, drawTimeline);
const refreshLog = poll("log", () => 3, logPath, drawLog);
const refreshAdvice = poll("advice", () => 120, () => "advice", drawAdvice);

function refreshDetails() {
  refreshTimeline();
  refreshLog();
  refreshAdvice();
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  keepKey(byId("key").value.trim());
  byId("key").value = "";
  byId("login").hidden = true;
  refreshStatus();
});
byId("range").addEventListener("change", refreshTimeline);
byId("log-unit").addEventListener("change", refreshLog);
window.addEventListener("resize", drawCharts);
document.addEventListener("visibilitychange", () => {
  refreshStatus();
  if (!main.hidden) refreshDetails();
});
refreshStatus();
