// What `trialhead why` says, worst first.

import { h, region } from "th/dom.js";
import { icon } from "th/icons.js";
import { badge, trialLinks } from "th/widgets.js";

/** A sentence, whose later lines are code or a traceback. */
function prose(text) {
  const [sentence, ...verbatim] = text.split("\n");
  return [sentence, verbatim.length > 0 && h("pre", verbatim.join("\n"))];
}

export function findingsList() {
  const opened = new Map();

  function item(finding, place) {
    const { key, severity, summary, code, evidence, fix, trials } = finding;
    const open = opened.get(key) ?? (place === 0 && severity !== "info");
    return h(
      "details.finding",
      { open, "data-severity": severity, ontoggle: ({ target }) => opened.set(key, target.open) },
      h("summary", badge(severity), h("span.summary", summary), h("code.aside", code), icon("chevron")),
      h(
        ".explanation",
        h(
          "div",
          h(
            "ul",
            evidence.map((text) => h("li", prose(text))),
          ),
          trials.length > 0 && trialLinks(finding),
        ),
        fix && h(".fix", h("h3", "Fix"), prose(fix)),
      ),
    );
  }

  return region("section.card.findings", ({ findings, verdict }) => {
    const isWell = findings?.every(({ severity }) => severity === "info");
    return [
      h(
        "header",
        h("h2", "Findings"),
        h(isWell ? "span.well" : "span.aside", isWell && icon("check"), verdict),
      ),
      findings?.map(item),
    ];
  });
}
