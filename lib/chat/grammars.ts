import { LRUCache } from "lru-cache";
import type { Grammar } from "../engine/addon.js";
import type { Engine } from "../engine/engine.js";
import { LlamaloopError, messageOf } from "../errors.js";
import { stringifyExact } from "../json.js";
import { replyGrammar } from "./grammar.js";
import { Lark } from "./lark.js";
import type { CallableTool, ReplyPlan } from "./plan.js";
import type { Loose } from "./schema/loose.js";
import { ToolSchema, ValueSchema } from "./schema/schema.js";
import { jsonRule } from "./schema/value-grammar.js";
import type { Format, Tool } from "./types.js";

const CUSTOM_PARAMETERS = { type: "object", properties: { input: { type: "string" } }, required: ["input"] };

export function parametersOf(tool: Tool): unknown {
  if (tool.custom) return CUSTOM_PARAMETERS;
  const isAbsent = tool.parameters == null || stringifyExact(tool.parameters) === "{}";
  return isAbsent ? { type: "object", properties: {} } : tool.parameters;
}

/** llguidance's messages go on to quote the grammar. */
function reasonOf(error: unknown): string {
  return (
    messageOf(error)
      .replace(/^at \d+\(\d+\): /, "")
      .split(/\n\s*\d+ \|/)[0]
      ?.replace(/\s+/g, " ")
      .trim()
      .slice(0, 300) ?? ""
  );
}

/** Reads schemas and compiles grammars for one model, remembering both within each scope. */
export class Grammars {
  readonly #schemas = new LRUCache<string, ValueSchema>({
    max: 4096,
    maxSize: 32 << 20,
    sizeCalculation: (_, key) => key.length,
  });
  readonly #compiled = new LRUCache<string, Promise<Grammar>>({
    max: 64,
    maxSize: 16 << 20,
    sizeCalculation: (_, key) => key.length,
  });

  constructor(private readonly engine: Engine) {}

  tool(scope: string, tool: Tool): CallableTool {
    const parameters = parametersOf(tool);
    const schema = this.#schema([scope, tool.name, parameters, tool.custom], () => {
      const made = new ToolSchema(parameters, `tool "${tool.name}"`);
      made.inputGrammar = tool.custom?.grammar;
      return made;
    });
    return { name: tool.name, schema };
  }

  answer(scope: string, format: Format | undefined): ReplyPlan["answer"] {
    if (format?.type !== "json") return format ? { grammar: format.grammar } : "text";
    const { schema = { type: "object" } } = format;
    return {
      schema: this.#schema(
        [scope, schema],
        () => new ValueSchema(schema, "the response's schema", "response_format"),
      ),
    };
  }

  /** Compiles off the event loop. A schema that llguidance refuses is loosened until it does not. */
  async compile(scope: string, plan: ReplyPlan): Promise<Grammar> {
    try {
      return await this.#cached(scope, plan);
    } catch (error) {
      if (error instanceof LlamaloopError) throw error;
    }
    const bare = { ...plan, reasoning: undefined, tools: [] };
    for (const tool of plan.tools)
      await this.#repair(tool.schema, { ...bare, tools: [tool], answer: "none" });
    const { answer } = plan;
    if (typeof answer === "object" && "schema" in answer) await this.#repair(answer.schema, bare);
    return this.#cached(scope, plan).catch((error) => {
      const param = typeof answer === "object" ? "response_format" : "tools";
      throw new LlamaloopError("invalid_schema", `${param}: the grammar cannot be used: ${reasonOf(error)}`, {
        param,
      });
    });
  }

  #schema(identity: unknown[], make: () => ValueSchema): ValueSchema {
    const key = stringifyExact(identity);
    const schema = this.#schemas.get(key) ?? make();
    this.#schemas.set(key, schema);
    return schema;
  }

  #cached(scope: string, plan: ReplyPlan): Promise<Grammar> {
    const lark = replyGrammar(plan, this.engine.vocabulary);
    const grammar = this.#compiled.get(scope + lark) ?? this.engine.compile(lark);
    this.#compiled.set(scope + lark, grammar);
    return grammar;
  }

  async #repair(schema: ValueSchema, alone: ReplyPlan): Promise<void> {
    const { vocabulary } = this.engine;
    const failure = (lark: string): Promise<string | undefined> =>
      this.engine.compile(lark).then(() => undefined, reasonOf);
    const compiles = async (node: Loose): Promise<boolean> => {
      const lark = new Lark(vocabulary);
      return (await failure(lark.finish(jsonRule(lark, node, node)))) === undefined;
    };
    const remedies = [() => schema.dropRefusedKeywords(compiles), () => schema.keepStructureOnly()];
    for (let reason = await failure(replyGrammar(alone, vocabulary)); reason; ) {
      const remedy = remedies.shift();
      // Loosening would only put off the failure until a value is checked.
      if (!remedy || reason.includes("Unsatisfiable")) throw schema.refusal(reason);
      await remedy();
      reason = await failure(replyGrammar(alone, vocabulary));
    }
  }
}
