import type { MissReason, Sampling } from "../engine/addon.js";
import type { AdapterChoice } from "../engine/engine.js";

export interface Image {
  /** Stands for it in its message's text. */
  mark: string;
  /** The file, or its base64. */
  data: Uint8Array | string;
  /** Its place in the request. */
  param: string;
  /** The user has only just attached it, so an answer without it would be wrong. */
  isNeeded?: boolean | undefined;
}

/** Messages as a protocol hands them over. `normalizeHistory` makes them fit for a template. */
export type Message = (
  | { role: "system" | "user"; content: string }
  | { role: "assistant"; content: string; reasoning?: string | undefined; calls?: PastCall[] | undefined }
  | { role: "tool"; content: string; callId?: string | undefined; name?: string | undefined }
) & {
  /** Tools that are shown here, not with the request's own, so that the prompt before them stays as it was. */
  loads?: Tool[] | undefined;
  images?: Image[] | undefined;
};

export interface PastCall {
  id?: string | undefined;
  name: string;
  /** An object, or its JSON text. */
  arguments: unknown;
}

export interface TextGrammar {
  syntax: "lark" | "regex";
  definition: string;
}

export interface Tool {
  name: string;
  description?: string | undefined;
  /** A JSON Schema. */
  parameters?: unknown;
  /** A custom tool takes text, which the model writes as the argument `input`. */
  custom?: { grammar?: TextGrammar | undefined } | undefined;
}

export interface ToolChoice {
  mode: "auto" | "none" | "required";
  /** The tools that may be called. All of them stay in the prompt, so that its cache holds. */
  names?: string[] | undefined;
}

export type Format = { type: "json"; schema?: unknown } | { type: "grammar"; grammar: TextGrammar };

export type SamplingOptions = { [Key in keyof Sampling]?: Sampling[Key] | undefined } & {
  lora?: AdapterChoice | undefined;
};

export interface Reasoning {
  /** Left out, the template's own default holds. */
  enabled?: boolean | undefined;
  effort?: string | undefined;
  budgetTokens?: number | undefined;
}

export interface GenerationRequest {
  /** Requests share cached text only within a scope: one for each API key. */
  scope?: string | undefined;
  maxTokens?: number | undefined;
  sampling?: SamplingOptions | undefined;
  stop?: string[] | undefined;
  /** Asks for logprobs, with this many alternatives for each token. */
  topLogprobs?: number | undefined;
  format?: Format | undefined;
}

/** What every chat protocol parses into. A last message from the assistant is continued, unless it is finished. */
export interface ChatRequest extends GenerationRequest {
  messages: Message[];
  tools?: Tool[] | undefined;
  toolChoice?: ToolChoice | undefined;
  parallelCalls?: boolean | undefined;
  reasoning?: Reasoning | undefined;
  templateVariables?: Record<string, unknown> | undefined;
  /** Lets the oldest whole turns be left out of a prompt that is too long. */
  truncate?: boolean | undefined;
}

/** Text to continue, with no template. With a suffix, the model fills in the middle. */
export interface CompletionRequest extends GenerationRequest {
  prompt: string | number[];
  suffix?: string | undefined;
}

export interface TokenLogprob {
  token: string;
  logprob: number;
  bytes: number[];
}

export interface Logprob extends TokenLogprob {
  top_logprobs: TokenLogprob[];
}

export interface ToolCall {
  id: string;
  name: string;
  /** JSON text that satisfies the tool's schema. */
  arguments: string;
}

export interface Usage {
  promptTokens: number;
  /** The part of `promptTokens` that was not evaluated. */
  cachedTokens: number;
  completionTokens: number;
  reasoningTokens: number;
}

/** Which of a request's parts some text of its prompt came from. */
export type PromptPart =
  | { part: "template" | "system" }
  | { part: "tool"; index: number }
  | { part: "message"; index: number; role: Message["role"] };

/** Why a prompt was not cached past `token`. It holds none of the prompt's text. */
export type CacheMiss = { reason: MissReason; token: number } & Partial<PromptPart>;

export interface Timings {
  queueMs: number;
  promptMs: number;
  predictedMs: number;
  forcedTokens: number;
  draftedTokens: number;
  acceptedTokens: number;
  /** The batches of the model that the reply was sampled from. */
  passes: number;
  /** How often a call or an answer failed its schema and was sampled again. */
  retries: number;
  cacheMiss?: CacheMiss | undefined;
}

export interface Done {
  type: "done";
  reason: "stop" | "length" | "tool_calls";
  stopString?: string | undefined;
  /** The last message was the assistant's, and was found to be finished: this reply does not continue it. */
  isNewTurn?: boolean | undefined;
  /** How many messages `truncate` left out. */
  truncatedMessages?: number | undefined;
  /** What of the request was not followed. They may quote it, and so are not for the log. */
  warnings?: string[] | undefined;
  usage: Usage;
  timings: Timings;
}

/** What every protocol writes from. A call that the token limit cuts short has no `call-end`. */
export type ChatEvent = (
  | { type: "reasoning" | "text"; text: string }
  | { type: "call-start"; index: number; id: string; name: string }
  | { type: "call-arguments"; index: number; text: string }
  | { type: "call-end"; index: number; call: ToolCall }
  | Done
) & { logprobs?: Logprob[] };

/** A request that has passed every check. Its work starts when `events` is read. */
export interface Accepted {
  promptTokens: number;
  events: AsyncIterable<ChatEvent>;
}
