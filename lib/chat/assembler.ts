import { randomBytes } from "node:crypto";
import type { Piece } from "./parser.js";
import type { CallableTool, CheckedSchema, ReplyPlan } from "./plan.js";
import { SpaceTrimmer, StopFilter } from "./text-stream.js";
import type { ChatEvent, Logprob } from "./types.js";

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
  /** Its events, while the grammar does not guarantee the result. */
  held: ChatEvent[] | undefined;
}

export function randomId(prefix: string): string {
  return prefix + randomBytes(12).toString("hex");
}

/** Turns the parser's pieces into events that are safe to send. */
export class Assembler {
  callCount = 0;
  violation: Violation | undefined;
  /** Attached to the next event. */
  logprobs: Logprob[] = [];
  readonly #stops: StopFilter;
  readonly #reasoningSpace = new SpaceTrimmer(true);
  readonly #textSpace: SpaceTrimmer | undefined;
  #ready: ChatEvent[] = [];
  #checked: Checked | undefined;
  #call: { id: string; tool: CallableTool } | undefined;

  constructor(
    private readonly plan: ReplyPlan,
    stops: string[],
  ) {
    this.#stops = new StopFilter(stops.filter(Boolean));
    if (plan.tools.length > 0) this.#textSpace = new SpaceTrimmer(false);
  }

  get stopString(): string | undefined {
    return this.#stops.found;
  }

  /**
   * `position` is the number of tokens that can be kept if what `piece` starts must be sampled again.
   * A call's end gives a promise, which must settle before the next piece.
   */
  add(piece: Piece<CheckedSchema>, position: number): Promise<void> | undefined {
    if (this.violation || this.stopString !== undefined) return undefined;
    const index = this.callCount;
    if (piece.type === "reasoning") {
      this.logprobs = [];
      const text = this.#reasoningSpace.push(piece.text);
      if (text) this.#emit({ type: "reasoning", text });
    } else if (piece.type === "text") {
      this.resumeAnswer(piece.text, position);
      this.#emitText(this.#stops.push(this.#textSpace?.push(piece.text) ?? piece.text));
    } else if (piece.type === "call-start") {
      this.#emitText(this.#stops.flush());
      if (this.#textSpace) this.#textSpace.held = "";
      this.#call = { id: randomId("call_"), tool: piece.tool };
      this.#record(piece.tool.schema, "", position);
      this.#emit({ type: "call-start", index, id: this.#call.id, name: piece.tool.name });
    } else if (piece.type === "arguments" && this.#call) {
      this.#record(this.#call.tool.schema, piece.text, position);
      this.#emit({ type: "call-arguments", index, text: piece.text });
    } else if (this.#call) {
      const call = { id: this.#call.id, name: this.#call.tool.name, arguments: this.#checked?.text ?? "" };
      this.#call = undefined;
      return this.#check().then((isValid) => {
        if (isValid) this.#emit({ type: "call-end", index: this.callCount++, call });
      });
    }
    return undefined;
  }

  /** Counts `text` as part of the answer, without sending it. */
  resumeAnswer(text: string, position: number): void {
    const { answer } = this.plan;
    if (text && typeof answer === "object" && "schema" in answer) this.#record(answer.schema, text, position);
  }

  /** An answer that `isWhole` is checked; one that was cut short goes out as it is. */
  async end(isWhole: boolean): Promise<void> {
    if (this.violation || (isWhole && !this.#call && !(await this.#check()))) return;
    if (!this.#call) this.#ready = this.#ready.concat(this.#checked?.held ?? []);
    this.#checked = undefined;
    this.#emitText(this.#stops.push(this.#textSpace?.held ?? "") + this.#stops.flush());
  }

  /** Forgets the violation and what led to it. */
  retry(): void {
    this.violation = undefined;
    this.logprobs = [];
    this.#stops.flush();
  }

  take(): ChatEvent[] {
    return this.#ready.splice(0);
  }

  #record(schema: CheckedSchema, text: string, startsAt: number): void {
    this.#checked ??= { schema, text: "", startsAt, held: schema.isEnforced ? undefined : [] };
    this.#checked.text += text;
  }

  async #check(): Promise<boolean> {
    const checked = this.#checked;
    this.#checked = undefined;
    const problem = await checked?.schema.violation(checked.text);
    if (checked && problem) {
      this.violation = {
        message: `${checked.schema.label}: ${problem}`,
        resumeAt: checked.held && checked.startsAt,
      };
      return false;
    }
    this.#ready = this.#ready.concat(checked?.held ?? []);
    return true;
  }

  #emitText(text: string): void {
    if (text) this.#emit({ type: "text", text });
  }

  #emit(event: ChatEvent): void {
    if (this.logprobs.length > 0) event.logprobs = this.logprobs.splice(0);
    (this.#checked?.held ?? this.#ready).push(event);
  }
}
