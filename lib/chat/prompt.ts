import type { Engine } from "../engine/engine.js";
import { LlamaloopError } from "../errors.js";
import { jsonText } from "../json.js";
import type { PromptSource, SplitText } from "./compose/renderer.js";
import { paragraphs } from "./history.js";
import { toolSchema } from "./schema/source.js";
import type { ChatRequest, Message, Tool } from "./types.js";

export function contextExceeded(promptTokens: number, contextTokens: number, about = ""): LlamaloopError {
  const message = `the prompt has ${about}${promptTokens} tokens, which exceeds the available context size: this model's maximum context length is ${contextTokens} tokens, reply included`;
  return new LlamaloopError("context_length_exceeded", message, {
    param: "messages",
    promptTokens,
    contextTokens,
  });
}

function shownTool(tool: Tool): PromptSource["tools"][number] {
  const grammar = tool.custom?.grammar;
  const description = paragraphs(
    tool.description ?? "",
    grammar ? `The input must match this ${grammar.syntax} grammar:\n${grammar.definition}` : "",
  );
  return { name: tool.name, description, parameters: toolSchema(tool).json };
}

function withArgumentsAsText(message: Message): Message {
  if (message.role !== "assistant" || !message.calls) return message;
  const calls = message.calls.map((call) =>
    typeof call.arguments === "string" ? call : { ...call, arguments: jsonText(call.arguments) },
  );
  return { ...message, calls };
}

export function promptSource(request: ChatRequest): PromptSource {
  const { messages, tools = [], toolChoice, format, reasoning, templateVariables = {} } = request;
  const schema = format?.type === "json" && format.schema !== undefined ? jsonText(format.schema) : undefined;
  return {
    messages: messages.map(withArgumentsAsText),
    // Shown tools that it may not call, a model writes its call out as prose.
    tools: toolChoice?.mode === "none" ? [] : tools.map(shownTool),
    answer: format?.type === "json" ? { schema } : undefined,
    reasoning,
    variables: jsonText(templateVariables),
  };
}

/** A first token is added if the model wants one. A text that is far past the context is refused. */
export async function tokenizePrompt(engine: Engine, { spans, share }: SplitText): Promise<Int32Array> {
  const { opening, contextTokens } = engine.facts;
  const tokens = await engine.tokenize(spans[0] === opening[0] ? spans : [...opening, ...spans]);
  if (share === 1) return tokens;
  throw contextExceeded(Math.max(Math.round(tokens.length / share), contextTokens), contextTokens, "about ");
}

/** How many of a prompt's `tokens` lie within `text`, which it starts with. */
export function tokensOfStart({ vocabulary, facts }: Engine, text: string, tokens: Int32Array): number {
  const opening = Array.from(facts.opening, (token) => vocabulary.text(token)).join("");
  return vocabulary.tokensWithin(text.startsWith(opening) ? text : opening + text, tokens.subarray(0, -1));
}
