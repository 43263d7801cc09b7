import type { Spelling } from "../engine/vocabulary.js";

/**
 * The parser reads a string in which each reserved token's text follows this lone surrogate.
 * Decoded text never holds one, so the same characters spelled in pieces are just text.
 */
export const TOKEN_MARK = "\ud800";
const MARKS = /\ud800(?![\udc00-\udfff])/g;

/** Reserved tokens and plain text in the parser's form. */
export function spellParts(vocabulary: Spelling, parts: (number | string)[]): string {
  return parts.map((part) => (typeof part === "number" ? TOKEN_MARK + vocabulary.text(part) : part)).join("");
}

/** A step of parsing. It yields whenever it needs more input. */
export type Reading<T = void> = Generator<void, T, void>;

/** The reply ended, or broke its format, in the middle of something. */
export class Incomplete extends Error {}

/** How many characters at the end of `text` could be the start of one of `markers`. */
export function unsettledTail(text: string, markers: string[]): number {
  let longest = 0;
  for (const marker of markers) {
    const first = marker.charAt(0);
    let at = text.indexOf(first, Math.max(0, text.length - marker.length + 1));
    while (at >= 0 && !marker.startsWith(text.slice(at))) at = text.indexOf(first, at + 1);
    if (at >= 0) longest = Math.max(longest, text.length - at);
  }
  return longest;
}

/** The first of `markers` to occur in `text`, and where. */
export function firstMarker(text: string, markers: string[]): [marker: string, at: number] | undefined {
  let found: [string, number] | undefined;
  for (const marker of markers) {
    const at = text.indexOf(marker);
    if (at >= 0 && (!found || at < found[1])) found = [marker, at];
  }
  return found;
}

/** Input that arrives in pieces, read as if it were all there. */
export class Cursor {
  #buffer = "";
  #hasEnded = false;
  #fed = 0;

  constructor(private readonly vocabulary: Spelling) {}

  /** How many characters have been read. */
  get position(): number {
    return this.#fed - this.#buffer.length;
  }

  /** A dialect's text in the parser's form. */
  spell(markup: string): string {
    return spellParts(this.vocabulary, this.vocabulary.split(markup));
  }

  /** No text means that there is no more. */
  feed(text?: string): void {
    if (text === undefined) this.#hasEnded = true;
    this.#buffer += text ?? "";
    this.#fed += text?.length ?? 0;
  }

  /** The longest of `options` that comes next. They are already spelled. */
  *peek(options: string[]): Reading<string | undefined> {
    const mayGrow = (option: string): boolean =>
      option.length > this.#buffer.length && option.startsWith(this.#buffer);
    while (!this.#hasEnded && options.some(mayGrow)) yield;
    return options.filter((option) => this.#buffer.startsWith(option)).sort((a, b) => b.length - a.length)[0];
  }

  *take(options: string[]): Reading<string | undefined> {
    const found = yield* this.peek(options);
    this.#cut(found?.length ?? 0);
    return found;
  }

  *skip(markup: string): Reading<boolean> {
    return (yield* this.take([this.spell(markup)])) !== undefined;
  }

  *expect(markup: string): Reading {
    if (!(yield* this.skip(markup))) throw new Incomplete();
  }

  /** Takes characters for as long as each matches `one`. */
  *takeWhile(one: RegExp): Reading<string> {
    let length = 0;
    for (; ; yield) {
      while (length < this.#buffer.length && one.test(this.#buffer.charAt(length))) length++;
      if (length < this.#buffer.length || this.#hasEnded) return this.#cut(length);
    }
  }

  putBack(text: string): void {
    this.#buffer = text + this.#buffer;
  }

  /** Offers all input to `use` until it says how much of a piece it wants as its last. */
  *scan(use: (text: string) => number | undefined): Reading {
    for (; ; yield) {
      const last = this.#buffer ? use(this.#buffer) : undefined;
      this.#cut(last ?? this.#buffer.length);
      if (last !== undefined) return;
      if (this.#hasEnded) throw new Incomplete();
    }
  }

  /** Passes text on up to one of `markups`, which is returned and left unread, or to the end. */
  *streamUntil(markups: string[], emit: (text: string) => void): Reading<string | undefined> {
    const markers = markups.map((markup) => this.spell(markup));
    const found = yield* this.streamUntilSpelled(markers, emit);
    return found && markups[markers.indexOf(found)];
  }

  *streamUntilSpelled(markers: string[], emit: (text: string) => void): Reading<string | undefined> {
    for (; ; yield) {
      const found = firstMarker(this.#buffer, markers);
      const settled = this.#buffer.length - (this.#hasEnded ? 0 : unsettledTail(this.#buffer, markers));
      const text = this.#cut(found?.[1] ?? settled).replace(MARKS, "");
      if (text) emit(text);
      if (found || this.#hasEnded) return found?.[0];
    }
  }

  /** Like `streamUntil`, but `markup` must come, and is read. */
  *streamThrough(markup: string, emit: (text: string) => void): Reading {
    yield* this.streamUntil([markup], emit);
    yield* this.expect(markup);
  }

  *readThrough(markup: string): Reading<string> {
    let all = "";
    yield* this.streamThrough(markup, (text) => {
      all += text;
    });
    return all;
  }

  #cut(length: number): string {
    const taken = this.#buffer.slice(0, length);
    this.#buffer = this.#buffer.slice(length);
    return taken;
  }
}
