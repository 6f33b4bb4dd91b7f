// The frame around every view: navigation, the run's name and state, and the drawer for one trial.

import { h } from "th/dom.js";
import { countOf, duration, moment } from "th/format.js";
import { icon } from "th/icons.js";
import { get, getAll, linkTo, linkToRun } from "th/route.js";
import { problem, report } from "th/source.js";
import { toggleTheme } from "th/theme.js";
import { aside, badge, card, empty, longName } from "th/widgets.js";

const LOGO = document.querySelector("link[rel=icon]").href;
const banner = (...text) => h(".banner", { role: "alert" }, text);

function entry({ name, title }, href, isShown) {
  const picked = name === "compare" && getAll("runs").length + getAll("trials").length;
  const attributes = {
    key: name,
    href,
    "aria-current": isShown && "page",
    "data-view": name,
    drawn: isShown && reveal,
  };
  return h("a", attributes, icon(name), title, picked > 0 && h("span.count", picked));
}

let revealed = null;

/** On a narrow screen the links scroll sideways. */
function reveal(link) {
  if (link !== revealed) link.closest(".sidebar").scrollLeft = link.offsetLeft - innerWidth / 3;
  revealed = link;
}

const allRuns = () => entry({ name: "runs", title: "All runs" }, linkToRun(null), false);

function shell({ name, links, state, subtitle, banners, view, drawer }, content) {
  document.title = `${name} · trialhead`.replace(/^ · /, "");
  const theme = {
    onclick: toggleTheme,
    onmousedown: (event) => event.preventDefault(), // The focus stays where it is.
    "aria-label": "Switch between light and dark",
  };
  const trouble = problem();
  return h(
    ".shell",
    h(
      ".sidebar",
      h(".brand", h("img", { src: LOGO, alt: "" }), h("span", "trialhead")),
      h("nav", links),
      report && h("p.aside", `Written ${moment(report.written_at)}`),
    ),
    h(
      ".page",
      h(
        "header.top",
        h(".heading", h("h1", longName(name)), state && badge(state)),
        aside(subtitle),
        h("button.quiet", theme, icon("theme")),
      ),
      trouble && h(".banner.floating", { role: "alert" }, trouble),
      banners,
      h("main", { key: `${get("run")} ${view?.name}`, "data-pane": "main" }, content),
    ),
    drawer,
  );
}

export function folderShell(listing, views, view, content) {
  const links = views.map((it) => entry(it, linkTo({ view: it === views[0] ? null : it.name }), it === view));
  const subtitle = listing?.runs && countOf(listing.runs.length, "run");
  return shell({ name: listing?.name ?? "", links, subtitle, view }, content);
}

/** Without a `reason`, it is still being read. */
export function missingRun(run, reason, isSingle) {
  const back =
    (!isSingle || run) &&
    h("a.button", { href: linkToRun(null) }, isSingle ? "The newest sweep" : "All runs");
  const content = reason && h(".view", card("This run is not here", {}, empty(reason), back));
  return shell({ name: run, links: !isSingle && allRuns() }, content);
}

export function runShell({ run, head, isSingle }, views, view, content, drawer) {
  const links = views.map((it) => entry(it, linkTo({ view: it.name, trial: null }), it === view));
  const sweep =
    head.sweeps.length > 1 && `Sweep ${head.sweep ?? head.sweeps.length} of ${head.sweeps.length}`;
  const kind = sweep || (head.kind === "tune" ? "Sweep" : "Training");
  return shell(
    {
      // A copied run still has its first name in its journal.
      name: isSingle ? head.name : run.split("/")[0],
      links: [!isSingle && allRuns(), links],
      state: head.outcome,
      subtitle: [kind, moment(head.began_at), duration(head.elapsed_s)].filter(Boolean).join("  ·  "),
      banners: head.unreadable.map((text) => banner(`This shows the run only up to the damage. ${text}`)),
      view,
      drawer,
    },
    content,
  );
}
