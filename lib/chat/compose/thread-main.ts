import { getPriority, setPriority } from "node:os";
import { parentPort } from "node:worker_threads";
import { LRUCache } from "lru-cache";
import { toLlamaloopError } from "../../errors.js";
import { Composer } from "./composer.js";
import { type Answer, type Order, perform } from "./threads.js";

// A model's threads wait for each other, so one that must share its core slows them all.
// Only on Linux is a priority the thread's own.
if (process.platform === "linux") setPriority(Math.min(getPriority() + 5, 19));

const composers = new LRUCache<number, Composer>({ max: 8 });

function answer(order: Order): Answer {
  try {
    const composer = composers.get(order.id) ?? Composer.from(order.seed);
    composers.set(order.id, composer);
    return { result: perform(composer, order) };
  } catch (cause) {
    const { code, message, details } = toLlamaloopError(cause);
    return { error: [code, message, { ...details, cause: undefined }] };
  }
}

parentPort?.on("message", (order: Order) => parentPort?.postMessage(answer(order)));
