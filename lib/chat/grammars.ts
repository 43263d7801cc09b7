import { LRUCache } from "lru-cache";
import type { Grammar } from "../engine/addon.js";
import type { Engine } from "../engine/engine.js";
import { LlamaloopError, messageOf } from "../errors.js";
import type { Jobs } from "./compose/jobs.js";
import { dialectIndex } from "./dialects/catalog.js";
import { mapSchemas, type PortablePlan, type ReplyPlan } from "./plan.js";
import { refusal, type SchemaSource } from "./schema/source.js";

/** Each takes a compile. Of a schema with more, all are left to the final check. */
const MOST_KEYWORDS_TRIED = 500;

type PlanSource = ReplyPlan<SchemaSource>;

export interface CompiledPlan {
  plan: ReplyPlan;
  lark: string;
  grammar: Grammar;
  /** For each tool whose schema could not be used as it is, why not. */
  warnings?: string[];
}

const portable = (plan: PlanSource): PortablePlan => ({ ...plan, dialect: dialectIndex(plan.dialect) });

/** llguidance's messages go on to quote the grammar. Our own errors are no reason to loosen a schema. */
function reasonOf(error: unknown): string {
  if (error instanceof LlamaloopError) throw error;
  return (
    messageOf(error)
      .replace(/^at \d+\(\d+\): /, "")
      .split(/\n\s*\d+ \|/)[0]
      ?.replace(/\s+/g, " ")
      .trim()
      .slice(0, 300) ?? ""
  );
}

/** One tool must not fail a request that has others. */
function isOddTool(error: unknown, { tools }: PlanSource): boolean {
  return (
    tools.length > 1 &&
    error instanceof LlamaloopError &&
    error.code === "invalid_schema" &&
    error.details.param === "tools"
  );
}

/** Compiles plans for one model, remembering them within each scope. */
export class Grammars {
  readonly #compiled = new LRUCache<string, Promise<CompiledPlan>>({
    max: 64,
    maxSize: 16 << 20,
    sizeCalculation: (_, key) => key.length,
  });

  constructor(
    private readonly engine: Engine,
    private readonly jobs: Jobs,
  ) {}

  /** A schema that llguidance refuses is loosened until it does not. */
  compile(scope: string, given: PlanSource): Promise<CompiledPlan> {
    const key = JSON.stringify([scope, portable(given)]);
    let compiling = this.#compiled.get(key);
    if (!compiling) {
      // A schema's text is a slice of its request's body, all of which the cache would keep alive.
      const source = mapSchemas(given, (schema) => structuredClone(schema));
      compiling = this.#build(source).catch((error) =>
        this.#buildLoosened(source, isOddTool(error, source) ? messageOf(error) : reasonOf(error)),
      );
      this.#compiled.set(key, compiling);
      compiling.catch(() => this.#compiled.delete(key));
    }
    return compiling;
  }

  async #build(source: PlanSource): Promise<CompiledPlan> {
    const { lark, traits } = await this.jobs.run("grammar", [portable(source)]);
    const plan = mapSchemas(source, (schema, i) => ({
      isEnforced: traits[i]?.isEnforced ?? false,
      types: traits[i]?.types,
      label: schema.label,
      violation: (json: string) => this.jobs.run("violation", [schema, json]),
    }));
    return { plan, lark, grammar: await this.engine.compile(lark) };
  }

  async #buildLoosened(source: PlanSource, firstReason: string): Promise<CompiledPlan> {
    const { tools, answer } = source;
    const bare = { ...source, reasoning: undefined, tools: [] };
    const schemas: SchemaSource[] = [];
    const warnings: string[] = [];
    for (const { name, schema } of tools) {
      const loosen = (form: SchemaSource): Promise<SchemaSource> =>
        this.#loosen(form, (one) => ({ ...bare, tools: [{ name, schema: one }], answer: "none" }));
      const salvage = async (error: unknown): Promise<SchemaSource> => {
        if (!isOddTool(error, source)) throw error;
        warnings.push(`${messageOf(error)}; that part is not enforced`);
        const [most = schema, least = schema] = await this.jobs.run("salvaged", [schema]);
        return loosen(most).catch(() => loosen(least));
      };
      schemas.push(await loosen(schema).catch(salvage));
    }
    if (typeof answer === "object" && "schema" in answer)
      schemas.push(await this.#loosen(answer.schema, (one) => ({ ...bare, answer: { schema: one } })));

    const unusable = (reason: string): never => {
      const param = typeof answer === "object" ? "response_format" : "tools";
      throw new LlamaloopError("invalid_schema", `${param}: the grammar cannot be used: ${reason}`, {
        param,
      });
    };
    if (warnings.length === 0 && !schemas.some(({ refused }) => refused)) unusable(firstReason);
    const loosened = mapSchemas(source, (schema, i) => schemas[i] ?? schema);
    return { ...(await this.#build(loosened).catch((error) => unusable(reasonOf(error)))), warnings };
  }

  /** The strictest form of `schema` that compiles in the plan which `alone` makes of it. */
  async #loosen(schema: SchemaSource, alone: (schema: SchemaSource) => PlanSource): Promise<SchemaSource> {
    for (let form = schema; ; ) {
      const reason = await this.#build(alone(form)).then(() => undefined, reasonOf);
      if (reason === undefined) return form;
      // Loosening would only put off the failure until a value is checked.
      if (form.isCoarse || reason.includes("Unsatisfiable")) throw refusal(schema, reason);
      form = form.refused
        ? { ...form, isCoarse: true }
        : { ...form, refused: await this.#refusedKeywords(schema) };
    }
  }

  async #refusedKeywords(schema: SchemaSource): Promise<string[]> {
    const keywords = await this.jobs.run("keywordGrammars", [schema]);
    if (keywords.length > MOST_KEYWORDS_TRIED) return keywords.map(([key]) => key);
    const refused: string[] = [];
    for (const [key, lark] of keywords)
      if ((await this.engine.compile(lark).then(() => undefined, reasonOf)) !== undefined) refused.push(key);
    return refused;
  }
}
