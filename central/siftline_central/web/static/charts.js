// Charts, by plotly. It reads tags in its texts, so every name goes through `plain` first.
import {h} from "./dom.js";
import {count, percent} from "./format.js";

export const BLUE = "#0072b2", ORANGE = "#e69f00", GREEN = "#009e73", RED = "#d55e00", GREY = "#aab4bf";
const MOST_BARS = 30, MOST_ROWS = 30;

// It is large, so the rest of a page does not wait for it.
let loading;
const plotly = () => (loading ??= new Promise((resolve, reject) => {
  const src = document.querySelector("meta[name=plotly]").content;
  const onerror = () => reject((loading = undefined));
  document.head.append(h("script", {src, onload: () => resolve(window.Plotly), onerror}));
}));

export const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

/** Names stand at numbered ticks, or plotly would take some of them for numbers or dates. */
function named(names, longest) {
  const short = (letters) => (letters.length > longest ? [...letters.slice(0, longest - 1), "…"] : letters).join("");
  return {tickvals: names.map((_, k) => k), ticktext: names.map((name) => plain(short([...name]))), showgrid: false};
}

export function axis(title, more = {}) {
  return {title: {text: title, standoff: 8, font: {size: 12}}, ticks: "", ticklabelstandoff: 4, automargin: true, fixedrange: true, gridcolor: "#eceff3", zeroline: false, ...more};
}

export const shares = (title, more = {}) => axis(title, {tickformat: ".1~%", maxallowed: 1.005, ...more});

/** `element` holds the chart, or says `whenEmpty` if no trace has a point. Hover texts are `hovertext`. */
export async function draw(element, traces, layout, whenEmpty) {
  traces = traces.filter((trace) => trace.x.length);
  const figure = JSON.stringify([traces, layout, whenEmpty]);
  const Plotly = traces.length ? await plotly().catch(() => null) : window.Plotly;
  if (element.figure === figure || (traces.length && !Plotly)) return;
  element.figure = figure;
  if (!traces.length) {
    if (element.data) Plotly.purge(element);
    return element.replaceChildren(h("p.empty", whenEmpty));
  }
  element.querySelector(".empty")?.remove();
  const common = {
    margin: {l: 8, r: 8, t: 8, b: 8},
    font: {family: "system-ui, sans-serif", size: 12, color: "#5b6876"},
    hoverlabel: {bgcolor: "#1c2530", bordercolor: "#1c2530", font: {color: "#fff"}, align: "left"},
    legend: {orientation: "h", x: 0, y: 1.04, yanchor: "bottom", bgcolor: "#ffffff00"},
    hovermode: "closest",
    dragmode: false,
    uirevision: true,
  };
  await Plotly.react(element, traces.map((trace) => ({hoverinfo: "text", ...trace})), {...common, ...layout},
    {displayModeBar: false, responsive: true});
}

/** The positions of the `most` largest, in their own order. */
function largest(sizes, most) {
  return [...sizes.keys()].sort((a, b) => sizes[b] - sizes[a]).slice(0, most).sort((a, b) => a - b);
}

export function drawPredictions(element, {classes}) {
  const shown = largest(classes.map((each) => each.latest + each.since_release / 1e9), MOST_BARS).map((k) => classes[k]);
  const bars = (key, name, color) => {
    const total = classes.reduce((sum, each) => sum + each[key], 0);
    return {
      type: "bar", name, marker: {color},
      x: total ? shown.map((_, k) => k) : [],
      y: shown.map((each) => each[key] / total),
      hovertext: shown.map((each) => `${plain(each.name)}<br>${name}: ${count(each[key])}, ${percent(each[key] / total)}`),
    };
  };
  const title = shown.length < classes.length ? `The ${shown.length} most answered of ${classes.length} classes` : "";
  return draw(element, [bars("latest", "Latest reports", BLUE), bars("since_release", "Since the release", GREY)],
    {xaxis: axis(title, named(shown.map((each) => each.name), 14)), yaxis: shares("Share of answers"), bargap: 0.3, showlegend: true},
    "Nothing has been reported yet.");
}

export function drawConfusion(element, {classes, confusion}) {
  const totals = classes.map(() => 0), mistakes = classes.map(() => 0), cells = new Map();
  for (const [truth, answer, times] of confusion) {
    cells.set(`${truth} ${answer}`, times);
    totals[truth] += times;
    if (truth !== answer) for (const k of [truth, answer]) mistakes[k] += times;
  }
  const shown = largest(mistakes, MOST_ROWS), places = confusion.length ? shown.map((_, k) => k) : [];
  const grid = (cell) => shown.map((truth) => shown.map((answer) => cell(cells.get(`${truth} ${answer}`) ?? 0, truth, answer)));
  const names = named(shown.map((k) => classes[k]), 12);
  const trace = {
    type: "heatmap", x: places, y: places, xgap: 1, ygap: 1, showscale: false, zmin: -1, zmax: 1,
    // Mistakes are red, and the root makes a rare one visible.
    z: grid((times, truth, answer) => (truth === answer ? 1 : -1) * Math.sqrt(times / (totals[truth] || 1))),
    colorscale: [[0, RED], [0.5, "#f5f7f9"], [1, BLUE]],
    text: grid((times) => (times ? String(times) : "")),
    texttemplate: shown.length <= 15 ? "%{text}" : "",
    hovertext: grid((times, truth, answer) =>
      `True: ${plain(classes[truth])}<br>Answer: ${plain(classes[answer])}<br>${count(times)} of ${count(totals[truth])}`),
  };
  const some = shown.length < classes.length ? ` (the ${shown.length} most confused of ${classes.length})` : "";
  return draw(element, [trace], {xaxis: axis(`Answer${some}`, names), yaxis: axis("True class", {...names, autorange: "reversed"})},
    "It needs labelled audit samples, or held-out ones.");
}
