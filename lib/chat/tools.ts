import { invalidField } from "../errors.js";
import { jsonText } from "../json.js";
import { checkTools } from "./limits.js";
import type { CallableTool } from "./plan.js";
import { type SchemaSource, toolSchema } from "./schema/source.js";
import type { ChatRequest, Tool } from "./types.js";

export type OfferedTool = Tool & { schema: SchemaSource };

const isSame = (a: Tool, b: Tool): boolean =>
  a.description === b.description && jsonText(a.parameters) === jsonText(b.parameters);

/** A request's tools, by where the prompt shows them. */
export class Toolbox {
  /** Those that the template lists. */
  readonly listed: OfferedTool[];
  /** By the index of the message that loads them. Each tool is shown once. */
  readonly loaded = new Map<number, OfferedTool[]>();
  readonly #all = new Map<string, OfferedTool>();

  constructor({ tools = [], messages }: ChatRequest) {
    checkTools(tools);
    this.listed = tools.flatMap((tool, i) => {
      const twin = this.#all.get(tool.name);
      if (twin && !isSame(twin, tool))
        throw invalidField(`tools[${i}].name`, `"${tool.name}" is declared twice`);
      return this.#add(tool);
    });
    const opening = messages.findIndex(({ role }) => role !== "system");
    for (const [i, { loads }] of messages.entries()) {
      const added = loads?.flatMap((tool) => this.#add(tool));
      if (added && i < opening) this.listed.push(...added);
      else if (added) this.loaded.set(i, added);
    }
    if (this.#all.size > tools.length) checkTools([...this.#all.values()]);
  }

  get names(): string[] {
    return [...this.#all.keys()];
  }

  callable({ toolChoice }: ChatRequest): CallableTool<SchemaSource>[] {
    const unknown = toolChoice?.names?.find((name) => !this.#all.has(name));
    if (unknown !== undefined) throw invalidField("tool_choice", `"${unknown}" is not among the tools`);
    const allowed = new Set(toolChoice?.mode === "none" ? [] : (toolChoice?.names ?? this.names));
    const callable = [...this.#all.values()].filter(({ name }) => allowed.has(name));
    if (toolChoice?.mode === "required" && callable.length === 0)
      throw invalidField("tool_choice", "a call is required, but there are no tools");
    return callable.map(({ name, schema }) => ({ name, schema }));
  }

  #add(tool: Tool): OfferedTool[] {
    if (this.#all.has(tool.name)) return [];
    const offered = { ...tool, schema: toolSchema(tool) };
    this.#all.set(tool.name, offered);
    return [offered];
  }
}
