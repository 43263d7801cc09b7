// The single-turn sets of the Berkeley Function Calling Leaderboard.

import { z } from "zod";
import { typesNamed } from "../chat/schema/type-names.js";
import { isObject } from "../json.js";
import { parseFields } from "../protocols/fields.js";
import { Messages, type Task, ToolShape } from "./task.js";

const Case = z.object({
  id: z.string(),
  question: z.array(Messages).length(1, "only single-turn sets can be scored"),
  function: z.array(ToolShape),
});
/** For each call, its tool's name and then each argument's accepted values. */
const Answer = z.object({
  id: z.string(),
  ground_truth: z.array(z.record(z.string(), z.record(z.string(), z.array(z.unknown())))),
});

/** Its schemas name Python's types, which other servers refuse. */
function jsonSchema(node: unknown): unknown {
  if (!isObject(node)) return node;
  const { type, properties, items } = node;
  const converted =
    isObject(properties) && Object.entries(properties).map(([key, value]) => [key, jsonSchema(value)]);
  return {
    ...node,
    type: type === "any" ? "string" : (typesNamed(String(type))?.[0] ?? type),
    properties: converted ? Object.fromEntries(converted) : undefined,
    items: jsonSchema(items),
  };
}

/** Each key of an object has a list of accepted values, among which "" lets it be left out. */
function pattern(value: unknown): unknown {
  if (Array.isArray(value)) return value.map(pattern);
  if (!isObject(value)) return value;
  const anyOf = (accepted: unknown): unknown[] =>
    [accepted].flat().flatMap((option) => (option === "" ? ["", null] : [pattern(option)]));
  return Object.fromEntries(
    Object.entries(value).map(([key, accepted]) => [key, { $anyOf: anyOf(accepted) }]),
  );
}

export const isBfclCase = (value: unknown): boolean => isObject(value) && "question" in value;

/** `readAnswers` gives the lines of the set's file in `possible_answer`. */
export async function bfclTasks(lines: unknown[], readAnswers: () => Promise<unknown[]>): Promise<Task[]> {
  const cases = parseFields(z.array(Case), lines);
  const wantsNoCall = (id: string): boolean => id.includes("irrelevance");
  const answers = cases.every(({ id }) => wantsNoCall(id))
    ? []
    : parseFields(z.array(Answer), await readAnswers());
  const truths = new Map(answers.map(({ id, ground_truth }) => [id, ground_truth]));
  return cases.map(({ id, question, function: tools }) => {
    const truth = wantsNoCall(id) ? [] : truths.get(id);
    if (!truth) throw new Error(`${id} has no possible answer`);
    return {
      id,
      kind: `BFCL ${id.replace(/_[\d-]+$/, "")}`,
      messages: question.flat(),
      tools: tools.map((tool) => ({ ...tool, parameters: jsonSchema(tool.parameters) })),
      calls: truth.flatMap(Object.entries).map(([name, values]) => ({
        name,
        arguments: pattern(values) as Record<string, unknown>,
        result: "",
      })),
      facts: [],
      isSingleReply: true,
    };
  });
}
