import type { Outcome } from "./attempt.js";

const SUMMED = [
  "steps",
  "extraCalls",
  "promptTokens",
  "cachedTokens",
  "completionTokens",
  "seconds",
] as const;

export type Score = { kind: string; passed: number; tasks: number } & Pick<Outcome, (typeof SUMMED)[number]>;

export interface Report {
  version: 1;
  model: string;
  total: Score;
  kinds: Score[];
  tasks: Outcome[];
}

function scoreOf(kind: string, outcomes: Outcome[]): Score {
  const sums = SUMMED.map((key) => [key, outcomes.reduce((sum, outcome) => sum + outcome[key], 0)]);
  const passed = outcomes.filter(({ failure }) => failure === null).length;
  return { kind, passed, tasks: outcomes.length, ...Object.fromEntries(sums) };
}

export function reportOf(model: string, tasks: Outcome[]): Report {
  const kinds = Array.from(new Set(tasks.map(({ kind }) => kind)), (kind) =>
    scoreOf(
      kind,
      tasks.filter((task) => task.kind === kind),
    ),
  );
  return { version: 1, model, total: scoreOf("all", tasks), kinds, tasks };
}

/** A model's or a server's text must not steer the terminal. */
export const printable = (text: string): string => text.replace(/\p{Cc}+/gu, " ");

export function reportText({ model, total, kinds, tasks }: Report): string {
  const header = [model, "Passed", "", "Extra calls", "Tokens read", "cached", "written", "Seconds"];
  const rows = [
    header,
    ...[...kinds, total].map((score) => [
      printable(score.kind),
      `${score.passed}/${score.tasks}`,
      `${Math.round((100 * score.passed) / score.tasks)}%`,
      ...[score.extraCalls, score.promptTokens, score.cachedTokens, score.completionTokens].map(String),
      score.seconds.toFixed(1),
    ]),
  ];
  const widths = header.map((_, i) => Math.max(...rows.map((row) => row[i]?.length ?? 0)));
  const table = rows.map((row) =>
    row.map((cell, i) => cell[i === 0 ? "padEnd" : "padStart"](widths[i] ?? 0)).join("  "),
  );
  const failures = tasks
    .filter(({ failure }) => failure !== null)
    .map(({ id, kind, failure, completionTokens, seconds }) =>
      printable(`${id} (${kind}, ${completionTokens} tokens, ${seconds.toFixed(1)} s): ${failure}`),
    );
  return [...failures, ...(failures.length > 0 ? [""] : []), ...table].join("\n");
}
