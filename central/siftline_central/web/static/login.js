// The link carries the token after "#", which a browser sends to no server and so to no log.
import {$} from "./dom.js";

const wanted = new URLSearchParams(location.search).get("next") ?? "";
const enter = () => location.replace(/^\/[a-z]*$/.test(wanted) ? wanted : "/");

async function signIn(token) {
  const body = JSON.stringify({token});
  const answer = await fetch("/session", {method: "POST", headers: {"Content-Type": "application/json"}, body})
    .catch(() => null);
  if (answer?.ok) return enter();
  $("mistake").hidden = false;
  $("mistake").textContent = `Not signed in: ${answer ? (await answer.json()).error : "the coordinator does not answer"}.`;
}

async function arrive() {
  const token = decodeURIComponent(location.hash.slice(1));
  history.replaceState(null, "", location.pathname + location.search);
  if (token) await signIn(token);
  // A browser holds the session's cookie back when it follows a link from another site.
  else if ((await fetch("/reference")).ok) enter();
}

$("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  signIn($("token").value);
});
addEventListener("hashchange", arrive);
arrive();
