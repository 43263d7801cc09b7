import { embed, rerank } from "./chat/embeddings.js";
import { ChatModel } from "./chat/model.js";
import type { ChatEvent } from "./chat/types.js";
import { runChat } from "./client/agent.js";
import type { ChatOptions, ChatRun, EmbedOptions, LanguageModel } from "./client/types.js";
import { invalidField } from "./errors.js";
import { type ModelCard, modelCard } from "./models/card.js";
import { modelFiles, type NamedOptions } from "./models/companions.js";
import type { FetchOptions } from "./models/progress.js";
import { type LocalModel, resolveDefaultModel, resolveModel } from "./models/resolve.js";
import { translateChat } from "./protocols/openai/chat.js";

export interface LoadOptions extends NamedOptions, FetchOptions {}

/** A model in this process. Its chats run side by side and share their prefixes. */
export class Model implements LanguageModel, AsyncDisposable {
  constructor(
    readonly info: ModelCard,
    /** @internal For the router and the AI SDK provider, which share the model. */
    readonly core: { local: LocalModel; model: ChatModel },
  ) {}

  chat<Output = unknown>(options: ChatOptions<Output>): ChatRun<Output> {
    const { model } = this.core;
    return runChat(async function* (body, signal): AsyncGenerator<ChatEvent> {
      for (const request of translateChat(body).requests) yield* (await model.chat(request, signal)).events;
    }, options);
  }

  async embed(texts: string[], options?: EmbedOptions): Promise<Float32Array[]> {
    return (await embed(this.core.model.engine, texts, options)).vectors;
  }

  async rerank(
    query: string,
    documents: string[],
    options?: Omit<EmbedOptions, "dimensions">,
  ): Promise<number[]> {
    return (await rerank(this.core.model.engine, query, documents, options)).scores;
  }

  /** Running chats fail. A model that is never closed does not keep the process alive. */
  close(): Promise<void> {
    return this.core.model.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

/** Loads a profile, a hub repository, a GGUF file or a folder of safetensors; or the default model. */
export async function load(model?: string, options: LoadOptions = {}): Promise<Model> {
  for (const name of ["context", "pool", "threads"] as const) {
    const value = options[name] ?? 1;
    if (!Number.isInteger(value) || value < 1 || value > (name === "threads" ? 512 : 2 ** 24)) {
      throw invalidField(name, `${value} is not a usable number`);
    }
  }
  const { onNotice = process.emitWarning, onProgress } = options;
  const local = await (model === undefined
    ? resolveDefaultModel(onNotice, options)
    : resolveModel(model, options));
  const files = await modelFiles(local, options);
  const loaded = await ChatModel.load(local.path, { ...options, ...files }, (completed) =>
    onProgress?.({ stage: "load", name: local.name, completed, total: 1 }),
  );
  return new Model(await modelCard(local, loaded), { local, model: loaded });
}
