// The frame around every view: navigation, the run's name and state, and the drawer for one trial.

import { h, region } from "th/dom.js";
import { countOf, duration, moment } from "th/format.js";
import { icon } from "th/icons.js";
import { current, go, linkTo } from "th/route.js";
import { report } from "th/source.js";
import { toggleTheme } from "th/theme.js";
import { badge } from "th/widgets.js";

export function createShell() {
  const links = region("nav", (entries) =>
    entries.map(({ name, title, href, isShown }) =>
      h("a", { href, "aria-current": isShown && "page", "data-view": name }, icon(name), title),
    ),
  );
  const heading = region(".heading", (name, outcome) => [
    h("h1", { title: name }, name),
    outcome && badge(outcome),
  ]);
  const subtitle = h("span.aside");
  const problem = region(".banners", (text) => text && h(".banner", { role: "alert" }, text));
  const damage = region(".banners", (texts) =>
    texts.map((text) => h(".banner", `This shows the run only up to the damage. ${text}`)),
  );
  const [content, drawer] = [h("main"), h("aside.drawer", { "aria-label": "Trial" })];
  const logo = h("img", { src: document.querySelector("link[rel=icon]").href, alt: "" });
  const theme = h(
    "button.quiet",
    { onclick: toggleTheme, "aria-label": "Switch between light and dark" },
    icon("theme"),
  );
  addEventListener("keydown", ({ key }) => key === "Escape" && current().trial && go({ trial: null }));

  return {
    content,
    drawer,
    element: h(
      ".shell",
      h(
        ".sidebar",
        h(".brand", logo, "trialhead"),
        links,
        report && h("p.aside", `Written ${moment(report.written_at)}`),
      ),
      h(".page", h("header.top", heading, subtitle, theme), problem, damage, content),
      drawer,
    ),
    showProblem: problem.show,
    showFolder({ name, runs }) {
      document.title = `${name} · trialhead`;
      heading.show(name, null);
      subtitle.textContent = countOf(runs.length, "run");
      links.show([{ name: "runs", title: "All runs", href: "#", isShown: true }]);
      damage.show([]);
    },
    showRun(head, views, shown, isSingle) {
      document.title = `${head.name} · trialhead`;
      heading.show(head.name, head.outcome);
      const kind = head.kind === "tune" ? "Sweep" : "Training";
      subtitle.textContent = [kind, moment(head.began_at), duration(head.elapsed_s)]
        .filter(Boolean)
        .join("  ·  ");
      const entries = views.map(({ name, title }) => {
        return {
          name,
          title,
          href: linkTo({ view: name, trial: null, of: null }),
          isShown: name === shown.name,
        };
      });
      links.show(isSingle ? entries : [{ name: "runs", title: "All runs", href: "#" }, ...entries]);
      damage.show(head.unreadable);
    },
  };
}
