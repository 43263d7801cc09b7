// JSON's syntax, apart from what is built of it. Reading can be put down and taken up again.

export const MAX_JSON_DEPTH = 128;
export const MAX_JSON_VALUES = 500_000;
const VALUES_BETWEEN_RESTS = 2048;

const SPACE = /[ \t\n\r]*/y;
const NUMBER = /-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?/y;
const WORDS = [true, false, null].map((value) => ({ value, word: String(value) }));

export type Scalar = null | boolean | string;

export interface JsonBuilder<Value, Members> {
  number(text: string): Value;
  members(): Members;
  set(members: Members, key: string, value: Value | Scalar): void;
  /** `source` is the text that the array or object was read from. */
  finish(container: Members | (Value | Scalar)[], source: string): Value;
}

class Scanner {
  at = 0;

  constructor(readonly text: string) {}

  fail(expected: string): never {
    const found = this.at < this.text.length ? `at position ${this.at}` : "but the text ends";
    throw new SyntaxError(`expected ${expected} ${found}`);
  }

  next(): string | undefined {
    if (this.text.charCodeAt(this.at) <= 32) this.#match(SPACE);
    return this.text[this.at];
  }

  skip(character: string): boolean {
    return this.next() === character && ++this.at > 0;
  }

  /** Lone surrogates become U+FFFD, as they would on the way to the tokenizer. */
  string(): string {
    if (this.next() !== '"') this.fail("a string");
    const { text, at } = this;
    let end = text.indexOf('"', at + 1);
    while (end >= 0 && this.#isEscaped(end)) end = text.indexOf('"', end + 1);
    try {
      const value: string = JSON.parse(text.slice(at, end + 1));
      this.at = end + 1;
      return value.toWellFormed();
    } catch {
      return this.fail("a well-formed string");
    }
  }

  key(): string {
    const key = this.string();
    return this.skip(":") ? key : this.fail('":"');
  }

  scalar<Value>(number: (text: string) => Value): Value | Scalar {
    if (this.next() === '"') return this.string();
    const start = this.at;
    if (this.#match(NUMBER)) return number(this.text.slice(start, this.at));
    const { value, word } =
      WORDS.find(({ word }) => this.text.startsWith(word, start)) ?? this.fail("a value");
    this.at += word.length;
    return value;
  }

  #match(pattern: RegExp): boolean {
    pattern.lastIndex = this.at;
    if (!pattern.test(this.text)) return false;
    this.at = pattern.lastIndex;
    return true;
  }

  #isEscaped(at: number): boolean {
    let start = at;
    while (this.text[start - 1] === "\\") start--;
    return (at - start) % 2 === 1;
  }
}

/** Yields after every few thousand values. Bad syntax is a `SyntaxError`, and a limit a `RangeError`. */
export function* readJson<Value, Members>(
  text: string,
  build: JsonBuilder<Value, Members>,
): Generator<void, Value | Scalar> {
  const scanner = new Scanner(text);
  const open: { start: number; close: string; items: Members | (Value | Scalar)[]; key: string }[] = [];
  for (let count = 1; ; count++) {
    if (open.length >= MAX_JSON_DEPTH)
      throw new RangeError(`it nests deeper than the limit of ${MAX_JSON_DEPTH} levels`);
    if (count > MAX_JSON_VALUES)
      throw new RangeError(`it has more than the limit of ${MAX_JSON_VALUES} values`);
    if (count % VALUES_BETWEEN_RESTS === 0) yield;

    const first = scanner.next();
    let value: Value | Scalar;
    if (first === "[" || first === "{") {
      const start = scanner.at++;
      const close = first === "[" ? "]" : "}";
      const items = first === "[" ? [] : build.members();
      if (!scanner.skip(close)) {
        open.push({ start, close, items, key: first === "[" ? "" : scanner.key() });
        continue;
      }
      value = build.finish(items, text.slice(start, scanner.at));
    } else {
      value = scanner.scalar(build.number);
    }

    for (let parent = open.at(-1); parent; parent = open.at(-1)) {
      const { items, close, start } = parent;
      if (Array.isArray(items)) items.push(value);
      else build.set(items, parent.key, value);
      if (scanner.skip(",")) {
        if (!Array.isArray(items)) parent.key = scanner.key();
        break;
      }
      if (!scanner.skip(close)) scanner.fail(`"," or "${close}"`);
      value = build.finish(items, text.slice(start, scanner.at));
      open.pop();
    }
    if (open.length === 0) return scanner.next() === undefined ? value : scanner.fail("the end");
  }
}
