// Talking to the coordinator. Paths are those after /api/v1.
import {$} from "./dom.js";

/** The answer's JSON. A refusal is thrown as an Error with the server's message and `status`. */
export async function call(method, path, body) {
  const sent = body === undefined ? {} : {headers: {"Content-Type": "application/json"}, body: JSON.stringify(body)};
  const answer = await fetch(`/api/v1${path}`, {method, ...sent}).catch(() => {
    throw new Error("the coordinator does not answer");
  });
  if (answer.status === 401) location.assign(`/login?next=${location.pathname}`);
  const content = await answer.json().catch(() => ({}));
  if (!answer.ok) throw Object.assign(new Error(content.error ?? answer.statusText), {status: answer.status});
  return content;
}

export const get = (path) => call("GET", path);

/** Give a command, and wait until it is done. Any other end is thrown as an Error. */
export async function command(method, path, body = {}, queued = () => {}) {
  let ticket = await call(method, path, body);
  queued();
  // A browser has six connections to a server, so a long command must not hold one all the time.
  for (let waits = 0; ticket.state === "open"; waits++) {
    if (waits) await new Promise((wake) => setTimeout(wake, 1000));
    ticket = await get(`/commands/${ticket.command}?wait_s=${waits ? 0 : 2}`);
  }
  if (ticket.state !== "done") throw Object.assign(new Error(ticket.message), {ticket});
  return ticket;
}

/** Call `refresh` now, and again while the page is in view. Returns a function that calls it at once. */
export function live(refresh, everyMs = 2000) {
  let timer;
  let running = Promise.resolve();
  async function once() {
    clearTimeout(timer);
    try {
      await refresh();
      $("offline").hidden = true;
      document.body.dataset.ready = "";
    } catch (error) {
      $("offline").textContent = `This page is not up to date: ${error.message}. Trying again…`;
      $("offline").hidden = false;
    }
    timer = setTimeout(() => document.hidden || now(), everyMs);
  }
  const now = () => (running = running.then(once));
  document.addEventListener("visibilitychange", () => document.hidden || now());
  now();
  return now;
}

$("sign-out")?.addEventListener("click", async () => {
  await fetch("/session", {method: "DELETE"});
  location.assign("/login");
});
