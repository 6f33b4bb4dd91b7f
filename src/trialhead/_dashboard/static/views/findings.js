// What `trialhead why` says, worst first.

import { h } from "th/dom.js";
import { count } from "th/format.js";
import { icon } from "th/icons.js";
import { getAll, linkTo, set, toggled } from "th/route.js";
import { badge, copyable, trialLinks } from "th/widgets.js";

/** A sentence, whose later lines are code or a traceback. */
function prose(text, verbatim) {
  const [sentence, ...lines] = text.split("\n");
  return [sentence, lines.length > 0 && verbatim(lines.join("\n"))];
}

function item(finding, place) {
  const { key, severity, summary, code, evidence, fix, trials, more_trials } = finding;
  // The link lists those that the reader has opened or closed.
  const open = (place === 0 && severity !== "info") !== getAll("toggled").includes(key);
  function onclick(event) {
    event.preventDefault();
    if (!String(getSelection())) set({ toggled: toggled(getAll("toggled"), key) });
  }
  const href = linkTo({ view: "trials", finding: key, filter: null });
  const all = h("a", { href }, `all ${count(trials.length + more_trials)} in the table`);
  return h(
    "details.finding",
    { key, open, "data-severity": severity },
    h(
      "summary",
      { onclick },
      badge(severity),
      h("span.summary", summary),
      h("code.aside", code),
      icon("chevron"),
    ),
    h(
      ".explanation",
      h(
        "div",
        h(
          "ul",
          evidence.map((text) =>
            h(
              "li",
              prose(text, (lines) => h("pre", lines)),
            ),
          ),
        ),
        trials.length > 0 && trialLinks(finding, all),
      ),
      fix &&
        h(
          ".fix",
          h("h3", "Fix"),
          prose(fix, (lines) => copyable("the fix", lines)),
        ),
    ),
  );
}

export function findingsCard({ findings, verdict = "Checking the run…" } = {}) {
  const isWell = findings?.every(({ severity }) => severity === "info");
  return h(
    "section.card.findings",
    h(
      "header",
      h("h2", "Findings"),
      h(isWell ? "span.well" : "span.aside", isWell && icon("check"), verdict),
    ),
    findings?.map(item),
  );
}
