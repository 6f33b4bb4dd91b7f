// Where answers come from: the server, or the report's own file.

const MAX_REMEMBERED = 64;
const embedded = document.getElementById("answers");

/** For a report: when it was written, and whether it has logs. Null on a live page. */
export const report = embedded && JSON.parse(embedded.textContent);

/** The run has no such thing, or the report doesn't hold it. */
export class Absent extends Error {}

const remembered = new Map();

function address(panel, query) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return `api/${panel}?${new URLSearchParams(given.sort())}`;
}

const held =
  report && new Map(report.answers.map(([panel, query, answer]) => [address(panel, query), answer]));

export async function ask(panel, query = {}) {
  const url = address(panel, query);
  if (held) {
    if (held.has(url)) return held.get(url);
    throw new Absent("This report leaves that out to stay small. The dashboard has it.");
  }
  const known = remembered.get(url);
  const headers = known ? { "If-None-Match": known.tag } : {};
  const response = await fetch(url, { headers, cache: "no-store" }).catch(() => {
    throw new Error("The dashboard's server does not answer. This page goes on when it is back.");
  });
  if (response.status === 304) return known.answer;
  if (!response.ok) throw new (response.status === 404 ? Absent : Error)(await response.text());
  const answer = await response.json();
  remembered.delete(url);
  remembered.set(url, { tag: response.headers.get("ETag"), answer });
  if (remembered.size > MAX_REMEMBERED) remembered.delete(remembered.keys().next().value);
  return answer;
}

/** For `.catch`: what is absent becomes `{absent: reason}`. */
export function orAbsent(error) {
  if (error instanceof Absent) return { absent: error.message };
  throw error;
}
