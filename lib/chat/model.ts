import { readFile } from "node:fs/promises";
import { Engine, type EngineOptions, type LoadControls } from "../engine/engine.js";
import { invalidField, LlamaloopError, messageOf, unsupportedField } from "../errors.js";
import { GENERIC } from "./dialects/catalog.js";
import { replyGrammar } from "./grammar.js";
import { Grammars } from "./grammars.js";
import { IdlePrefill } from "./idle-prefill.js";
import { checkGeneration, checkTools } from "./limits.js";
import type { ReplyPlan } from "./plan.js";
import { contextExceeded, Prompts, type RenderedPrompt } from "./prompt.js";
import { type ReplyJob, ReplyRun } from "./reply.js";
import { resolveSampling } from "./sampling.js";
import { ChatTemplate, unguarded } from "./template/template.js";
import type { Accepted, ChatRequest, CompletionRequest, GenerationRequest, Tool } from "./types.js";

/** More than any template's generation prompt, which the next turn's prompt may spell otherwise. */
const GENERATION_PROMPT_TOKENS = 12;

export interface ModelOptions extends EngineOptions {
  /** A Jinja file to use in place of the model's own template. */
  chatTemplate?: string | undefined;
}

async function loadTemplate(
  { facts, vocabulary }: Engine,
  file: string | undefined,
): Promise<ChatTemplate | undefined> {
  const { metadata, kind } = facts;
  if (kind !== "text") return undefined;
  const source = file
    ? new TextDecoder().decode(await readFile(file))
    : (metadata["tokenizer.chat_template.tool_use"] ?? metadata["tokenizer.chat_template"]);
  if (source === undefined) return undefined;
  return new ChatTemplate(source, {
    bos_token: vocabulary.text(facts.bos),
    eos_token: vocabulary.text(facts.eos),
  });
}

function callableTools({ tools = [], toolChoice }: ChatRequest): Tool[] {
  checkTools(tools);
  const unknown = toolChoice?.names?.find((name) => !tools.some((tool) => tool.name === name));
  if (unknown !== undefined) throw invalidField("tool_choice", `"${unknown}" is not among the tools`);
  const callable =
    toolChoice?.mode === "none" ? [] : tools.filter(({ name }) => toolChoice?.names?.includes(name) ?? true);
  if (toolChoice?.mode === "required" && callable.length === 0) {
    throw invalidField("tool_choice", "a call is required, but there are no tools");
  }
  return callable;
}

/** A loaded model that takes requests and gives events. Protocols and the library sit on this. */
export class ChatModel {
  readonly #prompts: Prompts;
  readonly #grammars: Grammars;
  readonly #idle: IdlePrefill;

  constructor(
    readonly engine: Engine,
    readonly template: ChatTemplate | undefined,
  ) {
    this.#prompts = new Prompts(engine);
    this.#grammars = new Grammars(engine);
    this.#idle = new IdlePrefill(engine, this.#prompts);
  }

  static async load(
    path: string,
    options: ModelOptions & LoadControls = {},
    onProgress?: (fraction: number) => void,
  ): Promise<ChatModel> {
    const engine = await Engine.load(path, options, onProgress);
    try {
      const template = await loadTemplate(engine, options.chatTemplate);
      engine.start(template?.markup ?? "");
      return new ChatModel(engine, template);
    } catch (cause) {
      await engine.close();
      const problem = `cannot use the chat template of ${options.chatTemplate ?? path}: ${messageOf(cause)}`;
      throw new LlamaloopError("model_unusable", problem, { cause });
    }
  }

  /** Rejects if the request is at fault. After that, failures come through the events. */
  async chat(request: ChatRequest, signal?: AbortSignal): Promise<Accepted> {
    const { scope = "" } = request;
    const { prompt, plan, needsGrammar } = this.#plan(request);
    const { levers, facts } = this.engine;
    const tokenizing = this.#prompts.tokenizeWithinReason(prompt.text);
    const writesJson =
      typeof plan.answer === "object" || (plan.tools.length > 0 && plan.dialect.codec.escapesStrings);
    const hasStablePrefix =
      levers.reuse === "shared" && (prompt.history.system !== "" || plan.tools.length > 0);
    const [tokens, grammar, stablePrefix, draftHints, prefill] = await Promise.all([
      tokenizing,
      needsGrammar ? this.#grammars.compile(scope, plan) : undefined,
      hasStablePrefix ? this.#prompts.stablePrefix(prompt, tokenizing) : 0,
      levers.drafts && writesJson ? this.#prompts.draftHints(prompt.history) : new Int32Array(),
      prompt.prefill
        ? this.engine.tokenize([
            ...this.engine.vocabulary.split(plan.dialect.answerOpen ?? ""),
            prompt.prefill,
          ])
        : undefined,
    ]);
    if (prefill && grammar && this.engine.fit(grammar, prefill) === "none") {
      throw invalidField(
        "messages",
        "the last assistant message is not a start that tool_choice and the response format allow",
      );
    }
    const turnStart = tokens.length - GENERATION_PROMPT_TOKENS;
    const checkpoints = facts.canRewind
      ? []
      : [stablePrefix, ...(turnStart > stablePrefix ? [turnStart] : [])];
    const extras = { grammar, stablePrefix, draftHints, checkpoints };
    const job = { plan, prefill: [...(prefill ?? [])], reasoningBudget: request.reasoning?.budgetTokens };
    const accepted = this.#accept(request, tokens, extras, job, signal);
    const mayRewrite = levers.reuse === "shared" && this.template?.traits.reasoning;
    return mayRewrite ? { ...accepted, events: this.#idle.after(accepted.events, scope, prompt) } : accepted;
  }

  async complete(request: CompletionRequest, signal?: AbortSignal): Promise<Accepted> {
    this.#checkWritesText();
    const { scope = "" } = request;
    const answer = this.#grammars.answer(scope, request.format);
    const plan: ReplyPlan = {
      dialect: GENERIC,
      reasoning: undefined,
      tools: [],
      parallelCalls: false,
      answer,
    };
    const [tokens, grammar] = await Promise.all([
      this.#completionTokens(request),
      answer === "text" ? undefined : this.#grammars.compile(scope, plan),
    ]);
    if (tokens.length === 0) throw invalidField("prompt", "must not be empty");
    return this.#accept(
      request,
      tokens,
      { grammar },
      { plan, prefill: [], reasoningBudget: undefined },
      signal,
    );
  }

  async countTokens(request: ChatRequest): Promise<number> {
    const { text, prefill } = this.#plan(request).prompt;
    const parts = await Promise.all([this.#prompts.tokenize(text), this.engine.tokenize([prefill])]);
    return parts[0].length + parts[1].length;
  }

  /** The exact prompt and grammar that `request` gets. */
  async explain(
    request: ChatRequest,
  ): Promise<{ prompt: string; tokens: number[]; grammar: string | undefined }> {
    const { prompt, plan, needsGrammar } = this.#plan(request);
    if (needsGrammar) await this.#grammars.compile(request.scope ?? "", plan);
    return {
      prompt: unguarded(prompt.text) + prompt.prefill,
      tokens: [
        ...(await this.#prompts.tokenize(prompt.text)),
        ...(await this.engine.tokenize([prompt.prefill])),
      ],
      grammar: needsGrammar ? replyGrammar(plan, this.engine.vocabulary) : undefined,
    };
  }

  close(): Promise<void> {
    return this.engine.close();
  }

  #checkWritesText(): void {
    const { kind } = this.engine.facts;
    if (kind !== "text") throw unsupportedField("model", `it is a model for ${kind}, and writes no text`);
  }

  #plan(request: ChatRequest): { prompt: RenderedPrompt; plan: ReplyPlan; needsGrammar: boolean } {
    this.#checkWritesText();
    if (!this.template) {
      throw unsupportedField(
        "model",
        "it has no chat template; give one with --chat-template, or use /v1/completions",
      );
    }
    const { scope = "", toolChoice, format } = request;
    const { dialect, abilities } = this.template.traits;
    const tools = callableTools(request).map((tool) => this.#grammars.tool(scope, tool));
    const prompt = this.#prompts.render(this.template, request);
    const plan: ReplyPlan = {
      dialect,
      reasoning: prompt.reasoning,
      tools,
      parallelCalls: (request.parallelCalls ?? true) && abilities.parallelCalls,
      answer: toolChoice?.mode === "required" ? "none" : this.#grammars.answer(scope, format),
    };
    // With calls in sight, a model writes more of them even when it has no tools.
    const mayImitate = request.tools?.length || prompt.history.turns.some(({ calls }) => calls.length > 0);
    const mustNotReason = this.template.traits.reasoning && !prompt.reasoning;
    return { prompt, plan, needsGrammar: Boolean(mayImitate || format || mustNotReason) };
  }

  async #completionTokens({ prompt, suffix }: CompletionRequest): Promise<Int32Array> {
    const { vocabulary, facts } = this.engine;
    if (typeof prompt !== "string") {
      if (prompt.every((token) => token >= 0 && token < vocabulary.size)) return Int32Array.from(prompt);
      throw invalidField("prompt", `a token is outside the vocabulary of ${vocabulary.size}`);
    }
    // A raw prompt is its own template, so here the text of a control token is that token.
    if (!suffix) return this.#prompts.tokenizeWithinReason(prompt);
    if (facts.infill.includes(-1))
      throw unsupportedField("suffix", "this model has no fill-in-the-middle tokens");
    const [before = -1, after = -1, middle = -1] = facts.infill;
    return this.engine.tokenize([...facts.opening, before, prompt, after, suffix, middle]);
  }

  #accept(
    request: GenerationRequest,
    prompt: Int32Array,
    extras: Partial<ReplyJob["request"]>,
    job: Omit<ReplyJob, "request" | "stop">,
    signal: AbortSignal | undefined,
  ): Accepted {
    checkGeneration(request);
    this.#idle.giveWay();
    const { facts } = this.engine;
    const promptTokens = prompt.length + job.prefill.length;
    if (promptTokens >= facts.contextTokens) throw contextExceeded(promptTokens, facts.contextTokens);
    const generate = {
      ...extras,
      prompt,
      scope: request.scope ?? "",
      maxTokens: Math.min(request.maxTokens ?? Infinity, facts.contextTokens),
      sampling: resolveSampling(request.sampling, facts),
      topLogprobs: request.topLogprobs ?? -1,
    };
    const run = new ReplyRun(this.engine, { ...job, request: generate, stop: request.stop ?? [] }, signal);
    return { promptTokens, events: run.events() };
  }
}
