import { z } from "zod";
import type { ChatRequest } from "../../chat/types.js";
import { invalidField, LlamaloopError } from "../../errors.js";
import { isObject, jsonText } from "../../json.js";
import { historyOf, systemMessage } from "../content.js";
import {
  CONSTRAINT_FIELDS,
  FormatField,
  formatOf,
  JsonObject,
  list,
  ModelName,
  optional,
  parseFields,
  reasoningOf,
  SAMPLING_FIELDS,
  Stop,
  samplingOf,
  TEMPLATE_FIELDS,
  TokenLimit,
  TRUNCATION_FIELDS,
  truncates,
  unsupported,
} from "../fields.js";
import { OPENAI } from "../openai/errors.js";
import { ToolChoiceField } from "../openai/messages.js";
import { type Frame, type Protocol, type Translation, unixTime } from "../protocol.js";
import { listedTools } from "../tools.js";
import { ItemField } from "./items.js";
import { itemId, responseIdOf, type StoredResponse } from "./store.js";
import { isDeclared, ToolsField } from "./tools.js";
import { ResponseWriter } from "./writer.js";

export const RESPONSES: Protocol = { ...OPENAI, name: "responses", framing: "events" };

const Fields = z.object({
  ...SAMPLING_FIELDS,
  ...TEMPLATE_FIELDS,
  ...CONSTRAINT_FIELDS,
  ...TRUNCATION_FIELDS,
  model: ModelName,
  input: optional(
    z.union(
      [z.string().transform((content) => [{ role: "user", content }]), list(JsonObject)],
      "expected a string or items",
    ),
  ),
  instructions: optional(z.string()),
  previous_response_id: optional(z.string()),
  tools: optional(ToolsField),
  tool_choice: optional(ToolChoiceField),
  parallel_tool_calls: optional(z.boolean()),
  text: optional(z.object({ format: optional(FormatField) })),
  max_output_tokens: TokenLimit,
  top_logprobs: optional(z.int().min(0)),
  include: optional(list(z.string())),
  stop: Stop,
  stream: optional(z.boolean()),
  store: optional(z.boolean()),
  background: optional(z.boolean()),
  generate: optional(z.boolean()),
  conversation: unsupported("conversations are not supported; use previous_response_id"),
  prompt: unsupported("stored prompts are not supported"),
});

/** The request's fields that a response repeats, with their values when absent. */
const ECHOED = {
  instructions: null,
  previous_response_id: null,
  tools: [],
  tool_choice: "auto",
  parallel_tool_calls: true,
  text: { format: { type: "text" } },
  reasoning: null,
  max_output_tokens: null,
  temperature: null,
  top_p: null,
  truncation: "disabled",
  store: true,
  background: false,
  metadata: {},
};

/** Where one request finds earlier responses, and leaves its own. */
export interface ResponseMemory {
  newId(): string;
  find(id: string): StoredResponse | undefined;
  /** Called when the response starts and again when it ends. */
  keep(response: StoredResponse, isStored: boolean): void;
}

function resolveReference(item: Frame, index: number, memory: ResponseMemory): Frame {
  if (item.type !== "item_reference" && (item.type || item.role || !item.id)) return item;
  const owner = memory.find(responseIdOf(String(item.id)));
  const found = owner && [...owner.snapshot().output, ...owner.input].find(({ id }) => id === item.id);
  if (!found) throw invalidField(`input[${index}].id`, `the item ${item.id} is not stored here`);
  // The original would keep the body that it came in alive.
  return structuredClone(found);
}

function parentOf(id: string | undefined, memory: ResponseMemory): StoredResponse | undefined {
  const parent = id ? memory.find(id) : undefined;
  if (id && (!parent || parent.isRunning)) {
    const message = `Previous response with id '${id}' ${parent ? "has not ended" : "not found"}.`;
    throw new LlamaloopError("previous_response_not_found", message, { param: "previous_response_id" });
  }
  return parent;
}

function listedItem(item: Frame, id: string): Frame {
  const type = item.role === "assistant" ? "output_text" : "input_text";
  return {
    id,
    type: "message",
    ...item,
    ...(typeof item.content === "string" && { content: [{ type, text: item.content }] }),
  };
}

const Items = z.object({ input: list(ItemField) });
const messagesOf = (items: Frame[]): ChatRequest["messages"] =>
  historyOf(
    "input",
    parseFields(Items, { input: items }).input.map((item) => [item]),
  );

export interface ResponseTranslation extends Translation {
  requests: [ChatRequest];
  id: string;
  isBackground: boolean;
}

export function translateResponse(body: unknown, memory: ResponseMemory): ResponseTranslation {
  const fields = parseFields(Fields, body);
  const parent = parentOf(fields.previous_response_id, memory);
  const items = (fields.input ?? []).map((item, i) => resolveReference(item, i, memory));
  const history = [
    ...(parent ? [...parent.history, ...messagesOf(parent.snapshot().output)] : []),
    ...messagesOf(items),
  ];
  if (history.length === 0 && fields.generate !== false) throw invalidField("input", "is required");
  if (fields.background && fields.store === false) throw invalidField("background", "needs store");
  const tools = listedTools(fields.tools, fields.tool_choice);
  const known = [...history.flatMap(({ loads = [] }) => loads.filter(isDeclared)), ...tools];
  const style = {
    tools: new Map(known.map(({ name, declared }) => [name, declared])),
    onlyWarms: fields.generate === false,
    summarizes: isObject(body) && isObject(body.reasoning) && (body.reasoning.summary ?? "none") !== "none",
  };
  const request: ChatRequest = {
    messages: [systemMessage(fields.instructions ?? ""), ...history],
    tools,
    toolChoice: fields.tool_choice,
    parallelCalls: fields.tool_choice?.isSingle ? false : fields.parallel_tool_calls,
    format: formatOf(fields.text?.format, fields),
    truncate: truncates(fields),
    reasoning: reasoningOf(fields),
    templateVariables: fields.chat_template_kwargs,
    maxTokens: fields.generate === false ? 0 : fields.max_output_tokens,
    sampling: samplingOf(fields),
    stop: fields.stop,
    topLogprobs:
      fields.top_logprobs || (fields.include?.includes("message.output_text.logprobs") ? 0 : undefined),
  };
  const id = memory.newId();
  const echoed = Object.entries(ECHOED).map(([key, absent]) => [
    key,
    (isObject(body) ? body[key] : undefined) ?? absent,
  ]);
  // Any part of the body keeps the text of all of it alive.
  const referenced = items.filter((item, i) => item !== fields.input?.[i]);
  const ownCharacters = referenced.reduce((sum, item) => sum + jsonText(item).length, jsonText(body).length);

  function writer(model: string): ResponseWriter {
    const base = { id, object: "response", created_at: unixTime(), model, ...Object.fromEntries(echoed) };
    const isStored = fields.store ?? true;
    const written = new ResponseWriter(base, style, () => {
      Object.assign(record, {
        isRunning: false,
        characters: record.characters + JSON.stringify(written.whole().output).length,
      });
      memory.keep(record, isStored);
    });
    const record: StoredResponse = {
      id,
      snapshot: () => written.whole(),
      input: items.map((item, i) => listedItem(item, itemId("msg", id, `i${i}`))),
      history,
      characters: (parent?.characters ?? 0) + ownCharacters,
      isRunning: true,
    };
    memory.keep(record, isStored);
    return written;
  }

  const isBackground = fields.background ?? false;
  return {
    id,
    isBackground,
    model: fields.model,
    stream: fields.stream ?? false,
    // Codex compacts its history on this event, and takes a status for the end.
    streamsOverflow: fields.stream ?? false,
    requests: [request],
    writer: ({ model }) => writer(model),
  };
}
