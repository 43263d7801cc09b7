import { readFile } from "node:fs/promises";
import type { Grammar } from "../engine/addon.js";
import { Engine, type EngineOptions, type LoadControls } from "../engine/engine.js";
import { invalidField, LlamaloopError, messageOf, unsupportedField } from "../errors.js";
import { decodeText } from "../text.js";
import { Jobs } from "./compose/jobs.js";
import type { PromptSource, RenderedPrompt } from "./compose/renderer.js";
import { type RequestDefaults, withSettings } from "./defaults.js";
import { GENERIC } from "./dialects/catalog.js";
import { type CompiledPlan, Grammars } from "./grammars.js";
import { IdlePrefill } from "./idle-prefill.js";
import { ImageLayouts, type PromptImages } from "./images.js";
import { checkGeneration, contextExceeded, refuseFarPastContext } from "./limits.js";
import { Openings } from "./openings.js";
import type { CallableTool, ReplyPlan } from "./plan.js";
import { Layout, promptSource, textsOf, tokenizePrompt } from "./prompt.js";
import { type ReplyJob, ReplyRun } from "./reply.js";
import { resolveSampling } from "./sampling.js";
import { answerOf, type SchemaSource } from "./schema/source.js";
import { ChatTemplate } from "./template/template.js";
import { Toolbox } from "./tools.js";
import { truncated } from "./truncation.js";
import type {
  Accepted,
  ChatEvent,
  ChatRequest,
  CompletionRequest,
  GenerationRequest,
  SamplingOptions,
} from "./types.js";

const PLAIN_TEXT: ReplyPlan<never> = {
  dialect: GENERIC,
  reasoning: undefined,
  tools: [],
  parallelCalls: false,
  answer: "text",
};

export interface ModelOptions extends EngineOptions {
  /** A Jinja file to use in place of the model's own template. */
  chatTemplate?: string | undefined;
}

/** Options whose names have been resolved: `draft` and `mmproj` are files, or "off". */
export interface ModelFiles extends ModelOptions, LoadControls {
  defaults?: RequestDefaults | undefined;
}

async function loadTemplate(engine: Engine, file: string | undefined): Promise<ChatTemplate | undefined> {
  const { facts, vocabulary } = engine;
  const { metadata, kind } = facts;
  if (kind !== "text") return undefined;
  const source = file
    ? decodeText(await readFile(file))
    : (metadata["tokenizer.chat_template.tool_use"] ?? metadata["tokenizer.chat_template"]);
  if (source === undefined) return undefined;
  const specialTokens = { bos_token: vocabulary.text(facts.bos), eos_token: vocabulary.text(facts.eos) };
  return new ChatTemplate(...(await new Jobs(engine).run("probe", [source, specialTokens])));
}

/** `events`, or if the model ends the reply without a word, those that `otherwise` gives. */
async function* unlessEmpty(
  events: AsyncIterable<ChatEvent>,
  otherwise: () => Promise<AsyncIterable<ChatEvent>>,
): AsyncGenerator<ChatEvent> {
  let isEmpty = false;
  for await (const event of events) {
    isEmpty = event.type === "done" && event.reason === "stop" && event.usage.completionTokens === 0;
    if (!isEmpty) yield event;
  }
  if (isEmpty) yield* await otherwise();
}

/** A request that has been checked: what its prompt is made from, the tools that may be called, and all in sight. */
interface Reading {
  source: PromptSource;
  tools: CallableTool<SchemaSource>[];
  shown: string[];
  images: PromptImages;
}

type Choice = (sampling: SamplingOptions | undefined) => Accepted;

/** A loaded model that takes requests and gives events. Protocols and the library sit on this. */
export class ChatModel {
  readonly #jobs: Jobs;
  readonly #grammars: Grammars;
  readonly #openings: Openings;
  readonly #images: ImageLayouts;
  readonly #idle: IdlePrefill;

  constructor(
    readonly engine: Engine,
    readonly template: ChatTemplate | undefined,
    private readonly defaults: RequestDefaults = {},
  ) {
    this.#jobs = new Jobs(engine, template);
    this.#grammars = new Grammars(engine, this.#jobs);
    this.#openings = new Openings(engine, this.#jobs);
    this.#images = new ImageLayouts(engine);
    this.#idle = new IdlePrefill(engine, this.#jobs, template?.traits.reasoning !== undefined);
  }

  static async load(
    path: string,
    options: ModelFiles = {},
    onProgress?: (fraction: number) => void,
  ): Promise<ChatModel> {
    const engine = await Engine.load(path, options, onProgress);
    try {
      const template = await loadTemplate(engine, options.chatTemplate);
      engine.start(template?.markup ?? engine.facts.metadata["tokenizer.chat_template.rerank"] ?? "");
      return new ChatModel(engine, template, options.defaults);
    } catch (cause) {
      await engine.close();
      const problem = `cannot use the chat template of ${options.chatTemplate ?? path}: ${messageOf(cause)}`;
      throw new LlamaloopError("model_unusable", problem, { cause });
    }
  }

  /** Rejects if the request is at fault. After that, failures come through the events. */
  async chat(request: ChatRequest, signal?: AbortSignal): Promise<Accepted> {
    return (await this.prepare(request, signal))(request.sampling);
  }

  /** Does what all of a request's choices have in common. The result makes one choice. */
  async prepare(request: ChatRequest, signal?: AbortSignal): Promise<Choice> {
    this.#idle.giveWay();
    const { contextTokens } = this.engine.facts;
    const kept = request.truncate
      ? await truncated(request, contextTokens, (cut) => this.countTokens(cut, signal))
      : request;
    const reading = await this.#read(kept, signal);
    refuseFarPastContext(textsOf(reading.source), contextTokens);
    return this.#prepare(request, reading, signal);
  }

  async #prepare(request: ChatRequest, reading: Reading, signal: AbortSignal | undefined): Promise<Choice> {
    const { source, tools, images } = reading;
    const { engine } = this;
    const { levers, facts } = engine;
    const isShared = levers.reuse === "shared";
    const { prompt, tokenizing } = await this.#openings.render(request.scope ?? "", source, signal);
    // A prompt that turns out too long is not worth a grammar.
    if (prompt.text.length >= facts.contextTokens)
      this.#checkRoom(images.expand(await tokenizing).prompt.length);
    const dialect = this.template?.traits.dialect;
    const writesJson = request.format || (tools.length > 0 && dialect?.codec.escapesStrings);
    const [tokens, { plan, grammar, warnings }, draftHints, prefill] = await Promise.all([
      tokenizing,
      this.#plan(request, reading, prompt),
      levers.drafts && writesJson && prompt.escapedInput
        ? engine.tokenizeContinuation([prompt.escapedInput])
        : new Int32Array(),
      prompt.prefill.text ? engine.tokenizeContinuation(prompt.prefill.spans) : new Int32Array(),
    ]);
    const newTurn = (): Promise<Choice> =>
      this.#prepare(request, { ...reading, source: { ...source, startsNewTurn: true } }, signal);
    if (await this.#isFinished(prefill, plan, grammar)) return newTurn();
    const expanded = images.expand(tokens);
    this.#checkRoom(expanded.prompt.length + prefill.length);
    const layout = new Layout(engine, prompt, tokens, images);
    const extras = { grammar, draftHints, chunks: layout.chunks, images: expanded.images };
    // A trained model that calls again is polling.
    const repeatsBlindly = this.template?.traits.toolSupport === "generic" && plan.answer !== "none";
    const truncatedMessages = request.messages.length - source.messages.length;
    const job = {
      plan,
      prefill: [...prefill],
      reasoningBudget: request.reasoning?.budgetTokens,
      answered: repeatsBlindly ? prompt.answered : [],
      remarks: {
        ...(source.startsNewTurn && { isNewTurn: true }),
        ...(truncatedMessages > 0 && { truncatedMessages }),
        ...(warnings?.length && { warnings }),
      },
      layout,
    };
    return (sampling) => {
      const run = this.#accept({ ...request, sampling }, expanded.prompt, extras, job, signal);
      let events: Accepted["events"] = isShared ? this.#idle.after(run, source, images) : run.events();
      if (prefill.length > 0) events = unlessEmpty(events, async () => (await newTurn())(sampling).events);
      return { promptTokens: run.promptTokens, events };
    };
  }

  async complete(request: CompletionRequest, signal?: AbortSignal): Promise<Accepted> {
    this.#checkWritesText();
    checkGeneration(request);
    const [tokens, compiled] = await Promise.all([
      this.#completionTokens(request, signal),
      this.#completionPlan(request),
    ]);
    if (tokens.length === 0) throw invalidField("prompt", "must not be empty");
    this.#checkRoom(tokens.length);
    const job = { plan: compiled?.plan ?? PLAIN_TEXT, prefill: [] };
    const run = this.#accept(request, tokens, { grammar: compiled?.grammar }, job, signal);
    return { promptTokens: run.promptTokens, events: run.events() };
  }

  async countTokens(request: ChatRequest, signal?: AbortSignal): Promise<number> {
    const { parts } = await this.#inspect(request, signal);
    return parts.reduce((sum, { length }) => sum + length, 0);
  }

  /** The exact prompt and grammar that `request` gets. */
  async explain(
    request: ChatRequest | CompletionRequest,
  ): Promise<{ prompt: string; tokens: number[]; grammar: string | undefined }> {
    if (!("messages" in request)) {
      const tokens = [...(await this.#completionTokens(request, undefined))];
      const prompt = Buffer.concat(tokens.map((token) => this.engine.vocabulary.bytes(token))).toString();
      return { prompt, tokens, grammar: (await this.#completionPlan(request))?.lark };
    }
    const { reading, prompt, parts } = await this.#inspect(request);
    const { lark } = await this.#plan(request, reading, prompt);
    return {
      prompt: prompt.text + prompt.prefill.text,
      tokens: parts.flatMap((part) => [...part]),
      grammar: lark,
    };
  }

  close(): Promise<void> {
    return this.engine.close();
  }

  #checkWritesText(): void {
    const { kind } = this.engine.facts;
    if (kind !== "text") throw unsupportedField("model", `it is a model for ${kind}, and writes no text`);
  }

  async #read(given: ChatRequest, signal: AbortSignal | undefined): Promise<Reading> {
    this.#checkWritesText();
    checkGeneration(given);
    const { messages, images } = await this.#images.read(given.messages, given.scope ?? "", signal);
    const request = { ...given, messages };
    const toolbox = new Toolbox(request);
    const source = {
      ...promptSource(request, toolbox),
      imageMarks: images.marks,
      defaultSystem: this.defaults.system,
    };
    return { tools: toolbox.callable(request), shown: toolbox.names, source, images };
  }

  #checkRoom(promptTokens: number): void {
    const { contextTokens } = this.engine.facts;
    if (promptTokens >= contextTokens) throw contextExceeded(promptTokens, contextTokens);
  }

  async #inspect(
    request: ChatRequest,
    signal?: AbortSignal,
    startsNewTurn = false,
  ): Promise<{ reading: Reading; prompt: RenderedPrompt; parts: Int32Array[] }> {
    const reading = await this.#read(request, signal);
    const prompt = await this.#jobs.run("prompt", [{ ...reading.source, startsNewTurn }, "inspect"], signal);
    const parts = await Promise.all([
      tokenizePrompt(this.engine, prompt).then((tokens) => reading.images.expand(tokens).prompt),
      this.engine.tokenizeContinuation(prompt.prefill.spans),
    ]);
    if (parts[1].length > 0) {
      const { plan, grammar } = await this.#plan(request, reading, prompt);
      if (await this.#isFinished(parts[1], plan, grammar)) return this.#inspect(request, signal, true);
    }
    return { reading, prompt, parts };
  }

  /** Whether the grammar shows that the assistant's last message is no start of this reply. */
  async #isFinished(prefill: Int32Array, plan: ReplyPlan, grammar: Grammar | undefined): Promise<boolean> {
    if (prefill.length === 0 || !grammar) return false;
    const fit = await this.engine.fit(grammar, prefill);
    return fit === "none" || (fit === "whole" && plan.answer !== "text");
  }

  async #plan(
    request: ChatRequest,
    { tools, shown }: Reading,
    { reasoning, hasCalls }: RenderedPrompt,
  ): Promise<Partial<CompiledPlan> & { plan: ReplyPlan }> {
    const { scope = "", toolChoice, format, parallelCalls = true } = request;
    const traits = this.template?.traits;
    const text = { ...PLAIN_TEXT, dialect: traits?.dialect ?? GENERIC, reasoning };
    // With calls in sight, a model writes more of them even when it has no tools.
    const mayImitate = shown.length > 0 || hasCalls;
    const mustNotReason = traits?.reasoning && !reasoning;
    if (!mayImitate && !format && !mustNotReason) return { plan: text };
    return this.#grammars.compile(scope, {
      ...text,
      tools,
      barred: mayImitate && tools.length === 0 ? shown : undefined,
      parallelCalls: parallelCalls && Boolean(traits?.abilities.parallelCalls),
      answer: toolChoice?.mode === "required" ? "none" : answerOf(format),
    });
  }

  #completionPlan({ scope = "", format }: CompletionRequest): Promise<CompiledPlan> | undefined {
    return format && this.#grammars.compile(scope, { ...PLAIN_TEXT, answer: answerOf(format) });
  }

  async #completionTokens(
    { prompt, suffix }: CompletionRequest,
    signal: AbortSignal | undefined,
  ): Promise<Int32Array> {
    const { vocabulary, facts } = this.engine;
    if (typeof prompt !== "string") {
      if (prompt.every((token) => token >= 0 && token < vocabulary.size)) return Int32Array.from(prompt);
      throw invalidField("prompt", `a token is outside the vocabulary of ${vocabulary.size}`);
    }
    // A raw prompt is its own template, so here the text of a control token is that token.
    if (!suffix) return tokenizePrompt(this.engine, await this.#jobs.run("split", [prompt], signal));
    if (facts.infill.includes(-1))
      throw unsupportedField("suffix", "this model has no fill-in-the-middle tokens");
    const [before = -1, after = -1, middle = -1] = facts.infill;
    return this.engine.tokenize([...facts.opening, before, prompt, after, suffix, middle]);
  }

  #accept(
    given: GenerationRequest,
    prompt: Int32Array,
    extras: Partial<ReplyJob["request"]>,
    job: Omit<ReplyJob, "request" | "stop">,
    signal: AbortSignal | undefined,
  ): ReplyRun {
    this.#idle.giveWay();
    const { facts } = this.engine;
    const request = withSettings(given, this.defaults);
    const generate = {
      ...extras,
      prompt,
      scope: request.scope ?? "",
      maxTokens: Math.min(request.maxTokens ?? Infinity, facts.contextTokens),
      sampling: resolveSampling(request.sampling, facts),
      adapters: this.engine.adapterScales(request.sampling?.lora),
      topLogprobs: request.topLogprobs ?? -1,
    };
    return new ReplyRun(this.engine, { ...job, request: generate, stop: request.stop ?? [] }, signal);
  }
}
