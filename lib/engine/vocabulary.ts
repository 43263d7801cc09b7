import type { ModelFacts } from "./addon.js";

/** Bits of llama.cpp's `llama_token_attr`. */
const UNKNOWN = 1 << 0;
const CONTROL = 1 << 3;
const USER_DEFINED = 1 << 4;
const STRIPS_LEFT = 1 << 7;
const STRIPS_RIGHT = 1 << 8;

export interface ReservedMatch {
  at: number;
  text: string;
  token: number;
}

/** What a vocabulary is built from, as data that can cross to another thread. */
export interface VocabularySeed {
  facts: Pick<ModelFacts, "pieceBytes" | "pieceOffsets" | "tokenAttributes">;
  markup: string;
}

/** What it takes to tell reserved tokens from text. */
export type Spelling = Pick<Vocabulary, "split" | "text">;

/** Token bytes, and the reserved tokens: those that only a template or a grammar may ask for. */
export class Vocabulary {
  readonly size: number;
  readonly #bytes: Buffer;
  readonly #reserved = new Map<string, number>();
  readonly #reservedIds = new Set<number>();
  /** The lengths of reserved texts, longest first, by first character. */
  readonly #lengths = new Map<string, number[]>();
  readonly #matching = new Map<string, number[]>();
  #firstCharacters = /$^/g;
  #markup = "";

  constructor(private readonly facts: VocabularySeed["facts"]) {
    const { buffer, byteOffset, length } = facts.pieceBytes;
    this.#bytes = Buffer.from(buffer, byteOffset, length);
    this.size = facts.tokenAttributes.length;
  }

  static from({ facts, markup }: VocabularySeed): Vocabulary {
    const vocabulary = new Vocabulary(facts);
    vocabulary.reserve(markup);
    return vocabulary;
  }

  get seed(): VocabularySeed {
    const { pieceBytes, pieceOffsets, tokenAttributes } = this.facts;
    return { facts: { pieceBytes, pieceOffsets, tokenAttributes }, markup: this.#markup };
  }

  /** Reserves control tokens, and those added tokens, such as `<tool_call>`, that occur in `markup`. */
  reserve(markup: string): Int32Array {
    this.#markup = markup;
    this.facts.tokenAttributes.forEach((attributes, token) => {
      if (!(attributes & (CONTROL | UNKNOWN | USER_DEFINED))) return;
      const text = this.text(token);
      const isMarkup = text.length > 2 && /^[^\w\s].*\S$/.test(text) && markup.includes(text);
      if (!text || (attributes & USER_DEFINED && !(attributes & CONTROL) && !isMarkup)) return;
      this.#reserved.set(text, token);
      this.#reservedIds.add(token);
      const lengths = new Set(this.#lengths.get(text.charAt(0))).add(text.length);
      this.#lengths.set(
        text.charAt(0),
        [...lengths].sort((a, b) => b - a),
      );
    });
    const codes = [...this.#lengths.keys()].map(
      (first) => `\\u${first.charCodeAt(0).toString(16).padStart(4, "0")}`,
    );
    this.#firstCharacters = new RegExp(`[${codes.join("")}]`, "g");
    return Int32Array.from(this.#reservedIds);
  }

  bytes(token: number): Buffer {
    return this.#bytes.subarray(this.facts.pieceOffsets[token], this.facts.pieceOffsets[token + 1]);
  }

  /** "" for the id -1, which models give for a token that they lack. */
  text(token: number): string {
    return token < 0 ? "" : this.bytes(token).toString();
  }

  isReserved(token: number): boolean {
    return this.#reservedIds.has(token);
  }

  get reservedTokens(): number[] {
    return [...this.#reservedIds];
  }

  /** The tokens, other than reserved ones, whose bytes match `pattern`. */
  plainTokens(pattern: RegExp): number[] {
    let tokens = this.#matching.get(pattern.source);
    if (!tokens) {
      const [text, offsets] = [this.#bytes.toString("latin1"), this.facts.pieceOffsets];
      tokens = [...Array(this.size).keys()].filter(
        (token) => pattern.test(text.slice(offsets[token], offsets[token + 1])) && !this.isReserved(token),
      );
      this.#matching.set(pattern.source, tokens);
    }
    return tokens;
  }

  /** The longest reserved text at each position of `text` that has one. Matches may overlap. */
  *findReserved(text: string): Generator<ReservedMatch> {
    for (const { 0: first, index: at } of text.matchAll(this.#firstCharacters)) {
      for (const length of this.#lengths.get(first) ?? []) {
        const candidate = text.slice(at, at + length);
        const token = this.#reserved.get(candidate);
        if (token === undefined) continue;
        yield { at, text: candidate, token };
        break;
      }
    }
  }

  /** Whether `findReserved` could find anything. This is quicker, and most strings have nothing. */
  mayHoldReserved(text: string): boolean {
    return text.search(this.#firstCharacters) >= 0;
  }

  /** For each ascending offset in `text`, how many of its `tokens` lie before it. A tokenizer may add or drop whitespace. */
  tokensBefore(text: string, tokens: Int32Array, offsets: number[]): number[] {
    const [wanted, pieces] = [Buffer.from(text), this.facts.pieceOffsets];
    const isSpace = (byte = 255): boolean => byte <= 32;
    /** Where `token` ends if it starts `at` that byte; Infinity if it is not there. */
    const past = (token: number, start: number): number => {
      let at = start;
      for (let i = pieces[token] ?? 0, end = pieces[token + 1] ?? 0; i < end; i++) {
        const byte = this.#bytes[i];
        while (!isSpace(byte) && isSpace(wanted[at])) at++;
        if (byte === wanted[at]) at++;
        else if (!isSpace(byte)) return Infinity;
      }
      return at;
    };
    let [count, at, limit] = [0, 0, 0];
    return offsets.map((offset, i) => {
      limit += Buffer.byteLength(text.slice(offsets[i - 1] ?? 0, offset));
      for (; count < tokens.length; count++) {
        const end = past(tokens[count] ?? 0, at);
        if (end > limit) break;
        at = end;
      }
      return count;
    });
  }

  /** Trusted text as reserved tokens and the text between them. */
  split(text: string): (number | string)[] {
    const parts: (number | string)[] = [];
    let end = 0;
    for (const match of this.findReserved(text)) {
      if (match.at < end) continue;
      parts.push(text.slice(end, match.at), match.token);
      end = match.at + match.text.length;
    }
    return [...parts, text.slice(end)].filter((part) => part !== "");
  }

  /** `split` for a prompt, where some tokens swallow the whitespace beside them. */
  splitPrompt(text: string): (number | string)[] {
    const has = (part: number | string | undefined, bit: number): boolean =>
      typeof part === "number" && ((this.facts.tokenAttributes[part] ?? 0) & bit) !== 0;
    return this.split(text).map((part, i, parts) => {
      if (typeof part === "number") return part;
      const rest = has(parts[i - 1], STRIPS_RIGHT) ? part.trimStart() : part;
      return has(parts[i + 1], STRIPS_LEFT) ? rest.trimEnd() : rest;
    });
  }
}
