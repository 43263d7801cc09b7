import type { Engine } from "../engine/engine.js";
import type { Jobs } from "./compose/jobs.js";
import type { PromptSource } from "./compose/renderer.js";
import { Reply } from "./fold.js";
import { tokenizePrompt } from "./prompt.js";
import { resolveSampling } from "./sampling.js";
import type { ChatEvent } from "./types.js";

/** Less than this is evaluated in no time when it is needed. */
const WORTHWHILE_CHARACTERS = 128;

/**
 * Many templates rewrite a finished turn when the user speaks again, mostly by dropping its reasoning.
 * This evaluates the rewritten form while the model has nothing else to do.
 */
export class IdlePrefill {
  #running = new AbortController();

  constructor(
    private readonly engine: Engine,
    private readonly jobs: Jobs,
  ) {}

  /** What has been evaluated so far stays in the cache. */
  giveWay(): void {
    this.#running.abort();
    this.#running = new AbortController();
  }

  async *after(
    events: AsyncIterable<ChatEvent>,
    scope: string,
    prompt: { source: PromptSource; text: string },
  ): AsyncGenerator<ChatEvent> {
    const reply = new Reply();
    for await (const event of events) {
      reply.add(event);
      yield event;
    }
    if (reply.done.reason !== "stop") return;
    const { signal } = this.#running;
    setImmediate(() => this.#prefill(scope, prompt, reply, signal).catch(() => {}));
  }

  async #prefill(
    scope: string,
    prompt: { source: PromptSource; text: string },
    { text, reasoning }: Reply,
    signal: AbortSignal,
  ): Promise<void> {
    const { running, waiting } = this.engine.currentLoad();
    if (running + waiting > 0 || signal.aborted) return;
    const split = await this.jobs.run("nextTurn", [prompt.source, text, reasoning], signal);
    const next = split.text;
    let kept = 0;
    while (kept < prompt.text.length && prompt.text[kept] === next[kept]) kept++;
    const isRewritten = kept < prompt.text.length || !next.includes(reasoning, kept);
    if (!isRewritten || next.length - kept < WORTHWHILE_CHARACTERS) return;
    // The last token could merge with what the user writes.
    const tokens = (await tokenizePrompt(this.engine, split)).subarray(0, -1);
    const sampling = resolveSampling({}, this.engine.facts);
    for await (const _ of this.engine.generate(
      { scope, prompt: tokens, maxTokens: 0, sampling, isBackground: true },
      signal,
    ));
  }
}
