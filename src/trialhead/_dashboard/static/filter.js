// The one filter language, as in `layers=1 lr>0.001 optimizer=adam|sgd failed "bad shard"`.
// A row must meet every term. What a finding says about trials can be pasted as it is.

import { exact, numberOf, textOf } from "th/format.js";

const QUOTED = String.raw`"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'`;
const BRACKETED = String.raw`[[({](?:[^[\](){}]|[[({][^[\](){}]*[\])}])*[\])}]`;
const BARE_KEY = String.raw`[^\s=<>!,()"']+`;
const VALUE = String.raw`${QUOTED}|${BRACKETED}|[^\s,|)]+(?:,\d+(?![\w=<>!]))*`; // "1,000" is not 1.
const CONDITION = String.raw`(${QUOTED}|${BARE_KEY})\s*([<>!=]=|[<>=])\s*((?:${VALUE})(?:\|(?:${VALUE}))*)?`;
const TERM = new RegExp(String.raw`${CONDITION}|${QUOTED}|[^\s,()]+`, "g");
const WORDS_OF_FINDINGS = [
  /^(\S+ of \S+|all \S+|both|the only) trials?\b/i,
  /^(they all have|it has|the best is|the same happened in)\b/i,
  /(?<= failed) (before its first report|after [\d,]+ reports?)\b.*/,
  /\. Of (the|a sample of) [\d,]+ that .*| and [\d,]+ more\b| \(and \S+ other messages?\)| out of param_space\b.*/g,
];
const FILLERS = new Set(["", "and", "trial", "trials", "with", "keep"]);
const ORDERS = { "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b };
const INFINITIES = { inf: Infinity, "-inf": -Infinity };

const sizeOf = (cell) => (Object.hasOwn(INFINITIES, cell) ? INFINITIES[cell] : numberOf(cell));
const isQuoted = (text) => new RegExp(`^(${QUOTED})$`).test(text);
const unquoted = (text) =>
  isQuoted(text) ? (textOf(text) ?? text.slice(1, -1).replace(/\\(.)/g, "$1")) : text;
const unpunctuated = (text) => text.replace(/[.:;]+$/, "");
const canonical = (literal) => exact(literal).replaceAll("'", '"').replaceAll(" ", "").toLowerCase();

/** Each is `{source}`, and a condition also has `key`, `operator` and `values`. */
export function termsOf(text) {
  return [...text.matchAll(TERM)].map(([source, key, operator, values = ""]) => ({
    source,
    ...(key && {
      key: unquoted(key),
      operator,
      values: values.match(new RegExp(VALUE, "g"))?.map(unpunctuated),
    }),
  }));
}

/** The text with these `[operator, value]` pairs in place of its conditions on `key`. */
export function withConditions(text, key, conditions) {
  const name = new RegExp(`^${BARE_KEY}$`).test(key) ? key : JSON.stringify(key);
  const others = termsOf(text).filter((term) => term.key !== key && term.source !== "and");
  return [...others.map((it) => it.source), ...conditions.map((it) => name + it.join(""))].join(" ");
}

/**
 * Gives `{rows, hints}`. A row may have an `id`, a `label`, a `state` and a `why`.
 * A condition names a column by its `key` or `title`, and a word is looked for in `wordsOf(row)`.
 */
export function select(text, rows, { columns, states, wordsOf }) {
  const rest = WORDS_OF_FINDINGS.reduce((left, words) => left.replace(words, ""), text.trim());
  const message = rest.replace(/^(trial \S+)? ?failed[\w ,]*: /i, "");
  if (/^\S+: ./.test(message) && rows.some(({ why }) => why?.includes(message)))
    return { rows: rows.filter(({ why }) => why?.includes(message)), hints: [] };

  const [tests, hints, wantedStates, wantedNames] = [[], [], new Set(), new Set()];
  const holds = (word) => (row) => wordsOf(row).toLowerCase().includes(word.toLowerCase());
  const terms = termsOf(rest);
  const wordAt = (place) => unpunctuated(terms[place]?.source ?? "").toLowerCase();
  const isState = (place) => states.includes(wordAt(place));
  const isNot = (place) => wordAt(place) === "not" && (isState(place + 1) || terms[place + 1]?.key);
  for (const [place, term] of terms.entries()) {
    if (isNot(place) || (wordAt(place) === "or" && isState(place - 1) && isState(place + 1))) continue;
    if (wordAt(place) === "or" && (terms[place - 1]?.key || terms[place + 1]?.key)) {
      hints.push('A row must meet every term, so "or" is left out. For any of several values, write x=1|2.');
      continue;
    }
    const word = unquoted(unpunctuated(term.source));
    const [column, ...namesakes] = term.key ? columnsFor(term, columns, rows) : [];
    if (namesakes.length)
      hints.push(`${term.key} is read as ${column.key}. There is also ${namesakes[0].key}.`);
    let test = holds(word);
    if (column) {
      const fault = faultOf(term);
      if (fault) hints.push(fault);
      test = fault ? null : testOf(term, column, rows);
    } else if (FILLERS.has(word.toLowerCase()) && !isQuoted(term.source)) test = null;
    else if (isState(place))
      test = isNot(place - 1) ? (row) => row.state === wordAt(place) : !wantedStates.add(wordAt(place));
    else if (rows.some((row) => row.id === word || row.label === word)) test = !wantedNames.add(word);
    if (!test) continue;
    const isNegated = isNot(place - 1);
    tests.push(isNegated ? (row) => !test(row) : test);
    if (!rows.some(test) && !(isNegated && isState(place))) hints.push(whyNone(term, column, columns, rows));
  }
  if (wantedStates.size) tests.push((row) => wantedStates.has(row.state));
  if (wantedNames.size) tests.push((row) => wantedNames.has(row.id) || wantedNames.has(row.label));
  return { rows: tests.length ? rows.filter((row) => tests.every((test) => test(row))) : rows, hints };
}

/** A parameter and a metric may have one name. Those in which some row meets the term come first. */
function columnsFor(term, columns, rows) {
  const { key } = term;
  const ways = [
    (it) => it.group && it.title === key,
    (it) => it.key === key,
    (it) => it.title.toLowerCase() === key.toLowerCase(),
    (it) => it.key.endsWith(`/${key}`),
  ];
  const found = ways.map((way) => columns.filter(way));
  const named = found.find((matches, way) => matches.length === 1 || (matches.length && way < 3)) ?? [];
  if (named.length < 2 || faultOf(term)) return named;
  const met = named.filter((column) => rows.some(testOf(term, column, rows)));
  return met.length ? met : named;
}

function faultOf({ source, operator, values }) {
  if (!values) return `${source} needs a value.`;
  if (ORDERS[operator] && (values.length > 1 || Number.isNaN(sizeOf(values[0]))))
    return `${source} needs a number, as in 1000 or 0.5.`;
}

function testOf({ operator, values }, { value }, rows) {
  if (ORDERS[operator]) return (row) => ORDERS[operator](sizeOf(value(row)), sizeOf(values[0]));
  const tests = values.map((typed) => {
    const readings = readingsOf(typed).map((reading) => (row) => value(row) != null && reading(value(row)));
    return readings.find((reading) => rows.some(reading)) ?? readings[0];
  });
  return (row) => tests.some((test) => test(row)) !== (operator === "!=");
}

/** What a typed value may mean, the most literal first. The first that any row has is taken. */
function readingsOf(typed) {
  if (isQuoted(typed)) return [(cell) => (textOf(cell) ?? cell) === unquoted(typed)];
  const asText = (cell) => textOf(cell) === typed;
  if (Number.isNaN(numberOf(typed))) return [(cell) => canonical(cell) === canonical(typed) || asText(cell)];
  // A seed may have more digits than a number here holds.
  if (/^-?\d{16,}$/.test(typed)) return [(cell) => exact(cell) === typed, asText];
  const digits = Math.min(17, Math.max(4, typed.replace(/e.*|\D/gi, "").replace(/^0+/, "").length));
  const asRounded = (cell) =>
    /[.e]/i.test(typed) &&
    !Number.isInteger(cell) &&
    Number(numberOf(cell).toPrecision(digits)) === Number(typed);
  return [(cell) => numberOf(cell) === Number(typed), asRounded, asText];
}

function whyNone({ source, key }, column, columns, rows) {
  if (!key) return `Nothing has the text ${source}.`;
  if (!column) {
    const keys = columns.map((it) => (it.group ? it.title : it.key));
    return `No single column is called ${key}. There are ${keys.slice(0, 30).join(", ")}.`;
  }
  const present = [...new Set(rows.map(column.value))].filter((it) => it != null);
  const numbers = present.map(numberOf).sort((a, b) => a - b);
  const isRange = present.length > 8 && !numbers.some(Number.isNaN);
  const has = isRange
    ? `${exact(numbers[0])} to ${exact(numbers.at(-1))}`
    : present.slice(0, 8).map(exact).join(", ");
  return `Nothing has ${source}. The values are ${has || "missing"}${!isRange && present.length > 8 ? ", …" : "."}`;
}
