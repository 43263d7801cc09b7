// One task, run as a client would run it: the tools stay offered and the choice is automatic.

import type {
  ChatMessage,
  ChatOptions,
  ChatResult,
  JsonSchema,
  LanguageModel,
  ProposedCall,
} from "../client/types.js";
import { LlamaloopError, messageOf } from "../errors.js";
import { isObject } from "../json.js";
import { isCallOf, mentions, wrongKey } from "./match.js";
import type { ExpectedCall, Task } from "./task.js";

/** Beyond one step for each expected call and error, and one for the answer. */
const SPARE_STEPS = 2;
const UNEXPECTED_CALL = "Error: nothing was found for these arguments.";
/** These say nothing about the model, and would fail every task alike. */
const FATAL = new Set(["connection_failed", "invalid_api_key", "forbidden", "not_found", "unavailable"]);

export interface Outcome {
  id: string;
  kind: string;
  /** Why it failed; null if it passed. */
  failure: string | null;
  steps: number;
  /** Calls that the task did not need, repeated ones included. */
  extraCalls: number;
  promptTokens: number;
  cachedTokens: number;
  completionTokens: number;
  seconds: number;
  messages: ChatMessage[];
}

const excerpt = (text: string): string => JSON.stringify(text.length > 80 ? `${text.slice(0, 80)}…` : text);
const written = ({ name, input }: ProposedCall): string => `${name}(${JSON.stringify(input)})`;

class Attempt {
  readonly outcome: Outcome;
  readonly #missing: Set<ExpectedCall>;
  readonly #failed = new Set<ExpectedCall>();
  readonly #strays: ProposedCall[] = [];
  #repeated: ProposedCall | undefined;

  constructor(private readonly task: Task) {
    const { id, kind, messages, calls } = task;
    const counts = {
      steps: 0,
      extraCalls: 0,
      promptTokens: 0,
      cachedTokens: 0,
      completionTokens: 0,
      seconds: 0,
    };
    this.outcome = { id, kind, failure: null, ...counts, messages };
    this.#missing = new Set(calls);
  }

  /** Gives the reason for failing, if there is one. */
  async run(model: Pick<LanguageModel, "chat">, options: ChatOptions): Promise<string | undefined> {
    const { task, outcome } = this;
    const tools = Object.fromEntries(
      task.tools.map(({ name, description, parameters }) => [
        name,
        { description, jsonSchema: parameters as JsonSchema },
      ]),
    );
    const errors = task.calls.filter(({ firstError }) => firstError !== undefined);
    while (outcome.steps < task.calls.length + errors.length + 1 + SPARE_STEPS) {
      outcome.steps++;
      const reply = await model.chat({ ...options, tools, messages: outcome.messages, maxSteps: 1 }).result;
      for (const key of ["promptTokens", "cachedTokens", "completionTokens"] as const)
        outcome[key] += reply.usage[key];
      outcome.messages = [...reply.messages, ...reply.toolCalls.map((call) => this.#answer(call))];
      if (task.calls.length === 0 && this.#strays[0]) return `needless call: ${written(this.#strays[0])}`;
      if (task.isSingleReply) return this.#missingCall(reply) ?? this.#extraCall();
      if (reply.finishReason === "length") return "cut by the token limit";
      if (reply.toolCalls.length === 0) return this.#missingCall(reply) ?? this.#missingFact(reply.text);
    }
    return `no answer in ${outcome.steps} steps; ${this.#missingCall() ?? this.#extraCall()}`;
  }

  #answer(call: ProposedCall): ChatMessage {
    const isMeant = (expected: ExpectedCall): boolean => isCallOf(expected, call, this.task.isSingleReply);
    const expected = [...this.#missing, ...this.task.calls].find(isMeant);
    let content = expected?.result ?? UNEXPECTED_CALL;
    if (expected?.firstError !== undefined && !this.#failed.has(expected)) {
      this.#failed.add(expected);
      content = expected.firstError;
    } else if (!expected || !this.#missing.delete(expected)) {
      this.outcome.extraCalls++;
      if (expected) this.#repeated = call;
      else this.#strays.push(call);
    }
    return { role: "tool", tool_call_id: call.id, content };
  }

  #missingCall(reply?: ChatResult): string | undefined {
    const [missing] = this.#missing;
    if (!missing) return undefined;
    if (this.#failed.has(missing)) return `${missing.name} was not tried again after its error`;
    const near = this.#strays.find(({ name }) => name === missing.name);
    if (near) {
      const key = wrongKey(
        missing.arguments,
        isObject(near.input) ? near.input : {},
        this.task.isSingleReply,
      );
      return `wrong ${key}: ${written(near)}`;
    }
    const [stray] = this.#strays;
    if (stray) return `wrong tool: ${written(stray)} in place of ${missing.name}`;
    return `missing call of ${missing.name}${reply?.text ? `; it wrote ${excerpt(reply.text)}` : ""}`;
  }

  #extraCall(): string | undefined {
    if (this.#repeated) return `repeated call: ${written(this.#repeated)}`;
    return this.#strays[0] && `needless call: ${written(this.#strays[0])}`;
  }

  #missingFact(answer: string): string | undefined {
    if (!answer.trim()) return "empty answer";
    const lacking = this.task.facts.find((fact) => !fact.some((wording) => mentions(answer, wording)));
    return lacking && `the answer lacks "${lacking[0]}": ${excerpt(answer)}`;
  }
}

export async function attempt(
  model: Pick<LanguageModel, "chat">,
  task: Task,
  options: ChatOptions,
): Promise<Outcome> {
  const run = new Attempt(task);
  const start = performance.now();
  const failure = await run.run(model, options).catch((error) => {
    if (error instanceof LlamaloopError && FATAL.has(error.code)) throw error;
    return `error: ${messageOf(error)}`;
  });
  return { ...run.outcome, failure: failure ?? null, seconds: (performance.now() - start) / 1000 };
}
