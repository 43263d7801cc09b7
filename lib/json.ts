/** A number as it was written, so that `20.0` and `12345678901234567890` survive. */
export class NumberText {
  constructor(readonly text: string) {}
}

/** JSON without JavaScript's losses: numbers keep their text, and objects their key order. */
export type Exact = null | boolean | string | NumberText | Exact[] | Map<string, Exact>;

export const MAX_JSON_DEPTH = 128;
export const MAX_JSON_VALUES = 500_000;

const SPACE = /[ \t\n\r]*/y;
const SCALAR = /true|false|null|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?/y;
const WORDS: Record<string, Exact> = { true: true, false: false, null: null };

/** Lone surrogates become U+FFFD, as they would on the way to the tokenizer. */
export function parseExact(text: string): Exact {
  let at = 0;
  let count = 0;
  const fail = (expected: string): never => {
    const found = at < text.length ? `at position ${at}` : "but the text ends";
    throw new SyntaxError(`expected ${expected} ${found}`);
  };
  const next = (): string | undefined => {
    SPACE.lastIndex = at;
    SPACE.test(text);
    at = SPACE.lastIndex;
    return text[at];
  };
  const skip = (character: string): boolean => next() === character && ++at > 0;

  function string(): string {
    if (next() !== '"') fail("a string");
    let end = at + 1;
    while (end < text.length && text[end] !== '"') end += text[end] === "\\" ? 2 : 1;
    try {
      const value: string = JSON.parse(text.slice(at, end + 1));
      at = end + 1;
      return value.toWellFormed();
    } catch {
      return fail("a well-formed string");
    }
  }

  function items(close: string, read: () => unknown): void {
    if (skip(close)) return;
    do read();
    while (skip(","));
    if (!skip(close)) fail(`"," or "${close}"`);
  }

  function value(depth: number): Exact {
    if (depth > MAX_JSON_DEPTH)
      throw new RangeError(`it nests deeper than the limit of ${MAX_JSON_DEPTH} levels`);
    if (++count > MAX_JSON_VALUES)
      throw new RangeError(`it has more than the limit of ${MAX_JSON_VALUES} values`);
    if (next() === '"') return string();
    if (skip("[")) {
      const array: Exact[] = [];
      items("]", () => array.push(value(depth + 1)));
      return array;
    }
    if (skip("{")) {
      const object = new Map<string, Exact>();
      items("}", () => object.set(string(), skip(":") ? value(depth + 1) : fail('":"')));
      return object;
    }
    SCALAR.lastIndex = at;
    const word = SCALAR.exec(text)?.[0] ?? fail("a value");
    at += word.length;
    return word in WORDS ? (WORDS[word] ?? null) : new NumberText(word);
  }

  const result = value(1);
  return next() === undefined ? result : fail("the end");
}

const origins = new WeakMap<object, Exact>();

/** Ordinary JavaScript values. While they are left unchanged, `toExact` gets the original back. */
export function toPlain(value: Exact): unknown {
  if (value instanceof NumberText) return Number(value.text);
  if (value === null || typeof value !== "object") return value;
  const plain = Array.isArray(value)
    ? value.map(toPlain)
    : Object.fromEntries(Array.from(value, ([key, item]) => [key, toPlain(item)]));
  origins.set(plain, value);
  return plain;
}

export function toExact(value: unknown): Exact {
  if (typeof value === "string") return value.toWellFormed();
  if (typeof value === "boolean" || value instanceof NumberText) return value;
  if (typeof value === "bigint" || Number.isFinite(value)) return new NumberText(String(value));
  if (value === null || typeof value !== "object") return null;
  if (value instanceof Date) return value.toJSON();
  const origin = origins.get(value);
  if (origin) return origin;
  if (Array.isArray(value)) return value.map(toExact);
  const object = new Map<string, Exact>();
  for (const [key, item] of value instanceof Map ? value : Object.entries(value)) {
    if (item !== undefined) object.set(key, toExact(item));
  }
  return object;
}

export function parseJson(text: string): unknown {
  return toPlain(parseExact(text));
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

/** `JSON.stringify` that keeps what `parseJson` read. */
export function stringifyExact(value: unknown): string {
  return writeValue(toExact(value), COMPACT_JSON);
}
