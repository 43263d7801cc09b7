import type { NativeLogprobs, Span, Update } from "../engine/addon.js";
import type { Engine, GenerateRequest } from "../engine/engine.js";
import type { Vocabulary } from "../engine/vocabulary.js";
import { LlamaloopError } from "../errors.js";
import { Assembler, type Violation } from "./assembler.js";
import { Jobs } from "./compose/jobs.js";
import { callLeads } from "./dialects/dialect.js";
import { callLikeTokens } from "./dialects/openers.js";
import { ReplyParser } from "./parser.js";
import type { ReplyPlan } from "./plan.js";
import type { Layout } from "./prompt.js";
import type { CallText } from "./repeats.js";
import { DigitRun, decodedStart, TokenDecoder } from "./text-stream.js";
import type { ChatEvent, Done, Logprob, Timings, TokenLogprob, Usage } from "./types.js";

export const MAX_RETRIES = 4;
/** A greedy model would write the same wrong value again. */
const RETRY_TEMPERATURE = 0.7;
/** How often a reply is turned from a call that it will not make toward an answer. */
const MOST_REDIRECTS = 2;

/** Why a pass ended. The reply goes on after all but the first two. */
type Outcome =
  | { reason: "stop" | "length" }
  | { reason: "over-budget" | "long-number" }
  /** It began calls after `callsAt` characters, but the list was empty, barred, or held only answered ones. */
  | { reason: "no-call"; callsAt: number }
  | { reason: "bare-call"; callsAt: number; tool: string };

export interface ReplyJob {
  plan: ReplyPlan;
  request: GenerateRequest;
  /** Tokens that the reply starts with, which the client already has. */
  prefill: number[];
  stop: string[];
  reasoningBudget?: number | undefined;
  /** Calls that are not worth making again. */
  answered?: CallText[] | undefined;
  remarks?: Pick<Done, "isNewTurn" | "truncatedMessages" | "warnings">;
  layout?: Layout | undefined;
}

function logprobOf(vocabulary: Vocabulary, token: number, { logprob, top }: NativeLogprobs): Logprob {
  const describe = (id: number, value: number): TokenLogprob => ({
    token: vocabulary.text(id),
    logprob: value,
    bytes: [...vocabulary.bytes(id)],
  });
  return {
    ...describe(token, logprob),
    top_logprobs: top.map((other) => describe(other.token, other.logprob)),
  };
}

/**
 * Runs one reply. It may take several passes through the engine: after a value that broke its schema,
 * and where the model is steered out of reasoning, a number or a call. Each continues from the tokens
 * that are kept.
 */
export class ReplyRun {
  readonly #assembler: Assembler;
  readonly #usage: Usage;
  readonly #timings: Timings = {
    queueMs: 0,
    promptMs: 0,
    predictedMs: 0,
    forcedTokens: 0,
    draftedTokens: 0,
    acceptedTokens: 0,
    passes: 0,
    retries: 0,
  };
  #kept: number[];
  /** What the next pass should not start with. */
  #avoided: number[] = [];
  #passes = 0;
  #redirects = 0;
  /** Calls that the client's own text began cannot be taken back. */
  #beganInCalls: boolean | undefined;
  /** Whether the assembler has seen the tokens that are kept. */
  #isResumed = false;

  constructor(
    private readonly engine: Pick<Engine, "vocabulary" | "generate" | "tokenizeContinuation" | "facts">,
    readonly job: ReplyJob,
    private readonly signal: AbortSignal | undefined,
  ) {
    this.#assembler = new Assembler(job.plan, job.stop, job.answered ?? []);
    this.#kept = [...job.prefill];
    const promptTokens = job.request.prompt.length + job.prefill.length;
    this.#usage = { promptTokens, cachedTokens: 0, completionTokens: 0, reasoningTokens: 0 };
  }

  get promptTokens(): number {
    return this.#usage.promptTokens;
  }

  /** The reply's tokens so far, as the model wrote them. */
  get written(): readonly number[] {
    return this.#kept;
  }

  async *events(): AsyncGenerator<ChatEvent> {
    const assembler = this.#assembler;
    let ending: "stop" | "length" | undefined;
    while (!ending) {
      let outcome: Outcome;
      try {
        Jobs.streams++;
        outcome = yield* this.#pass();
      } finally {
        Jobs.streams--;
      }
      if (assembler.violation) this.#retry(assembler.violation);
      else if (outcome.reason === "over-budget") await this.#closeReasoning();
      else if (outcome.reason === "long-number") this.#avoided = this.engine.vocabulary.plainTokens(/^\d/);
      else if (outcome.reason === "no-call") await this.#redirect(outcome.callsAt);
      else if (outcome.reason === "bare-call") await this.#beginCall(outcome.callsAt, outcome.tool);
      else ending = outcome.reason;
    }
    yield {
      type: "done",
      reason: ending === "stop" && assembler.callCount > 0 ? "tool_calls" : ending,
      stopString: assembler.stopString,
      ...this.job.remarks,
      usage: this.#usage,
      timings: this.#timings,
      ...(assembler.logprobs.length > 0 && { logprobs: assembler.logprobs }),
    };
  }

  #retry({ resumeAt, message }: Violation): void {
    const { retries } = this.#timings;
    if (resumeAt === undefined || retries === MAX_RETRIES) {
      const problem = `the model wrote no valid value in ${retries + 1} attempts; ${message}`;
      throw new LlamaloopError("schema_violation", problem, { retries });
    }
    this.#timings.retries++;
    this.#kept.length = Math.max(resumeAt, this.job.prefill.length);
    this.#assembler.retry();
    this.#isResumed = false;
  }

  async #closeReasoning(): Promise<void> {
    const close = this.engine.vocabulary.split(this.job.plan.reasoning?.style.close ?? "");
    this.#kept.push(...(await this.engine.tokenizeContinuation(close)));
  }

  /** Replaces everything from the calls' opener on. */
  async #rewrite(callsAt: number, instead: Span[]): Promise<void> {
    const start = decodedStart(this.engine.vocabulary, this.#kept, callsAt);
    this.#kept = [...(await this.engine.tokenizeContinuation([...start, ...instead]))];
  }

  async #beginCall(callsAt: number, tool: string): Promise<void> {
    const [lead = ""] = callLeads(this.job.plan.dialect);
    await this.#rewrite(callsAt, [...this.engine.vocabulary.split(lead), tool]);
    this.#isResumed = false;
  }

  /** Has the model write something else where its calls began. */
  async #redirect(callsAt: number): Promise<void> {
    const { vocabulary } = this.engine;
    await this.#rewrite(callsAt, []);
    const [close] = vocabulary.split(this.job.plan.reasoning?.style.close ?? "");
    const endings = this.#assembler.hasText
      ? []
      : vocabulary.reservedTokens.filter((token) => token !== close);
    this.#avoided = [...new Set([...callLikeTokens(this.job.plan, vocabulary), ...endings])];
    this.#assembler.retry();
    this.#redirects++;
  }

  #request(): GenerateRequest {
    const { request, prefill } = this.job;
    const { retries } = this.#timings;
    const prompt = new Int32Array(request.prompt.length + this.#kept.length);
    prompt.set(request.prompt);
    prompt.set(this.#kept, request.prompt.length);
    const { temperature, seed } = request.sampling;
    const livelier = {
      temperature: Math.max(temperature, RETRY_TEMPERATURE + 0.2 * retries),
      seed: seed + retries,
      topK: 100,
      topP: 1,
      minP: 0,
      typicalP: 1,
    };
    return {
      ...request,
      prompt,
      avoidedFirst: Int32Array.from(this.#avoided),
      replayed: request.grammar ? this.#kept.length : 0,
      maxTokens: Math.max(0, request.maxTokens - (this.#kept.length - prefill.length)),
      sampling: retries > 0 ? { ...request.sampling, ...livelier } : request.sampling,
    };
  }

  async *#pass(): AsyncGenerator<ChatEvent, Outcome> {
    const { vocabulary, facts } = this.engine;
    const [assembler, kept, usage] = [this.#assembler, this.#kept, this.#usage];
    const parser = new ReplyParser(this.job.plan, vocabulary);
    const decoder = new TokenDecoder(vocabulary);
    const known = kept.flatMap((token) => parser.feed(decoder.decode(token)));
    if (!this.#isResumed) assembler.resume(known, kept.length);
    this.#isResumed = true;
    this.#beganInCalls ??= parser.callsAt !== undefined;

    const request = this.#request();
    this.#avoided = [];
    let finish: Update["finish"] = "length";
    let detour: "over-budget" | "long-number" | undefined;
    const digits = new DigitRun();
    const isOver = (): boolean => detour !== undefined || assembler.isOver;
    if (request.prompt.length < facts.contextTokens) {
      const generation = this.engine.generate(request, this.signal);
      for await (const update of generation) {
        for (const [i, token] of update.tokens.entries()) {
          if (isOver()) break;
          const logprobs = update.logprobs?.[i];
          if (logprobs) assembler.logprobs.push(logprobOf(vocabulary, token, logprobs));
          const text = decoder.decode(token);
          // A token that also finished something else cannot be taken back.
          for (const [n, piece] of parser.feed(text).entries()) {
            const checking = assembler.add(piece, kept.length + Math.min(n, 1));
            if (checking) await checking;
          }
          kept.push(token);
          usage.completionTokens++;
          if (parser.phase === "reasoning") {
            if (++usage.reasoningTokens >= (this.job.reasoningBudget ?? Infinity) && text)
              detour = "over-budget";
          } else if (digits.push(text) && assembler.isInBareValue) {
            detour = "long-number";
          }
          if (isOver()) generation.stop();
          for (const event of assembler.take()) yield event;
        }
        if (update.finish) finish = this.#tally(update);
      }
    }
    if (detour) return { reason: detour };
    if (!isOver()) for (const piece of parser.feed()) await assembler.add(piece, kept.length);
    if (finish === "stop" && parser.isCut)
      throw new LlamaloopError("internal", "the model's call could not be read");
    const hasEnded = assembler.isRepeating || (finish === "stop" && !isOver());
    const { callsAt, bareTool } = parser;
    if (hasEnded && callsAt !== undefined && assembler.callCount === 0) {
      if (bareTool !== undefined) return { reason: "bare-call", callsAt, tool: bareTool };
      if (!this.#beganInCalls && this.#redirects < MOST_REDIRECTS) return { reason: "no-call", callsAt };
    }
    await assembler.end(hasEnded);
    for (const event of assembler.take()) yield event;
    return { reason: hasEnded || assembler.stopString !== undefined ? "stop" : "length" };
  }

  #tally({ tally, finish }: Update): Update["finish"] {
    if (!tally) return finish;
    const timings = this.#timings;
    if (this.#passes++ === 0) {
      this.#usage.cachedTokens = tally.cached;
      Object.assign(timings, {
        queueMs: tally.queueMs,
        promptMs: tally.promptMs,
        cacheMiss: tally.miss && {
          reason: tally.miss,
          token: tally.missedAt,
          ...this.job.layout?.partAt(tally.missedAt),
        },
      });
    } else {
      timings.predictedMs += tally.queueMs + tally.promptMs;
    }
    timings.predictedMs += tally.predictedMs;
    timings.forcedTokens += tally.forced;
    timings.draftedTokens += tally.drafted;
    timings.acceptedTokens += tally.accepted;
    timings.passes += tally.passes;
    return finish;
  }
}
