import {call, get, live} from "./api.js";
import {BLUE, GREEN, GREY, ORANGE, axis, draw, plain, shares} from "./charts.js";
import {$, h, render, toast} from "./dom.js";
import {duration, moment, percent, plural, sentence} from "./format.js";
import {badge, commander, facts, meter, table} from "./parts.js";

const FIELDS = {
  aims: {accuracy_weight: "Accuracy weight λ", target_latency: "Target training time", budget: "Time for the study", trials: "Most trials"},
  ranges: {synopsis: "Samples in an epoch", epochs: "Epochs", depth: "Layers", width: "Width"},
  more: {
    keep: "Part of a sample kept", families: "Families", poolings: "Poolings",
    max_loss: "Most points to give up", trial_limit: "Longest trial", fewest_steps: "Fewest steps",
  },
};
const isRange = (key) => key in FIELDS.ranges || key === "keep";
const inputsOf = (key) => [...$("order").querySelectorAll(`[name=${key}]`)];
let settings;

function buildForm() {
  const input = (key, label) => h("input", {name: key, "aria-label": label, required: true, autocomplete: "off", spellcheck: "false"});
  for (const [group, names] of Object.entries(FIELDS)) {
    render($(group), Object.entries(names).map(([key, name]) => h("label.field", {title: settings.find((each) => each.key === key).about}, name,
      isRange(key) ? h("span.range", input(key, `${name}, from`), "to", input(key, `${name}, to`)) : input(key, name))));
  }
  fillForm("value");
}

function fillForm(source) {
  for (const setting of settings) {
    const ends = isRange(setting.key) ? setting[source].split("..") : [setting[source]];
    inputsOf(setting.key).forEach((input, k) => (input.value = (ends[k] ?? ends[0]).trim()));
  }
}

function changes() {
  const typed = settings.map(({key, project}) => [key, inputsOf(key).map((input) => input.value.trim()).join(".."), project]);
  const changed = typed.filter(([, value, project]) => value && value !== project);
  return {...Object.fromEntries(changed), deploy: $("automatic").checked ? "auto" : "ask"};
}

function showStudy(study) {
  const running = Boolean(study) && study.stage !== "ended";
  $("run").disabled = running || busy.has("tune");
  $("stop").hidden = !(study?.stage === "searching" && study.command);
  $("all-trials").hidden = !study?.trials.length;
  const queued = busy.has("tune") && !running && h("p.callout", "The study begins as soon as the training worker is free.");
  if (!study) return render($("study"), h("h2", "Accuracy against training time"), queued);
  render($("study"),
    h("div.heading", h("h2", `Study ${study.study} `, badge(study.stage)), h("p.note", `${plural(study.trials.length, "trial")}; begun ${moment(study.began_at)}`)),
    running && meter(study.trials.length / study.most_trials, "wide"),
    queued || (study.outcome && h("p", `${sentence(study.outcome)}.`)));
  render($("trials"), table([["#", "number"], ["Recipe", "prose"], ["State"], [metricName(study), "number"], ["Time", "number.optional"]],
    study.trials.map((trial, k) => [k, [
      k + 1, [sentence(trial.recipe), trial.reason && h("div.note", sentence(trial.reason))], badge(trial.state), percent(trial.accuracy), duration(trial.seconds),
    ]])));
}

const metricName = (study) => sentence(study.metric === "balanced accuracy" ? study.metric : study.metric.split(" ")[0]);

function showPareto(study) {
  const points = (name, list, style) => ({
    name, mode: "markers", cliponaxis: false, ...style,
    x: list.map((each) => each.seconds),
    y: list.map((each) => each.accuracy),
    hovertext: list.map((each) => `${percent(each.accuracy)} in ${duration(each.seconds)}<br>${plain(each.recipe).replace("; ", "<br>")}`),
  });
  const traces = !study ? [] : [
    points("Trials, as measured", study.trials.filter((trial) => trial.state === "done"), {marker: {color: GREY, size: 7}}),
    points("Pareto front, as expected", study.front, {mode: "lines+markers", line: {color: BLUE, shape: "hv"}, marker: {size: 7}}),
    points("Recipe before", study.incumbent ? [study.incumbent] : [], {marker: {color: ORANGE, size: 13, symbol: "diamond"}}),
    points("Top three", study.top, {
      mode: "markers+text", text: study.top.map((_, k) => String(k + 1)), textfont: {color: "#fff", size: 11}, marker: {color: GREEN, size: 18},
    }),
  ];
  // A target far from every trial would squeeze them all into a corner.
  const times = traces.flatMap((trace) => trace.x), target = study?.target_latency_s;
  const near = target < 3 * Math.max(...times) && target > Math.min(...times) / 3;
  const line = {type: "line", x0: target, x1: target, yref: "paper", y0: 0, y1: 1, line: {color: GREY, dash: "dot"}};
  const wide = Math.max(...times) > 20 * Math.min(...times);
  draw($("pareto"), traces, {
    xaxis: axis(`Seconds that a retrain takes; the target is ${duration(target)}`, wide ? {type: "log", dtick: "D2", minorloglabels: "complete"} : {type: "linear"}),
    yaxis: shares(study ? metricName(study) : ""),
    shapes: near ? [line] : [],
    showlegend: true,
  }, !study ? "The tuner has not run yet. Each trial will be a point here." : study.stage === "ended" ? "No trial was done." : "Waiting for the first trial.");
}

function showTop(study) {
  if (!study?.top.length) return render($("top"));
  const before = study.incumbent;
  const card = (candidate, k) => {
    const order = () => ({rank: k + 1, study: study.study, canary: $("canary").checked});
    const deploy = () => give(`deploy ${k}`, ["POST", "/deploy", order()], (ticket) => `Candidate ${k + 1} is release ${ticket.release}.`);
    const deploying = [...busy].some((name) => name.startsWith("deploy")), made = candidate.deployed;
    const [network, course] = candidate.recipe.split("; ");
    return h("article.panel.candidate", {"data-key": k},
      h("h3", h("span.rank", k + 1), sentence(network)), h("p.note", sentence(course), candidate.recipe === before?.recipe && [" ", badge("as before")]),
      facts([
        [metricName(study), percent(candidate.accuracy)], ["Loss", candidate.loss.toFixed(3)],
        ["Training time", duration(candidate.seconds)], ["Score", candidate.score.toFixed(4)],
      ]),
      made && h("p.note", h("a", {href: `/releases#${made.release}`}, `Release ${made.release}`),
        `, ${made.standing}, measured ${percent(made.accuracy)} in ${duration(made.seconds)}`),
      h(k ? "button" : "button.primary", {onclick: deploy, disabled: deploying, "aria-label": `Deploy candidate ${k + 1}`},
        busy.has(`deploy ${k}`) ? "Retraining…" : "Deploy"));
  };
  render($("top"),
    h("div.heading", h("h2", `The best of study ${study.study}, with expected figures`),
      before && h("p.note", {title: before.recipe}, `The recipe before: ${percent(before.accuracy)} in ${duration(before.seconds)}, score ${before.score.toFixed(4)}`)),
    h("div.columns.thirds", study.top.map(card)));
}

const refresh = live(async () => {
  const tuner = await get("/tuner");
  if (!settings) {
    settings = tuner.settings;
    buildForm();
  }
  showStudy(tuner.study);
  showPareto(tuner.study);
  showTop(tuner.deployable ?? tuner.study);
}, 1000);
const {busy, give} = commander(refresh);

$("reset").onclick = () => fillForm("project");
$("stop").onclick = () => call("DELETE", "/tune").then(refresh, (error) => toast(sentence(error.message), "bad"));
$("order").addEventListener("invalid", () => ($("more").parentElement.open = true), true);
$("order").onsubmit = (event) => {
  event.preventDefault();
  give("tune", ["POST", "/tune", {changes: changes(), canary: $("canary").checked}], () => "The study has ended.");
};
