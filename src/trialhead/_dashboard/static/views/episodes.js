// What the model said at each step of RL training.

import { chart, joined, tip } from "th/chart.js";
import { h, onChange, region } from "th/dom.js";
import { count, number } from "th/format.js";
import { orAbsent } from "th/source.js";
import { color } from "th/theme.js";
import { card, picker } from "th/widgets.js";

const PLACES = { 2: ["Best", "Worst"], 3: ["Best", "Median", "Worst"] };

function render(episodes) {
  return episodes.map(({ prompt, completion, reward }, place) =>
    card(
      PLACES[episodes.length]?.[place] ?? "Episode",
      { tools: [h("span.reward", "reward ", h("b", number(reward)))] },
      [h("h3", "Prompt"), h("pre.turn", prompt), h("h3", "Completion"), h("pre.turn.reply", completion)],
    ),
  );
}

export default {
  name: "episodes",
  title: "Episodes",
  applies: (head) => head.with_episodes.length > 0,
  create(page) {
    let [steps, chosen] = [[], null]; // With no step chosen, the latest is followed.

    function choose(place) {
      chosen = place >= steps.length - 1 ? null : steps[place].step;
      page.refresh();
    }

    const slider = h("input", {
      type: "range",
      min: 0,
      "aria-label": "Step",
      oninput: () => choose(Number(slider.value)),
    });
    const trial = picker("Trial", page.refresh);
    const plot = chart(190, { plotly_click: ({ points: [point] }) => choose(point.pointIndex) });
    const [top, samples] = [
      card("Sample episodes", { tools: [trial, slider] }, plot),
      region(".columns.three.episodes", render),
    ];

    const draw = onChange((x, y, step) => {
      const describe = (place) => tip(`step ${x[place]}`, `mean reward ${number(y[place])}`);
      const rule = {
        type: "line",
        yref: "paper",
        y0: 0,
        y1: 1,
        x0: step,
        x1: step,
        line: { color: color("best"), width: 2 },
      };
      const trace = joined([{ x, y, describe }], { line: { color: color("accent"), width: 2 } });
      plot.draw([trace], {
        xaxis: { title: "step" },
        yaxis: { title: "mean reward" },
        shapes: [rule],
        hovermode: "x",
      });
    });

    return {
      element: h(".view", top, samples),
      async update(head) {
        trial.offer(head.with_episodes);
        const answer = await page.ask("episodes", { trial: trial.value }).catch(orAbsent);
        steps = answer.steps ?? [];
        if (!steps.length) return plot.blank(answer.absent ?? "No episode has been reported yet.");
        const place = steps.findLastIndex(({ step }, it) => it === 0 || step <= (chosen ?? Infinity));
        [slider.max, slider.value] = [steps.length - 1, place];
        top.say(
          `Step ${count(steps[place].step)} of ${count(steps.at(-1).step)}. Click the curve, or drag the slider, to see another.`,
        );
        draw(
          steps.map(({ step }) => step),
          steps.map(({ reward }) => reward),
          steps[place].step,
        );
        samples.show(steps[place].episodes);
      },
    };
  },
};
