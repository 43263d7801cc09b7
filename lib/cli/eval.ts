import type { ChatOptions, LanguageModel } from "../client/types.js";
import { invalidField } from "../errors.js";
import { attempt, type Outcome } from "../eval/attempt.js";
import { BUILT_IN_TASKS, readTasks } from "../eval/read.js";
import { printable, reportOf, reportText } from "../eval/report.js";
import type { Task } from "../eval/task.js";
import { loadForCommand, samplingOptions, type TalkFlags } from "./run.js";
import { notify } from "./terminal.js";

/** Enough for any call or answer of a task; reasoning needs more. */
const REPLY_TOKENS = { plain: 512, reasoning: 4096 };

interface EvalFlags extends TalkFlags {
  url?: string;
  apiKey?: string;
  kind?: string[];
  limit?: number;
  parallel: number;
  reasoning?: ChatOptions["reasoning"];
  json?: boolean;
}

function chosen(tasks: Task[], { kind: wanted, limit = Infinity, system }: EvalFlags): Task[] {
  const counts = new Map(tasks.map(({ kind }) => [kind, 0]));
  const stranger = wanted?.find((kind) => !counts.has(kind));
  if (stranger) throw invalidField("--kind", `"${stranger}" is not one of ${[...counts.keys()].join(", ")}`);
  return tasks
    .filter(({ kind }) => {
      const earlier = counts.get(kind) ?? 0;
      counts.set(kind, earlier + 1);
      return earlier < limit && (wanted?.includes(kind) ?? true);
    })
    .map((task) =>
      system ? { ...task, messages: [{ role: "system", content: system }, ...task.messages] } : task,
    );
}

async function open(
  flags: EvalFlags,
): Promise<[name: string, Pick<LanguageModel, "chat"> & Partial<LanguageModel>]> {
  const { url, model, apiKey } = flags;
  if (url === undefined) {
    const local = await loadForCommand(flags);
    return [local.info.name, local];
  }
  if (!/^https?:\/\//i.test(url) || !URL.canParse(url))
    throw invalidField("--url", "expected an address such as http://localhost:8080/v1");
  const { endpointModel } = await import("../eval/endpoint.js");
  return [model ?? new URL(url).host, endpointModel({ url, model, apiKey })];
}

export async function evaluate(paths: string[], flags: EvalFlags): Promise<void> {
  const all = await Promise.all((paths.length > 0 ? paths : [BUILT_IN_TASKS]).map(readTasks));
  const tasks = chosen(all.flat(), flags);
  const [name, model] = await open(flags);
  const {
    reasoning,
    temperature = 0,
    maxTokens = REPLY_TOKENS[reasoning === "none" ? "plain" : "reasoning"],
  } = flags;
  const options = { ...samplingOptions({ ...flags, temperature, maxTokens }), reasoning };
  const outcomes: Outcome[] = [];
  const waiting = tasks.entries();
  let finished = 0;
  const work = async (): Promise<void> => {
    for (const [i, task] of waiting) {
      const outcome = await attempt(model, task, options);
      outcomes[i] = outcome;
      notify(printable(`[${++finished}/${tasks.length}] ${outcome.failure ? "FAIL" : "pass"} ${task.id}`));
    }
  };
  await Promise.all(Array.from({ length: flags.parallel }, work));
  await model.close?.();
  const report = reportOf(name, outcomes);
  console.log(flags.json ? JSON.stringify(report) : reportText(report));
}
