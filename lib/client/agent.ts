import type { StandardJSONSchemaV1, StandardSchemaV1 } from "@standard-schema/spec";
import type { ToolCall } from "../chat/types.js";
import { invalidField, LlamaloopError, messageOf } from "../errors.js";
import { stringifyExact } from "../json.js";
import { Queue } from "../queue.js";
import { partsOf, withInlineImages } from "./images.js";
import type {
  Backend,
  ChatMessage,
  ChatOptions,
  ChatResult,
  ChatRun,
  ProposedCall,
  RunEvent,
  Schema,
  StepRequest,
} from "./types.js";

const DEFAULT_MAX_STEPS = 8;

function jsonSchemaOf(schema: Schema | undefined, param: string): unknown {
  const standard: (StandardSchemaV1.Props & Partial<StandardJSONSchemaV1.Props>) | undefined =
    schema?.["~standard"];
  if (!standard) return schema;
  if (!standard.jsonSchema)
    throw invalidField(param, `this ${standard.vendor} schema cannot describe itself; give a JSON Schema`);
  try {
    return standard.jsonSchema.input({ target: "draft-2020-12" });
  } catch (error) {
    throw invalidField(param, messageOf(error));
  }
}

/** The grammar has seen to the shape; this adds refinements, defaults and transforms. */
async function validated<T>(schema: Schema<T> | undefined, json: string): Promise<T> {
  const value = JSON.parse(json);
  const result: StandardSchemaV1.Result<T> = (await schema?.["~standard"]?.validate(value)) ?? { value };
  if (!result.issues) return result.value;
  const describe = ({ path = [], message }: StandardSchemaV1.Issue): string =>
    [path.map((step) => String(typeof step === "object" ? step.key : step)).join("."), message]
      .filter(Boolean)
      .join(": ");
  throw new LlamaloopError("schema_violation", result.issues.map(describe).join("; "));
}

function effortOf(reasoning: ChatOptions["reasoning"]): string | undefined {
  if (typeof reasoning === "boolean") return reasoning ? "medium" : "none";
  if (reasoning == null || typeof reasoning === "string") return reasoning;
  throw invalidField("reasoning", 'expected true, false, "none", "low", "medium" or "high"');
}

function abortable<T>(work: Promise<T>, signal: AbortSignal): Promise<T> {
  return new Promise((resolve, reject) => {
    signal.throwIfAborted();
    const abort = (): void => reject(signal.reason);
    signal.addEventListener("abort", abort);
    work.then(resolve, reject).finally(() => signal.removeEventListener("abort", abort));
  });
}

class AgentRun<Output> {
  #messages: ChatMessage[];
  readonly #usage = { promptTokens: 0, cachedTokens: 0, completionTokens: 0, reasoningTokens: 0 };

  constructor(
    private readonly backend: Backend,
    private readonly options: ChatOptions<Output>,
    private readonly signal: AbortSignal,
    private readonly emit: (event: RunEvent) => void,
  ) {
    const { messages = [], prompt } = options;
    this.#messages = [
      ...messages,
      ...(prompt === undefined ? [] : [{ role: "user" as const, content: prompt }]),
    ];
  }

  async run(): Promise<ChatResult<Output>> {
    const { maxSteps = DEFAULT_MAX_STEPS, toolChoice = "auto", output } = this.options;
    if (!(maxSteps >= 1)) throw invalidField("maxSteps", "must be at least 1");
    const request = this.#request();
    this.#messages = await Promise.all(this.#messages.map(withInlineImages));
    const first = typeof toolChoice === "object" ? { type: "function", name: toolChoice.name } : toolChoice;
    for (let steps = 1; ; steps++) {
      const tool_choice = steps === 1 ? first : steps < maxSteps ? "auto" : "none";
      const reply = await this.#step({ ...request, messages: [...this.#messages], tool_choice });
      if (reply.finishReason === "tool_calls" && reply.toolCalls.length === 0 && steps < maxSteps) continue;
      const object =
        output && reply.finishReason === "stop" ? await validated(output, reply.text) : undefined;
      return { ...reply, object, steps, messages: this.#messages, usage: this.#usage };
    }
  }

  #request(): StepRequest {
    const { tools = {}, output, reasoning, ...options } = this.options;
    return {
      messages: [],
      tools: Object.entries(tools).map(([name, { description, input, jsonSchema }]) => ({
        type: "function",
        function: { name, description, parameters: jsonSchema ?? jsonSchemaOf(input, `tools.${name}.input`) },
      })),
      response_format: output && {
        type: "json_schema",
        json_schema: { name: "output", schema: jsonSchemaOf(output, "output") },
      },
      parallel_tool_calls: options.parallelToolCalls,
      max_tokens: options.maxTokens,
      temperature: options.temperature,
      top_p: options.topP,
      top_k: options.topK,
      min_p: options.minP,
      seed: options.seed,
      stop: options.stop,
      lora: options.lora,
      reasoning_effort: effortOf(reasoning),
    };
  }

  async #step(
    request: StepRequest,
  ): Promise<Pick<ChatResult, "text" | "reasoning" | "toolCalls" | "finishReason">> {
    const said = { text: "", reasoning: "" };
    const calls: ToolCall[] = [];
    const outcomes: Promise<ChatMessage | ProposedCall>[] = [];
    let finishReason: ChatResult["finishReason"] | undefined;
    let isNewTurn: boolean | undefined;
    let current = { id: "", name: "" };
    for await (const event of this.backend(request, this.signal)) {
      if (event.type === "text" || event.type === "reasoning") {
        said[event.type] += event.text;
        this.emit({ type: event.type, text: event.text });
      } else if (event.type === "call-start") {
        current = { id: event.id, name: event.name };
      } else if (event.type === "call-arguments") {
        this.emit({ type: "toolCallDelta", ...current, text: event.text });
      } else if (event.type === "call-end") {
        calls.push(event.call);
        // A tool starts as soon as its call closes, while the model writes the next.
        outcomes.push(this.#answer(event.call));
      } else if (event.type === "done") {
        finishReason = event.reason;
        isNewTurn = event.isNewTurn;
        for (const key of Object.keys(this.#usage) as (keyof ChatResult["usage"])[])
          this.#usage[key] += event.usage[key];
      }
    }
    if (!finishReason)
      throw new LlamaloopError("connection_failed", "the reply ended before it was complete");

    const last = this.#messages.at(-1);
    const isContinued = last?.role === "assistant" && !last.tool_calls?.length && !isNewTurn;
    const start = isContinued ? this.#messages.pop() : undefined;
    const text =
      [start?.content ?? ""]
        .flat()
        .map((part) => (typeof part === "string" ? part : "text" in part ? part.text : ""))
        .join("") + said.text;
    const reasoning = (start?.reasoning_content ?? "") + said.reasoning;
    this.#messages.push({
      role: "assistant",
      content: text || (calls.length > 0 ? null : ""),
      ...(reasoning && { reasoning_content: reasoning }),
      ...(calls.length > 0 && {
        tool_calls: calls.map(({ id, ...called }) => ({ id, type: "function", function: called })),
      }),
    });
    const settled = await abortable(Promise.all(outcomes), this.signal);
    this.#messages.push(...settled.filter((outcome) => "role" in outcome));
    return {
      text,
      reasoning,
      finishReason,
      toolCalls: settled.filter((outcome) => "input" in outcome),
    };
  }

  async #answer({ id, name, arguments: json }: ToolCall): Promise<ChatMessage | ProposedCall> {
    const tool = this.options.tools?.[name];
    let isAnnounced = false;
    try {
      const input = await validated(tool?.input, json);
      this.emit({ type: "toolCall", id, name, input });
      isAnnounced = true;
      if (!tool?.run) return { id, name, input };
      const output = await tool.run(input, { signal: this.signal, callId: id });
      const content = typeof output === "string" ? output : (partsOf(output) ?? stringifyExact(output));
      const message = await withInlineImages({ role: "tool", tool_call_id: id, content });
      this.emit({ type: "toolResult", id, name, output });
      return message;
    } catch (error) {
      if (!isAnnounced) this.emit({ type: "toolCall", id, name, input: JSON.parse(json) });
      this.emit({ type: "toolResult", id, name, error });
      return { role: "tool", tool_call_id: id, content: `Error: ${messageOf(error)}` };
    }
  }
}

/** Asks for replies, and runs their tools, until one is an answer. */
export function runChat<Output>(backend: Backend, options: ChatOptions<Output>): ChatRun<Output> {
  const controller = new AbortController();
  const signal = options.signal ? AbortSignal.any([options.signal, controller.signal]) : controller.signal;
  const events = new Queue<RunEvent>();
  const result = new AgentRun(backend, options, signal, (event) => events.push(event)).run();
  let hasEnded = false;
  // This also keeps a failure from being unhandled when only the events are read.
  result.then(
    () => {
      hasEnded = true;
      events.end();
    },
    (error) => {
      controller.abort(error);
      events.end(error);
    },
  );
  return {
    result,
    async *[Symbol.asyncIterator]() {
      try {
        yield* events;
      } finally {
        if (!hasEnded) controller.abort();
      }
    },
  };
}
