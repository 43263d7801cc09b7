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
