// The interface that a local model and a remote server share. Nothing in this folder needs Node.

import type { StandardSchemaV1 } from "@standard-schema/spec";
import type { ChatEvent, Done, Usage } from "../chat/types.js";

/** A zod or other Standard Schema, or a plain JSON Schema. */
export type Schema<T = unknown> = StandardSchemaV1<unknown, T> | JsonSchema;
export type JsonSchema = { "~standard"?: never; [keyword: string]: unknown };

export interface Tool<Input = unknown> {
  description?: string;
  input?: Schema<Input>;
  /** What the model is shown, for a Standard Schema that cannot describe itself. */
  jsonSchema?: JsonSchema;
  /** Without it, a call ends the run and comes back in `toolCalls`. What it throws goes back to the model. It may give an image, or parts with one. */
  run?(input: Input, context: { signal: AbortSignal; callId: string }): unknown;
}

/** Infers `run`'s argument from `input`. */
export function tool<Input>(definition: Tool<Input>): Tool<Input> {
  return definition;
}

/** An image is a file's bytes, a Blob, a `file:` URL, or a string with a data URL or base64. */
export type ContentPart =
  | { type: "text"; text: string }
  | { type: "image"; image: Uint8Array | Blob | URL | string }
  | { type: "image_url"; image_url: { url: string } };

/** In OpenAI's shape. */
export interface ChatMessage {
  role: "system" | "developer" | "user" | "assistant" | "tool";
  content: string | ContentPart[] | null;
  reasoning_content?: string;
  tool_calls?: { id: string; type: "function"; function: { name: string; arguments: string } }[];
  tool_call_id?: string;
}

export interface ChatOptions<Output = unknown> {
  messages?: ChatMessage[];
  /** Added to `messages` as the user's. */
  prompt?: string | ContentPart[];
  tools?: Record<string, Tool>;
  /** "required" and a name hold for the first step only. */
  toolChoice?: "auto" | "none" | "required" | { name: string };
  parallelToolCalls?: boolean;
  output?: Schema<Output>;
  /** The most replies to ask for; 8 by default. Of several, the last may call no tool. */
  maxSteps?: number;
  /** For each step. */
  maxTokens?: number;
  temperature?: number;
  topP?: number;
  topK?: number;
  minP?: number;
  seed?: number;
  stop?: string[];
  /** `false` is "none", and `true` is "medium". Left out, the model's template decides. */
  reasoning?: boolean | "none" | "low" | "medium" | "high";
  /** Scales for the model's adapters, by their places in `lora`. Those left out are off; by default all are on. */
  lora?: { id: number; scale?: number }[];
  signal?: AbortSignal;
}

export interface ProposedCall {
  id: string;
  name: string;
  input: unknown;
}

export type RunEvent =
  | { type: "text" | "reasoning"; text: string }
  | { type: "toolCallDelta"; id: string; name: string; text: string }
  | ({ type: "toolCall" } & ProposedCall)
  | { type: "toolResult"; id: string; name: string; output?: unknown; error?: unknown };

export interface ChatResult<Output = unknown> {
  text: string;
  reasoning: string;
  /** The answer, checked against `output`. Undefined if the run ended in calls or at the token limit. */
  object: Output | undefined;
  /** Calls of tools that have no `run`. Answer each with a `tool` message, and chat again. */
  toolCalls: ProposedCall[];
  /** The whole conversation, ready to be continued. */
  messages: ChatMessage[];
  finishReason: "stop" | "length" | "tool_calls";
  steps: number;
  /** Of all steps. */
  usage: Usage;
}

/** It runs whether or not it is iterated. Leaving the loop early cancels it. */
export interface ChatRun<Output = unknown> extends AsyncIterable<RunEvent> {
  result: Promise<ChatResult<Output>>;
}

export interface EmbedOptions {
  dimensions?: number;
  /** Cut a text that is too long, which is otherwise refused. */
  truncate?: boolean;
  signal?: AbortSignal;
}

export interface LanguageModel {
  chat<Output = unknown>(options: ChatOptions<Output>): ChatRun<Output>;
  embed(texts: string[], options?: EmbedOptions): Promise<Float32Array[]>;
  /** One score for each document, in their order. */
  rerank(query: string, documents: string[], options?: Omit<EmbedOptions, "dimensions">): Promise<number[]>;
  close(): Promise<void>;
}

export interface FunctionTool {
  name: string;
  description?: string | undefined;
  parameters?: unknown;
}

/** A chat completions request. */
export interface StepRequest {
  messages: ChatMessage[];
  tools: { type: "function"; function: FunctionTool }[];
  response_format?: { type: "json_schema"; json_schema: { name: string; schema: unknown } } | undefined;
  max_tokens?: number | undefined;
  reasoning_effort?: string | undefined;
  [field: string]: unknown;
}

/** What a step reports. Timings are left out, as a remote server need not send them. */
export type StepEvent = Exclude<ChatEvent, Done> | Omit<Done, "timings">;

/** Makes one reply. */
export type Backend = (request: StepRequest, signal: AbortSignal) => AsyncIterable<StepEvent>;
