import { z } from "zod";
import type { ChatEvent, ChatRequest } from "../../chat/types.js";
import { unsupportedField } from "../../errors.js";
import {
  list,
  optional,
  parseFields,
  reasoningOf,
  TEMPLATE_FIELDS,
  TRUNCATION_FIELDS,
  truncates,
  unsupported,
} from "../fields.js";
import type { Frame, Translation } from "../protocol.js";
import { listedTools } from "../tools.js";
import { CommonFields, choiceRequests, choicesWriter } from "./choices.js";
import { callFrame, chatHistory, MessageField, ToolChoiceField, ToolField } from "./messages.js";

const Fields = CommonFields.extend({
  ...TEMPLATE_FIELDS,
  ...TRUNCATION_FIELDS,
  messages: list(MessageField, 1),
  tools: optional(list(ToolField)),
  tool_choice: optional(ToolChoiceField),
  parallel_tool_calls: optional(z.boolean()),
  logprobs: optional(z.boolean()),
  top_logprobs: optional(z.int().min(0)),
  add_generation_prompt: optional(z.boolean()),
  functions: unsupported("this field is retired; use tools"),
  audio: unsupported("audio is not supported"),
  web_search_options: unsupported("web search is not supported"),
});

export function translateChat(body: unknown): Translation & { requests: ChatRequest[] } {
  const fields = parseFields(Fields, body);
  const wantsLogprobs = fields.logprobs ?? Boolean(fields.top_logprobs);
  if (fields.add_generation_prompt === false && fields.messages.at(-1)?.role !== "assistant")
    throw unsupportedField("add_generation_prompt", "only an assistant's message can be continued");
  const [messages, tools] = [chatHistory(fields.messages), listedTools(fields.tools, fields.tool_choice)];
  const requests = choiceRequests(fields).map((request) => ({
    ...request,
    messages,
    tools,
    truncate: truncates(fields),
    toolChoice: fields.tool_choice,
    parallelCalls: fields.tool_choice?.isSingle ? false : fields.parallel_tool_calls,
    topLogprobs: wantsLogprobs ? (fields.top_logprobs ?? 0) : undefined,
    reasoning: reasoningOf(fields),
    templateVariables: fields.chat_template_kwargs,
  }));
  const customTools = new Set(tools.filter(({ custom }) => custom).map(({ name }) => name));
  // A custom tool's input is text, not JSON, so its call goes out whole.
  const isInCustomCall: boolean[] = [];

  function delta(event: ChatEvent, choice: number): Frame | undefined {
    switch (event.type) {
      case "text":
        return { content: event.text };
      case "reasoning":
        return { reasoning_content: event.text };
      case "call-start":
        isInCustomCall[choice] = customTools.has(event.name);
        return isInCustomCall[choice]
          ? undefined
          : { tool_calls: [{ index: event.index, ...callFrame({ ...event, arguments: "" }) }] };
      case "call-arguments":
        return isInCustomCall[choice]
          ? undefined
          : { tool_calls: [{ index: event.index, function: { arguments: event.text } }] };
      case "call-end":
        return isInCustomCall[choice]
          ? { tool_calls: [{ index: event.index, ...callFrame(event.call, true) }] }
          : undefined;
      case "done":
        return {};
    }
  }

  return {
    model: fields.model,
    stream: fields.stream ?? false,
    requests,
    writer: (context) =>
      choicesWriter(fields, requests.length, context, {
        idPrefix: "chatcmpl-",
        object: "chat.completion",
        chunkObject: "chat.completion.chunk",
        silence: { delta: {} },
        opening: { delta: { role: "assistant", content: "" } },
        chunk(event, choice) {
          const change = delta(event, choice);
          if (event.logprobs)
            return { delta: change ?? {}, logprobs: { content: event.logprobs, refusal: null } };
          return change && { delta: change };
        },
        whole: ({ text, reasoning, calls, logprobs }) => ({
          message: {
            role: "assistant",
            content: text || (calls.length > 0 ? null : ""),
            refusal: null,
            ...(reasoning && { reasoning_content: reasoning }),
            ...(calls.length > 0 && {
              tool_calls: calls.map((call) => callFrame(call, customTools.has(call.name))),
            }),
          },
          logprobs: wantsLogprobs ? { content: logprobs, refusal: null } : null,
        }),
      }),
  };
}
