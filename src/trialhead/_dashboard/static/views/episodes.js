// What the model said at each step of RL training: all that was saved, or else the reported samples.

import { chart, joined, tip, uprightRule } from "th/chart.js";
import { h, memo } from "th/dom.js";
import { count, countOf, short } from "th/format.js";
import { get, linkTo, set } from "th/route.js";
import { tableCard } from "th/table.js";
import { valueColumns } from "th/views/trials.js";
import { aside, card, chosen, empty, picker } from "th/widgets.js";

const PLACES = { 2: ["Best", "Worst"], 3: ["Best", "Median", "Worst"] };
const SPLITS = [
  ["train", "Training"],
  ["eval", "Evaluation"],
];
const PREVIEW = 200;

const turn = (title, text, kind = "") =>
  text && [h("h3", title), h(`pre.turn${kind}`, { tabindex: 0 }, text)];

function episodeCard(title, { prompt, completion, failure }, reward) {
  const tools = h("span.reward", "reward ", h("b", short(reward ?? "–")));
  return card(
    title,
    { tools },
    turn("Prompt", prompt),
    turn("Completion", completion, ".reply"),
    turn("Failure", failure, ".failure"),
  );
}

function rewardPlot(steps, shown) {
  const [x, y] = [steps.map(({ step }) => step), steps.map(({ reward }) => reward)];
  const describe = (place) => tip(`step ${x[place]}`, `mean reward ${short(y[place])}`);
  const shapes = [uprightRule(shown, { color: "best", width: 2 })];
  return {
    data: [joined([{ x, y, describe }], { line: { color: "accent", width: 2 } })],
    layout: { xaxis: { title: "step" }, yaxis: { title: "mean reward" }, shapes, hovermode: "x" },
  };
}

function modelOf(answer) {
  const stateOf = ({ failure, metrics }) =>
    failure ? "failed" : metrics.truncated === "True" ? "truncated" : "finished";
  const rows = answer.rows.map((row) => ({ ...row, state: stateOf(row) }));
  const text = (key, title, width, render) => ({
    key,
    title,
    width,
    grows: 6,
    value: (row) => row[key],
    render,
  });
  const metrics = valueColumns("metrics", rows);
  const isReward = ({ title }) => title === "reward";
  const columns = [
    text("completion", "Completion", 260, (row) =>
      h("a", { href: linkTo({ episode: row.id }) }, row.completion.slice(0, PREVIEW) || "(nothing)"),
    ),
    ...metrics.filter(isReward),
    text("prompt", "Prompt", 220, (row) => aside(row.prompt.slice(0, PREVIEW))),
    ...metrics.filter((column) => !isReward(column)),
    text("failure", "Failure", 160, (row) => aside(row.failure.slice(0, PREVIEW))),
  ];
  const wordsOf = (row) => `${row.prompt} ${row.completion} ${row.failure} ${row.row}`;
  return { rows, columns, states: ["finished", "truncated", "failed"], wordsOf };
}

function savedEpisodes(answer, file) {
  const model = memo("episodes", modelOf, answer);
  const shown = model.rows.find(({ id }) => id === get("episode"));
  const notes = [
    answer.total > model.rows.length && `The step has ${count(answer.total)}`,
    answer.is_cut && "Long texts lack their middle",
  ];
  const table = tableCard("Saved episodes", model, {
    noun: "episode",
    prefix: "episodes.",
    file,
    example: "reward<0.5 truncated",
    note: notes.filter(Boolean).join(". "),
    sort: "-metrics/reward",
    onOpen: (row) => set({ episode: row.id }),
    isMarked: (row) => row === shown,
  });
  const detail = shown
    ? episodeCard("Episode", shown, shown.metrics.reward)
    : card("Episode", {}, empty("Pick one in the table to read it."));
  return h(".columns.episodes.saved", table, detail);
}

export default {
  name: "episodes",
  title: "Episodes",
  applies: ({ head }) => head.with_episodes.length > 0,
  describe(page) {
    const trials = page.head.with_episodes;
    const answer = page.ask("episodes", { trial: chosen("of", trials) });
    if (!answer?.steps?.length)
      return answer && h(".view", empty(answer.absent ?? "No episode has been reported yet."));
    const splits = SPLITS.filter(([split]) => split === "train" || answer.saved.some(([it]) => it === split));
    const split = chosen(
      "split",
      splits.map(([it]) => it),
    );
    const saved = answer.saved.filter(([it]) => it === split).map(([, step]) => step);
    const reported = split === "train" ? answer.steps.map(({ step }) => step) : [];
    const steps = [...new Set([...saved, ...reported])].sort((a, b) => a - b);
    // With no step in the link, the latest is followed.
    const step = steps.findLast((it) => it <= (get("step") ?? Infinity)) ?? steps[0];
    const choose = (it) => set({ step: it >= steps.at(-1) ? null : it, episode: null });
    const slider = h("input", {
      type: "range",
      min: 0,
      max: steps.length - 1,
      value: String(steps.indexOf(step)),
      "aria-label": "Step",
      oninput: ({ target }) => choose(steps[target.value]),
    });
    const all = saved.includes(step) ? page.ask("saved_episodes", { split, step }, { once: true }) : null;
    const samples = (split === "train" && answer.steps.find((it) => it.step === step)?.episodes) || [];
    const tools = [
      picker("Trial", "of", trials),
      picker("Split", "split", splits, { also: { episode: null } }),
      slider,
    ];
    const inFull = all?.absent ?? `${countOf(saved.length, "step")} saved in full.`;
    const note = `Step ${count(step)} of ${count(steps.at(-1))}. ${inFull}`;
    // Reading one holds the step, which would otherwise move on under it.
    if (get("episode") && !get("step")) set({ step });
    return h(
      ".view",
      card(
        "Episodes",
        { note, tools },
        chart("rewards", 170, memo("rewards", rewardPlot, answer.steps, step), ({ x }) => choose(x)),
      ),
      h(
        ".columns.three.episodes",
        samples.map((it, place) =>
          episodeCard(PLACES[samples.length]?.[place] ?? `Sample ${place + 1}`, it, it.reward),
        ),
      ),
      all?.rows && savedEpisodes(all, `${page.head.name}-${split}-${step}`),
    );
  },
};
