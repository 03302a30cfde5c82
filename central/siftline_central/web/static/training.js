import {get, live} from "./api.js";
import {BLUE, GREEN, ORANGE, RED, axis, draw, drawConfusion, plain, shares} from "./charts.js";
import {$, h, render} from "./dom.js";
import {ago, count, duration, moment, percent, plural, sentence, size} from "./format.js";
import {badge, commander, interval, meter, table} from "./parts.js";

const MOST_DECISIONS = 3000;
let decisionsWanted = 100, serving;

function showProgress(training) {
  const last = training.curve.at(-1);
  const reached = last && `Epoch ${Number(last.epochs.toFixed(1))}, after ${duration(last.seconds)}`;
  const doing = !last ? "It has begun" : last.done < 1 ? reached : `${reached}; exporting and measuring`;
  const waits = busy.size && training.tuning ? "; the retrain waits for the tuner" : "";
  render($("now"),
    h("div.heading",
      h("h2", training.running ? `Release ${training.release} is in training` : training.blank ? "Nothing has been trained yet" : `The last training: release ${training.release}`),
      h("p.note", training.running ? doing : [reached && `${reached}; `, `${plural(training.new_labels, "new label")}`, waits])),
    training.running && meter(last?.done, "wide"),
    training.blank && h("p.note", "Training begins with the first labels, from sites or from the ", h("a", {href: "/labelling"}, "Labelling"), " page."),
    training.pinned && h("p.callout", `Release ${training.serving} is pinned, so nothing is retrained. `, h("a", {href: "/releases"}, "Unpin it")),
    training.failure && !training.running && h("p.callout.bad", `The last retrain failed: ${training.failure}`));
  $("retrain").disabled = busy.size > 0 || training.pinned;
  $("curves").hidden = training.blank;

  const line = (id, key, color, format, yaxis) => draw($(id), [{
    mode: "lines+markers", line: {color, width: 2}, marker: {size: 5},
    x: training.curve.map((point) => point.epochs),
    y: training.curve.map((point) => point[key]),
    hovertext: training.curve.map((point) => `Epoch ${Number(point.epochs.toFixed(1))}: ${format(point[key])}`),
  }], {xaxis: axis("Epochs", {rangemode: "tozero"}), yaxis}, training.running ? "Waiting for the first figures." : "This training had no epochs.");
  line("accuracy", "accuracy", BLUE, percent, shares(""));
  line("loss", "loss", RED, (loss) => loss?.toFixed(3), axis("", {rangemode: "tozero"}));
  line("epoch-time", "epoch_seconds", GREEN, duration, axis("", {rangemode: "tozero", exponentformat: "SI", minexponent: 2, ticksuffix: "s"}));
}

function showBytes({metric, releases, field}) {
  const bytes = (point) => point.uplink_bytes + point.downlink_bytes;
  const spent = (point) => `${size(point.uplink_bytes)} up, ${size(point.downlink_bytes)} down`;
  const most = Math.max(1, ...[...releases, ...field].map(bytes));
  const [name, unit] = [["kB", 1e3], ["MB", 1e6], ["GB", 1e9]].findLast(([, unit]) => most >= unit) ?? ["kB", 1e3];
  $("bytes-title").textContent = `${sentence(metric)} against bytes`;
  draw($("bytes"), [{
    name: "At the sites", mode: field.length > 20 ? "lines" : "lines+markers", line: {color: BLUE, width: 2},
    x: field.map((point) => bytes(point) / unit),
    y: field.map((point) => point.score),
    hovertext: field.map((point) =>
      `${percent(point.score)} on ${plural(point.labels, "label")}, with release ${point.release}<br>${spent(point)}<br>${moment(point.at)}`),
  }, {
    name: "Each release, on held-out samples", mode: releases.length > 15 ? "markers" : "markers+text", cliponaxis: false,
    marker: {color: ORANGE, size: 8, symbol: releases.map((each) => (each.standing === "rejected" ? "x" : "circle"))},
    x: releases.map((each) => bytes(each) / unit),
    y: releases.map((each) => each.score.value),
    error_y: {
      array: releases.map(({score}) => score.high - score.value), arrayminus: releases.map(({score}) => score.value - score.low),
      color: `${ORANGE}80`, thickness: 1.5, width: 0,
    },
    text: releases.map((each) => String(each.release)), textposition: "middle right",
    hovertext: releases.map((each) =>
      `Release ${each.release}, ${plain(each.standing)}<br>${percent(each.score.value)} (${interval(each.score)})<br>${spent(each)}`),
  }], {xaxis: axis(`${name} on all links, in both directions`, most > 1 ? {} : {range: [-0.05, 1]}), yaxis: shares(""), showlegend: true},
  "Nothing has been measured yet.");
}

function showDecisions({decisions}, now) {
  const more = () => {
    decisionsWanted = Math.min(MOST_DECISIONS, 3 * decisionsWanted);
    refresh();
  };
  const rows = decisions.map((each) => [each.number, [
    h("span", {title: moment(each.at)}, ago(each.at, now)), badge(each.kind), count(each.release), each.reason,
  ]]);
  render($("decisions"),
    rows.length ? table([["When", "whole"], ["Decision"], ["Release", "number.optional"], ["Why", "prose"]], rows)
      : h("p.empty", "Nothing has been decided yet. Alarms, retrains and the gate's verdicts will be listed here."),
    rows.length >= decisionsWanted && rows.length < MOST_DECISIONS && h("p.empty", h("button", {onclick: more}, "Show earlier ones")));
}

const refresh = live(async () => {
  const [training, decisions] = await Promise.all([get("/training"), get(`/decisions?last=${decisionsWanted}&keeps=${$("keeps").checked}`)]);
  if (serving?.release !== training.serving) serving = await get(`/releases/${training.serving}`);
  showProgress(training);
  showBytes(training);
  showDecisions(decisions, training.now);
  $("confusion-note").textContent = serving.score ? `Release ${serving.release}, on ${plural(serving.score.labels, "held-out sample")}` : "";
  drawConfusion($("confusion"), serving);
}, 1000);
const {busy, give} = commander(refresh);

$("keeps").onchange = refresh;
$("retrain").onclick = () =>
  give("retrain", ["POST", "/retrain", {canary: $("canary").checked}], (ticket) => `Release ${ticket.release} has passed the gate.`);
