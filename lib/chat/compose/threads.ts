// The threads that take the jobs which are too slow for the event loop. All models share them.

import { EventEmitter, once } from "node:events";
import { existsSync } from "node:fs";
import { availableParallelism } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { Worker } from "node:worker_threads";
import { type ErrorCode, type ErrorDetails, LlamaloopError } from "../../errors.js";
import { OutOfTime, within } from "../../event-loop.js";
import type { Composer, ComposerSeed } from "./composer.js";

const MOST_THREADS = Math.min(Math.max(availableParallelism(), 2), 4);
const LONGEST_JOB_MS = 10_000;
const HEAP_MIB = 512;
const IDLE_MS = 60_000;
const PROGRAM = join(fileURLToPath(import.meta.url), "../../../../dist/chat/compose/thread-main.js");

/** A bundler may have left the program out. */
export const HAS_THREADS = existsSync(PROGRAM);

export interface Job {
  name: keyof Composer;
  input: unknown[];
}

export interface Order extends Job {
  /** The same for the same seed. */
  id: number;
  seed: ComposerSeed;
}

export type Answer = { result: unknown } | { error: [ErrorCode, string, ErrorDetails] };

const tooHeavy = (problem: string): LlamaloopError =>
  new LlamaloopError("invalid_request", `a schema or the chat template is too heavy: ${problem}`);

export function attempt(composer: Composer, { name, input }: Job, limitMs: number): unknown {
  return within(limitMs, () => Reflect.apply(composer[name], composer, input));
}

/** The last attempt: a job that outlasts it is refused. */
export function perform(composer: Composer, job: Job): unknown {
  try {
    return attempt(composer, job, LONGEST_JOB_MS);
  } catch (error) {
    throw error instanceof OutOfTime ? tooHeavy(error.message) : error;
  }
}

const idle = new Map<Worker, NodeJS.Timeout>();
const vacancies = new EventEmitter().setMaxListeners(0);
let busy = 0;

function takeThread(): Worker {
  // The one that rested last has the warmest code.
  const [thread, expiry] = [...idle].at(-1) ?? [];
  if (!thread)
    return new Worker(PROGRAM, { execArgv: [], resourceLimits: { maxOldGenerationSizeMb: HEAP_MIB } });
  clearTimeout(expiry);
  idle.delete(thread);
  thread.ref();
  return thread;
}

function rest(thread: Worker): void {
  thread.unref();
  idle.set(thread, setTimeout(() => idle.delete(thread) && thread.terminate(), IDLE_MS).unref());
}

async function ask(order: Order, signal: AbortSignal | undefined): Promise<Answer> {
  const thread = takeThread();
  try {
    thread.postMessage(order);
    const [answer] = await once(thread, "message", { signal });
    rest(thread);
    return answer;
  } catch (error) {
    void thread.on("error", () => {}).terminate();
    const isOutOfMemory = (error as NodeJS.ErrnoException).code === "ERR_WORKER_OUT_OF_MEMORY";
    throw isOutOfMemory ? tooHeavy(`it needs more than the limit of ${HEAP_MIB} MiB`) : error;
  }
}

export async function onThread(order: Order, signal: AbortSignal | undefined): Promise<unknown> {
  try {
    while (busy >= MOST_THREADS) await once(vacancies, "vacancy", { signal });
    busy++;
    const answer = await ask(order, signal).finally(() => {
      busy--;
      vacancies.emit("vacancy");
    });
    if ("error" in answer) throw new LlamaloopError(...answer.error);
    return answer.result;
  } catch (error) {
    signal?.throwIfAborted();
    throw error;
  }
}
