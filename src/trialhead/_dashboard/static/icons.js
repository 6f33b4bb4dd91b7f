// Line icons on a 16 by 16 grid.

import { h } from "th/dom.js";

const PATHS = {
  runs: "M2 4.5h4l1.5 1.5h6.5v7h-12zM2 4.5v-1.5h4",
  overview: "M2.5 2.5h4.5v6h-4.5zM9.5 2.5h4v3h-4zM9.5 8h4v5.5h-4zM2.5 11h4.5v2.5h-4.5z",
  curves: "M2 2v12h12M4.5 11c3-.5 3-6 9-6.5",
  trials: "M2 3h12v10h-12zM2 6.5h12M2 9.8h12M6 6.5v6.5",
  parameters: "M3 2v12M8 2v12M13 2v12M3 10.5l5-5.5 5 3",
  episodes: "M2.5 3h11v8h-6l-3 2.5v-2.5h-2zM5.5 6h5M5.5 8.3h3",
  memory: "M4 4h8v8h-8zM6.5 2v2M9.5 2v2M6.5 12v2M9.5 12v2M2 6.5h2M2 9.5h2M12 6.5h2M12 9.5h2",
  gpus: "M1.5 3v10.5M1.5 4.5h13v7h-13M5 11.5v2h5v-2M8.5 8a1.75 1.75 0 1 0 3.5 0a1.75 1.75 0 1 0-3.5 0M4.5 7v2",
  resources: "M2.5 2.5h11v4.5h-11zM2.5 9h11v4.5h-11zM5 4.75h.1M5 11.25h.1",
  timeline: "M2 4h6M10.5 4h3.5M4.5 8h7.5M2 12h2.5M7 12h7",
  checkpoints: "M4 14v-12M4 2.8h8.5l-2 3 2 3h-8.5",
  logs: "M2 3h12v10h-12zM4.7 6.2l2 1.8-2 1.8M8.5 10h2.5",
  compare: "M2.5 3h4.5v10h-4.5zM9 3h4.5v10h-4.5zM4 6h1.5M10.5 6h1.5M10.5 8.5h1.5",
  copy: "M5.5 5.5h8v8h-8zM10.5 5.5v-3h-8v8h3",
  done: "M3 8.5l3.2 3.2 6.8-7.4",
  download: "M8 2.5v8M4.8 7.5l3.2 3.2 3.2-3.2M3 13.5h10",
  theme: "M13.5 9.5a5.7 5.7 0 1 1-7-7 4.6 4.6 0 0 0 7 7z",
  close: "M4 4l8 8M12 4l-8 8",
  chevron: "M6 4l4 4-4 4",
  check: "M8 14a6 6 0 1 0 0-12 6 6 0 0 0 0 12zM5.5 8.2l1.8 1.8 3.3-3.7",
};

export const icon = (name) =>
  h(`svg.icon.${name}`, { viewBox: "0 0 16 16", "aria-hidden": "true" }, h("path", { d: PATHS[name] }));
