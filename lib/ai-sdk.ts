import type {
  LanguageModelV3,
  LanguageModelV3CallOptions,
  LanguageModelV3Content,
  LanguageModelV3GenerateResult,
  LanguageModelV3Message,
  LanguageModelV3StreamPart,
  LanguageModelV3ToolResultOutput,
} from "@ai-sdk/provider";
import { Reply } from "./chat/fold.js";
import type { ChatEvent, ChatRequest, Done, Message, ToolCall } from "./chat/types.js";
import { unsupportedField } from "./errors.js";
import type { Model } from "./model.js";
import { historyOf, readContent, readResult, type WireMessage } from "./protocols/content.js";

function resultOf(output: LanguageModelV3ToolResultOutput): Pick<Message, "content" | "images"> {
  if (output.type === "execution-denied")
    return { content: `Error: the call was not allowed. ${output.reason ?? ""}`.trim() };
  if (output.type === "content") return readResult(output.value, "output");
  const text = typeof output.value === "string" ? output.value : JSON.stringify(output.value);
  return { content: output.type.startsWith("error") ? `Error: ${text}` : text };
}

function messagesOf({ role, content }: LanguageModelV3Message): WireMessage[] {
  if (role === "system") return [{ role, content }];
  if (role === "user") return [{ role, content: "", ...readContent(content) }];
  return content.flatMap((part): Message[] => {
    switch (part.type) {
      case "text":
        return [{ role: "assistant", content: part.text }];
      case "reasoning":
        return [{ role: "assistant", content: "", reasoning: part.text }];
      case "tool-call":
        return [
          {
            role: "assistant",
            content: "",
            calls: [{ id: part.toolCallId, name: part.toolName, arguments: part.input }],
          },
        ];
      case "tool-result":
        return [{ role: "tool", callId: part.toolCallId, name: part.toolName, ...resultOf(part.output) }];
      default:
        return [];
    }
  });
}

function requestOf(options: LanguageModelV3CallOptions): ChatRequest {
  const { temperature, topP, topK, presencePenalty, frequencyPenalty, seed, toolChoice, responseFormat } =
    options;
  return {
    messages: historyOf("prompt", options.prompt.map(messagesOf)),
    tools: options.tools?.map((tool) => {
      if (tool.type !== "function")
        throw unsupportedField("tools", `the provider tool ${tool.name} is not supported`);
      return { name: tool.name, description: tool.description, parameters: tool.inputSchema };
    }),
    toolChoice:
      toolChoice?.type === "tool"
        ? { mode: "required", names: [toolChoice.toolName] }
        : { mode: toolChoice?.type ?? "auto" },
    parallelCalls: toolChoice?.type !== "tool",
    format: responseFormat?.type === "json" ? { type: "json", schema: responseFormat.schema } : undefined,
    maxTokens: options.maxOutputTokens,
    stop: options.stopSequences,
    sampling: { temperature, topP, topK, presencePenalty, frequencyPenalty, seed },
  };
}

function ending({ reason, usage }: Done): Pick<LanguageModelV3GenerateResult, "finishReason" | "usage"> {
  const { promptTokens, cachedTokens, completionTokens, reasoningTokens } = usage;
  return {
    finishReason: { unified: reason === "tool_calls" ? "tool-calls" : reason, raw: reason },
    usage: {
      inputTokens: {
        total: promptTokens,
        noCache: promptTokens - cachedTokens,
        cacheRead: cachedTokens,
        cacheWrite: undefined,
      },
      outputTokens: {
        total: completionTokens,
        text: completionTokens - reasoningTokens,
        reasoning: reasoningTokens,
      },
    },
  };
}

function callPart({
  id,
  name,
  arguments: input,
}: ToolCall): LanguageModelV3Content & LanguageModelV3StreamPart {
  return { type: "tool-call", toolCallId: id, toolName: name, input };
}

async function* streamParts(events: AsyncIterable<ChatEvent>): AsyncGenerator<LanguageModelV3StreamPart> {
  yield { type: "stream-start", warnings: [] };
  let open: { kind: "text" | "reasoning" | "tool-input"; id: string } | undefined;
  for await (const event of events) {
    if (open && event.type !== open.kind && event.type !== "call-arguments") {
      yield { type: `${open.kind}-end`, id: open.id };
      open = undefined;
    }
    if (event.type === "text" || event.type === "reasoning") {
      if (!open) yield { type: `${event.type}-start`, id: event.type };
      open = { kind: event.type, id: event.type };
      yield { type: `${event.type}-delta`, id: event.type, delta: event.text };
    } else if (event.type === "call-start") {
      open = { kind: "tool-input", id: event.id };
      yield { type: "tool-input-start", id: event.id, toolName: event.name };
    } else if (event.type === "call-arguments") {
      yield { type: "tool-input-delta", id: open?.id ?? "", delta: event.text };
    } else if (event.type === "call-end") {
      yield callPart(event.call);
    } else if (event.type === "done") {
      yield { type: "finish", ...ending(event) };
    }
  }
}

/** A loaded model as a language model of the Vercel AI SDK. It runs in this process, with no port. */
export function llamaloop({ info, core: { model } }: Model): LanguageModelV3 {
  return {
    specificationVersion: "v3",
    provider: "llamaloop",
    modelId: info.name,
    supportedUrls: {},
    async doGenerate(options) {
      const reply = await Reply.of((await model.chat(requestOf(options), options.abortSignal)).events);
      const said = (["reasoning", "text"] as const)
        .filter((type) => reply[type])
        .map((type) => ({ type, text: reply[type] }));
      return { content: [...said, ...reply.calls.map(callPart)], ...ending(reply.done), warnings: [] };
    },
    async doStream(options) {
      const { events } = await model.chat(requestOf(options), options.abortSignal);
      return { stream: ReadableStream.from(streamParts(events)) };
    },
  };
}
