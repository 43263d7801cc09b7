import type { Vocabulary } from "../engine/vocabulary.js";

export const ANY_TEXT = "/(?s:.*)/";

/** A Lark string for `text`. It matches those bytes, and never a reserved token. */
export function quote(text: string): string {
  return JSON.stringify(text).replaceAll("\x7f", "\\u007f");
}

/** A Lark regex. Slashes and line breaks would end it. */
export function regex(pattern: string): string {
  const escapes: Record<string, string> = { "/": "\\/", "\n": "\\n", "\r": "\\r", "\0": "\\x00" };
  return `/${pattern.replace(/\\.|[/\n\r\0]/gs, (found) => escapes[found] ?? found) || "(?:)"}/`;
}

function symbol(part: number | string): string {
  return typeof part === "number" ? `<[${part}]>` : quote(part);
}

/** A terminal that matches what `body` does, but none of `texts`. */
export function except(body: string, texts: string[]): string {
  return texts.length === 0 ? body : `${body} & ~(${texts.map(quote).join(" | ")})`;
}

export function either(options: string[]): string {
  return options.length === 1 ? options.join() : `(${options.join(" | ")})`;
}

/**
 * A grammar under construction, in llguidance's Lark. Its lexer is greedy and never backs up, so
 * where two literals can start alike, each must run on until they differ.
 */
export class Lark {
  readonly #lines: string[] = [];
  readonly #names = new Map<string, string>();
  #count = 0;

  constructor(private readonly vocabulary: Vocabulary) {}

  /** A name for a rule that is defined later, so that it can refer to itself. */
  declare(prefix = "r"): string {
    return `${prefix}${this.#count++}`;
  }

  define(head: string, body: string): void {
    this.#lines.push(`${head}: ${body}`);
  }

  /** Equal bodies share one rule, so each `%json` is compiled once. */
  rule(body: string): string {
    return this.#named("r", "", body);
  }

  terminal(body: string): string {
    return this.#named("T", "", body);
  }

  /** Matches `body`, a terminal, and stops at the first place where it can. */
  shortest(body: string): string {
    return this.#named("r", "[lazy]", body);
  }

  /** A dialect's own text, with reserved tokens by id. `plain` is a client's text that goes in between. */
  markup(before: string, plain = "", after = ""): string {
    return this.spelled([...this.vocabulary.split(before), plain, ...this.vocabulary.split(after)]);
  }

  /** Reserved tokens and plain text, in a row. */
  spelled(given: (number | string)[]): string {
    const parts: (number | string)[] = [];
    for (const part of given) {
      if (typeof part === "string" && typeof parts.at(-1) === "string") parts.push(`${parts.pop()}${part}`);
      else if (part !== "") parts.push(part);
    }
    return parts.map(symbol).join(" ");
  }

  /** Text that matches the terminal `body`, and then the markup `end`, which the text cannot contain. */
  textUntil(end: string, body = ANY_TEXT): string {
    const [first = "", second] = this.vocabulary.split(end);
    if (typeof first === "number") return `${this.terminal(body)} ${this.markup(end)}`;
    const rest = this.markup(end.slice(first.length));
    if (second !== undefined) return `${this.terminal(`(${body}) ${quote(first)}`)} ${rest}`;
    if (body === ANY_TEXT) return this.shortest(`${body} ${quote(end)}`);
    return this.shortest(this.terminal(`((${body}) ${quote(end)}) & ~(${ANY_TEXT} ${quote(end)} /(?s:.+)/)`));
  }

  /** Text that matches the terminal `body`, between two pieces of markup. */
  textAround(before: string, body: string, after: string): string {
    const [head, tail] = [this.vocabulary.split(before), this.vocabulary.split(after)];
    const lead = typeof head.at(-1) === "string" ? String(head.pop()) : "";
    const trail = typeof tail[0] === "string" ? String(tail.shift()) : "";
    const middle = this.terminal([lead && quote(lead), `(${body})`, trail && quote(trail)].join(" "));
    return [...head.map(symbol), middle, ...tail.map(symbol)].join(" ");
  }

  /** Whether the markup `text` is spelled without any reserved token, so that free text could hold it. */
  isPlain(text: string): boolean {
    return this.vocabulary.split(text).every((part) => typeof part === "string");
  }

  finish(start: string): string {
    return [`start: ${start}`, ...this.#lines].join("\n");
  }

  #named(prefix: string, attributes: string, body: string): string {
    const key = `${prefix}${attributes} ${body}`;
    let name = this.#names.get(key);
    if (!name) {
      name = this.declare(prefix);
      this.#names.set(key, name);
      this.define(name + attributes, body);
    }
    return name;
  }
}
