import { parseExact, stringifyExact } from "../json.js";
import { Cursor, Incomplete, type Reading, type Spell } from "./cursor.js";
import { type CallForm, callForms, type Dialect, triggerOf } from "./dialects/dialect.js";
import type { CallableTool, ReplyPlan, SchemaTraits } from "./plan.js";

/** A part of a reply, as the model wrote it. Arguments are JSON text whatever the dialect. */
export type Piece<Schema> =
  | { type: "reasoning" | "text" | "arguments"; text: string }
  | { type: "call-start"; tool: CallableTool<Schema> }
  | { type: "call-end" };

type Typed = Pick<SchemaTraits, "types">;
type Heads<Schema> = Map<string, { tool: CallableTool<Schema>; form: CallForm }>;

/** Parses a reply as it arrives. The result does not depend on how the input is cut up. */
export class ReplyParser<Schema extends Typed> {
  phase: "start" | "reasoning" | "answer" | "calls" = "start";
  readonly #cursor: Cursor;
  readonly #reading: Reading;
  #pieces: Piece<Schema>[] = [];
  /** Whether the input ended, or left the format, inside a call. */
  isCut = false;

  constructor(
    private readonly plan: ReplyPlan<Schema>,
    spell: Spell,
  ) {
    this.#cursor = new Cursor(spell);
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
    const { spell } = this.#cursor;
    const heads: Heads<Schema> = new Map();
    for (const form of callForms(this.plan.dialect)) {
      const [lead, afterName] = [spell(before + form.lead), spell(form.afterName)];
      for (const tool of this.plan.tools) heads.set(lead + tool.name + afterName, { tool, form });
    }
    return heads;
  }

  *#reply(): Reading {
    const cursor = this.#cursor;
    const { reasoning, dialect, tools, answer } = this.plan;
    const trigger = tools.length > 0 ? triggerOf(dialect) : undefined;
    const triggers = trigger ? [trigger] : [];
    const heads = this.#heads(dialect.open ?? "");
    const space = /[ \n]/;

    if (reasoning && (reasoning.state === "open" || (yield* this.#opensReasoning(reasoning.style.open)))) {
      this.phase = "reasoning";
      const { close } = reasoning.style;
      if ((yield* cursor.streamUntil([close, ...triggers], this.#emitter("reasoning"))) === close) {
        this.phase = "answer";
        yield* cursor.expect(close);
        if (!dialect.answerOpen) yield* cursor.takeWhile(space);
      }
    }
    this.phase = "answer";
    const isCall =
      answer === "none" || (!(answer === "text" && trigger) && (yield* cursor.peek([...heads.keys()])));
    if (!isCall) {
      yield* cursor.skip(dialect.answerOpen ?? "");
      if (!(yield* cursor.streamUntil(answer === "text" ? triggers : [], this.#emitter("text")))) return;
    }
    yield* this.#calls(heads);
  }

  *#opensReasoning(open: string): Reading<boolean> {
    const indent = yield* this.#cursor.takeWhile(/[ \n]/);
    if (yield* this.#cursor.skip(open)) return true;
    this.#cursor.putBack(indent);
    return false;
  }

  *#calls(firstHeads: Heads<Schema>): Reading {
    this.phase = "calls";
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
    (markup) => markup,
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
