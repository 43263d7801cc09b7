import type { Spelling } from "../engine/vocabulary.js";
import { parseExact, stringifyExact } from "../json.js";
import { Cursor, Incomplete, type Reading, spellParts } from "./cursor.js";
import { type CallForm, callForms, type Dialect, triggerOf } from "./dialects/dialect.js";
import { type Opener, openersOf } from "./dialects/openers.js";
import type { CallableTool, ReplyPlan, SchemaTraits } from "./plan.js";

/** A part of a reply, as the model wrote it. Arguments are JSON text whatever the dialect. */
export type Piece<Schema> =
  | { type: "reasoning" | "text" | "arguments"; text: string }
  | { type: "call-start"; tool: CallableTool<Schema> }
  | { type: "call-end" };

const SPACE = /[ \n]/;
/** For text in which no marker is a token. */
const PLAIN_SPELLING: Spelling = { split: (text) => [text], text: () => "" };

type Typed = Pick<SchemaTraits, "types">;
type Heads<Schema> = Map<string, { tool: CallableTool<Schema>; form: CallForm }>;

/** Parses a reply as it arrives. The result does not depend on how the input is cut up. */
export class ReplyParser<Schema extends Typed> {
  phase: "start" | "reasoning" | "answer" | "calls" = "start";
  readonly #cursor: Cursor;
  readonly #reading: Reading;
  /** By their text in the parser's form. */
  readonly #openers: Map<string, Opener>;
  #pieces: Piece<Schema>[] = [];
  /** Whether the input ended, or left the format, inside a call. */
  isCut = false;
  /** How many characters of the input came before the calls' opener. */
  callsAt: number | undefined;
  /** The tool that it began to call without the dialect's markup. */
  bareTool: string | undefined;

  constructor(
    private readonly plan: ReplyPlan<Schema>,
    vocabulary: Spelling,
  ) {
    this.#cursor = new Cursor(vocabulary);
    this.#openers = new Map(
      openersOf(plan, vocabulary).map((opener) => [spellParts(vocabulary, opener.parts), opener]),
    );
    this.#reading = this.#reply();
    this.#reading.next();
  }

  /** No text ends the input. */
  feed(text?: string): Piece<Schema>[] {
    this.#cursor.feed(text);
    try {
      this.#reading.next();
    } catch (error) {
      if (!(error instanceof Incomplete)) throw error;
      this.isCut = true;
    }
    return this.#pieces.splice(0);
  }

  #emitter(type: "reasoning" | "text" | "arguments"): (text: string) => void {
    return (text) => {
      const last = this.#pieces.at(-1);
      if (last?.type === type) last.text += text;
      else if (text) this.#pieces.push({ type, text });
    };
  }

  /** Every way in which a call can begin after `before`, up to the text that follows its name. */
  #heads(before: string): Heads<Schema> {
    const cursor = this.#cursor;
    const heads: Heads<Schema> = new Map();
    for (const form of callForms(this.plan.dialect)) {
      const [lead, afterName] = [cursor.spell(before + form.lead), cursor.spell(form.afterName)];
      for (const tool of this.plan.tools) heads.set(lead + tool.name + afterName, { tool, form });
    }
    return heads;
  }

  *#reply(): Reading {
    const cursor = this.#cursor;
    const { reasoning, dialect, tools, answer } = this.plan;
    const triggers = [...this.#openers].flatMap(([text, { followsText }]) => (followsText ? text : []));
    const heads = this.#heads(dialect.open ?? "");

    if (
      reasoning &&
      (reasoning.state === "open" || (yield* this.#startsWith([cursor.spell(reasoning.style.open)])))
    ) {
      this.phase = "reasoning";
      const { open, close } = reasoning.style;
      if (reasoning.state !== "open") yield* cursor.expect(open);
      const ends = [cursor.spell(close), ...(tools.length > 0 ? triggers : [])];
      const end = yield* cursor.streamUntilSpelled(ends, this.#emitter("reasoning"));
      if (end !== ends[0]) return end === undefined ? undefined : yield* this.#calls(heads);
      this.phase = "answer";
      yield* cursor.expect(close);
      if (!dialect.answerOpen) yield* cursor.takeWhile(SPACE);
    }
    this.phase = "answer";
    const opensCalls = answer === "text" || tools.length > 0;
    const isCall =
      answer === "none" ||
      (opensCalls && (yield* this.#startsWith([...this.#openers.keys()]))) ||
      (!triggerOf(dialect) && (yield* cursor.peek([...heads.keys()])));
    if (!isCall) {
      yield* cursor.skip(dialect.answerOpen ?? "");
      if (!(yield* cursor.streamUntilSpelled(answer === "text" ? triggers : [], this.#emitter("text"))))
        return;
    }
    yield* this.#calls(heads);
  }

  /** Whether one of `markers` comes next. If so, the space before it is read. */
  *#startsWith(markers: string[]): Reading<boolean> {
    if (markers.length === 0) return false;
    const indent = yield* this.#cursor.takeWhile(SPACE);
    if (yield* this.#cursor.peek(markers)) return true;
    this.#cursor.putBack(indent);
    return false;
  }

  /** Reads the opener as if it were the dialect's own. False if no call follows it. */
  *#open(): Reading<boolean> {
    const cursor = this.#cursor;
    const { open = "", close } = this.plan.dialect;
    this.callsAt = cursor.position;
    const opener = this.#openers.get((yield* cursor.take([...this.#openers.keys()])) ?? "");
    if (this.plan.tools.length === 0) return false;
    this.bareTool = opener?.tool;
    cursor.putBack(cursor.spell(opener?.means ?? ""));
    return this.bareTool === undefined && !(close && (yield* cursor.skip(open + close)));
  }

  *#calls(firstHeads: Heads<Schema>): Reading {
    this.phase = "calls";
    if (!(yield* this.#open())) return;
    const cursor = this.#cursor;
    const { codec, separator } = this.plan.dialect;
    const laterHeads: Heads<Schema> = separator === undefined ? new Map() : this.#heads(separator);
    for (let heads = firstHeads; ; heads = laterHeads) {
      const call = heads.get((yield* cursor.take([...heads.keys()])) ?? "");
      if (!call && heads === firstHeads) throw new Incomplete();
      if (!call) return;
      this.#pieces.push({ type: "call-start", tool: call.tool });
      for (const { slot, after } of call.form.rest) {
        // The model's own id is not used: it may repeat an earlier one.
        if (slot === "ID") yield* cursor.takeWhile(/[a-zA-Z0-9]/);
        else yield* codec.read(cursor, call.tool.schema.types, this.#emitter("arguments"));
        yield* cursor.expect(after);
      }
      this.#pieces.push({ type: "call-end" });
    }
  }
}

/** The arguments, as compact JSON, of the whole calls that `text` starts with. */
export function readCallsFrom(text: string, dialect: Dialect, tools: CallableTool<Typed>[]): string[] {
  const parser = new ReplyParser(
    { dialect, tools, reasoning: undefined, parallelCalls: true, answer: "none" },
    PLAIN_SPELLING,
  );
  const calls: string[] = [];
  let json = "";
  try {
    for (const piece of [...parser.feed(text), ...parser.feed()]) {
      if (piece.type === "call-end") calls.push(stringifyExact(parseExact(json)));
      json = piece.type === "arguments" ? json + piece.text : "";
    }
  } catch {}
  return calls;
}
