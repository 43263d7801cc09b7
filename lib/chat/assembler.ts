import { randomBytes } from "node:crypto";
import { endsInsideString } from "../json.js";
import type { Piece } from "./parser.js";
import type { CallableTool, CheckedSchema, ReplyPlan } from "./plan.js";
import { CallSet, type CallText } from "./repeats.js";
import { SpaceTrimmer, StopFilter } from "./text-stream.js";
import type { ChatEvent, Logprob, ToolCall } from "./types.js";

/** A call or an answer that broke its schema. If it was held back, it can be sampled again. */
export interface Violation {
  message: string;
  /** How many of the reply's tokens came before it; nothing if part of it has been sent. */
  resumeAt: number | undefined;
}

/** A value that is checked when it ends. */
interface Checked {
  schema: CheckedSchema;
  text: string;
  startsAt: number;
  /** Its events, while the grammar does not guarantee the result, or a call may be a repeat. */
  held: ChatEvent[] | undefined;
}

export function randomId(prefix: string): string {
  return prefix + randomBytes(12).toString("hex");
}

/** Turns the parser's pieces into events that are safe to send. */
export class Assembler {
  callCount = 0;
  /** Whether the answer has more than whitespace so far. */
  hasText = false;
  violation: Violation | undefined;
  /** The reply has made one of its calls a second time, and should end before it. */
  isRepeating = false;
  /** Attached to the next event. */
  logprobs: Logprob[] = [];
  readonly #stops: StopFilter;
  readonly #made = new CallSet();
  readonly #answered: CallSet;
  #reasoningSpace = new SpaceTrimmer(true);
  readonly #textSpace: SpaceTrimmer | undefined;
  #ready: ChatEvent[] = [];
  #checked: Checked | undefined;
  #call: { id: string; tool: CallableTool } | undefined;

  /** A call among `answered` is left out of the reply. */
  constructor(
    private readonly plan: ReplyPlan,
    stops: string[],
    answered: CallText[],
  ) {
    this.#answered = new CallSet(answered);
    this.#stops = new StopFilter(stops.filter(Boolean));
    if (plan.tools.length > 0 || plan.barred) this.#textSpace = new SpaceTrimmer(false);
  }

  get stopString(): string | undefined {
    return this.#stops.found;
  }

  /** Whether more tokens would be ignored. */
  get isOver(): boolean {
    return this.violation !== undefined || this.stopString !== undefined || this.isRepeating;
  }

  /** Whether a call or a JSON answer is being written, and stands outside any string. */
  get isInBareValue(): boolean {
    return this.#checked !== undefined && !endsInsideString(this.#checked.text);
  }

  /**
   * `position` is the number of tokens that can be kept if what `piece` starts must be sampled again.
   * A call's end gives a promise, which must settle before the next piece.
   */
  add(piece: Piece<CheckedSchema>, position: number): Promise<void> | undefined {
    if (this.isOver) return undefined;
    const index = this.callCount;
    if (piece.type === "reasoning") {
      this.logprobs = [];
      const text = this.#reasoningSpace.push(piece.text);
      if (text) this.#emit({ type: "reasoning", text });
    } else if (piece.type === "text") {
      this.#recordAnswer(piece.text, position);
      this.#emitText(this.#stops.push(this.#textSpace?.push(piece.text) ?? piece.text));
    } else if (piece.type === "call-start") {
      this.#emitText(this.#stops.flush());
      this.#call = { id: randomId("call_"), tool: piece.tool };
      this.#record(piece.tool.schema, "", position);
      this.#emit({ type: "call-start", index, id: this.#call.id, name: piece.tool.name });
    } else if (piece.type === "arguments" && this.#call) {
      this.#record(this.#call.tool.schema, piece.text, position);
      this.#emit({ type: "call-arguments", index, text: piece.text });
    } else if (this.#call) {
      const call = { id: this.#call.id, name: this.#call.tool.name, arguments: this.#checked?.text ?? "" };
      this.#call = undefined;
      return this.#endCall(call);
    }
    return undefined;
  }

  /** Takes in the start of the reply, which the client has. A call that it stops in is sent from its start. */
  resume(pieces: Piece<CheckedSchema>[], position: number): void {
    const unfinished = pieces.findLastIndex(({ type }) => type === "call-end") + 1;
    let call: CallText = { name: "", arguments: "" };
    for (const [i, piece] of pieces.entries()) {
      if (piece.type === "reasoning") this.#reasoningSpace = new SpaceTrimmer(false);
      else if (piece.type === "text") this.#recordAnswer(piece.text, position);
      else if (i >= unfinished) void this.add(piece, position);
      else if (piece.type === "call-start") call = { name: piece.tool.name, arguments: "" };
      else if (piece.type === "arguments") call.arguments += piece.text;
      else this.#made.add(call);
    }
  }

  /** An answer that `isWhole` is checked; one that was cut short goes out as it is. */
  async end(isWhole: boolean): Promise<void> {
    const answer = this.#call ? undefined : this.#checked;
    if (this.violation || (answer && isWhole && !(await this.#check(answer)))) return;
    if (answer) this.#release(answer);
    this.#checked = undefined;
    if (this.#call) return;
    this.#emitText(this.#stops.push(this.#textSpace?.held ?? "") + this.#stops.flush());
  }

  /** Forgets the violation or the repeat, and what led to it. */
  retry(): void {
    this.violation = undefined;
    this.isRepeating = false;
    this.logprobs = [];
    this.#stops.flush();
  }

  take(): ChatEvent[] {
    return this.#ready.splice(0);
  }

  #recordAnswer(text: string, position: number): void {
    const { answer } = this.plan;
    this.hasText ||= text.trim() !== "";
    if (typeof answer === "object" && "schema" in answer) this.#record(answer.schema, text, position);
  }

  #record(schema: CheckedSchema, text: string, startsAt: number): void {
    this.#checked ??= { schema, text: "", startsAt, held: [] };
    const checked = this.#checked;
    checked.text += text;
    if (!checked.held || !schema.isEnforced) return;
    const call = this.#call && { name: this.#call.tool.name, arguments: checked.text };
    if (!call || !(this.#made.mayHave(call) || this.#answered.mayHave(call))) this.#release(checked);
  }

  #release(checked: Checked): void {
    this.#ready = this.#ready.concat(checked.held ?? []);
    checked.held = undefined;
  }

  async #endCall(call: ToolCall): Promise<void> {
    const checked = this.#checked;
    if (!checked || !(await this.#check(checked))) return;
    const isUnsent = checked.held !== undefined;
    this.isRepeating = isUnsent && this.#made.has(call);
    this.#made.add(call);
    if (this.isRepeating || (isUnsent && this.#answered.has(call))) return;
    this.#release(checked);
    if (this.#textSpace) this.#textSpace.held = "";
    this.#emit({ type: "call-end", index: this.callCount++, call });
  }

  async #check(checked: Checked): Promise<boolean> {
    this.#checked = undefined;
    const problem = await checked.schema.violation(checked.text);
    if (problem)
      this.violation = {
        message: `${checked.schema.label}: ${problem}`,
        resumeAt: checked.held && checked.startsAt,
      };
    return !problem;
  }

  #emitText(text: string): void {
    if (text) this.#emit({ type: "text", text });
  }

  #emit(event: ChatEvent): void {
    if (this.logprobs.length > 0) event.logprobs = this.logprobs.splice(0);
    (this.#checked?.held ?? this.#ready).push(event);
  }
}
