// Where answers come from: the server, or the report's own file.
// A view asks each time it is described. It gets what is known, and is described again when that changes.

import { redraw } from "th/dom.js";
import { duration } from "th/format.js";

const [LIVE_POLL_MS, IDLE_POLL_MS, TICK_MS] = [1000, 3000, 250];
const [SILENT_MS, GIVE_UP_MS] = [5000, 120_000];
const MAX_REMEMBERED = 64;
const LEFT_OUT = { absent: "This report leaves that out to stay small. The dashboard has it." };
const embedded = document.getElementById("answers");

/** For a report: when it was written, and whether it has logs. Null on a live page. */
export const report = embedded && JSON.parse(embedded.textContent);

const questions = new Map();
let [asked, askedBefore, pollMs] = [new Set(), new Set(), IDLE_POLL_MS];

function address(panel, query) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return `api/${panel}?${new URLSearchParams(given.sort())}`;
}

const held =
  report && new Map(report.answers.map(([panel, query, answer]) => [address(panel, query), answer]));

/**
 * Undefined until the answer is here, and `{absent: reason}` if the run has no such thing.
 * With `once`, it is not asked again. With `merge(answer, changes)`, the server sends only what is new.
 */
export function ask(panel, query = {}, { once, merge } = {}) {
  const url = address(panel, query);
  if (held) return held.get(url) ?? LEFT_OUT;
  const question = questions.get(url) ?? { panel, query, once, merge };
  questions.delete(url);
  questions.set(url, question);
  if (questions.size > MAX_REMEMBERED + askedBefore.size) questions.delete(questions.keys().next().value);
  if (!askedBefore.has(question) && !asked.has(question)) {
    question.isSettled = false;
    if (!question.sentAt) send(question);
  }
  asked.add(question);
  return question.answer;
}

/** Calls `describe`, and from then on keeps fresh just what that asked. */
export function asking(describe) {
  [askedBefore, asked] = [asked, new Set()];
  return describe();
}

export function setLive(isLive) {
  pollMs = isLive ? LIVE_POLL_MS : IDLE_POLL_MS;
}

export const isWaiting = () => [...asked].some(({ isSettled }) => !isSettled);

/** Why what is shown may be out of date, if it may. */
export function problem() {
  const silentMs = Date.now() - Math.min(...[...asked].map(({ sentAt }) => sentAt ?? Infinity));
  if (silentMs < SILENT_MS) return [...asked].find((it) => it.problem)?.problem;
  return `The server has not answered for ${duration(Math.floor(silentMs / 1000))}, so this may be out of date.`;
}

async function send(question) {
  const before = { ...question };
  question.sentAt = Date.now();
  try {
    await fetchAnswer(question);
    question.problem = null;
  } catch (error) {
    const isOurs = error.constructor === Error;
    question.problem = isOurs
      ? error.message
      : "The server does not answer. This page goes on when it is back.";
  }
  const wasLate = Date.now() - question.sentAt >= SILENT_MS;
  Object.assign(question, { sentAt: null, isSettled: true, dueAt: Date.now() + pollMs });
  if (wasLate || ["answer", "problem", "isSettled"].some((key) => question[key] !== before[key])) redraw();
}

async function fetchAnswer(question) {
  const { panel, query, merge, answer, tag } = question;
  const since = merge && { epoch: answer?.epoch, revision: answer?.revision };
  const response = await fetch(address(panel, { ...query, ...since }), {
    headers: tag ? { "If-None-Match": tag } : {},
    cache: "no-store",
    signal: AbortSignal.timeout(GIVE_UP_MS),
  });
  if (response.status === 304) return;
  if (response.status === 404) question.answer = { absent: await response.text() };
  else if (!response.ok) throw new Error(await response.text());
  else question.answer = (merge ?? ((_, whole) => whole))(answer, await response.json());
  question.tag = response.headers.get("ETag");
}

function poll() {
  if (document.hidden) return;
  for (const question of asked) {
    const { sentAt, dueAt, once } = question;
    if (sentAt && Date.now() - sentAt >= SILENT_MS) redraw();
    else if (!sentAt && Date.now() >= dueAt && (!once || question.problem)) send(question);
  }
}

if (!report) setInterval(poll, TICK_MS);
