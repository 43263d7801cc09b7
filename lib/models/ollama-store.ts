// Reads the models that Ollama has pulled. Nothing there is ever written.

import { existsSync } from "node:fs";
import { readdir, readFile } from "node:fs/promises";
import { homedir } from "node:os";
import { join, sep } from "node:path";
import { z } from "zod";
import type { LocalModel } from "./resolve.js";

const Manifest = z.object({
  layers: z.array(z.object({ mediaType: z.string(), digest: z.string().regex(/^sha256:[0-9a-f]+$/) })),
});
const number = z.number().optional().catch(undefined);
const Parameters = z.object({
  temperature: number,
  top_k: number,
  top_p: number,
  min_p: number,
  typical_p: number,
  repeat_penalty: number,
  repeat_last_n: number,
  presence_penalty: number,
  frequency_penalty: number,
  seed: number,
  num_ctx: number,
  num_predict: number,
  stop: z.array(z.string()).optional().catch(undefined),
});

function stores(): string[] {
  const { OLLAMA_MODELS } = process.env;
  // The second is that of its Linux service.
  return OLLAMA_MODELS
    ? [OLLAMA_MODELS]
    : [join(homedir(), ".ollama", "models"), "/usr/share/ollama/.ollama/models"];
}

/** As `ollama list` has it: without its own host and library. */
function nameOf([host = "", owner, model, tag]: string[]): string {
  const place = /(^|\.)ollama\.(ai|com)$/.test(host) ? (owner === "library" ? [] : [owner]) : [host, owner];
  return `${[...place, model].join("/")}:${tag}`;
}

async function readModel(store: string, manifest: string[]): Promise<LocalModel | undefined> {
  const { layers } = Manifest.parse(
    JSON.parse(await readFile(join(store, "manifests", ...manifest), "utf8")),
  );
  const blobs = (kind: string): string[] =>
    layers.flatMap(({ mediaType, digest }) =>
      mediaType === `application/vnd.ollama.image.${kind}`
        ? join(store, "blobs", digest.replace(":", "-"))
        : [],
    );
  const text = async (kind: string): Promise<string | undefined> => {
    const [blob] = blobs(kind);
    return blob && readFile(blob, "utf8");
  };
  const [path] = blobs("model");
  if (!path || !existsSync(path)) return undefined;
  const given = Parameters.parse(JSON.parse((await text("params")) ?? "{}"));
  const sampling = {
    temperature: given.temperature,
    topK: given.top_k,
    topP: given.top_p,
    minP: given.min_p,
    typicalP: given.typical_p,
    repeatPenalty: given.repeat_penalty,
    repeatWindow: given.repeat_last_n,
    presencePenalty: given.presence_penalty,
    frequencyPenalty: given.frequency_penalty,
    seed: given.seed,
  };
  const maxTokens = (given.num_predict ?? 0) > 0 ? given.num_predict : undefined;
  return {
    name: nameOf(manifest),
    path,
    stored: {
      mmproj: blobs("projector")[0],
      context: given.num_ctx,
      adapters: blobs("adapter").map((adapter) => ({ name: "", path: adapter, scale: 1 })),
      defaults: { system: await text("system"), sampling, stop: given.stop, maxTokens },
    },
  };
}

/** Without those that are damaged, or that run in its cloud. */
export async function listOllamaModels(): Promise<LocalModel[]> {
  const models: (LocalModel | undefined)[] = [];
  for (const store of stores()) {
    const paths = await readdir(join(store, "manifests"), { recursive: true }).catch(() => []);
    for (const manifest of paths.sort().map((path) => path.split(sep)))
      if (manifest.length === 4) models.push(await readModel(store, manifest).catch(() => undefined));
  }
  return models.filter((model) => model !== undefined);
}

export async function findOllamaModel(name: string): Promise<LocalModel | undefined> {
  const wanted = (/:[^/]+$/.test(name) ? name : `${name}:latest`).toLowerCase();
  return (await listOllamaModels()).find((model) => model.name.toLowerCase() === wanted);
}
