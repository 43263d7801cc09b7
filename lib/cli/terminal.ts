import { readFile } from "node:fs/promises";
import { createRequire } from "node:module";
import { buffer } from "node:stream/consumers";
import type { SingleBar } from "cli-progress";
import type { Engine } from "../engine/engine.js";
import { LlamaloopError, messageOf } from "../errors.js";
import { parseJson } from "../json.js";
import type { Progress } from "../models/progress.js";
import { decodeText } from "../text.js";

const VERBS = { download: "Downloading", convert: "Converting", quantize: "Quantising", load: "Loading" };
/** Settings files come and go too fast to be worth a line. */
const SMALL_DOWNLOAD = 8 << 20;

export function notify(line: string): void {
  console.error(line);
}

export function formatBytes(bytes: number): string {
  return bytes >= 1e9 ? `${(bytes / 1e9).toFixed(1)} GB` : `${Math.round(bytes / 1e6)} MB`;
}

/** A bar for each stage on a terminal; elsewhere, one line for each stage that is slow. */
function progressDisplay(): { onProgress(progress: Progress): void; stop(): void } {
  let label = "";
  let bar: SingleBar | undefined;
  const stop = (): void => bar?.stop();
  function onProgress({ stage, name, completed, total }: Progress): void {
    if (stage === "download" && total < SMALL_DOWNLOAD) return;
    const next = `${VERBS[stage]} ${name}${stage === "download" ? ` (${formatBytes(total)})` : ""}`;
    if (next !== label) {
      label = next;
      stop();
      if (process.stderr.isTTY) {
        const { SingleBar, Presets }: typeof import("cli-progress") = createRequire(import.meta.url)(
          "cli-progress",
        );
        bar = new SingleBar(
          { format: "{bar} {percentage}% {label}", barsize: 24, clearOnComplete: true, stopOnComplete: true },
          Presets.shades_classic,
        );
        bar.start(total, completed, { label });
      } else if (stage !== "load") notify(label);
    }
    bar?.update(completed);
  }
  return { onProgress, stop };
}

export async function withProgress<T>(
  work: (onProgress: (progress: Progress) => void) => Promise<T>,
): Promise<T> {
  const { onProgress, stop } = progressDisplay();
  return work(onProgress).finally(stop);
}

export function describeBackend({ runtime, facts, threads }: Engine): string {
  if (facts.gpuLayers > 0) return `${runtime.gpus.join(" and ")} (${facts.gpuLayers} layers)`;
  const kernels = runtime.kernels ? `${runtime.kernels} kernels` : "stock kernels";
  const noGpu = runtime.gpuFailures.length > 0 ? `; no usable GPU: ${runtime.gpuFailures.join(", ")}` : "";
  return `CPU (${runtime.cpu} variant, ${kernels}, ${threads} thread${threads === 1 ? "" : "s"}${noGpu})`;
}

async function readAs<T>(path: string, form: string, parse: (text: string) => T): Promise<T> {
  try {
    return parse(decodeText(await (path === "-" ? buffer(process.stdin) : readFile(path))));
  } catch (cause) {
    const name = path === "-" ? "standard input" : path;
    throw new LlamaloopError("invalid_request", `cannot read ${name} as ${form}: ${messageOf(cause)}`, {
      cause,
    });
  }
}

/** A file, or standard input for "-". */
export const readInput = (path: string): Promise<string> => readAs(path, "text", String);
export const readJson = (path: string): Promise<unknown> => readAs(path, "JSON", parseJson);
