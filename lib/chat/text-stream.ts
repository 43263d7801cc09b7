import type { Span } from "../engine/addon.js";
import type { Vocabulary } from "../engine/vocabulary.js";
import { firstMarker, TOKEN_MARK, unsettledTail } from "./cursor.js";

/** Turns tokens into whole characters, in the form that the parser reads. */
export class TokenDecoder {
  readonly #utf8 = new TextDecoder("utf-8", { ignoreBOM: true });

  constructor(private readonly vocabulary: Vocabulary) {}

  /** The bytes of a character that the reply ends inside are never returned. */
  decode(token: number): string {
    const { vocabulary } = this;
    if (vocabulary.isReserved(token)) return this.#utf8.decode() + TOKEN_MARK + vocabulary.text(token);
    return this.#utf8.decode(vocabulary.bytes(token), { stream: true });
  }
}

/** The first `length` characters that `tokens` decode to: whole tokens, and the start of the next one. */
export function decodedStart(vocabulary: Vocabulary, tokens: number[], length: number): Span[] {
  const decoder = new TokenDecoder(vocabulary);
  let missing = length;
  for (const [i, token] of tokens.entries()) {
    const text = decoder.decode(token);
    if (text.length > missing) return [...tokens.slice(0, i), text.slice(0, missing)];
    missing -= text.length;
  }
  return tokens;
}

/** Holds back text for as long as it could be the start of a stop string. */
export class StopFilter {
  found: string | undefined;
  #held = "";

  constructor(private readonly stops: string[]) {}

  push(text: string): string {
    if (this.found !== undefined) return "";
    const all = this.#held + text;
    const match = firstMarker(all, this.stops);
    this.found = match?.[0];
    const end = match?.[1] ?? all.length - unsettledTail(all, this.stops);
    this.#held = match ? "" : all.slice(end);
    return all.slice(0, end);
  }

  flush(): string {
    const held = this.#held;
    this.#held = "";
    return held;
  }
}

/** Holds back whitespace until something follows it, since templates put their own around markers. */
export class SpaceTrimmer {
  held = "";
  #hasStarted: boolean;

  constructor(trimsStart: boolean) {
    this.#hasStarted = !trimsStart;
  }

  push(text: string): string {
    const rest = this.#hasStarted ? text : text.trimStart();
    const kept = rest.trimEnd();
    const ready = kept && this.held + kept;
    this.held = (kept ? "" : this.held) + rest.slice(kept.length);
    this.#hasStarted ||= kept !== "";
    return ready;
  }
}

/** Watches for a run of digits that no real number has: a 256-bit integer has 78. */
export class DigitRun {
  static readonly LONGEST = 100;
  #length = 0;

  /** True each time the run has grown by `LONGEST`. */
  push(text: string): boolean {
    this.#length = /^\d+$/.test(text) ? this.#length + text.length : 0;
    if (this.#length < DigitRun.LONGEST) return false;
    this.#length = 0;
    return true;
  }
}
