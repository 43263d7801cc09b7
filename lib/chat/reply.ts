import type { NativeLogprobs, Update } from "../engine/addon.js";
import type { Engine, GenerateRequest } from "../engine/engine.js";
import type { Vocabulary } from "../engine/vocabulary.js";
import { LlamaloopError } from "../errors.js";
import { Assembler } from "./assembler.js";
import { Jobs } from "./compose/jobs.js";
import { spellWith } from "./cursor.js";
import { ReplyParser } from "./parser.js";
import type { ReplyPlan } from "./plan.js";
import { TokenDecoder } from "./text-stream.js";
import type { ChatEvent, Logprob, Timings, TokenLogprob, Usage } from "./types.js";

export const MAX_RETRIES = 4;
/** A greedy model would write the same wrong value again. */
const RETRY_TEMPERATURE = 0.7;

type Outcome = "stop" | "length" | "over-budget";

export interface ReplyJob {
  plan: ReplyPlan;
  request: GenerateRequest;
  /** Tokens that the reply starts with, which the client already has. */
  prefill: number[];
  stop: string[];
  reasoningBudget: number | undefined;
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
 * and where reasoning is closed for the model. Each continues from the tokens that are kept.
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
    retries: 0,
    divergedAt: 0,
  };
  #kept: number[];
  #passes = 0;

  constructor(
    private readonly engine: Pick<Engine, "vocabulary" | "generate" | "tokenize" | "facts">,
    private readonly job: ReplyJob,
    private readonly signal: AbortSignal | undefined,
  ) {
    this.#assembler = new Assembler(job.plan, job.stop);
    this.#kept = [...job.prefill];
    const promptTokens = job.request.prompt.length + job.prefill.length;
    this.#usage = { promptTokens, cachedTokens: 0, completionTokens: 0, reasoningTokens: 0 };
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
      const { violation } = assembler;
      if (violation) {
        if (violation.resumeAt === undefined || this.#timings.retries === MAX_RETRIES) {
          const attempts = `in ${this.#timings.retries + 1} attempts`;
          throw new LlamaloopError(
            "schema_violation",
            `the model wrote no valid value ${attempts}; ${violation.message}`,
            { retries: this.#timings.retries },
          );
        }
        this.#timings.retries++;
        this.#kept.length = Math.max(violation.resumeAt, this.job.prefill.length);
        assembler.retry();
      } else if (outcome === "over-budget") {
        const close = this.engine.vocabulary.split(this.job.plan.reasoning?.style.close ?? "");
        this.#kept.push(...(await this.engine.tokenize(close)));
      } else {
        ending = outcome;
      }
    }
    yield {
      type: "done",
      reason: ending === "stop" && assembler.callCount > 0 ? "tool_calls" : ending,
      stopString: assembler.stopString,
      usage: this.#usage,
      timings: this.#timings,
      ...(assembler.logprobs.length > 0 && { logprobs: assembler.logprobs }),
    };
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
    };
    return {
      ...request,
      prompt,
      replayed: request.grammar ? this.#kept.length : 0,
      maxTokens: Math.max(0, request.maxTokens - (this.#kept.length - prefill.length)),
      sampling: retries > 0 ? { ...request.sampling, ...livelier } : request.sampling,
    };
  }

  async *#pass(): AsyncGenerator<ChatEvent, Outcome> {
    const { vocabulary, facts } = this.engine;
    const [assembler, kept, usage] = [this.#assembler, this.#kept, this.#usage];
    const parser = new ReplyParser(this.job.plan, spellWith(vocabulary));
    const decoder = new TokenDecoder(vocabulary);
    const known = kept.flatMap((token) => parser.feed(decoder.decode(token)));
    assembler.resumeAnswer(
      known.map((piece) => (piece.type === "text" ? piece.text : "")).join(""),
      kept.length,
    );

    const request = this.#request();
    let finish: Update["finish"] = "length";
    let isOverBudget = false;
    const isOver = (): boolean =>
      isOverBudget || assembler.violation !== undefined || assembler.stopString !== undefined;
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
            isOverBudget = ++usage.reasoningTokens >= (this.job.reasoningBudget ?? Infinity) && text !== "";
          }
          if (isOver()) generation.stop();
          for (const event of assembler.take()) yield event;
        }
        if (update.finish) finish = this.#tally(update);
      }
    }
    if (isOverBudget) return "over-budget";
    if (!isOver()) for (const piece of parser.feed()) await assembler.add(piece, kept.length);
    await assembler.end(finish === "stop" && !isOver());
    for (const event of assembler.take()) yield event;
    if (assembler.stopString !== undefined) return "stop";
    if (finish === "stop" && parser.isCut)
      throw new LlamaloopError("internal", "the model's call could not be read");
    return finish === "stop" ? "stop" : "length";
  }

  #tally({ tally, finish }: Update): Update["finish"] {
    if (!tally) return finish;
    const timings = this.#timings;
    if (this.#passes++ === 0) {
      this.#usage.cachedTokens = tally.cached;
      Object.assign(timings, {
        queueMs: tally.queueMs,
        promptMs: tally.promptMs,
        divergedAt: tally.diverged,
      });
    } else {
      timings.predictedMs += tally.queueMs + tally.promptMs;
    }
    timings.predictedMs += tally.predictedMs;
    timings.forcedTokens += tally.forced;
    timings.draftedTokens += tally.drafted;
    timings.acceptedTokens += tally.accepted;
    return finish;
  }
}
