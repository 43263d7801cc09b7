import type { Engine } from "../../engine/engine.js";
import { OutOfTime, ownTurn } from "../../event-loop.js";
import type { ChatTemplate } from "../template/template.js";
import { Composer, type ComposerSeed } from "./composer.js";
import { attempt, HAS_THREADS, type Job, onThread, perform } from "./threads.js";

/** How long a job may hold the event loop. Without a stream to hold up, starting a thread costs more. */
const BESIDE_A_STREAM_MS = 25;
const ALONE_MS = 250;

/** Runs one model's composer: on the event loop if it is quick, as nearly all jobs are, and else on a thread. */
export class Jobs {
  /** The replies that this process is writing. */
  static streams = 0;
  static #count = 0;
  readonly #id = Jobs.#count++;
  readonly #composer: Composer;
  readonly #seed: ComposerSeed;

  constructor({ vocabulary, facts: { contextTokens } }: Engine, template?: ChatTemplate) {
    this.#composer = new Composer(vocabulary, contextTokens, template);
    this.#seed = { vocabulary: vocabulary.seed, contextTokens, template: template?.seed };
  }

  async run<Name extends keyof Composer>(
    name: Name,
    input: Parameters<Composer[Name]>,
    signal?: AbortSignal,
  ): Promise<ReturnType<Composer[Name]>> {
    type Result = ReturnType<Composer[Name]>;
    const job: Job = { name, input };
    await ownTurn();
    signal?.throwIfAborted();
    if (!HAS_THREADS) return perform(this.#composer, job) as Result;
    try {
      return attempt(this.#composer, job, Jobs.streams > 0 ? BESIDE_A_STREAM_MS : ALONE_MS) as Result;
    } catch (error) {
      if (!(error instanceof OutOfTime)) throw error;
    }
    await ownTurn();
    return (await onThread({ ...job, id: this.#id, seed: this.#seed }, signal)) as Result;
  }
}
