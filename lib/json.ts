import { type JsonBuilder, readJson } from "./json-reader.js";

/** A number as it was written, so that `20.0` and `12345678901234567890` survive. */
export class NumberText {
  constructor(readonly text: string) {}
}

/** JSON without JavaScript's losses: numbers keep their text, and objects their key order. */
export type Exact = null | boolean | string | NumberText | Exact[] | Map<string, Exact>;

/** Holds what an ordinary array or object was made from: an exact one, or JSON text. A WeakMap is 3x slower. */
const ORIGIN = Symbol("origin");
const withOrigin = (plain: object, value: Exact): object => Object.defineProperty(plain, ORIGIN, { value });
const originOf = (value: unknown): Exact | undefined => (value as { [ORIGIN]?: Exact } | undefined)?.[ORIGIN];

const EXACT: JsonBuilder<Exact, Map<string, Exact>> = {
  number: (text) => new NumberText(text),
  members: () => new Map(),
  set: (members, key, value) => members.set(key, value),
  finish: (container) => container,
};

const PLAIN: JsonBuilder<unknown, Record<string, unknown>> = {
  number: Number,
  members: () => ({}),
  set(members, key, value) {
    if (key !== "__proto__") members[key] = value;
    else Object.defineProperty(members, key, { value, enumerable: true, writable: true, configurable: true });
  },
  finish: withOrigin,
};

function atOnce<T>(work: Generator<void, T>): T {
  for (;;) {
    const step = work.next();
    if (step.done) return step.value;
  }
}

export function parseExact(text: string): Exact {
  return atOnce(readJson(text, EXACT));
}

/** Ordinary JavaScript values. While they are left unchanged, `toExact` gets the original back. */
export function toPlain(value: Exact): unknown {
  if (value instanceof NumberText) return Number(value.text);
  if (value === null || typeof value !== "object") return value;
  const plain = Array.isArray(value)
    ? value.map(toPlain)
    : Object.fromEntries(Array.from(value, ([key, item]) => [key, toPlain(item)]));
  return withOrigin(plain, value);
}

export function toExact(value: unknown): Exact {
  if (typeof value === "string") return value.toWellFormed();
  if (typeof value === "boolean" || value instanceof NumberText) return value;
  if (typeof value === "bigint" || Number.isFinite(value)) return new NumberText(String(value));
  if (value === null || typeof value !== "object") return null;
  if (value instanceof Date) return value.toJSON();
  const origin = originOf(value);
  if (origin) return typeof origin === "string" ? parseExact(origin) : origin;
  if (Array.isArray(value)) return value.map(toExact);
  const object = new Map<string, Exact>();
  for (const [key, item] of value instanceof Map ? value : Object.entries(value)) {
    if (item !== undefined) object.set(key, toExact(item));
  }
  return object;
}

/** Ordinary values, which keep `text` alive: each array and object remembers its part of it. */
export function readPlain(text: string): Generator<void, unknown> {
  return readJson(text, PLAIN);
}

export function parseJson(text: string): unknown {
  return atOnce(readPlain(text));
}

export function isObject(value: unknown): value is Record<string, unknown> {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

/** Applies `change` to every string and key. */
export function mapStrings(value: Exact, change: (text: string) => string): Exact {
  if (typeof value === "string") return change(value);
  if (Array.isArray(value)) return value.map((item) => mapStrings(item, change));
  if (!(value instanceof Map)) return value;
  const object = new Map<string, Exact>();
  for (const [key, item] of value) object.set(change(key), mapStrings(item, change));
  return object;
}

/** A way of writing values: JSON, or one of the notations that models use in its place. */
export interface Notation {
  comma: string;
  colon: string;
  true: string;
  false: string;
  null: string;
  string(text: string): string;
  key?(text: string): string;
  indent?: string;
}

export const COMPACT_JSON: Notation = {
  comma: ",",
  colon: ":",
  true: "true",
  false: "false",
  null: "null",
  string: JSON.stringify,
};

/** As Python writes JSON, and so as chat templates and the models trained on them do. */
export const SPACED_JSON: Notation = { ...COMPACT_JSON, comma: ", ", colon: ": " };

export function writeValue(value: Exact, notation: Notation, margin = "\n"): string {
  if (typeof value === "string") return notation.string(value);
  if (value instanceof NumberText) return value.text;
  if (value === null || typeof value === "boolean") return notation[`${value}`];
  const inner = notation.indent ? margin + notation.indent : "";
  const key = notation.key ?? notation.string;
  let body = "";
  const add = (label: string, item: Exact): void => {
    body += (body && notation.comma) + inner + label + writeValue(item, notation, inner);
  };
  if (Array.isArray(value)) for (const item of value) add("", item);
  else for (const [name, item] of value) add(key(name) + notation.colon, item);
  if (body && inner) body += margin;
  return Array.isArray(value) ? `[${body}]` : `{${body}}`;
}

/** `text` as it stands between the quotes of a JSON string. */
export function escapeJson(text: string): string {
  return JSON.stringify(text).slice(1, -1);
}

/** Whether the JSON text `start` stops between a string's quotes. */
export function endsInsideString(start: string): boolean {
  return start.replace(/\\./gs, "").split('"').length % 2 === 0;
}

/** `JSON.stringify` that keeps what `parseJson` read. */
export function stringifyExact(value: unknown): string {
  return writeValue(toExact(value), COMPACT_JSON);
}

/** `stringifyExact` with any spacing. It takes no time for what `parseJson` read. */
export function jsonText(value: unknown): string {
  const origin = originOf(value);
  return typeof origin === "string" ? origin : stringifyExact(value);
}
