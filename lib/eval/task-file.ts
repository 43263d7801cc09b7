// Our own format of tasks, which docs/eval.md describes.

import { z } from "zod";
import { isObject, stringifyExact } from "../json.js";
import { JsonObject, parseFields } from "../protocols/fields.js";
import { type ExpectedCall, Messages, type Task, ToolShape } from "./task.js";

const asText = z.unknown().transform((value) => (typeof value === "string" ? value : stringifyExact(value)));
const Wording = z.union([z.string().min(1), z.number()]).transform(String);
/** As a request has them, or without the wrapper. */
const Tools = z.array(
  z.preprocess((tool) => (isObject(tool) && isObject(tool.function) ? tool.function : tool), ToolShape),
);
const Call = z.strictObject({
  name: z.string(),
  arguments: JsonObject.default({}),
  result: asText.default("OK"),
  firstError: asText.optional(),
});
const Entry = z
  .strictObject({
    id: Wording.optional(),
    kind: z.string().optional(),
    prompt: z.string().optional(),
    messages: Messages.optional(),
    tools: Tools.optional(),
    calls: z.array(Call).default([]),
    answer: z.preprocess(
      (facts = []) => [facts].flat(),
      z.array(z.union([Wording, z.array(Wording).min(1)])),
    ),
  })
  .refine(({ prompt, messages }) => prompt ?? messages, "needs a prompt or messages");
const TaskFile = z
  .strictObject({
    version: z.literal(1).optional(),
    about: z.string().optional(),
    system: z.string().optional(),
    tools: Tools.default([]),
    tasks: z.array(Entry).min(1),
  })
  .superRefine(({ tools, tasks }, context) => {
    for (const [i, task] of tasks.entries()) {
      const stranger = task.calls.find(
        (call) => !(task.tools ?? tools).some(({ name }) => name === call.name),
      );
      if (stranger)
        context.addIssue({
          code: "custom",
          path: ["tasks", i, "calls"],
          message: `"${stranger.name}" is not among the tools`,
        });
    }
  });

function kindOf(calls: ExpectedCall[]): string {
  if (calls.some(({ firstError }) => firstError !== undefined)) return "fails once";
  return ["no tool", "one call"][calls.length] ?? "several calls";
}

export function ownTasks(name: string, content: unknown): Task[] {
  const { system, tools, tasks } = parseFields(TaskFile, content);
  return tasks.map(({ id, kind, prompt, messages = [], calls, answer, ...task }, i) => ({
    id: id ?? `${name}-${i + 1}`,
    kind: kind ?? kindOf(calls),
    messages: [
      ...(system ? [{ role: "system" as const, content: system }] : []),
      ...messages,
      ...(prompt === undefined ? [] : [{ role: "user" as const, content: prompt }]),
    ],
    tools: task.tools ?? tools,
    calls,
    facts: answer.map((fact) => [fact].flat()),
    isSingleReply: false,
  }));
}
