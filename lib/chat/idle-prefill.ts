import type { Engine } from "../engine/engine.js";
import type { Jobs } from "./compose/jobs.js";
import type { PromptSource } from "./compose/renderer.js";
import { Reply } from "./fold.js";
import type { PromptImages } from "./images.js";
import { tokenizePrompt } from "./prompt.js";
import type { ReplyRun } from "./reply.js";
import type { ChatEvent } from "./types.js";

/** Fewer than this are evaluated in no time when they are needed. */
const WORTHWHILE_TOKENS = 32;

/**
 * A reply often comes back in other tokens than the model wrote: the template drops its reasoning or
 * spells its calls otherwise, or the tokenizer splits it otherwise. This evaluates that form while the
 * model has nothing else to do.
 */
export class IdlePrefill {
  #running = new AbortController();

  constructor(
    private readonly engine: Engine,
    private readonly jobs: Jobs,
    /** The template may then rewrite earlier turns too, once the user speaks again. */
    private readonly hasReasoning: boolean,
  ) {}

  /** What has been evaluated so far stays in the cache. */
  giveWay(): void {
    this.#running.abort();
    this.#running = new AbortController();
  }

  async *after(run: ReplyRun, source: PromptSource, images: PromptImages): AsyncGenerator<ChatEvent> {
    const reply = new Reply();
    for await (const event of run.events()) {
      reply.add(event);
      yield event;
    }
    const { reason } = reply.done;
    const mayMatter = run.written.length >= WORTHWHILE_TOKENS || (this.hasReasoning && reason === "stop");
    if (reason === "length" || !mayMatter) return;
    const { signal } = this.#running;
    // Whatever fails here fails again in the next request, which reports it.
    setImmediate(() => this.#prefill(run, source, images, reply, signal).catch(() => {}));
  }

  async #prefill(
    run: ReplyRun,
    source: PromptSource,
    images: PromptImages,
    reply: Reply,
    signal: AbortSignal,
  ): Promise<void> {
    const { running, waiting } = this.engine.currentLoad();
    if (running + waiting > 0 || signal.aborted) return;
    const { text: content, reasoning, calls } = reply;
    const split = await this.jobs.run("nextTurn", [source, { content, reasoning, calls }], signal);
    // The last token could merge with what follows.
    const { prompt: next, images: placed } = images.expand(
      (await tokenizePrompt(this.engine, split)).subarray(0, -1),
    );
    const { prompt, scope, sampling, adapters, chunks = [] } = run.job.request;
    const differsAt = [...prompt, ...run.written].findIndex((token, i) => token !== next[i]);
    if (differsAt < 0 || next.length - Math.min(differsAt, prompt.length) < WORTHWHILE_TOKENS) return;
    const shared = chunks.filter(({ end }) => end <= differsAt);
    for await (const _ of this.engine.generate(
      {
        scope,
        prompt: next,
        images: placed,
        adapters,
        chunks: shared,
        maxTokens: 0,
        sampling,
        isBackground: true,
      },
      signal,
    ));
  }
}
