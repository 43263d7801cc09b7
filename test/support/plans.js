import { Jobs } from "../../lib/chat/compose/jobs.js";
import { Grammars } from "../../lib/chat/grammars.js";
import { answerOf, toolSchema } from "../../lib/chat/schema/source.js";

export const callable = (name, tool) => ({ name, schema: toolSchema({ name, ...tool }) });
export const jsonAnswer = (schema) => answerOf({ type: "json", schema });

/** Compiles plans of `callable` tools and `jsonAnswer`s. */
export function compilerFor(engine) {
  const grammars = new Grammars(engine, new Jobs(engine));
  return (plan) =>
    grammars.compile("", { reasoning: undefined, parallelCalls: false, tools: [], answer: "none", ...plan });
}
