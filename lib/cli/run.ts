import { fstatSync } from "node:fs";
import { readFile } from "node:fs/promises";
import type { ChatOptions, JsonSchema } from "../client/types.js";
import { invalidField, LlamaloopError, messageOf } from "../errors.js";
import { load, type Model } from "../model.js";
import { type ModelFlags, modelOptions, type SamplingFlags } from "./flags.js";
import { notify, readInput, readJson, withProgress } from "./terminal.js";

export interface TalkFlags extends ModelFlags, SamplingFlags {
  model?: string;
  image?: string[];
}

export async function imageParts(files: string[] = []): Promise<{ type: "image"; image: string }[]> {
  return Promise.all(
    files.map(async (file) => ({
      type: "image",
      image: await readFile(file, "base64").catch((error) =>
        Promise.reject(invalidField("--image", messageOf(error))),
      ),
    })),
  );
}

export function loadForCommand(flags: TalkFlags): Promise<Model> {
  return withProgress((onProgress) =>
    load(flags.model, { ...modelOptions(flags), onProgress, onNotice: notify }),
  );
}

export function samplingOptions({ temperature, maxTokens, seed }: SamplingFlags): ChatOptions {
  return { temperature, maxTokens, seed };
}

export async function run(
  words: string,
  flags: TalkFlags & { schema?: string; json?: boolean },
): Promise<void> {
  // Beside a prompt, only a pipe or a file is read: a parent's idle socket would never end.
  const input = fstatSync(0);
  const readsInput = words ? input.isFIFO() || input.isFile() : !process.stdin.isTTY;
  const prompt = [words, readsInput ? (await readInput("-")).trimEnd() : ""].filter(Boolean).join("\n\n");
  if (!prompt) throw invalidField("prompt", "give one as an argument or on standard input");
  const output = flags.schema
    ? ((await readJson(flags.schema)) as JsonSchema)
    : flags.json
      ? { type: "object" }
      : undefined;

  const images = await imageParts(flags.image);
  const model = await loadForCommand(flags);
  const reply = model.chat({
    ...samplingOptions(flags),
    messages: [{ role: "system", content: flags.system ?? "" }],
    prompt: [...images, { type: "text", text: prompt }],
    output,
  });
  for await (const event of reply) if (event.type === "text") process.stdout.write(event.text);
  process.stdout.write("\n");
  const { finishReason } = await reply.result;
  await model.close();
  if (finishReason !== "length") return;
  if (output) throw new LlamaloopError("schema_violation", "the token limit cut the JSON short");
  notify("The token limit cut the reply short.");
}
