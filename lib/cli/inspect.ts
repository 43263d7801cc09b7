import { ChatModel } from "../chat/model.js";
import { native } from "../engine/addon.js";
import { defaultThreads, usableMemory } from "../engine/machine.js";
import { inHome } from "../home.js";
import { modelCard } from "../models/card.js";
import { modelFiles } from "../models/companions.js";
import { PROFILES } from "../models/profiles.js";
import { type LocalModel, resolveDefaultModel, resolveModel } from "../models/resolve.js";
import { type Api, requestIn } from "../protocols/any-api.js";
import { type ModelFlags, modelOptions } from "./flags.js";
import { describeBackend, formatBytes, notify, readJson, withProgress } from "./terminal.js";

type InspectFlags = ModelFlags & { model?: string };

export async function describe(flags: InspectFlags): Promise<[LocalModel, ChatModel]> {
  const local = await withProgress((onProgress) =>
    flags.model ? resolveModel(flags.model, { onProgress }) : resolveDefaultModel(notify, { onProgress }),
  );
  const files = await withProgress((onProgress) => modelFiles(local, { ...modelOptions(flags), onProgress }));
  return [local, await ChatModel.load(local.path, { ...modelOptions(flags), ...files, describeOnly: true })];
}

export async function render(
  file: string,
  flags: InspectFlags & { json?: boolean; api?: Api },
): Promise<void> {
  const request = requestIn(await readJson(file), flags.api) ?? { messages: [] };
  const [, model] = await describe(flags);
  const { prompt, tokens, grammar } = await model.explain(request);
  if (flags.json) console.log(JSON.stringify({ prompt, tokens, grammar: grammar ?? null }));
  else console.log(`--- prompt (${tokens.length} tokens)\n${prompt}\n--- grammar\n${grammar ?? "none"}`);
}

/** Beside its weights, a model needs about this much for a useful context and its batches. */
const WORKING_BYTES = 2 ** 30;

function profilesByFit(): Record<string, string> {
  const names = (fit: boolean): string =>
    [...PROFILES]
      .flatMap(([name, { gigabytes }]) =>
        gigabytes * 1.1e9 + WORKING_BYTES <= usableMemory() === fit ? name : [],
      )
      .join(", ") || "no profile";
  return { Fits: names(true), "Too large": names(false) };
}

export async function doctor(flags: InspectFlags): Promise<void> {
  const { runtime } = await native(flags.kernels);
  const rows: Record<string, unknown> = {
    Platform: `${process.platform} ${process.arch}, Node ${process.versions.node}, llama.cpp ${runtime.llamaCpp}`,
    CPU: `${runtime.cpu} variant, ${runtime.kernels || "stock"} kernels, ${defaultThreads()} threads`,
    GPU: [...runtime.gpus, ...runtime.gpuFailures].join("; ") || "this build has no GPU back end",
    Memory: formatBytes(usableMemory()),
    Home: inHome(),
    ...profilesByFit(),
  };
  if (flags.model) {
    const [local, model] = await describe(flags);
    const card = await modelCard(local, model);
    const { memoryBytes, drafter } = model.engine.facts;
    Object.assign(rows, {
      Model: `${card.name}: ${card.architecture}, ${card.quantization}, ${formatBytes(card.bytes)}, ${local.path}`,
      "Runs on": describeBackend(model.engine),
      Context: `${card.contextTokens} tokens; needs ${formatBytes(memoryBytes)}${memoryBytes > usableMemory() ? ", more than there is" : ""}`,
      Tools: card.toolSupport === "native" ? `native (${card.dialect})` : card.toolSupport,
      Drafts: { model: "from a draft model", head: "from its prediction head", none: "from earlier text" }[
        drafter ?? "none"
      ],
      Can: card.capabilities.join(", "),
    });
  }
  for (const [label, value] of Object.entries(rows)) console.log(`${label.padEnd(9)} ${value}`);
}
