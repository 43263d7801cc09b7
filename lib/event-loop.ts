// Keeps one request's work from holding the event loop, which every stream's frames pass through.

import { setImmediate as nextTurn } from "node:timers/promises";
import { createContext, Script } from "node:vm";

let line: Promise<void> = Promise.resolve();

/** Callers go on one in each turn of the loop, in order, so that their pieces of work never add up. */
export function ownTurn(): Promise<void> {
  line = line.then(() => nextTurn());
  return line;
}

/** Runs `work` to its end, with a turn of the loop wherever it yields. */
export async function inTurns<T>(work: Generator<void, T>): Promise<T> {
  for (;;) {
    const step = work.next();
    if (step.done) return step.value;
    await ownTurn();
  }
}

export class OutOfTime extends Error {
  constructor(limitMs: number) {
    super(`it takes longer than the limit of ${limitMs / 1000} s`);
  }
}

const CALL = new Script("work()");
let sandbox: { work?: (() => unknown) | undefined } | undefined;

/** Cuts `work` off at any point, even inside a regex, so it must change nothing that outlives it. */
export function within<T>(limitMs: number, work: () => T): T {
  sandbox ??= createContext({});
  sandbox.work = work;
  try {
    return CALL.runInContext(sandbox, { timeout: limitMs, displayErrors: false });
  } catch (error) {
    throw (error as NodeJS.ErrnoException).code === "ERR_SCRIPT_EXECUTION_TIMEOUT"
      ? new OutOfTime(limitMs)
      : error;
  } finally {
    sandbox.work = undefined;
  }
}
