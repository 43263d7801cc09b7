import { z } from "zod";
import type { ChatRequest, Tool } from "../../chat/types.js";
import { invalidField, LlamaloopError, unsupportedField } from "../../errors.js";
import { isObject, jsonText } from "../../json.js";
import {
  effortOf,
  FormatField,
  GBNF,
  JsonObject,
  list,
  ModelName,
  optional,
  parseFields,
  SAMPLING_FIELDS,
  Stop,
  samplingOf,
  TEMPLATE_FIELDS,
  TokenLimit,
  unsupported,
} from "../fields.js";
import { OPENAI } from "../openai/errors.js";
import {
  CustomFields,
  customTool,
  FunctionFields,
  qualifiedName,
  ToolChoiceField,
} from "../openai/messages.js";
import { type Frame, type Protocol, type Translation, unixTime } from "../protocol.js";
import { ItemField } from "./items.js";
import { itemId, responseIdOf, type StoredResponse } from "./store.js";
import { type DeclaredTools, ResponseWriter } from "./writer.js";

export const RESPONSES: Protocol = { ...OPENAI, name: "responses", framing: "events" };

const OwnTool = z.discriminatedUnion("type", [
  FunctionFields.extend({ type: z.literal("function") }),
  CustomFields.extend({ type: z.literal("custom") }),
]);
const ToolField = z.discriminatedUnion(
  "type",
  [
    ...OwnTool.options,
    z.object({ type: z.literal("namespace"), name: z.string(), tools: list(OwnTool) }),
    z.object({ type: z.enum(["web_search", "web_search_preview"]) }),
  ],
  "only function, custom and namespace tools are supported",
);

const Fields = z.object({
  ...SAMPLING_FIELDS,
  ...TEMPLATE_FIELDS,
  model: ModelName,
  input: optional(
    z.union(
      [z.string().transform((content) => [{ role: "user", content }]), list(JsonObject)],
      "expected a string or items",
    ),
  ),
  instructions: optional(z.string()),
  previous_response_id: optional(z.string()),
  tools: optional(list(ToolField)),
  tool_choice: optional(ToolChoiceField),
  parallel_tool_calls: optional(z.boolean()),
  text: optional(z.object({ format: optional(FormatField) })),
  reasoning: optional(z.object({ effort: optional(z.string()) })),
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
  grammar: GBNF,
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
  store: true,
  background: false,
  metadata: {},
};

function toolsOf(declared: z.output<typeof ToolField>[]): { tools: Tool[]; names: DeclaredTools } {
  const own = declared.flatMap((entry): { tool: z.output<typeof OwnTool>; namespace?: string }[] => {
    if (entry.type === "namespace") return entry.tools.map((tool) => ({ tool, namespace: entry.name }));
    return entry.type === "function" || entry.type === "custom" ? [{ tool: entry }] : [];
  });
  // Coding agents always list web search beside their own tools, and work without it.
  if (own.length === 0 && declared.length > 0) throw unsupportedField("tools", "web search is not supported");
  const names: DeclaredTools = new Map();
  const tools = own.map(({ tool, namespace }): Tool => {
    const name = qualifiedName(namespace, tool.name);
    names.set(name, { name: tool.name, namespace, isCustom: tool.type === "custom" });
    return tool.type === "custom"
      ? customTool({ ...tool, name })
      : { name, description: tool.description, parameters: tool.parameters };
  });
  return { tools, names };
}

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
const messagesOf = (items: Frame[]): ChatRequest["messages"] => parseFields(Items, { input: items }).input;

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
  const { tools, names } = toolsOf(fields.tools ?? []);
  const request: ChatRequest = {
    messages: [{ role: "system", content: fields.instructions ?? "" }, ...history],
    tools,
    toolChoice: fields.tool_choice,
    parallelCalls: fields.tool_choice?.isSingle ? false : fields.parallel_tool_calls,
    format: fields.text?.format,
    reasoning: { ...effortOf(fields.reasoning?.effort), budgetTokens: fields.reasoning_budget_tokens },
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
    const written = new ResponseWriter(base, names, fields.generate === false, () => {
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
    requests: [request],
    writer: ({ model }) => writer(model),
  };
}
