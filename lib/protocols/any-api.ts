import { isObject } from "../json.js";
import { translateCount } from "./anthropic.js";
import { translateOllamaChat, translateOllamaGenerate } from "./ollama/generate.js";
import { translateChat } from "./openai/chat.js";
import { translateCompletion } from "./openai/completions.js";
import type { Translation } from "./protocol.js";
import { translateResponse } from "./responses/request.js";

const NO_MEMORY = { newId: () => "resp_", find: () => undefined, keep() {} };

const TRANSLATORS = {
  chat: translateChat,
  completions: translateCompletion,
  responses: (body: unknown) => translateResponse(body, NO_MEMORY),
  anthropic: (body: unknown) => ({ requests: [translateCount(body).request] }),
  ollama: translateOllamaChat,
  "ollama-generate": translateOllamaGenerate,
};
export type Api = keyof typeof TRANSLATORS;

function apiOf(body: unknown): Api {
  if (!isObject(body)) return "chat";
  const has = (...keys: string[]): boolean => keys.some((key) => key in body);
  const objectsIn = (value: unknown): Record<string, unknown>[] => [value].flat().filter(isObject);
  const isOllama = has("options", "format", "keep_alive", "think", "raw");
  if (has("input", "instructions")) return "responses";
  if (!has("messages"))
    return isOllama || has("system", "context") ? "ollama-generate" : has("prompt") ? "completions" : "chat";
  const blocks = objectsIn(body.messages).flatMap(({ content }) => objectsIn(content));
  const isAnthropic =
    has("system", "output_config") ||
    objectsIn(body.tools).some((tool) => "input_schema" in tool) ||
    blocks.some(({ type }) => type === "tool_use" || type === "tool_result");
  return isAnthropic ? "anthropic" : isOllama ? "ollama" : "chat";
}

/** The first request in a body that came without its route. By default its fields tell the API. */
export function requestIn(body: unknown, api = apiOf(body)): Translation["requests"][number] | undefined {
  return TRANSLATORS[api](body).requests[0];
}
